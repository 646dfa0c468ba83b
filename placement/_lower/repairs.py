"""Edits of the lowered MLIR, each of which gets around a fault or a gap in JAX or in XLA."""

import collections
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from placement import _jaxprs, _source
from placement._compat import lowering, releases, wrappers
from placement._passes.streaming import limits
from placement._targets import platforms

_ALIAS = "tf.aliasing_output"
_ANNOTATIONS = "mhlo.frontend_attributes"
_TRANSPARENT = ("sdy.sharding_constraint", "stablehlo.optimization_barrier")


def ask_for_those_needed(ctx: lowering.Context) -> None:
    """Have a module with a mark in it repaired once it is finished."""
    platform = platforms.named(lowering.platform_of(ctx))
    wrappers.finish_with(_repeat_lone_tokens)
    if lowering.uses_host_memory(ctx):
        wrappers.finish_with(_donate_within_memories)
        if platform.is_accelerator:
            wrappers.finish_with(_put_barriers_after_fetches_in_branches)
            wrappers.finish_with(_fetch_mistyped_arguments)
        if platform.detours_results and lowering.device_count(ctx) == 1:
            wrappers.finish_with(_donate_to_later_regions)
    if platform.fails_on_equal_donations:
        wrappers.finish_with(_donate_once_for_equal_results)


def ask_for_host_code(platform: platforms.Platform) -> None:
    """Have a module with a host region in it repaired once it is finished."""
    if platform.is_accelerator:
        wrappers.finish_with(unshare_host_code)
    if platform.miscompiles_host_code:
        # These come after `unshare_host_code`, so that they change no function which the device
        # calls too.
        wrappers.finish_with(keep_branches_with_host_code)
        wrappers.finish_with(split_host_barriers)
        wrappers.finish_with(make_host_extrema_exact)
        if not releases.HOST_MAGNITUDES_KEEP_NAN:
            wrappers.finish_with(make_host_magnitudes_exact)


def unshare_host_code(module: ir.Module) -> None:
    """Give each call into host code, within it, or on the way to it, a function of its own.

    Before JAX 0.12, XLA aborts if it reaches one host function by two paths. JAX shares functions
    freely: between the uses of `cumsum` or of a random draw, between the calls of a jitted
    function, and between the steps of an unrolled loop.
    """
    symbols = ir.SymbolTable(module.operation)
    reaches_host = _host_finder(symbols)
    callers = collections.Counter(map(_callee, _calls_in(module)))

    def unshare(function: Any, on_host: bool) -> None:
        for call in _calls_in(function):
            inside = on_host or _is_on_host(call)
            name = _callee(call)
            if not inside and not reaches_host(call):
                continue
            callee = symbols[name]
            if callers[name] > 1:
                callers[name] -= 1
                callee = callee.operation.clone(ir.InsertionPoint(module.body))
                call.attributes["callee"] = ir.FlatSymbolRefAttr.get(symbols.insert(callee).value)
                callers.update(map(_callee, _calls_in(callee)))
            unshare(callee, inside)

    if any(count > 1 for count in callers.values()):
        unshare(symbols["main"], on_host=False)


def split_host_barriers(module: ir.Module) -> None:
    """Split each barrier in host code into one for each of its values.

    The CUDA compiler can make the tuple of a joint barrier a result of the region. The host's
    executor refuses such a nested tuple, and only when it runs.
    """
    for barrier in _in_host_code(module, stablehlo.OptimizationBarrierOp):
        if len(barrier.operands) < 2:
            continue
        with ir.InsertionPoint(barrier), barrier.location:
            for operand, result in zip(barrier.operands, barrier.results):
                (alone,) = behind_barrier([operand])
                result.replace_all_uses_with(_annotated_like(alone, barrier))
        barrier.erase()


def make_host_extrema_exact(module: ir.Module) -> None:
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


def make_host_magnitudes_exact(module: ir.Module) -> None:
    """Make each complex `abs` in host code keep NaN. The compiler writes it with its fast `max`."""
    for operation in _in_host_code(module, stablehlo.AbsOp):
        (z,) = operation.operands
        if not isinstance(z.type.element_type, ir.ComplexType):
            continue
        with ir.InsertionPoint(operation), operation.location:
            like = functools.partial(_annotated_like, operation=operation)
            parts = like(stablehlo.real(z)), like(stablehlo.imag(z))
            result = _keeping_nan(operation, like(stablehlo.abs(z)), parts)
            operation.result.replace_all_uses_with(result)
        operation.erase()


