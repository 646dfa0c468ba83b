"""Running a large region on host memory one *part* at a time.

Left alone, the compiler starts on all leaves of an optimizer's update at once, and holds all their
buffers on the device. So the region is split into its independent parts, which `chain` then orders.

A reduction, such as a global norm, would tie all leaves together. So the region is first cut into
*phases*, each of which ends with reductions whose results the next one needs. A large value that
passes from one phase to another waits in host memory, if it is shaped like the state that is stored
there. Activations are not, and the code of a model is not streamed at all.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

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


@dataclasses.dataclass
class _Phase:
    """The work of one phase. The work on small values runs first, and is in no part."""

    small: list[Unit] = dataclasses.field(default_factory=list)
    large: list[Unit] = dataclasses.field(default_factory=list)


def without_branches(eqn: JaxprEqn, scope: Scope) -> Jaxpr | None:
    """For a `cond` that would keep its region from streaming, a jaxpr that selects in its place.

    That computes every branch, so it is done only if all are cheap and have no effect.
    """
    if eqn.primitive.name != equations.COND or equations.depends_on_platform(eqn):
        return None
    is_big = _jaxprs.total_bytes([*eqn.invars, *eqn.outvars]) >= 2 * limits.LEAST_PART
    is_sharded_host_work = scope.on_host and scope.devices > 1
    if not scope.on_host_memory or not (is_big or is_sharded_host_work):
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
        if is_big:
            return [unit.noting("not streamed: it has an effect") for unit in region.units]
        return region.units
    live = set(_jaxprs.live(eqns, region.outvars, lambda _: False))
    region = region.with_units([unit for unit in region.units if not live.isdisjoint(unit.eqns)])
    largest = max((unit.largest_value for unit in region.units), default=0)
    large = min(limits.LARGE_VALUE, largest)
    leaving = _leaving_the_host(region, large, target)
    is_all_host_work = all(unit.host for unit in region.units)
    stays_on_host = is_all_host_work and not any(_on_device(atom, large) for atom in edges)
    if not leaving and (stays_on_host or not is_big):
        return region.units
    streams_models = target.streaming.streams_models
    if not streams_models and _applies_weights(region.units):
        return region.units
    return in_phases(region, large, leaving, stores_all=streams_models)


def in_phases(
    region: Block, large: int, leaving: set[Unit], stores_all: bool = False
) -> list[Unit]:
    """The units of `region` in phases and parts, with the `leaving` ones on the device.

    With `stores_all`, every large value waits in host memory between its phases.
    """
    stored = [atom for atom in region.outvars if _jaxprs.in_host_memory(atom.aval)]
    shapes = {tracing.array_type(atom).shape for atom in stored}

    def may_store(var: Var, maker: Unit) -> bool:
        return stores_all or maker.host is not None or tracing.array_type(var).shape in shapes

    phases = _phases(region, large, leaving)
    return _with_parts(region, _Handover(phases, large, may_store).rewritten())


def in_one_phase(region: Block, large: int) -> list[Unit]:
    """The units of `region` in parts that each hold their own reductions."""
    phase = _Phase()
    after_large: set[Unit] = set()
    for unit in region.units:
        if unit.largest_value >= large or not after_large.isdisjoint(region.dependencies[unit]):
            after_large.add(unit)
            phase.large.append(unit)
        else:
            phase.small.append(unit)
    return _with_parts(region, [phase])


def _applies_weights(units: Sequence[Unit]) -> bool:
    """Whether the device multiplies other values by a matrix from host memory, as a model does.

    An optimizer may have products too, but it has mixed or scaled its operands first.
    """
    weights: set[Var] = set()
    for unit in units:
        (eqn,) = unit.eqns
        name = eqn.primitive.name
        operands = _jaxprs.variables(eqn.invars)
        if unit.host:
            continue
        if _jaxprs.is_transfer(eqn) and not _jaxprs.in_host_memory(eqn.outvars[0].aval):
            weights.update(eqn.outvars)
            continue
        are_weights = [var in weights for var in operands]
        is_cheap = name in equations.CHEAP or equations.is_annotation(eqn)
        if is_cheap and operands and all(are_weights) and name not in equations.REDUCTIONS:
            weights.update(eqn.outvars)
        is_mixed = any(are_weights) and not all(are_weights)
        if is_mixed and any(map(equations.is_product, _jaxprs.walk([eqn]))):
            return True
    return False


def _with_parts(region: Block, phases: Sequence[_Phase]) -> list[Unit]:
    """The units of `phases` in order, each labelled with the part that it belongs to."""
    wanted = set(_jaxprs.variables(region.outvars))
    units: list[Unit] = []
    most_parts = 0
    for phase_number, phase in enumerate(phases):
        parts = _independent_parts(phase.large, wanted)
        units += [dataclasses.replace(unit, part=None) for unit in phase.small]
        for number, part in enumerate(parts):
            place = Part(region, phase_number, number)
            units += [dataclasses.replace(unit, part=place) for unit in part]
        most_parts = max(most_parts, len(parts))
    big_results = [x for x in region.outvars if _jaxprs.nbytes(x.aval) >= limits.LEAST_PART]
    if most_parts < 2 and len(big_results) > 3:
        return [unit.noting("not streamed: its results depend on each other") for unit in units]
    return units


def _is_reduction(unit: Unit, large: int) -> bool:
    return unit.eqns[0].primitive.name in equations.REDUCTIONS and unit.largest_value >= large


def _leaving_the_host(region: Block, large: int, target: Target) -> set[Unit]:
    """The host work that must go to the device, for the rest to stay sharded and on `compute_on`.

    These are the reductions, which need a collective, and the small work between them. If any other
    work rules out `compute_on`, moving them would not help, and the set is empty.
    """
    host = [unit for unit in region.units if unit.is_traced]
    if not host:
        return set()
    scope = host[0].scope
    if scope.mark is None or scope.mark.via == "callback":
        return set()
    if scope.devices == 1 or any(unit.host.names for unit in host if unit.host):
        return set()
    if not target.obstacle(eqns_of(host), sharded=True):
        return set()
    leaving = {unit for unit in host if unit.largest_value < large or _is_reduction(unit, large)}
    staying = eqns_of(unit for unit in host if unit not in leaving)
    if target.obstacle(staying, sharded=True) or any(map(target.needs_host, eqns_of(leaving))):
        return set()
    return leaving | _with_no_need_to_cross(region, host, leaving)


def _with_no_need_to_cross(region: Block, host: Sequence[Unit], leaving: set[Unit]) -> set[Unit]:
    """The `host` work that is not needed on the host, once the `leaving` units are on the device.

    Such work only leads from values in device memory to a reduction.
    """
    # The work that reads host memory, directly or through other work that stays on the host.
    on_host: set[Unit] = set()
    for unit in host:
        if unit in leaving:
            continue
        reads_host = any(_jaxprs.in_host_memory(var.aval) for var in unit.inputs)
        if reads_host or not on_host.isdisjoint(region.dependencies[unit]):
            on_host.add(unit)
    must_stay = set(eqns_of(on_host))
    rest = eqns_of(unit for unit in region.units if unit not in leaving)
    needed = set(_jaxprs.live(rest, region.outvars, must_stay.__contains__))
    return {unit for unit in host if unit.eqns[0] not in needed}


def _phases(region: Block, large: int, leaving: set[Unit]) -> list[_Phase]:
    """Sort the units of `region` into phases, and move the `leaving` ones to the device.

    Small work and reductions run as early as they can, and all other work as late as it can.
    """
    is_large = {unit: unit.largest_value >= large for unit in region.units}
    number = _earliest_phases(region, large, is_large)
    last = max(number.values(), default=0)

    latest = dict.fromkeys(region.units, last)
    for unit in reversed(region.units):
        if is_large[unit] and not _is_reduction(unit, large):
            number[unit] = latest[unit]
        deadline = number[unit]
        if not is_large[unit]:
            # Small work starts its phase, so the large work that it reads needs an earlier one.
            deadline -= 1
        for other in region.dependencies[unit]:
            latest[other] = min(latest[other], deadline)

    phases = [_Phase() for _ in range(last + 1)]
    for unit in region.units:
        phase = phases[number[unit]]
        placed = unit
        if unit in leaving:
            placed = _moved_to_device(unit)
        if is_large[unit]:
            phase.large.append(placed)
        else:
            phase.small.append(placed)
    return phases


def _earliest_phases(region: Block, large: int, is_large: Mapping[Unit, bool]) -> dict[Unit, int]:
    """For each unit, the number of the first phase in which it can run."""
    number: dict[Unit, int] = {}
    for unit in region.units:
        number[unit] = 0
        for other in region.dependencies[unit]:
            earliest = number[other]
            # A reduction ends a phase, and small work starts one. So the reader of a reduction, and
            # small work that reads large work, must wait for the next phase.
            if is_large[other] and (not is_large[unit] or _is_reduction(other, large)):
                earliest += 1
            number[unit] = max(number[unit], earliest)
    return number


def _moved_to_device(unit: Unit) -> Unit:
    name = unit.eqns[0].primitive.name
    moved = dataclasses.replace(unit, host=None)
    if name in equations.REDUCTIONS:
        return moved.noting(f"{name} over shards runs here")
    return moved


class _Handover:
    """Keeps large values off the device between their phase and a later one that reads them."""

    def __init__(
        self, phases: Sequence[_Phase], large: int, may_store: Callable[[Var, Unit], bool]
    ) -> None:
        self._phases = phases
        self._may_store = may_store
        self._large = large
        self._out = [_Phase(small=phase.small) for phase in phases]
        # For each result of large work, the unit that defines it, and the number of its phase.
        self._maker: dict[Var, Unit] = {}
        self._made_in: dict[Var, int] = {}
        # For a value that is stored, its copy in host memory, and the phase that stores it.
        self._stored: dict[Var, Var] = {}
        self._stored_in: dict[Var, int] = {}
        for number, phase in enumerate(phases):
            for unit in phase.large:
                for var in unit.outputs:
                    self._maker[var] = unit
                    self._made_in[var] = number
            for move in filter(_jaxprs.is_transfer, eqns_of(phase.large)):
                source, copy = move.invars[0], move.outvars[0]
                if type(source) is Var and not _on_device(copy):
                    self._stored[source] = copy
                    self._stored_in[source] = number

    def rewritten(self) -> list[_Phase]:
        """The phases, each reading its own copies of the large values from earlier phases."""
        for number, phase in enumerate(self._phases):
            names: _jaxprs.Names = {}
            for unit in phase.large:
                for var in unit.inputs:
                    is_earlier = var in self._made_in and self._made_in[var] < number
                    if is_earlier and _on_device(var, self._large) and var not in names:
                        names[var] = self._bring(var, unit, number)
                self._out[number].large.append(unit.renamed(names))
        return self._out

    def _bring(self, var: Var, reader: Unit, number: int) -> Var:
        """`var` for phase `number`: computed again if that is cheap, fetched, or else itself."""
        maker = self._maker[var]
        eqn = maker.eqns[0]
        (copy,) = _jaxprs.fresh([var])
        is_free = _jaxprs.is_transfer(eqn) or _jaxprs.total_bytes(eqn.invars) < self._large
        if is_free and len(maker.outputs) == 1 and not maker.blocks:
            again = eqn.replace(outvars=[copy])
        elif self._may_store(var, maker):
            again = equations.transfer(self._in_host_memory(var), copy, eqn)
        else:
            return var
        self._out[number].large.append(Unit((again,), reader.scope, reader.host))
        return copy

    def _in_host_memory(self, var: Var) -> Var:
        """The copy of `var` in host memory. If the phase of `var` stores none, a store is added."""
        made_in = self._made_in[var]
        if var not in self._stored or self._stored_in[var] > made_in:
            maker = self._maker[var]
            self._stored[var] = _jaxprs.on_host(var)
            self._stored_in[var] = made_in
            store = equations.transfer(var, self._stored[var], maker.eqns[0])
            self._out[made_in].large.append(Unit((store,), maker.scope, maker.host))
        return self._stored[var]


def _on_device(atom: Atom, least: int = 0) -> bool:
    return _jaxprs.nbytes(atom.aval) >= least and not _jaxprs.in_host_memory(atom.aval)


def _independent_parts(work: Sequence[Unit], wanted: set[Var]) -> list[list[Unit]]:
    """Split `work` into parts that do not depend on each other.

    Small groups are joined until their inputs and `wanted` results are worth a crossing. A group
    with a huge value always starts a new part.
    """
    groups: DisjointSets[Unit] = DisjointSets()
    for unit, before in Block((), (), work).dependencies.items():
        for other in before:
            groups.join(unit, other)
    parts: list[list[Unit]] = []
    size = 0
    for group in groups.split(work):
        is_huge = max(unit.largest_value for unit in group) >= limits.HUGE_VALUE
        if not parts or size >= limits.LEAST_PART or is_huge:
            parts.append([])
            size = 0
        parts[-1] += group
        results = [var for unit in group for var in unit.outputs if var in wanted]
        size += _jaxprs.total_bytes([*inputs_of(group), *results])
    # Within a part, the work of each side stands together as far as it can.
    return [_by_side(part) for part in parts]


def _by_side(part: list[Unit]) -> list[Unit]:
    before = Block((), (), part).dependencies
    turn = schedule.earliest_turns(part, before, lambda unit: unit.host is not None)
    return sorted(part, key=turn.__getitem__)
