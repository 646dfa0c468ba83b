"""Running a large region on host memory one *part* at a time.

Left alone, the compiler starts on all leaves of an optimizer's update at once, and holds all their
buffers on the device. So the region is split into its independent parts, which `chain` then orders.

A reduction, such as a global norm, would tie all leaves together. So the region is first cut into
*phases*, each of which ends with reductions whose results the next one needs. A large value that
passes from one phase to another waits in host memory.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations, tracing
from placement._compat.tracing import Atom, Jaxpr
from placement._passes import schedule
from placement._passes.ir import Block, DisjointSets, Part, Scope, Unit, eqns_of, inputs_of
from placement._passes.streaming import limits
from placement._primitives.contents import contents
from placement._targets.target import Target


def without_branches(eqn: JaxprEqn, scope: Scope) -> Jaxpr | None:
    """For a `cond` that would keep its region from streaming, a jaxpr that selects in its place.

    That computes every branch, so it is done only if all are cheap and have no effect.
    """
    if eqn.primitive.name != equations.COND or equations.depends_on_platform(eqn):
        return None
    is_big = _jaxprs.total_bytes([*eqn.invars, *eqn.outvars]) >= 2 * limits.LEAST_PART
    if not scope.on_host_memory or not (is_big or (scope.on_host and scope.devices > 1)):
        return None
    unmarked = Unit((eqn,), dataclasses.replace(scope, mark=None))
    if not unmarked.is_glue(unmarked.largest_value) or contents(_jaxprs.only(eqn)).marks:
        return None

    def selecting(index: jax.Array, *args: jax.Array) -> list[jax.Array]:
        results = [tracing.evaluate(branch, *args) for branch in equations.subjaxprs(eqn)]
        return [jax.lax.select_n(index, *choices) for choices in zip(*results)]

    with eqn.ctx.manager:
        return tracing.trace(selecting, [atom.aval for atom in eqn.invars])


def in_parts(region: Block, target: Target) -> Sequence[Unit]:
    """The units of a region, sorted into phases and parts if it is worth streaming."""
    eqns = eqns_of(region.units)
    if not any(map(_jaxprs.is_transfer, eqns)) or region.units[0].scope.stacks_on_host:
        return region.units
    edges = [*_jaxprs.free_variables(eqns), *region.outvars]
    is_big = _jaxprs.total_bytes(edges) >= 2 * limits.LEAST_PART
    if any(eqn.effects for eqn in eqns):
        note = "not streamed: it has an effect"
        return [unit.noting(note) for unit in region.units] if is_big else region.units
    live = set(_jaxprs.live(eqns, region.outvars, lambda _: False))
    region = region.with_units([unit for unit in region.units if not live.isdisjoint(unit.eqns)])
    largest = max((unit.largest_value for unit in region.units), default=0)
    large = min(limits.LARGE_VALUE, largest)
    leaving = _leaving_the_host(region, large, target)
    stays_on_host = all(u.host for u in region.units) and not any(
        _on_device(x, large) for x in edges
    )
    if not leaving and (stays_on_host or not is_big):
        return region.units

    units: list[Unit] = []
    wanted, count = set(_jaxprs.variables(region.outvars)), 0
    phases = _handed_over(_phases(region, large, leaving), large)
    for phase, (small, work) in enumerate(phases):
        parts = _independent_parts(work, wanted)
        units += [dataclasses.replace(unit, part=None) for unit in small]
        for number, part in enumerate(parts):
            place = Part(region, phase, number)
            units += [dataclasses.replace(unit, part=place) for unit in part]
        count = max(count, len(parts))
    if (
        count < 2
        and sum(_jaxprs.nbytes(atom.aval) >= limits.LEAST_PART for atom in region.outvars) > 3
    ):
        return [unit.noting("not streamed: its results depend on each other") for unit in units]
    return units


def _is_reduction(unit: Unit, large: int) -> bool:
    return unit.eqns[0].primitive.name in equations.REDUCTIONS and unit.largest_value >= large


def _leaving_the_host(region: Block, large: int, target: Target) -> set[Unit]:
    """The host work that must go to the device, for the rest to stay sharded and on `compute_on`.

    That is the reductions, which need a collective, and the small work between them. If any other
    work rules out `compute_on`, it is nothing.
    """
    host = [unit for unit in region.units if unit.is_traced]
    if not host or (mark := host[0].scope.mark) is None or mark.via == "callback":
        return set()
    if host[0].scope.devices == 1 or any(unit.host.names for unit in host if unit.host):
        return set()
    if not target.obstacle(eqns_of(host), sharded=True):
        return set()
    leaving = {unit for unit in host if unit.largest_value < large or _is_reduction(unit, large)}
    staying = eqns_of(unit for unit in host if unit not in leaving)
    if target.obstacle(staying, sharded=True) or any(map(target.needs_host, eqns_of(leaving))):
        return set()
    # What only leads from device memory to a reduction has no need to cross.
    on_host: set[Unit] = set()
    for unit in host:
        reads_host = any(_jaxprs.in_host_memory(var.aval) for var in unit.inputs)
        if unit not in leaving and (
            reads_host or not on_host.isdisjoint(region.dependencies[unit])
        ):
            on_host.add(unit)
    rest = (unit for unit in region.units if unit not in leaving)
    needed = set(_jaxprs.live(eqns_of(rest), region.outvars, set(eqns_of(on_host)).__contains__))
    return leaving | {unit for unit in host if unit.eqns[0] not in needed}


# For each phase, the small work that runs first, and the large work.
Phases = list[tuple[list[Unit], list[Unit]]]


def _phases(region: Block, large: int, leaving: set[Unit]) -> Phases:
    """Small work and reductions run as early as they can, and all else as late as it can."""
    before = region.dependencies
    is_large = {unit: unit.largest_value >= large for unit in region.units}
    phase: dict[Unit, int] = {}
    for unit in region.units:
        # Small work starts a phase, so it follows the phase of any large work that it reads.
        phase[unit] = max(
            (
                phase[other]
                + (is_large[other] and (not is_large[unit] or _is_reduction(other, large)))
                for other in before[unit]
            ),
            default=0,
        )
    last = max(phase.values(), default=0)
    latest = dict.fromkeys(region.units, last)
    for unit in reversed(region.units):
        if is_large[unit] and not _is_reduction(unit, large):
            phase[unit] = latest[unit]
        for other in before[unit]:
            latest[other] = min(latest[other], phase[unit] - (not is_large[unit]))
    phases: Phases = [([], []) for _ in range(last + 1)]
    for unit in region.units:
        placed = unit
        if unit in leaving:
            placed = dataclasses.replace(unit, host=None)
            if unit.eqns[0].primitive.name in equations.REDUCTIONS:
                placed = placed.noting(f"{unit.eqns[0].primitive.name} over shards runs here")
        phases[phase[unit]][is_large[unit]].append(placed)
    return phases


def _handed_over(phases: Phases, large: int) -> Phases:
    """Keep large values off the device between their phase and a later one that reads them."""
    made = {
        var: (n, unit)
        for n, (_, work) in enumerate(phases)
        for unit in work
        for var in unit.outputs
    }
    stored = {
        eqn.invars[0]: eqn.outvars[0]
        for eqn in eqns_of(unit for _, work in phases for unit in work)
        if _jaxprs.is_transfer(eqn)
        and type(eqn.invars[0]) is Var
        and not _on_device(eqn.outvars[0])
    }
    out: Phases = [(small, []) for small, _ in phases]
    first_stored = {var: made[copy][0] for var, copy in stored.items()}

    def bring(var: Var, reader: Unit, phase: int) -> Var:
        source, maker = made[var]
        eqn, (copy,) = maker.eqns[0], _jaxprs.fresh([var])
        is_free = _jaxprs.is_transfer(eqn) or _jaxprs.total_bytes(eqn.invars) < large
        if is_free and len(maker.outputs) == 1 and not maker.blocks:
            again = eqn.replace(outvars=[copy])
        else:
            if first_stored.get(var, len(phases)) > source:
                stored[var], first_stored[var] = _jaxprs.on_host(var), source
                store = equations.transfer(var, stored[var], eqn)
                out[source][1].append(Unit((store,), maker.scope, maker.host))
            again = equations.transfer(stored[var], copy, eqn)
        out[phase][1].append(Unit((again,), reader.scope, reader.host))
        return copy

    for phase, (_, work) in enumerate(phases):
        names: _jaxprs.Names = {}
        for unit in work:
            for var in unit.inputs:
                waits = var in made and made[var][0] < phase and _on_device(var, large)
                if waits and var not in names:
                    names[var] = bring(var, unit, phase)
            out[phase][1].append(unit.renamed(names))
    return out


def _on_device(atom: Atom, least: int = 0) -> bool:
    return _jaxprs.nbytes(atom.aval) >= least and not _jaxprs.in_host_memory(atom.aval)


def _independent_parts(work: Sequence[Unit], wanted: set[Var]) -> list[list[Unit]]:
    groups: DisjointSets[Unit] = DisjointSets()
    for unit, before in Block((), (), work).dependencies.items():
        for other in before:
            groups.join(unit, other)
    parts: list[list[Unit]] = []
    size = limits.LEAST_PART
    for group in groups.split(work):
        edges = [
            *inputs_of(group),
            *(var for unit in group for var in unit.outputs if var in wanted),
        ]
        if (
            size >= limits.LEAST_PART
            or max(unit.largest_value for unit in group) >= limits.HUGE_VALUE
        ):
            parts.append([])
            size = 0
        parts[-1] += group
        size += _jaxprs.total_bytes(edges)
    # Within a part, the work of each side stands together as far as it can.
    return [_by_side(part) for part in parts]


def _by_side(part: list[Unit]) -> list[Unit]:
    before = Block((), (), part).dependencies
    turn = schedule.earliest_turns(part, before, lambda unit: unit.host is not None)
    return sorted(part, key=turn.__getitem__)
