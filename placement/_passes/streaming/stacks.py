"""Moving whole the stacks in host memory that a scan cannot slice or fill step by step."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeVar

from jax.core import AbstractValue
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations, tracing
from placement._compat.tracing import Atom
from placement._errors import PlacementError
from placement._passes.ir import Block, Scope, Unit, eqns_of
from placement._passes.streaming import limits
from placement._targets.platforms import Platform

A = TypeVar("A", bound=Atom)

# Up to this size, moving a stack whole costs nothing that matters.
_SMALL_STACK = 16 << 20
# Past this size a stack may not fit on the device, so slicing it is worth trying.
_HUGE_STACK = 1 << 30


def with_whole_stacks(
    eqn: JaxprEqn, scope: Scope, platform: Platform
) -> tuple[list[Unit], JaxprEqn, list[Unit]]:
    """If `eqn` is a scan, move whole the stacks that it cannot slice or fill in host memory.

    Those are the ones that a TPU cannot slice, and the results that a scan around it stacks again.

    Returns the fetches before the loop, the loop, and the stores after it. The loop's body then
    makes round trips through host memory, which `without_round_trips` removes.
    """
    if eqn.primitive.name != equations.SCAN:
        return [], eqn, []
    scan = equations.Loop(eqn)
    body = scan.body
    _, consts, carry, sliced = scan.split(eqn.invars)
    stacked = [var for var in eqn.outvars[len(carry) :] if _jaxprs.in_host_memory(var.aval)]
    whole: list[Atom] = [
        var for var in stacked if tracing.array_type(var).shape in scope.stacked_steps
    ]
    if platform.slices_only_tiles:
        whole += [atom for atom in (*sliced, *stacked) if _must_move_whole(atom.aval)]
    if not whole:
        return [], eqn, []

    def moved(outer: Sequence[Atom], values: Sequence[A], start: int) -> list[A | Var]:
        """`values`, on the device wherever `outer` has a stack to move. Stacks begin at `start`."""
        result: list[A | Var] = list(values)
        for index in range(start, len(outer)):
            if any(outer[index] is stack for stack in whole):
                result[index] = _jaxprs.on_device(values[index])
        return result

    transfers = functools.partial(_jaxprs.transfers, beside=eqn)
    operands = moved(eqn.invars, eqn.invars, len(consts) + len(carry))
    inputs = moved(eqn.invars, body.invars, len(consts) + len(carry))
    results = moved(eqn.outvars, eqn.outvars, len(carry))
    outputs = moved(eqn.outvars, body.outvars, len(carry))
    eqns = [*transfers(inputs, body.invars), *body.eqns, *transfers(body.outvars, outputs)]
    loop = equations.with_subjaxprs(eqn, [tracing.with_eqns(body, eqns, inputs, outputs)])
    fetches = [Unit((fetch,), scope) for fetch in transfers(eqn.invars, operands)]
    stores = [Unit((store,), scope) for store in transfers(results, eqn.outvars)]
    return fetches, loop.replace(operands, results), stores


def has_whole_stacks(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != equations.SCAN:
        return False
    return any(_must_move_whole(atom.aval) for atom in equations.Loop(eqn).stacks)


def _must_move_whole(stack: AbstractValue) -> bool:
    """Whether the TPU compiler would fail to slice `stack` in host memory.

    It moves data between the memories in tiles of 8 by 128 values. It lays a stack out so as to
    waste few of them, and fails if one step of the stack is then only part of a tile.
    """
    if not tracing.is_array(stack) or not _jaxprs.in_host_memory(stack):
        return False
    if not all(isinstance(size, int) for size in stack.shape):
        return False
    step = [n for n in stack.shape[1:] if n != 1]
    size = _jaxprs.nbytes(stack)
    if limits.is_whole_tiles(step):
        return False
    # A row of 32-bit values can be sliced, but never a scalar, or a row of a narrower type.
    is_narrow_row = len(step) == 1 and stack.dtype.itemsize < 4
    if not step or is_narrow_row or size <= _SMALL_STACK:
        return True
    # Unless a step's last axis fills whole tiles, the compiler may lay the stack out with the axis
    # of the steps last, or next to last.
    return step[-1] % limits.TILE_COLUMNS != 0 and size <= _HUGE_STACK


def without_round_trips(block: Block, everywhere: bool = False) -> Block:
    """`block`, without the trips through host memory that start at an input or end at a result.

    Those values are on the device anyway. Any other round trip may be meant to free its memory,
    and is removed only with `everywhere`.
    """
    # For each copy of a value in device memory, that value.
    originals: _jaxprs.Names = {}
    names: _jaxprs.Names = {}
    edges = {*block.invars, *_jaxprs.variables(block.outvars)}

    def follow(move: JaxprEqn) -> None:
        for source, result in zip(move.invars, move.outvars):
            if not _jaxprs.in_host_memory(source.aval):
                originals[result] = source
            elif isinstance(source, Var) and source in originals:
                ends = _jaxprs.variables([originals[source], result])
                if everywhere or not edges.isdisjoint(ends):
                    names[result] = originals[source]

    units = []
    for unit in block.units:
        eqns = []
        for eqn in unit.eqns:
            eqn = _jaxprs.substitute(eqn, names)
            eqns.append(eqn)
            if _jaxprs.is_transfer(eqn):
                follow(eqn)
        units.append(dataclasses.replace(unit, eqns=eqns))
    return Block(block.invars, [_jaxprs.read(atom, names) for atom in block.outvars], units)


def refuse_trips_across_remat(block: Block, loop: JaxprEqn, scope: Scope) -> None:
    """Refuse the round trips that remain because a `remat` stands between the store and the fetch.

    The barrier of the `remat` keeps them in the program, and on several chips they keep the TPU
    compiler busy without end.
    """
    var = _trip_across_remat(block)
    if var is not None:
        raise PlacementError(
            f"A scan of `{scope.function}` ({scope.line_of(loop)}) is differentiated over a "
            f"stack of {tracing.bare(var.aval).str_short()} in host memory. That is not made "
            "of whole 8x128 tiles, and on several chips the TPU compiler would not finish. "
            "Keep that stack in device memory, or use one chip."
        )


def _trip_across_remat(block: Block) -> Var | None:
    """A value that a `remat` reads or writes, if it is a host copy of an input or a result."""
    inputs = set(block.invars)
    results = set(_jaxprs.variables(block.outvars))
    host_copies: set[Var] = set()
    for move in filter(_jaxprs.is_transfer, eqns_of(block.units)):
        for source, copy in zip(move.invars, move.outvars):
            if not isinstance(source, Var):
                continue
            if source in inputs and _jaxprs.in_host_memory(copy.aval):
                host_copies.add(copy)
            elif copy in results and _jaxprs.in_host_memory(source.aval):
                host_copies.add(source)
    for unit in block.units:
        if unit.eqns[0].primitive.name == equations.REMAT:
            for var in (*unit.inputs, *unit.outputs):
                if var in host_copies:
                    return var
    return None
