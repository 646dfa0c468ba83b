"""Preparing the body of a scan for `pipeline`, so that it shows each use of a step."""

import dataclasses
from collections.abc import Sequence

from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom
from placement._passes import assemble
from placement._passes.ir import Block, Scope, Unit, eqns_of, inputs_of
from placement._passes.streaming import layers, pieces, stacks


def prepared(body: Block, scan: JaxprEqn) -> Block:
    body = assemble.without_dead_work(stacks.without_round_trips(_opened(body)))
    body = _with_stacked_stores_apart(body, scan)
    body = _with_writes_that_reach_stacks(body, scan)
    _, _, carry, steps = equations.Loop(scan).split(body.invars)
    ends = {*steps, *_jaxprs.variables(body.outvars[len(carry) :])}
    return _with_copies_outside_branches(body, ends)


def _with_copies_outside_branches(block: Block, steps: set[Var]) -> Block:
    """`block`, with each `cond` taking and returning those `steps` in device memory.

    The compiler sends a step that enters a branch through the device anyway, and fails on one that
    leaves it.
    """
    steps = {var for var in steps if _jaxprs.in_host_memory(var.aval)}
    units: list[Unit] = []
    for unit in block.units:
        eqn = unit.eqns[0]
        ends = [var for var in (*unit.inputs, *unit.outputs) if var in steps]
        if eqn.primitive.name != equations.COND or not unit.blocks or not ends:
            units.append(unit)
            continue
        copies: _jaxprs.Names = {var: _jaxprs.on_device(var) for var in ends}
        operands = [_jaxprs.read(atom, copies) for atom in eqn.invars]
        results = _jaxprs.variables(_jaxprs.read(var, copies) for var in eqn.outvars)
        cond = eqn.replace(operands, results)
        branches = [_on_device(branch, cond, unit.scope) for branch in unit.blocks]
        units += _moves(eqn.invars, operands, eqn, unit.scope)
        units.append(dataclasses.replace(unit, eqns=(cond,), blocks=branches))
        units += _moves(results, eqn.outvars, eqn, unit.scope)
    return block.with_units(units)


def _on_device(branch: Block, cond: JaxprEqn, scope: Scope) -> Block:
    """`branch`, with its inputs and results in the memories in which `cond` now has them."""

    def like(atom: Atom, outer: Atom) -> Atom:
        if _jaxprs.in_host_memory(atom.aval) and not _jaxprs.in_host_memory(outer.aval):
            return _jaxprs.on_device(atom)
        return atom

    branch = _opened(branch)
    invars = _jaxprs.variables(map(like, branch.invars, cond.invars[1:]))
    outvars = list(map(like, branch.outvars, cond.outvars))
    stores = _moves(invars, branch.invars, cond, scope)
    fetches = _moves(branch.outvars, outvars, cond, scope)
    moved = {*(unit.outputs[0] for unit in stores), *inputs_of(fetches)}
    inner = _with_copies_outside_branches(branch, moved)
    return stacks.without_round_trips(Block(invars, outvars, [*stores, *inner.units, *fetches]))


def _moves(
    sources: Sequence[Atom], results: Sequence[Atom], beside: JaxprEqn, scope: Scope
) -> list[Unit]:
    return [Unit((eqn,), scope) for eqn in _jaxprs.transfers(sources, results, beside)]


