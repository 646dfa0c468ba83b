"""Moving whole the stacks in host memory that a scan on a TPU cannot slice."""

import dataclasses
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

# Up to the first size, moving a stack whole costs nothing that matters. Past the second it may not
# fit on the device, so slicing it is worth trying.
_SMALL_STACK, _HUGE_STACK = 16 << 20, 1 << 30


def with_whole_stacks(
    eqn: JaxprEqn, scope: Scope, platform: Platform
) -> tuple[list[Unit], JaxprEqn, list[Unit]]:
    """If `eqn` is a scan for a TPU, move whole the stacks that it cannot slice in host memory.

    Returns the fetches before the loop, the loop, and the stores after it. The loop's body then
    makes round trips through host memory, which `without_round_trips` removes.
    """
    if not platform.slices_only_tiles or not has_whole_stacks(eqn):
        return [], eqn, []
    scan = equations.Loop(eqn)
    body, (_, consts, carry, _) = scan.body, scan.split(eqn.invars)

    def moved(outer: Sequence[Atom], values: Sequence[A], start: int) -> list[A | Var]:
        chosen = [i >= start and _must_move_whole(atom.aval) for i, atom in enumerate(outer)]
        return [_jaxprs.on_device(x) if c else x for x, c in zip(values, chosen)]

    def transfers(sources: Sequence[Atom], results: Sequence[Atom]) -> list[JaxprEqn]:
        pairs = [(a, b) for a, b in zip(sources, results) if a is not b and isinstance(b, Var)]
        return [equations.transfer(a, b, eqn) for a, b in pairs]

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
    _, _, carry, stacks = equations.Loop(eqn).split(eqn.invars)
    return any(_must_move_whole(atom.aval) for atom in (*stacks, *eqn.outvars[len(carry) :]))


def _must_move_whole(stack: AbstractValue) -> bool:
    """Whether the TPU compiler would fail to slice `stack` in host memory.

    It moves data between the memories in tiles of 8 by 128 values. It lays a stack out so as to
    waste few of them, and fails if one step of the stack is then only part of a tile.
    """
    if not tracing.is_array(stack) or not _jaxprs.in_host_memory(stack):
        return False
    if not all(isinstance(size, int) for size in stack.shape):
        return False
    step, size = [n for n in stack.shape[1:] if n != 1], _jaxprs.nbytes(stack)
    if limits.is_whole_tiles(step):
        return False
    # A row of 32-bit values can be sliced, but never a scalar, or a row of a narrower type.
    if len(step) < (1 if stack.dtype.itemsize >= 4 else 2) or size <= _SMALL_STACK:
        return True
    # Here the compiler may make the steps the last axis, or the one before it.
    return bool(step[-1] % limits.TILE_COLUMNS) and size <= _HUGE_STACK


def without_round_trips(block: Block) -> Block:
    """`block`, without the trips through host memory that start at an input or end at a result.

    Those values are on the device anyway. Any other round trip may be meant to free its memory.
    """
    originals: _jaxprs.Names = {}
    names: _jaxprs.Names = {}
    edges = {*block.invars, *_jaxprs.variables(block.outvars)}
    units = []
    for unit in block.units:
        eqns = []
        for eqn in unit.eqns:
            eqns.append(eqn := _jaxprs.substitute(eqn, names))
            for source, result in zip(eqn.invars, eqn.outvars) if _jaxprs.is_transfer(eqn) else ():
                if not _jaxprs.in_host_memory(source.aval):
                    originals[result] = source
                elif isinstance(source, Var) and source in originals:
                    ends = _jaxprs.variables([originals[source], result])
                    if not edges.isdisjoint(ends):
                        names[result] = originals[source]
        units.append(dataclasses.replace(unit, eqns=eqns))
    return Block(block.invars, [_jaxprs.read(atom, names) for atom in block.outvars], units)


def refuse_trips_across_remat(block: Block, loop: JaxprEqn, scope: Scope) -> None:
    """Refuse the round trips that are left because the barrier of a `remat` stands between.

    On several chips they keep the TPU compiler busy without end.
    """
    inputs, results = set(block.invars), set(_jaxprs.variables(block.outvars))
    pair: set[Var] = set()
    for move in filter(_jaxprs.is_transfer, eqns_of(block.units)):
        for source, copy in zip(move.invars, move.outvars):
            if isinstance(source, Var) and source in inputs and _jaxprs.in_host_memory(copy.aval):
                pair.add(copy)
            elif (
                isinstance(source, Var) and copy in results and _jaxprs.in_host_memory(source.aval)
            ):
                pair.add(source)
    for unit in (unit for unit in block.units if unit.eqns[0].primitive.name == equations.REMAT):
        for var in (var for var in (*unit.inputs, *unit.outputs) if var in pair):
            raise PlacementError(
                f"A scan of `{scope.function}` ({scope.line_of(loop)}) is differentiated over a "
                f"stack of {tracing.bare(var.aval).str_short()} in host memory. That is not made "
                "of whole 8x128 tiles, and on several chips the TPU compiler would not finish. "
                "Keep that stack in device memory, or use one chip."
            )
