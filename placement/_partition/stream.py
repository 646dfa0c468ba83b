"""Running a large region on host memory one independent part at a time.

Left alone, the compiler starts all parts at once and holds all their buffers on the device. A
barrier that makes each part's inputs wait for the outputs of the part before prevents that.
"""

import dataclasses
from collections.abc import Sequence

from jax.extend.core import Var

from placement import _jaxprs
from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Atom
from placement._marks.regions import Mark
from placement._partition import units
from placement._partition.groups import Groups
from placement._partition.ir import Kind, Unit

# Work on smaller values, such as a step count or a bias, runs first and ties no parts together.
_LARGE_VALUE = 1 << 20
# A part costs a crossing, so small ones are joined until they hold this much.
_LEAST_PART = 32 << 20


def in_parts(work: list[Unit], results: list[Atom], mark: Mark) -> tuple[list[Unit], list[Atom]]:
    """The units of a region, in parts with barriers between them if that saves device memory."""
    eqns = [eqn for unit in work for eqn in unit.eqns]
    if not any(map(units.is_transfer, eqns)) or any(eqn.effects for eqn in eqns):
        return work, results
    shared, parts = _independent_parts(work, results)
    if len(parts) < 2:
        return work, results
    streamed = list(shared)
    scope = dataclasses.replace(work[0].scope, mark=dataclasses.replace(mark, side="device"))
    wanted = set(_jaxprs.variables(results))
    small = {var for unit in shared for var in units.outputs(unit)}
    delayed: dict[Atom, Atom] = {}
    done: list[Atom] = []
    for number, part in enumerate(parts, 1):
        reads = _jaxprs.free_variables(eqn for unit in part for eqn in unit.eqns)
        # What was small in the shared work need not wait, unless nothing else can.
        reads = [var for var in reads if var not in small] or reads
        names: dict[Atom, Atom] = {}
        if done and reads:
            names = {var: Var(var.aval) for var in (*done, *reads)}
            barrier = compat.barrier_eqn(list(names), list(names.values()), part[0].eqns[0])
            streamed.append(Unit(Kind.DEVICE, [barrier], scope))
            delayed.update((var, names[var]) for var in done)
        note = f"part {number} of {len(parts)}, streamed"
        for unit in part:
            eqns = [_jaxprs.substitute(eqn, names) for eqn in unit.eqns]
            streamed.append(dataclasses.replace(unit, eqns=eqns, notes=(*unit.notes, note)))
        done = [var for unit in part for var in units.outputs(unit) if var in wanted]
    return streamed, [_jaxprs.read(atom, delayed) for atom in results]


def _independent_parts(
    work: Sequence[Unit], results: Sequence[Atom]
) -> tuple[list[Unit], list[list[Unit]]]:
    groups: Groups[Unit] = Groups()
    maker: dict[Atom, Unit] = {}
    shared, large = [], []
    for unit in work:
        before = [maker[var] for var in units.inputs(unit) if var in maker]
        if not before and units.largest_value(unit.eqns) < _LARGE_VALUE:
            shared.append(unit)
            continue
        large.append(unit)
        maker.update((var, unit) for var in units.outputs(unit))
        for other in before:
            groups.join(unit, other)
    wanted = set(_jaxprs.variables(results))
    parts: list[list[Unit]] = []
    size = _LEAST_PART
    for group in groups.split(large):
        if size >= _LEAST_PART:
            parts.append([])
            size = 0
        parts[-1] += group
        edges = _jaxprs.free_variables(eqn for unit in group for eqn in unit.eqns)
        edges += [var for unit in group for var in units.outputs(unit) if var in wanted]
        size += sum(_jaxprs.nbytes(var.aval) for var in edges)
    return shared, parts