def _compare(beside: Any, a: ir.Value, b: ir.Value, direction: str, order: str) -> ir.Value:
    how = stablehlo.ComparisonDirectionAttr.get(direction)
    result = stablehlo.compare(a, b, how, compare_type=stablehlo.ComparisonTypeAttr.get(order))
    return _annotated_like(result, beside)


def _keeping_nan(beside: Any, result: ir.Value, operands: Sequence[ir.Value]) -> ir.Value:
    """`result`, but NaN wherever one of `operands` is."""
    for operand in operands:
        is_nan = _compare(beside, operand, operand, "NE", "FLOAT")
        result = _annotated_like(stablehlo.select(is_nan, operand, result), beside)
    return result


def _exact(operation: Any) -> ir.Value:
    def extremum(a: ir.Value, b: ir.Value, direction: str) -> ir.Value:
        is_first = _compare(operation, a, b, direction, "TOTALORDER")
        result = _annotated_like(stablehlo.select(is_first, a, b), operation)
        return _keeping_nan(operation, result, (a, b))

    if operation.name == "stablehlo.clamp":
        lowest, value, highest = operation.operands
        return extremum(extremum(lowest, value, "GT"), highest, "LT")
    first, second = operation.operands
    if operation.name == "stablehlo.maximum":
        return extremum(first, second, "GT")
    return extremum(first, second, "LT")


def keep_branches_with_host_code(module: ir.Module) -> None:
    """Skip the pass that simplifies a `cond`, if a branch leads to host code.

    That pass copies a branch to drop an unused operand or result, and leaves the old host code
    behind. If that has a loop, a branch or a scatter, the CUDA compiler then aborts or fails.
    """
    reaches_host = _host_finder(ir.SymbolTable(module.operation))
    cases = _found_in(module.operation, stablehlo.CaseOp)
    if any(reaches_host(call) for case in cases for call in _calls_in(case)):
        wrappers.compile_without("simplify-conditional", module)


def _repeat_lone_tokens(module: ir.Module) -> None:
    """Pass the token twice to each function with effects that has no other argument.

    XLA inlines a call on one token with control dependencies, which later passes abort on.
    """
    token = stablehlo.TokenType.get()
    changed = set()
    for function in module.body.operations:
        if not isinstance(function, func.FuncOp) or function.name.value == "main":
            continue
        if function.type.inputs == [token] and token in function.type.results:
            arguments = _attributes(function, "arg_attrs")
            twice = ir.FunctionType.get([token, token], function.type.results)
            function.attributes["function_type"] = ir.TypeAttr.get(twice)
            function.entry_block.add_argument(token, function.location)
            _set_arguments(function, [*(arguments or [{}]), {}])
            changed.add(function.name.value)
    if not changed:
        return
    for call in _calls_in(module):
        if _callee(call) in changed:
            _repeat_operands(call)


def _repeat_operands(call: Any) -> None:
    """Replace `call` with one that passes its operands twice."""
    new = ir.Operation.create(
        call.operation.name,
        results=[result.type for result in call.results],
        operands=[*call.operands, *call.operands],
        attributes={name: call.attributes[name] for name in call.attributes},
        loc=call.location,
        ip=ir.InsertionPoint(call),
    )
    for old, result in zip(call.results, new.results):
        old.replace_all_uses_with(result)
    call.erase()


def _donate_within_memories(module: ir.Module) -> None:
    """Pair each donated argument of the module with a result in the same memory.

    Without `out_shardings` JAX pairs them by shape and dtype alone, and a host buffer that is
    reused for a result on the device aborts the process.
    """
    main: Any = ir.SymbolTable(module.operation)["main"]
    arguments = _attributes(main, "arg_attrs")
    results = _attributes(main, "res_attrs")

    def key(kind: ir.Type, attrs: dict[str, Any]) -> tuple[str, bool]:
        return str(kind), _is_in_host_memory(attrs)

    free = collections.defaultdict(collections.deque)
    for index, pair in enumerate(zip(main.type.results, results)):
        free[key(*pair)].append(index)
    strays = []
    for kind, attrs in zip(main.type.inputs, arguments):
        if _ALIAS not in attrs:
            continue
        candidates = free[key(kind, attrs)]
        if attrs[_ALIAS].value in candidates:
            candidates.remove(attrs[_ALIAS].value)
        else:
            del attrs[_ALIAS]
            strays.append((candidates, attrs))
    for candidates, attrs in strays:
        if candidates:
            attrs[_ALIAS] = mlir.i32_attr(candidates.popleft())
    if strays:
        _set_arguments(main, arguments)


