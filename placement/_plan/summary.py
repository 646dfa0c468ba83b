"""Listing the segments of a partitioned program, and counting what crosses."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations, tracing
from placement._compat.tracing import Atom
from placement._passes.ir import Block, HostSegment, Unit, await_p, eqns_of
from placement._plan.advice import Occurrence, Position
from placement._plan.segment import Overlapped, Segment
from placement._primitives.definitions import MARKS, inline_p

# Crossings, bytes to the host and bytes to the device.
Totals = tuple[int, int, int]


def _combined(parts: Iterable[Totals], combine: Callable[[Iterable[int]], int] = sum) -> Totals:
    crossings, to_host, to_device = map(combine, zip((0, 0, 0), *parts))
    return crossings, to_host, to_device


def _crossing_bytes(values: Iterable[Atom]) -> int:
    return _jaxprs.total_bytes(v for v in values if not _jaxprs.in_host_memory(v.aval))


def _names(eqns: Iterable[JaxprEqn]) -> tuple[str, ...]:
    found = (eqn.primitive for eqn in _jaxprs.walk(eqns) if not equations.callee(eqn, ""))
    return tuple(dict.fromkeys("python" if p in MARKS else p.name for p in found))


class Summary:
    """Collects the segments of a partitioned program, in execution order.

    Args:
        sharded: The inputs that are split over devices. The compiler chooses the sharding of
            all else, so whatever is computed from these is taken to be split too.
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
        """Add a block whose results with the indices `feeding` go to later steps of a loop."""
        return _combined([*self._units(block, at, feeding), self._end_device_segment(at)])

    def _units(self, block: Block, at: Position, feeding: set[int]) -> Iterator[Totals]:
        results = [block.outvars[i] for i in feeding]
        needed = _jaxprs.live(eqns_of(block.units), results, lambda _: False) if results else []
        read = {*_jaxprs.variables([*results, *(atom for eqn in needed for atom in eqn.invars)])}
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
            feeds = {i for i, var in enumerate(eqn.outvars) if var in read}
            is_call = eqn.primitive is inline_p or eqn.primitive.name == equations.JIT
            if not is_call:
                yield self._end_device_segment(at)
            if unit.segment:
                yield self._host(unit.segment, at, bool(feeds), unit.segment in awaited)
                continue
            for inner in unit.blocks:
                pairs = zip(reversed(inner.invars), reversed(eqn.invars))
                self._sharded.update(
                    i for i, o in pairs if isinstance(o, Var) and o in self._sharded
                )
            self._follow_sharding(eqn)
            if is_call:
                yield from self._units(unit.blocks[0], at, feeds)
            else:
                yield self._control_flow(unit, at, feeds)

    def _follow_sharding(self, eqn: JaxprEqn) -> None:
        splits = eqn.primitive.name in equations.SPLITTING
        if splits or (
            self._sharded and not self._sharded.isdisjoint(_jaxprs.variables(eqn.invars))
        ):
            self._sharded.update(v for v in eqn.outvars if getattr(v.aval, "shape", ()))

    def _record(
        self, at: Position, per_run: Totals, overlaps: bool = False, **fields: Any
    ) -> Totals:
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
        self.exact &= at.known or not any(per_run)
        return per_run[0] * at.times, per_run[1] * at.times, per_run[2] * at.times

    def _host(self, segment: HostSegment, at: Position, feeds_loop: bool, overlaps: bool) -> Totals:
        devices = segment.units[0].scope.devices
        split = [var for var in segment.invars if var in self._sharded and devices > 1]
        gathered = _crossing_bytes(split) if segment.route == "callback" else 0
        if split:
            self._sharded.update(var for var in segment.outvars if tracing.array_type(var).shape)
        self.occurrences.append(Occurrence(segment, at, gathered, feeds_loop, overlaps))
        sent, received = _crossing_bytes(segment.invars), _crossing_bytes(segment.outvars)
        note = f"; gathers its operands from {devices} devices" if gathered else ""
        if overlaps:
            note += "; in the background"
        elif segment.can_overlap:
            note += "; in the background, but no independent work can run beside it"
        elif segment.background:
            note += "; not in the background, since compute_on runs inline on a cpu"
        totals = self._record(
            at,
            (1, sent, received),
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
        self._in_flight += [segment] * overlaps
        return totals

    def _end_device_segment(self, at: Position) -> Totals:
        units, self._on_device = self._on_device, []
        if not (eqns := eqns_of(units)):
            return 0, 0, 0
        moves = [
            pair for e in filter(_jaxprs.is_transfer, eqns) for pair in zip(e.invars, e.outvars)
        ]
        fetched = _crossing_bytes(b for a, b in moves if _jaxprs.in_host_memory(a.aval))
        stored = _crossing_bytes(a for a, b in moves if _jaxprs.in_host_memory(b.aval))
        marks = [unit.scope.mark for unit in units if unit.scope.mark]
        pinned = list(dict.fromkeys(mark.name for mark in marks if mark.side == "device"))
        cut = [u.eqns[0].primitive.name for u in units if u.scope.on_host and u.eqns[0].effects]
        reasons = ["marked on_device"] * bool(pinned)
        reasons += [f"{name} cannot run on the host" for name in dict.fromkeys(cut)]
        reasons += dict.fromkeys(note for unit in units for note in unit.notes)
        primitives = _names(eqns)
        if calls := [name for name in primitives if name in equations.OTHER_CROSSINGS]:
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
        eqn, parts = unit.eqns[0], []
        name = eqn.primitive.name
        ordinal = self._ordinals[at.path, name]
        self._ordinals[at.path, name] += 1
        for index, block in enumerate(unit.blocks):
            feeds = {i for i in feeding if i < len(block.outvars)}
            if name in equations.LOOPS:
                carry = equations.Loop(eqn).split(eqn.invars)[2]
                feeds.update(range(min(len(carry), len(block.outvars))))
            parts.append(self.add(block, _inside(eqn, ordinal, index, at), feeds))
        return _combined(parts, max if name == equations.COND else sum)


def _inside(eqn: JaxprEqn, ordinal: int, index: int, at: Position) -> Position:
    """The position of jaxpr number `index` of `eqn`, which has `ordinal` of its kind before it."""
    name = eqn.primitive.name
    label, trips, shards = f"{'remat' if name == equations.REMAT else name}[{ordinal}]", 1, 1
    if name == equations.COND:
        label = f"{name}#{ordinal + 1}[{index}]" if ordinal else f"{name}[{index}]"
    elif name == equations.WHILE and index == equations.Loop(eqn).test_index:
        label, trips = f"{label}.test", 2  # One trip tests twice.
    elif name == equations.SCAN and isinstance(length := equations.Loop(eqn).length, int):
        trips = length
    elif name == equations.SHARD_MAP:
        shards = math.prod(equations.ShardMap(eqn).sizes.values())
    known = at.known and name in (equations.SCAN, equations.REMAT, equations.SHARD_MAP)
    in_while = at.in_while or name == equations.WHILE
    path, repeats = (*at.path, label), (*at.repeats, trips * shards)
    return Position(path, at.trips * trips, at.shards * shards, known, in_while, repeats)
