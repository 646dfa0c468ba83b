"""Repairs of a lowered module that choose which result gets each donated buffer."""

import collections
import math
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir

from placement._lower import operations

_ALIAS = "tf.aliasing_output"
_TRANSPARENT = ("sdy.sharding_constraint", "stablehlo.optimization_barrier")


def pair_within_memories(module: ir.Module) -> None:
    """Pair each donated argument of the module with a result in the same memory.

    Without `out_shardings` JAX pairs them by shape and dtype alone, and a host buffer that is
    reused for a result on the device aborts the process.
    """
    main: Any = ir.SymbolTable(module.operation)["main"]
    arguments = operations.attributes(main, "arg_attrs")
    results = operations.attributes(main, "res_attrs")

    def key(kind: ir.Type, attrs: dict[str, Any]) -> tuple[str, bool]:
        return str(kind), operations.is_in_host_memory(attrs)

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
        operations.set_arguments(main, arguments)


def pair_with_later_regions(module: ir.Module) -> None:
    """Write each result of a host region into a donated buffer that earlier work has done with.

    A region cannot write over its own operand. Paired with that, a result waits in a buffer of its
    own until the program ends. Now only the first region's results do, for each size of result.
    """
    symbols = ir.SymbolTable(module.operation)
    main: Any = symbols["main"]
    arguments = operations.attributes(main, "arg_attrs")
    returned = operations.terminator(main.entry_block).operands
    times = {step.operation: time for time, step in enumerate(main.entry_block.operations)}
    pairs = collections.defaultdict(list)
    for argument, attrs in zip(main.entry_block.arguments, arguments):
        if _ALIAS not in attrs or not operations.is_in_host_memory(attrs):
            continue
        made = _call_result(returned[attrs[_ALIAS].value])
        if made is not None and operations.is_on_host(made.owner):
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
        operations.set_arguments(main, arguments)


def pair_equal_results_once(module: ir.Module) -> None:
    """Keep only the first donation among results that are the same result of a host region.

    The TPU compiler fails to write one result of a host region into two donated buffers.
    """
    symbols = ir.SymbolTable(module.operation)
    main: Any = symbols["main"]
    arguments = operations.attributes(main, "arg_attrs")
    returned = operations.terminator(main.entry_block).operands
    reaches_host = operations.host_finder(symbols)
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
        operations.set_arguments(main, arguments)


def _call_result(value: ir.Value) -> Any:
    """Follow `value` back through annotations and barriers to the result of a call.

    Returns `None` if anything else made it.
    """
    while isinstance(value, ir.OpResult):
        operation = value.owner.operation
        if operation.name == "func.call":
            return value
        if operation.name not in _TRANSPARENT and not operations.memory_of(operation):
            break
        value = operation.operands[value.result_number]
    return None