def _opened(block: Block) -> Block:
    """`block` with each `remat` that uses host memory replaced by its barrier and its work.

    The steps of stacks bypass that barrier. It is there so that the compiler does not keep a value
    from the forward pass, and a forward pass has another loop.
    """
    steps = {var for var in block.invars if _jaxprs.in_host_memory(var.aval)}
    units: list[Unit] = []

    def inline(inner: Block, names: _jaxprs.Names) -> list[Atom]:
        for unit in inner.units:
            unit = unit.renamed(names)
            eqn = unit.eqns[0]
            atoms = (*eqn.invars, *eqn.outvars)
            is_remat = eqn.primitive.name == equations.REMAT and unit.blocks
            if not is_remat or not any(_jaxprs.in_host_memory(atom.aval) for atom in atoms):
                units.append(unit)
                continue
            held = [var for var in equations.behind_barrier(eqn) if var not in steps]
            released = _jaxprs.fresh(held)
            if held:
                units.append(Unit((equations.barrier(held, released, eqn),), unit.scope))
            operands = _jaxprs.substitute(eqn, dict(zip(held, released))).invars
            (body,) = unit.blocks
            names.update(zip(eqn.outvars, inline(body, dict(zip(body.invars, operands)))))
        return [_jaxprs.read(atom, names) for atom in inner.outvars]

    outvars = inline(block, {})
    return Block(block.invars, outvars, units)


def _with_stacked_stores_apart(body: Block, scan: JaxprEqn) -> Block:
    """`body`, with the device storing what host work stacks, which passes through it anyway."""
    carried = len(equations.Loop(scan).split(scan.invars)[2])
    stacked = set(_jaxprs.variables(body.outvars[carried:]))
    stacked.difference_update(*(_jaxprs.variables(eqn.invars) for eqn in eqns_of(body.units)))
    return body.with_units(layers.with_stores_apart(body.units, stacked.__contains__))


def versions_of(step: Var, body: Block) -> list[Var]:
    """`step`, and all that writes in place make of it."""
    versions = [step]
    for unit in body.units:
        eqn = unit.eqns[0]
        if eqn.primitive is pieces.update_p and eqn.invars[0] in versions:
            versions += eqn.outvars
    return versions


def _with_writes_that_reach_stacks(body: Block, scan: JaxprEqn) -> Block:
    """`body`, with no write in place to a step that cannot become a write to its stack.

    The compiler fails on those. A write can become one if the step is updated again and again, in
    the body itself, and only its last version is returned, as a step of a result.
    """
    _, _, carry, steps = equations.Loop(scan).split(body.invars)
    returned = _jaxprs.variables(body.outvars)
    stacked = _jaxprs.variables(body.outvars[len(carry) :])
    of_steps: set[Var] = set()
    stuck: set[Var] = set()
    for step in filter(lambda var: _jaxprs.in_host_memory(var.aval), steps):
        versions = versions_of(step, body)
        of_steps.update(versions)
        writes = [eqn for eqn in eqns_of(body.units) if not set(versions).isdisjoint(eqn.outvars)]
        is_chain = [eqn.invars[0] for eqn in writes] == versions[:-1]
        returns_only_last = [var for var in returned if var in versions] == versions[-1:]
        if not (is_chain and returns_only_last and versions[-1] in stacked):
            stuck.update(versions)
    units: list[Unit] = []
    for unit in body.units:
        may_write_inside = unit.blocks and not of_steps.isdisjoint(unit.inputs)
        if may_write_inside or not stuck.isdisjoint(unit.inputs):
            units += writing_whole(unit)
        else:
            units.append(unit)
    return body.with_units(units)


def writing_whole(unit: Unit) -> list[Unit]:
    """`unit`, with each write in place at any depth as a fetch, an update and a store."""
    eqn = unit.eqns[0]
    if eqn.primitive is pieces.update_p:
        array, *operands = eqn.invars
        original = pieces.update_of(eqn).eqn
        old, new = _jaxprs.fresh([original.invars[0], *original.outvars])
        fetch = equations.transfer(array, old, eqn)
        store = equations.transfer(new, eqn.outvars[0], eqn)
        note = f"{original.primitive.name} takes a whole step of its stack"
        steps = fetch, original.replace([old, *operands], [new]), store
        return [Unit((step,), unit.scope, notes=(note,)) for step in steps]
    blocks = []
    for block in unit.blocks:
        blocks.append(block.with_units([new for old in block.units for new in writing_whole(old)]))
    return [dataclasses.replace(unit, blocks=blocks)]
