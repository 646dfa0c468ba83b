"""Finding and reading operations in lowered MLIR, and making a barrier."""

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo

from placement._compat import lowering

_ANNOTATIONS = "mhlo.frontend_attributes"


def behind_barrier(values: lowering.Values) -> list[ir.Value]:
    """`values`, behind a barrier that the compiler fuses nothing across."""
    if not values:
        return []
    return list(stablehlo.OptimizationBarrierOp(list(values)).results)


def maker_of(value: ir.Value) -> Any:
    """The operation that made `value`, past any sharding constraints. `None` for an argument."""
    if not isinstance(value, ir.OpResult):
        return None
    operation = value.owner.operation
    if operation.name == "sdy.sharding_constraint":
        return maker_of(operation.operands[0])
    return operation


def move_that_made(value: ir.Value) -> Any:
    """The move between memories of which `value` is the result, or else `None`."""
    maker = maker_of(value)
    if maker is not None and memory_of(maker):
        return maker
    return None


def attributes(function: Any, name: str) -> list[dict[str, Any]]:
    """The attributes of each argument (`"arg_attrs"`) or of each result (`"res_attrs"`)."""
    if name not in function.attributes:
        return []
    return [{entry.name: entry.attr for entry in attrs} for attrs in function.attributes[name]]


def set_arguments(function: Any, arguments: list[dict[str, Any]]) -> None:
    function.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(a) for a in arguments])


def is_in_host_memory(attrs: dict[str, Any]) -> bool:
    return "host" in str(attrs.get("mhlo.memory_kind"))


def host_finder(symbols: ir.SymbolTable) -> Callable[[Any], bool]:
    """A test of whether a call is to host code, or to a function that leads to some."""

    @functools.cache
    def holds_host_code(name: str) -> bool:
        return any(map(reaches_host, calls_in(symbols[name])))

    def reaches_host(call: Any) -> bool:
        return is_on_host(call) or holds_host_code(callee(call))

    return reaches_host


def annotated_like(value: Any, operation: Any) -> ir.Value:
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


def memory_of(operation: Any) -> str | None:
    return _annotation(operation, "_xla_buffer_placement")


def is_on_host(call: Any) -> bool:
    return _annotation(call, "_xla_compute_type") == "host"


def callee(call: Any) -> str:
    return call.attributes["callee"].value


def terminator(block: ir.Block) -> Any:
    return block.operations[len(block.operations) - 1]


def found_in(operation: Any, kind: type) -> list[Any]:
    found = []

    def visit(inner: Any) -> Any:
        found.append(inner)
        return ir.WalkResult.ADVANCE

    operation.walk(visit, op_class=kind)
    return found


def calls_in(function: Any) -> list[Any]:
    return found_in(function.operation, func.CallOp)
