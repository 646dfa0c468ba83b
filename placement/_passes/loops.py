"""Crossing once for a whole loop, or once before it for work that is the same in every step."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jax.extend.core import Literal, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom
from placement._passes.ir import Block, Unit, eqns_of
from placement._targets.target import Target


def optimize(loop: Unit, target: Target, finish: Callable[[Block], Block]) -> list[Unit]:
    """Move a loop to the host whole, or else hoist the host work that does not depend on it.

    The blocks of `loop` read its constants as the outer atoms. In the result they are closed.
    `finish` is applied to each block once the hoisted work has left it.
    """
    view = equations.Loop(loop.eqns[0])
    repeats = view.length not in (0, 1)
    hoisted: list[Unit] = []
    blocks, consts = [], []
    for block, bound in zip(loop.blocks, view.constants()):
        block = Block(block.invars[len(bound) :], block.outvars, block.units)
        if repeats:
            invariant, block = _hoisted(block)
            hoisted += [u.noting(f"hoisted out of a {view.eqn.primitive.name}") for u in invariant]
        arrays = {id(atom.val): atom for atom in bound if _jaxprs.is_array_literal(atom)}
        names = {key: Var(atom.aval) for key, atom in arrays.items()}
        block = finish(reading_operands(block, names))
        local, sources = set(block.invars), {names[key]: atom for key, atom in arrays.items()}
        free = _jaxprs.free_variables(eqns_of(block.units), block.outvars)
        closed_over = [var for var in free if var not in local]
        consts.append([sources.get(var, var) for var in closed_over])
        blocks.append(Block([*closed_over, *block.invars], block.outvars, block.units))
    if repeats and any(u.host for u in _leaves(blocks)) and (whole := _on_host_whole(loop, target)):
        return [whole]
    return [*hoisted, Unit((view.with_constants(consts),), loop.scope, blocks=blocks)]


def reading_operands(block: Block, operands: dict[int, Var]) -> Block:
    """`block` with its device work reading variables in place of the literals with these ids.

    Host work holds its constants. On the device, each block's own copy would be compiled in.
    """

    def read(atoms: Sequence[Atom]) -> list[Atom]:
        return [operands.get(id(a.val), a) if isinstance(a, Literal) else a for a in atoms]

    def reading(unit: Unit) -> Unit:
        return dataclasses.replace(unit, eqns=[eqn.replace(read(eqn.invars)) for eqn in unit.eqns])

    if not operands:
        return block
    units = [unit if unit.host else reading(unit) for unit in block.units]
    return Block(block.invars, read(block.outvars), units)


def _hoisted(block: Block) -> tuple[list[Unit], Block]:
    """The traced host work that is the same in every step, with what it needs, and the rest."""
    changing, invariant = set(block.invars), []
    for unit in block.units:
        stays = any(eqn.effects for eqn in unit.eqns) or unit.is_python or unit.blocks
        if stays or not changing.isdisjoint(unit.inputs):
            changing.update(unit.outputs)
        else:
            invariant.append(unit)
    traced = set(eqns_of(unit for unit in invariant if unit.is_traced))
    needed = set(_jaxprs.live(eqns_of(invariant), (), traced.__contains__))
    rest = [unit for unit in block.units if unit.eqns[0] not in needed]
    return [unit for unit in invariant if unit.eqns[0] in needed], block.with_units(rest)


def _leaves(blocks: Sequence[Block]) -> Iterator[Unit]:
    """The units in `blocks`, and in the control flow there that can move to the host whole."""
    for unit in (unit for block in blocks for unit in block.units):
        can_move = unit.eqns[0].primitive.name in (equations.COND, equations.SCAN, equations.REMAT)
        yield from _leaves(unit.blocks) if unit.blocks and can_move else [unit]


def _on_host_whole(loop: Unit, target: Target) -> Unit | None:
    eqn, leaves = loop.eqns[0], list(_leaves(loop.blocks))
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
    fixed = {host.route: host for host in reversed(work) if host.route}
    found = None if "callback" in fixed else target.obstacle(loop.eqns, loop.scope.devices > 1)
    if "compute_on" in fixed and ("callback" in fixed or found):
        return None
    names = tuple(dict.fromkeys(name for host in work for name in host.names))
    background = any(host.background for host in work)
    first = next(iter(fixed.values()), work[0])
    whole = dataclasses.replace(first, names=names, background=background)
    if found:
        whole = dataclasses.replace(whole, route="callback", obstacle=found[0], reason=found[1])
    note = f"the whole {eqn.primitive.name} runs on the host"
    return Unit(loop.eqns, loop.scope, whole, notes=(note,))
