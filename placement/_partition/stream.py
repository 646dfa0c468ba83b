"""Running a large region on host memory one independent part at a time.

Left alone, the compiler starts all parts at once and holds all their buffers on the device. A
barrier that makes each part's inputs wait for the outputs of the part before prevents that.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

from jax.extend.core import Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.jaxprs import Atom
from placement._partition import units
from placement._partition.groups import Groups
from placement._partition.ir import Block, Kind, Unit

# Work on smaller values, such as a step count or a bias, runs first and ties no parts together.
_LARGE_VALUE = 1 << 20
# A part costs a crossing, so small ones are joined until they hold this much.
_LEAST_PART = 32 << 20


def in_parts(work: list[Unit], results: Sequence[Atom]) -> list[Unit]:
    """The units of a region, sorted into numbered parts if it is worth streaming."""
    eqns = [eqn for unit in work for eqn in unit.eqns]
    if not any(map(units.is_transfer, eqns)) or any(eqn.effects for eqn in eqns):
        return work
    shared, parts = _independent_parts(work, results)
    if len(parts) < 2:
        return work
    region = object()
    numbered = ((n, unit) for n, part in enumerate(parts) for unit in part)
    return [*shared, *(dataclasses.replace(unit, part=(region, n)) for n, unit in numbered)]


def chained(block: Block) -> Block:
    """`block` with barriers between the parts of its streamed regions."""
    work, results = list(block.steps), block.outvars
    for region in dict.fromkeys(unit.part[0] for unit in work if unit.part):
        places = [i for i, unit in enumerate(work) if unit.part and unit.part[0] is region]
        before, after = work[: places[0]], work[places[-1] + 1 :]
        runs = itertools.groupby(work[places[0] : places[-1] + 1], lambda unit: unit.part)
        parts = [list(run) for _, run in runs]
        if len(parts) < 2:
            continue  # The other parts were hoisted out of a loop, or stayed in it.
        before = _take_producers(parts, before, after, results)
        after = _take_consumers(parts, after)
        # A backward pass yields the last layer's gradient first, and that one can then be freed.
        made = {var: i for i, unit in enumerate(before) for var in units.outputs(unit)}
        parts.sort(key=lambda part: max((made.get(v, -1) for v in _arrays(part)), default=-1))
        chain, delayed = _with_barriers(parts, {*_reads(after), *_jaxprs.variables(results)})
        work = [*before, *chain, *(_renamed(unit, delayed) for unit in after)]
        results = [_jaxprs.read(atom, delayed) for atom in results]
    return Block(block.invars, results, work)


def _reads(work: Sequence[Unit]) -> list[Atom]:
    return _jaxprs.free_variables(eqn for unit in work for eqn in unit.eqns)


def _arrays(part: Sequence[Unit]) -> list[Atom]:
    """What a part reads, less the scalars, such as a step count, that all parts share."""
    return [var for var in _reads(part) if var.aval.shape]


def _renamed(unit: Unit, names: dict[Atom, Atom]) -> Unit:
    return dataclasses.replace(unit, eqns=[_jaxprs.substitute(eqn, names) for eqn in unit.eqns])


def _is_cheap(unit: Unit) -> bool:
    size = units.largest_value(unit.eqns)
    return unit.kind is Kind.DEVICE and size >= _LARGE_VALUE and units.is_glue(unit, size)


def _grows(unit: Unit) -> bool:
    """Whether delaying an unmarked operation frees memory, as for a weight's gradient."""
    eqn = unit.eqns[0]
    if unit.kind is not Kind.DEVICE or unit.scope.mark or _jaxprs.subjaxprs(eqn) or eqn.effects:
        return False
    ins, outs = (sum(_jaxprs.nbytes(a.aval) for a in atoms) for atoms in (eqn.invars, eqn.outvars))
    return outs >= max(ins, _LARGE_VALUE)


def _take_producers(
    parts: list[list[Unit]], before: list[Unit], after: list[Unit], results: Sequence[Atom]
) -> list[Unit]:
    """Move into each part the work that only it reads. Returns the rest of `before`."""
    readers: dict[Atom, set[int | None]] = collections.defaultdict(set)
    for var in (*_reads(after), *_jaxprs.variables(results)):
        readers[var].add(None)
    for number, part in enumerate(parts):
        for var in _reads(part):
            readers[var].add(number)
    rest = []
    for unit in reversed(before):
        owners = {owner for var in units.outputs(unit) for owner in readers.get(var, ())}
        owner = owners.pop() if len(owners) == 1 and (_is_cheap(unit) or _grows(unit)) else None
        if owner is None:
            rest.append(unit)
        else:
            parts[owner].insert(0, unit)
        for var in units.inputs(unit):
            readers[var].add(owner)
    return rest[::-1]


def _take_consumers(parts: list[list[Unit]], after: list[Unit]) -> list[Unit]:
    """Move into each part the cheap work that waits only for it, such as applying an update."""
    maker: dict[Atom, int | None] = {
        var: number for number, part in enumerate(parts) for u in part for var in units.outputs(u)
    }
    rest = []
    for unit in after:
        owners = {maker[var] for var in units.inputs(unit) if var in maker}
        owner = owners.pop() if len(owners) == 1 and _is_cheap(unit) else None
        (rest if owner is None else parts[owner]).append(unit)
        maker.update(dict.fromkeys(units.outputs(unit), owner))
    return rest


def _with_barriers(
    parts: Sequence[list[Unit]], wanted: set[Atom]
) -> tuple[list[Unit], dict[Atom, Atom]]:
    """The parts in a chain, and the new names of those results that passed a barrier."""
    chain: list[Unit] = []
    delayed: dict[Atom, Atom] = {}
    done: list[Atom] = []
    for part in parts:
        reads = _arrays(part) or _reads(part)
        names: dict[Atom, Atom] = {}
        if done and reads:
            names = {var: Var(var.aval) for var in (*done, *reads)}
            barrier = equations.barrier_eqn(list(names), list(names.values()), part[0].eqns[0])
            chain.append(
                Unit(Kind.DEVICE, [barrier], dataclasses.replace(part[0].scope, mark=None))
            )
            delayed.update((var, names[var]) for var in done)
        for unit in part:
            chain.append(_renamed(unit, names))
            chain[-1].notes += (f"streamed in {len(parts)} parts",)
        done = [var for unit in part for var in units.outputs(unit) if var in wanted]
    return chain, delayed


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