def _donate_to_later_regions(module: ir.Module) -> None:
    """Write each result of a host region into a donated buffer that earlier work has done with.

    A region cannot write over its own operand. Paired with that, a result waits in a buffer of its
    own until the program ends. Now only the first region's results do, for each size of result.
    """
    symbols = ir.SymbolTable(module.operation)
    main: Any = symbols["main"]
    arguments = _attributes(main, "arg_attrs")
    returned = _terminator(main.entry_block).operands
    times = {step.operation: time for time, step in enumerate(main.entry_block.operations)}
    pairs = collections.defaultdict(list)
    for argument, attrs in zip(main.entry_block.arguments, arguments):
        if _ALIAS not in attrs or not _is_in_host_memory(attrs):
            continue
        made = _call_result(returned[attrs[_ALIAS].value])
        if made is not None and _is_on_host(made.owner):
            size = math.prod(argument.type.shape), str(argument.type.element_type)
            pairs[size].append((times[made.owner.operation], attrs))
    for group in pairs.values():
        # Each argument takes the result one region later, and the last take those of the first.
        group.sort(key=lambda pair: pair[0])
        first_time, _ = group[0]
        shift = sum(time == first_time for time, _ in group)
        results = [attrs[_ALIAS] for _, attrs in group]
        for (_, attrs), result in zip(group, results[shift:] + results[:shift]):
            attrs[_ALIAS] = result
    if pairs:
        _set_arguments(main, arguments)


def _fetch_mistyped_arguments(module: ir.Module) -> None:
    """Fetch each argument that is in host memory, although its type says that it is on the device.

    JAX gives that type to every PRNG key, and to an array that was built from its shards.
    """
    main: Any = ir.SymbolTable(module.operation)["main"]
    arguments = list(zip(main.entry_block.arguments, _attributes(main, "arg_attrs")))
    variables = wrappers.current_module().jaxpr.invars
    for var, (argument, attrs) in zip(reversed(variables), reversed(arguments)):
        if _is_in_host_memory(attrs) and not _jaxprs.in_host_memory(var.aval):
            _warn_if_large(var.aval)
            with ir.InsertionPoint.at_block_begin(main.entry_block):
                fetched = lowering.in_memory(argument, "device")
            argument.replace_all_uses_except(fetched, fetched.owner.operation)


def _warn_if_large(aval: Any) -> None:
    if _jaxprs.nbytes(aval) >= limits.LEAST_PART:
        warnings.warn(
            f"The program at {_source.current_line()} fetches the whole of an argument of type "
            f"{aval.str_short()}, which is in host memory but has the type of a device array. Pass "
            "it through `placement.to_host` first, which copies nothing.",
            stacklevel=_source.depth_of_user(),
        )


def _is_in_host_memory(attrs: dict[str, Any]) -> bool:
    return "host" in str(attrs.get("mhlo.memory_kind"))


def _donate_once_for_equal_results(module: ir.Module) -> None:
    """Keep only the first donation among results that are the same result of a host region.

    The TPU compiler fails to write one result of a host region into two donated buffers.
    """
    symbols = ir.SymbolTable(module.operation)
    main: Any = symbols["main"]
    arguments = _attributes(main, "arg_attrs")
    returned = _terminator(main.entry_block).operands
    reaches_host = _host_finder(symbols)
    taken = set()
    repeated = False
    for attrs in arguments:
        if _ALIAS not in attrs:
            continue
        source = _call_result(returned[attrs[_ALIAS].value])
        if source in taken:
            del attrs[_ALIAS]
            repeated = True
        elif source is not None and reaches_host(source.owner):
            taken.add(source)
    if repeated:
        _set_arguments(main, arguments)


def _put_barriers_after_fetches_in_branches(module: ir.Module) -> None:
    """Put a barrier after each fetch from host memory that is a result of a `cond`'s branch.

    XLA follows a value from its store to its fetch. If that leads straight out of a branch, it
    fails, since it expects to be leaving a loop.
    """
    for case in _found_in(module.operation, stablehlo.CaseOp):
        for region in case.regions:
            end = _terminator(region.blocks[0])
            for index, value in enumerate(end.operands):
                if _may_be_a_fetch(value):
                    with ir.InsertionPoint(end):
                        end.operands[index] = behind_barrier([value])[0]


