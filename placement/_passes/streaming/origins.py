"""Storing in pieces each new array in host memory that is later written in place.

The CUDA compiler follows a write in place back to where its array was made. It expects an argument
of the program there, or the blank stack of a loop, which it replaces by an empty buffer. It does
the same to `to_host(jnp.zeros(...))`, whose values are then lost, and it aborts on other arrays.
So any other array is copied into such a blank stack, piece by piece, as soon as it is made.
"""

import dataclasses
from collections.abc import Mapping

import jax
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom, array_type
from placement._passes.ir import Block, Unit
from placement._passes.streaming import pieces

# The arrays that are written in place, each with an axis along which it is not sharded.
Written = dict[Var, int]

_WRITES = pieces.update_p, pieces.with_layer_p, pieces.with_step_p


def made_writable(block: Block, is_export: bool) -> Block:
    """The assembled block of a whole program, with such copies.

    An export may be called from another program, so its arguments may have been made anywhere.
    """
    block, inputs = _rewritten(block, {})
    if not is_export or not inputs:
        return block
    invars = list(block.invars)
    first = block.units[0]
    copies = []
    for index, axis in inputs.items():
        (invars[index],) = _jaxprs.fresh([invars[index]])
        copies.append(_copy(invars[index], block.invars[index], axis, first))
    return Block(invars, block.outvars, [*copies, *block.units])


def _copy(source: Atom, result: Var, axis: int, beside: Unit) -> Unit:
    eqn = equations.make(
        pieces.refill_p, [source], [result], beside.eqns[0], axis=axis, aval=result.aval
    )
    return Unit((eqn,), beside.scope)


def _rewritten(block: Block, results: Mapping[int, int]) -> tuple[Block, dict[int, int]]:
    """`block`, if later work writes to the `results` with these indices.

    Also returns the indices of the inputs that are then written to. Both map to axes.
    """
    written: Written = {}
    for index, axis in results.items():
        _add(written, block.outvars[index], axis)
    backwards: list[Unit] = []
    for unit in reversed(block.units):
        backwards += reversed(_units_for(unit, written))
    inputs = {index: written[var] for index, var in enumerate(block.invars) if var in written}
    return block.with_units(backwards[::-1]), inputs


def _add(written: Written, array: Atom, axis: int) -> None:
    if isinstance(array, Var) and _jaxprs.in_host_memory(array.aval):
        written[array] = axis


def _units_for(unit: Unit, written: Written) -> list[Unit]:
    """What takes the place of `unit`. The operands that it passes on are added to `written`."""
    eqn = unit.eqns[0]
    results = {index: written[var] for index, var in enumerate(eqn.outvars) if var in written}
    if eqn.primitive in _WRITES:
        _add(written, eqn.invars[0], _free_axis(eqn))
        return [unit]
    only_annotates = equations.is_annotation(eqn) and not _jaxprs.is_transfer(eqn)
    if only_annotates or eqn.primitive is jax.lax.optimization_barrier_p:
        for index, axis in results.items():
            _add(written, eqn.invars[index], axis)
        return [unit]
    if eqn.primitive is pieces.blank_p:
        return [unit]
    if unit.blocks and eqn.primitive.name in equations.LOOPS:
        unit, results = _through_loop(unit, results, written)
    elif unit.blocks:
        unit, results = _through_call(unit, results, written), {}
    return _with_copies(unit, results)


def _free_axis(write: JaxprEqn) -> int:
    """An axis of the array that a write takes only a part of, and which is so not sharded."""
    if write.primitive is not pieces.update_p:
        return 0
    update = pieces.update_of(write)
    shape = array_type(write.invars[0]).shape
    window = (1,) * (len(shape) - len(update.window)) + update.window
    return next(axis for axis, size in enumerate(shape) if window[axis] < size)


def _through_call(unit: Unit, results: Mapping[int, int], written: Written) -> Unit:
    """Follow the writes through a call or a `cond`, whose blocks take its last operands."""
    operands = unit.eqns[0].invars
    blocks = []
    for block in unit.blocks:
        block, inputs = _rewritten(block, results)
        blocks.append(block)
        for index, axis in inputs.items():
            _add(written, operands[index - len(block.invars)], axis)
    return dataclasses.replace(unit, blocks=blocks)


def _through_loop(
    unit: Unit, results: Mapping[int, int], written: Written
) -> tuple[Unit, dict[int, int]]:
    """Follow the writes through a loop. Also returns those of `results` that need a copy."""
    loop = equations.Loop(unit.eqns[0])
    _, consts, carry, stacks = loop.split(loop.eqn.invars)
    at = 1 if loop.test_index == 0 else 0
    carried = {index: axis for index, axis in results.items() if index < len(carry)}
    while True:
        # What one trip writes to, the trip before it has made.
        body, inputs = _rewritten(unit.blocks[at], carried)
        from_carry = {index - len(consts): axis for index, axis in inputs.items()}
        more = {index: axis for index, axis in from_carry.items() if 0 <= index < len(carry)}
        if more.keys() <= carried.keys():
            break
        carried |= more
    operands = [*consts, *carry, *stacks]
    for index, axis in inputs.items():
        if index < len(consts):
            _add(written, operands[index], axis)
    for index, axis in carried.items():
        _add(written, carry[index], axis)
    blocks = [body if index == at else block for index, block in enumerate(unit.blocks)]
    # A stacked result is made in a blank stack, unless the compiler removes a loop so short.
    stacked = {index: axis for index, axis in results.items() if index >= len(carry)}
    if loop.length not in (0, 1):
        stacked = {}
    return dataclasses.replace(unit, blocks=blocks), stacked


def _with_copies(unit: Unit, results: Mapping[int, int]) -> list[Unit]:
    """`unit`, and a copy in pieces of each of these results."""
    if not results:
        return [unit]
    eqn = unit.eqns[0]
    if _jaxprs.is_transfer(eqn):
        return [_copy(eqn.invars[0], eqn.outvars[0], results[0], unit)]
    outvars = list(eqn.outvars)
    for index in results:
        if unit.segment is None:
            (outvars[index],) = _jaxprs.fresh([outvars[index]])
        else:
            outvars[index] = _jaxprs.on_device(outvars[index])  # It passes the device anyway.
    first = eqn.replace(outvars=outvars)
    if unit.segment is not None:
        first = first.replace(
            params={"segment": dataclasses.replace(unit.segment, outvars=outvars)}
        )
    copies = [_copy(outvars[i], eqn.outvars[i], axis, unit) for i, axis in results.items()]
    return [dataclasses.replace(unit, eqns=(first,)), *copies]
