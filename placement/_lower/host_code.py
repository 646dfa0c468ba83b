"""Repairs of the functions in a lowered module that the host runs under `compute_on`."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from placement._compat import wrappers
from placement._lower import operations


def unshare(module: ir.Module) -> None:
    """Give each call into host code, within it, or on the way to it, a function of its own.

    Before JAX 0.12, XLA aborts if it reaches one host function by two paths. JAX shares functions
    freely: between the uses of `cumsum` or of a random draw, between the calls of a jitted
    function, and between the steps of an unrolled loop.
    """
    symbols = ir.SymbolTable(module.operation)
    reaches_host = operations.host_finder(symbols)
    callers = collections.Counter(map(operations.callee, operations.calls_in(module)))

    def visit(function: Any, on_host: bool) -> None:
        for call in operations.calls_in(function):
            inside = on_host or operations.is_on_host(call)
            name = operations.callee(call)
            if not inside and not reaches_host(call):
                continue
            called = symbols[name]
            if callers[name] > 1:
                callers[name] -= 1
                called = called.operation.clone(ir.InsertionPoint(module.body))
                call.attributes["callee"] = ir.FlatSymbolRefAttr.get(symbols.insert(called).value)
                callers.update(map(operations.callee, operations.calls_in(called)))
            visit(called, inside)

    if any(count > 1 for count in callers.values()):
        visit(symbols["main"], on_host=False)


def keep_branches(module: ir.Module) -> None:
    """Skip the pass that simplifies a `cond`, if a branch leads to host code.

    That pass copies a branch to drop an unused operand or result, and leaves the old host code
    behind. If that has a loop, a branch or a scatter, the CUDA compiler then aborts or fails.
    """
    reaches_host = operations.host_finder(ir.SymbolTable(module.operation))
    cases = operations.found_in(module.operation, stablehlo.CaseOp)
    if any(reaches_host(call) for case in cases for call in operations.calls_in(case)):
        wrappers.compile_without("simplify-conditional", module)


def split_barriers(module: ir.Module) -> None:
    """Split each barrier in host code into one for each of its values.

    The CUDA compiler can make the tuple of a joint barrier a result of the region. The host's
    executor refuses such a nested tuple, and only when it runs.
    """
    for barrier in _in_host_code(module, stablehlo.OptimizationBarrierOp):
        if len(barrier.operands) < 2:
            continue
        with ir.InsertionPoint(barrier), barrier.location:
            for operand, result in zip(barrier.operands, barrier.results):
                (alone,) = operations.behind_barrier([operand])
                result.replace_all_uses_with(operations.annotated_like(alone, barrier))
        barrier.erase()


def make_extrema_exact(module: ir.Module) -> None:
    """Make each `max`, `min` and `clamp` of floats in host code keep NaN and the sign of zero.

    The CUDA plugin compiles host code with XLA's fast `max` and `min`, which lose both, and no
    option of a program turns that off. Reductions, windows and scatters all hold one of these.
    """
    for kind in (stablehlo.MaxOp, stablehlo.MinOp, stablehlo.ClampOp):
        for operation in _in_host_code(module, kind):
            if isinstance(operation.result.type.element_type, ir.FloatType):
                with ir.InsertionPoint(operation), operation.location:
                    operation.result.replace_all_uses_with(_exact(operation))
                operation.erase()


def make_magnitudes_exact(module: ir.Module) -> None:
    """Make each complex `abs` in host code keep NaN. The compiler writes it with its fast `max`."""
    for operation in _in_host_code(module, stablehlo.AbsOp):
        (z,) = operation.operands
        if not isinstance(z.type.element_type, ir.ComplexType):
            continue
        with ir.InsertionPoint(operation), operation.location:
            like = functools.partial(operations.annotated_like, operation=operation)
            parts = like(stablehlo.real(z)), like(stablehlo.imag(z))
            result = _keeping_nan(operation, like(stablehlo.abs(z)), parts)
            operation.result.replace_all_uses_with(result)
        operation.erase()


def _compare(beside: Any, a: ir.Value, b: ir.Value, direction: str, order: str) -> ir.Value:
    how = stablehlo.ComparisonDirectionAttr.get(direction)
    result = stablehlo.compare(a, b, how, compare_type=stablehlo.ComparisonTypeAttr.get(order))
    return operations.annotated_like(result, beside)


def _keeping_nan(beside: Any, result: ir.Value, operands: Sequence[ir.Value]) -> ir.Value:
    """`result`, but NaN wherever one of `operands` is."""
    for operand in operands:
        is_nan = _compare(beside, operand, operand, "NE", "FLOAT")
        result = operations.annotated_like(stablehlo.select(is_nan, operand, result), beside)
    return result


def _exact(operation: Any) -> ir.Value:
    def extremum(a: ir.Value, b: ir.Value, direction: str) -> ir.Value:
        is_first = _compare(operation, a, b, direction, "TOTALORDER")
        result = operations.annotated_like(stablehlo.select(is_first, a, b), operation)
        return _keeping_nan(operation, result, (a, b))

    if operation.name == "stablehlo.clamp":
        lowest, value, highest = operation.operands
        return extremum(extremum(lowest, value, "GT"), highest, "LT")
    first, second = operation.operands
    if operation.name == "stablehlo.maximum":
        return extremum(first, second, "GT")
    return extremum(first, second, "LT")


def _in_host_code(module: ir.Module, kind: type) -> list[Any]:
    """The operations of one kind in the functions that the host runs."""
    symbols = ir.SymbolTable(module.operation)
    calls = filter(operations.is_on_host, operations.calls_in(module))
    names = list(dict.fromkeys(map(operations.callee, calls)))
    for name in names:
        inner = dict.fromkeys(map(operations.callee, operations.calls_in(symbols[name])))
        names += [other for other in inner if other not in names]
    return [found for name in names for found in operations.found_in(symbols[name].operation, kind)]