def stop_loop_unless_zero(value: ir.Value) -> None:
    """Make the loop that was just lowered end once its carry that starts as `value` is not 0.

    A loop of one step, or one that is unrolled whole, leaves nothing to stop.
    """
    for use in list(value.uses):
        if use.owner.operation.name == "stablehlo.while":
            test = use.owner.regions[0].blocks[0]
            end = _terminator(test)
            with ir.InsertionPoint(end):
                clear = stablehlo.compare(
                    test.arguments[use.operand_number],
                    mlir.ir_constant(np.int32(0)),
                    stablehlo.ComparisonDirectionAttr.get("EQ"),
                )
                end.operands[0] = stablehlo.and_(end.operands[0], clear)


def behind_barrier(values: lowering.Values) -> list[ir.Value]:
    """`values`, behind a barrier that the compiler fuses nothing across."""
    if not values:
        return []
    return list(stablehlo.OptimizationBarrierOp(list(values)).results)


def _maker(value: ir.Value) -> Any:
    """The operation that made `value`, past any sharding constraints. `None` for an argument."""
    if not isinstance(value, ir.OpResult):
        return None
    operation = value.owner.operation
    if operation.name == "sdy.sharding_constraint":
        return _maker(operation.operands[0])
    return operation


def move_that_made(value: ir.Value) -> Any:
    """The move between memories of which `value` is the result, or else `None`."""
    maker = _maker(value)
    if maker is not None and _placement(maker):
        return maker
    return None


def _may_be_a_fetch(value: ir.Value) -> bool:
    maker = _maker(value)
    return maker is not None and (_placement(maker) == "device" or maker.name == "func.call")


def _call_result(value: ir.Value) -> Any:
    """Follow `value` back through annotations and barriers to the result of a call.

    Returns `None` if anything else made it.
    """
    while isinstance(value, ir.OpResult):
        operation = value.owner.operation
        if operation.name == "func.call":
            return value
        if operation.name not in _TRANSPARENT and not _placement(operation):
            break
        value = operation.operands[value.result_number]
    return None


def _attributes(function: Any, name: str) -> list[dict[str, Any]]:
    """The attributes of each argument (`"arg_attrs"`) or of each result (`"res_attrs"`)."""
    if name not in function.attributes:
        return []
    return [{entry.name: entry.attr for entry in attrs} for attrs in function.attributes[name]]


def _set_arguments(function: Any, arguments: list[dict[str, Any]]) -> None:
    function.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(a) for a in arguments])


def _host_finder(symbols: ir.SymbolTable) -> Callable[[Any], bool]:
    """A test of whether a call is to host code, or to a function that leads to some."""

    @functools.cache
    def holds_host_code(name: str) -> bool:
        return any(map(reaches_host, _calls_in(symbols[name])))

    def reaches_host(call: Any) -> bool:
        return _is_on_host(call) or holds_host_code(_callee(call))

    return reaches_host


def _in_host_code(module: ir.Module, kind: type) -> list[Any]:
    """The operations of one kind in the functions that the host runs."""
    symbols = ir.SymbolTable(module.operation)
    names = list(dict.fromkeys(map(_callee, filter(_is_on_host, _calls_in(module)))))
    for name in names:
        inner = dict.fromkeys(map(_callee, _calls_in(symbols[name])))
        names += [callee for callee in inner if callee not in names]
    return [found for name in names for found in _found_in(symbols[name].operation, kind)]


def _annotated_like(value: Any, operation: Any) -> ir.Value:
    """Copy the annotations of `operation`, such as where it runs, to the maker of `value`."""
    if _ANNOTATIONS in operation.attributes:
        value.owner.attributes[_ANNOTATIONS] = operation.attributes[_ANNOTATIONS]
    return value


def _annotation(operation: Any, name: str) -> str | None:
    if _ANNOTATIONS not in operation.attributes:
        return None
    annotations = operation.attributes[_ANNOTATIONS]
    if name not in annotations:
        return None
    return annotations[name].value


def _placement(operation: Any) -> str | None:
    return _annotation(operation, "_xla_buffer_placement")


def _is_on_host(call: Any) -> bool:
    return _annotation(call, "_xla_compute_type") == "host"


def _callee(call: Any) -> str:
    return call.attributes["callee"].value


def _terminator(block: ir.Block) -> Any:
    return block.operations[len(block.operations) - 1]


def _found_in(operation: Any, kind: type) -> list[Any]:
    found = []

    def visit(inner: Any) -> Any:
        found.append(inner)
        return ir.WalkResult.ADVANCE

    operation.walk(visit, op_class=kind)
    return found


def _calls_in(function: Any) -> list[Any]:
    return _found_in(function.operation, func.CallOp)
