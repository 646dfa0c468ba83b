"""Listing the segments of a partitioned program, and counting what crosses."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations, tracing
from placement._compat.tracing import Atom
from placement._passes.ir import Block, HostSegment, Unit, await_p, eqns_of
from placement._passes.streaming import pieces
from placement._plan.advice import Occurrence, Position
from placement._plan.segment import Overlapped, Segment
from placement._primitives.definitions import MARKS, inline_p
from placement._wording import human_bytes

# Crossings, bytes to the host and bytes to the device.
Totals = tuple[int, int, int]


def _combined(parts: Iterable[Totals], combine: Callable[[Iterable[int]], int] = sum) -> Totals:
    columns = zip((0, 0, 0), *parts)
    crossings, to_host, to_device = map(combine, columns)
    return crossings, to_host, to_device


def _crossing_bytes(values: Iterable[Atom]) -> int:
    return _jaxprs.total_bytes(v for v in values if not _jaxprs.in_host_memory(v.aval))


def _names(eqns: Iterable[JaxprEqn]) -> tuple[str, ...]:
    """The distinct names of the primitives in `eqns`, at any depth, in order of first use."""
    names = []
    for eqn in _jaxprs.walk(eqns):
        if equations.callee(eqn, ""):
            continue
        if eqn.primitive in MARKS:
            names.append("python")
        else:
            names.append(eqn.primitive.name)
    return tuple(dict.fromkeys(names))


class Summary:
    """Collects the segments of a partitioned program, in execution order.

    Args:
        sharded: The inputs that are split over devices. The compiler chooses the sharding of
            every other value, so whatever is computed from these is assumed to be split too.
    """

    def __init__(self, sharded: set[Var]) -> None:
        self.segments: list[Segment] = []
        self.occurrences: list[Occurrence] = []
        self.exact = True
        self._sharded = sharded
        self._on_device: list[Unit] = []  # The device segment that is still growing.
        self._in_flight: list[HostSegment] = []  # The background segments that are running.
        self._ordinals: collections.Counter[tuple[tuple[str, ...], str]] = collections.Counter()

    def add(self, block: Block, at: Position, feeding: set[int]) -> Totals:
        """Add the segments of a block, and return what crosses in all of its runs.

        `feeding` has the indices of the block's results that later steps of a loop depend on.
        """
        parts = list(self._units(block, at, feeding))
        parts.append(self._end_device_segment(at))
        return _combined(parts)

    def _units(self, block: Block, at: Position, feeding: set[int]) -> Iterator[Totals]:
        feeders = _needed_for(block, feeding)
        awaited = {e.params["segment"] for e in eqns_of(block.units) if e.primitive is await_p}
        for unit in block.units:
            eqn = unit.eqns[0]
            if eqn.primitive is await_p:
                yield self._end_device_segment(at)
                self._in_flight.remove(eqn.params["segment"])
                continue
            if not unit.blocks and not unit.segment:
                self._follow_sharding(eqn)
                self._on_device.append(unit)
                continue
            feeds = {i for i, var in enumerate(eqn.outvars) if var in feeders}
            is_call = eqn.primitive is inline_p or eqn.primitive.name == equations.JIT
            if not is_call:
                yield self._end_device_segment(at)
            if unit.segment:
                yield self._host(unit.segment, at, bool(feeds), unit.segment in awaited)
                continue
            for inner in unit.blocks:
                for parameter, operand in zip(reversed(inner.invars), reversed(eqn.invars)):
                    if isinstance(operand, Var) and operand in self._sharded:
                        self._sharded.add(parameter)
            self._follow_sharding(eqn)
            if is_call:
                yield from self._units(unit.blocks[0], at, feeds)
            else:
                yield self._control_flow(unit, at, feeds)

    def _follow_sharding(self, eqn: JaxprEqn) -> None:
        """Note the results of `eqn` as sharded, if it splits arrays or reads a sharded one."""
        is_sharded = eqn.primitive.name in equations.SPLITTING
        if self._sharded and not is_sharded:
            is_sharded = not self._sharded.isdisjoint(_jaxprs.variables(eqn.invars))
        if is_sharded:
            self._sharded.update(v for v in eqn.outvars if getattr(v.aval, "shape", ()))

    def _record(
        self, at: Position, per_run: Totals, overlaps: bool = False, **fields: Any
    ) -> Totals:
        """Append a segment with these `fields`, and return what crosses in all of its runs."""
        runs = at.times if at.known else None
        beside = tuple(segment.name for segment in self._in_flight)
        if beside:
            note = f"runs beside {', '.join(dict.fromkeys(beside))}"
            fields["reason"] = "; ".join(filter(None, [fields["reason"], note]))
        fields |= {"path": "/".join(at.path), "runs": runs}
        if overlaps or beside:
            self.segments.append(Overlapped(_is_awaited_later=overlaps, _beside=beside, **fields))
        else:
            self.segments.append(Segment(**fields))
        if not at.known and any(per_run):
            self.exact = False
        crossings, to_host, to_device = per_run
        return crossings * at.times, to_host * at.times, to_device * at.times

    def _host(self, segment: HostSegment, at: Position, feeds_loop: bool, overlaps: bool) -> Totals:
        devices = segment.units[0].scope.devices
        split = [var for var in segment.invars if var in self._sharded and devices > 1]
        gathered = 0
        if segment.route == "callback":
            gathered = _crossing_bytes(split)
        if split:
            self._sharded.update(var for var in segment.outvars if tracing.array_type(var).shape)
        self.occurrences.append(Occurrence(segment, at, gathered, feeds_loop, overlaps))
        sent, received = _crossing_bytes(segment.invars), _crossing_bytes(segment.outvars)
        staged = _jaxprs.total_bytes(segment.invars[index] for index in segment.staged)
        sent += staged
        note = ""
        if staged:
            note += f"; {human_bytes(staged)} from host memory pass through the device in pieces"
        if gathered:
            note += f"; gathers its operands from {devices} devices"
        if overlaps:
            note += "; in the background"
        elif segment.can_overlap:
            note += "; in the background, but no independent work can run beside it"
        elif segment.background:
            note += "; not in the background, since compute_on runs inline on a cpu"
        totals = self._record(
            at,
            (1, sent, received + staged),
            name=segment.name,
            side="host",
            route=segment.route,
            reason=segment.reason + note,
            source=segment.line,
            bytes_in=sent,
            bytes_out=received,
            primitives=_names(segment.work),
            overlaps=overlaps,
        )
        if overlaps:
            self._in_flight.append(segment)
        return totals

    def _end_device_segment(self, at: Position) -> Totals:
        units = self._on_device
        self._on_device = []
        eqns = eqns_of(units)
        if not eqns:
            return 0, 0, 0
        fetched, stored = _host_memory_traffic(eqns)
        marks = [unit.scope.mark for unit in units if unit.scope.mark]
        pinned = list(dict.fromkeys(mark.name for mark in marks if mark.side == "device"))
        cut = [u.eqns[0].primitive.name for u in units if u.scope.on_host and u.eqns[0].effects]
        primitives = _names(eqns)
        calls = [name for name in primitives if name in equations.OTHER_CROSSINGS]

        reasons = []
        if pinned:
            reasons.append("marked on_device")
        reasons += [f"{name} cannot run on the host" for name in dict.fromkeys(cut)]
        reasons += dict.fromkeys(note for unit in units for note in unit.notes)
        if calls:
            reasons.append(f"{', '.join(calls)} also uses the host, and is not counted")
        return self._record(
            at,
            (0, stored, fetched),
            name="+".join(pinned[:4]) or "device",
            side="device",
            route=None,
            reason="; ".join(reasons),
            source=units[0].scope.line_of(eqns[0]),
            bytes_in=fetched,
            bytes_out=stored,
            primitives=primitives,
        )

    def _control_flow(self, unit: Unit, at: Position, feeding: set[int]) -> Totals:
        eqn = unit.eqns[0]
        name = eqn.primitive.name
        ordinal = self._ordinals[at.path, name]
        self._ordinals[at.path, name] += 1
        parts = []
        for index, block in enumerate(unit.blocks):
            feeds = {i for i in feeding if i < len(block.outvars)}
            if name in equations.LOOPS:
                _, _, carry, _ = equations.Loop(eqn).split(eqn.invars)
                feeds.update(range(min(len(carry), len(block.outvars))))
            parts.append(self.add(block, _inside(eqn, ordinal, index, at), feeds))
        if name == equations.COND:
            return _combined(parts, max)
        return _combined(parts)


def _needed_for(block: Block, indices: set[int]) -> set[Var]:
    """The results of `block` with these indices, and all the variables that they depend on."""
    results = [block.outvars[i] for i in indices]
    if not results:
        return set()
    needed = set(_jaxprs.variables(results))
    for eqn in _jaxprs.live(eqns_of(block.units), results, lambda _: False):
        needed.update(_jaxprs.variables(eqn.invars))
    return needed


def _host_memory_traffic(eqns: Iterable[JaxprEqn]) -> tuple[int, int]:
    """The bytes that `eqns` fetch from host memory, and the bytes that they store in it."""
    fetched = stored = 0
    for eqn in eqns:
        if _jaxprs.is_transfer(eqn):
            fetched += _crossing_bytes(_partners(eqn.invars, eqn.outvars))
            stored += _crossing_bytes(_partners(eqn.outvars, eqn.invars))
        elif eqn.primitive in (pieces.with_layer_p, pieces.with_step_p):
            stored += _crossing_bytes(_partners(eqn.invars[:1], eqn.invars[1:]))
        elif eqn.primitive is pieces.refill_p:
            stored += _jaxprs.total_bytes(eqn.outvars)
            fetched += _jaxprs.total_bytes(_partners(eqn.invars, eqn.outvars))
        elif eqn.primitive is pieces.update_p:
            update = pieces.update_of(eqn)
            size = _jaxprs.nbytes(update.values.aval)
            stored += size
            if update.is_scatter:
                fetched += size
    return fetched, stored


def _partners(values: Sequence[Atom], others: Sequence[Atom]) -> list[Atom]:
    """Those of `others` that stand at the place of one of `values` that is in host memory."""
    return [other for value, other in zip(values, others) if _jaxprs.in_host_memory(value.aval)]


def _inside(eqn: JaxprEqn, ordinal: int, index: int, at: Position) -> Position:
    """The position of jaxpr number `index` of the control flow `eqn`, which is itself at `at`.

    `ordinal` is the number of earlier equations with the same primitive and the same path.
    """
    name = eqn.primitive.name
    label = f"{name}[{ordinal}]"
    trips = shards = 1
    if name == equations.REMAT:
        label = f"remat[{ordinal}]"
    elif name == equations.COND:
        label = f"{name}[{index}]"
        if ordinal:
            label = f"{name}#{ordinal + 1}[{index}]"
    elif name == equations.WHILE and index == equations.Loop(eqn).test_index:
        label += ".test"
        trips = 2  # A loop that makes one trip runs its test twice.
    elif name == equations.SCAN:
        length = equations.Loop(eqn).length
        if isinstance(length, int):
            trips = length
    elif name == equations.SHARD_MAP:
        shards = math.prod(equations.ShardMap(eqn).sizes.values())
    return Position(
        path=(*at.path, label),
        trips=at.trips * trips,
        shards=at.shards * shards,
        known=at.known and name in (equations.SCAN, equations.REMAT, equations.SHARD_MAP),
        in_while=at.in_while or name == equations.WHILE,
        repeats=(*at.repeats, trips * shards),
    )
