"""Crossing once for a whole loop, or once before it for work that is the same in every step."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jax.extend.core import Literal, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom
from placement._passes.ir import Block, HostWork, Unit, eqns_of
from placement._targets.target import Target

# The control flow that can move to the host along with the loop around it.
_MOVES_WHOLE = (equations.COND, equations.SCAN, equations.REMAT)


def optimize(loop: Unit, target: Target, finish: Callable[[Block], Block]) -> list[Unit]:
    """Move a loop to the host whole, or else hoist the host work that does not depend on it.

    The blocks of `loop` read its constants as the outer atoms. In the result they are closed.
    `finish` is applied to each block once the hoisted work has left it.
    """
    view = equations.Loop(loop.eqns[0])
    repeats = view.length not in (0, 1)
    hoisted: list[Unit] = []
    blocks: list[Block] = []
    consts: list[list[Atom]] = []
    for block, bound in zip(loop.blocks, view.constants()):
        block = Block(block.invars[len(bound) :], block.outvars, block.units)
        if repeats:
            invariant, block = _hoisted(block)
            hoisted += [u.noting(f"hoisted out of a {view.eqn.primitive.name}") for u in invariant]
        block, operands = _closed(block, bound, finish)
        blocks.append(block)
        consts.append(operands)
    if repeats and any(unit.host for unit in _leaves(blocks)):
        whole = _on_host_whole(loop, target)
        if whole is not None:
            return [whole]
    return [*hoisted, Unit((view.with_constants(consts),), loop.scope, blocks=blocks)]


def _closed(
    block: Block, bound: Sequence[Atom], finish: Callable[[Block], Block]
) -> tuple[Block, list[Atom]]:
    """Finish `block`, and give it a first input for each outer value that it reads.

    Returns the new block, and the operands that the loop must pass for those inputs.
    """
    arrays = {id(atom.val): atom for atom in bound if _jaxprs.is_array_literal(atom)}
    names = {key: Var(atom.aval) for key, atom in arrays.items()}
    sources = {names[key]: atom for key, atom in arrays.items()}
    block = finish(reading_operands(block, names))
    local = set(block.invars)
    free = _jaxprs.free_variables(eqns_of(block.units), block.outvars)
    closed_over = [var for var in free if var not in local]
    operands = [sources.get(var, var) for var in closed_over]
    return Block([*closed_over, *block.invars], block.outvars, block.units), operands


def reading_operands(block: Block, operands: dict[int, Var]) -> Block:
    """`block` with its device work reading variables in place of the literals with these ids.

    Host work keeps its literals. If device work did too, the compiler would build a separate copy
    of the array into the program for each block that reads it.
    """
    if not operands:
        return block

    def read(atom: Atom) -> Atom:
        if isinstance(atom, Literal):
            return operands.get(id(atom.val), atom)
        return atom

    def reading(unit: Unit) -> Unit:
        if unit.host:
            return unit
        eqns = [eqn.replace(list(map(read, eqn.invars))) for eqn in unit.eqns]
        return dataclasses.replace(unit, eqns=eqns)

    units = [reading(unit) for unit in block.units]
    return Block(block.invars, [read(atom) for atom in block.outvars], units)


def _hoisted(block: Block) -> tuple[list[Unit], Block]:
    """The traced host work that is the same in every step, with what it needs, and the rest."""
    changing = set(block.invars)
    invariant: list[Unit] = []
    for unit in block.units:
        stays = any(eqn.effects for eqn in unit.eqns) or unit.is_python or unit.blocks
        if stays or not changing.isdisjoint(unit.inputs):
            changing.update(unit.outputs)
        else:
            invariant.append(unit)
    traced = set(eqns_of(unit for unit in invariant if unit.is_traced))
    needed = set(_jaxprs.live(eqns_of(invariant), (), traced.__contains__))
    rest = [unit for unit in block.units if unit.eqns[0] not in needed]
    hoisted = [unit for unit in invariant if unit.eqns[0] in needed]
    return hoisted, block.with_units(rest)


def _leaves(blocks: Sequence[Block]) -> Iterator[Unit]:
    """The units in `blocks`, and in the control flow there that can move to the host whole."""
    for block in blocks:
        for unit in block.units:
            if unit.blocks and unit.eqns[0].primitive.name in _MOVES_WHOLE:
                yield from _leaves(unit.blocks)
            else:
                yield unit


def _on_host_whole(loop: Unit, target: Target) -> Unit | None:
    """`loop` as one unit of host work, if it holds only traced host work and glue."""
    eqn = loop.eqns[0]
    leaves = list(_leaves(loop.blocks))
    work = [unit.host for unit in leaves if unit.host]
    if any(host.is_python for host in work) or eqn.effects:
        return None
    if loop.scope.mark is not None and not loop.scope.on_host:
        return None
    scale = max(unit.largest_value for unit in leaves if unit.host)
    if not all(unit.host or unit.is_glue(scale) for unit in leaves):
        return None
    if any(_jaxprs.in_host_memory(var.aval) for var in loop.inputs):
        return None
    whole = _as_one(work, loop, target)
    if whole is None:
        return None
    note = f"the whole {eqn.primitive.name} runs on the host"
    return Unit(loop.eqns, loop.scope, whole, notes=(note,))


def _as_one(work: Sequence[HostWork], loop: Unit, target: Target) -> HostWork | None:
    """The host `work` of `loop` merged into one, or `None` if no one route suits all of it."""
    # For each route that some of the work must take, the first work that must take it.
    fixed = {host.route: host for host in reversed(work) if host.route}
    found = None
    if "callback" not in fixed:
        found = target.obstacle(loop.eqns, loop.scope.devices > 1)
    if "compute_on" in fixed and ("callback" in fixed or found):
        return None
    names = tuple(dict.fromkeys(name for host in work for name in host.names))
    background = any(host.background for host in work)
    first = next(iter(fixed.values()), work[0])
    whole = dataclasses.replace(first, names=names, background=background)
    if found:
        culprit, reason = found
        return dataclasses.replace(whole, route="callback", obstacle=culprit, reason=reason)
    return whole
