"""`placement.plan`: partition a traced function as lowering would, and count what crosses."""

import collections
import functools
import math
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.backend
from jax.extend.core import JaxprEqn, Var

from placement import _footprint, _jaxprs, _memory, _pytrees
from placement._advice import Occurrence, Position, advise
from placement._compat import equations, lowering, tracing
from placement._compat.tracing import Atom, Jaxpr
from placement._errors import PlacementError
from placement._host.crossing import Supervisor
from placement._options import Subject
from placement._passes import Machine, partition, place
from placement._passes.ir import Block, HostSegment, Scope, Unit, await_p, eqns_of
from placement._plan import Plan, Segment
from placement._plan.segment import Overlapped
from placement._primitives import MARKS, Program, contents, inline_p, program_p
from placement._targets import CHOICES, Name, Target

_NUMBERS = (int, float, complex)


def plan(fun: Callable[..., Any], *, target: Name | None = None) -> Callable[..., Plan]:
    """A function with the arguments of `fun` that returns its `Plan`.

    Shapes are enough: planning compiles nothing, and needs no accelerator. A jitted function
    with marks is planned as it will run, and so is one that only wraps `placement.jit` functions,
    such as `jax.grad(f)`. Any other is planned as `placement.jit(fun)`.

    Args:
        fun: Any function that JAX can trace.
        target: `"cpu"`, `"gpu"` or `"tpu"`. By default, the one that `fun` rehearses, or else the
            platform of the arguments.

    Examples:
        >>> import jax, jax.numpy as jnp, placement
        >>> a = jax.ShapeDtypeStruct((8, 8), jnp.float32)
        >>> plan = placement.plan(jnp.linalg.eigvals, target="tpu")(a)
        >>> plan.crossings, plan.bytes_to_host
        (1, 256)
    """
    subject = Subject("placement.plan", fun)
    tracing.PLANS.require()
    subject.require_choice("target", target, CHOICES)
    bound: tuple[Any, ...] = ()
    if isinstance(fun, types.MethodType) and isinstance(fun.__func__, jax.stages.Wrapped):
        fun, bound = fun.__func__, (fun.__self__,)

    def planned(*args: Any, **kwargs: Any) -> Plan:
        with jax.disable_jit(False):
            if isinstance(fun, jax.stages.Wrapped):
                traced, is_ours = fun.trace(*bound, *args, **kwargs), hasattr(type(fun), "plan")
                return _plan_of(traced, subject.name, target, plain_jit=not is_ours)
            return _plan_of(_trace(fun, (args, kwargs)), subject.name, target, plain_jit=False)

    return planned


def _trace(fun: Callable[..., Any], arguments: Any) -> jax.stages.Traced:
    """Python numbers are traced, as `jit` would, unless the function needs their values."""
    found, tree = jax.tree.flatten(_memory.typed_by_memory(arguments))

    def attempt(kinds: tuple[type, ...]) -> jax.stages.Traced:
        dynamic = {
            i: x for i, x in enumerate(found) if _pytrees.is_array(x) or isinstance(x, kinds)
        }

        def flat(traced: dict[int, Any]) -> list[Any]:
            args, kwargs = tree.unflatten([traced.get(i, x) for i, x in enumerate(found)])
            return _pytrees.split(fun(*args, **kwargs))[0]

        return jax.jit(flat).trace(dynamic)

    try:
        return attempt((jax.ShapeDtypeStruct, *_NUMBERS))
    except (TypeError, ValueError, IndexError, PlacementError):
        if not any(isinstance(leaf, _NUMBERS) for leaf in found):
            raise
    return attempt((jax.ShapeDtypeStruct,))


def _plan_of(traced: jax.stages.Traced, name: str, target: str | None, plain_jit: bool) -> Plan:
    lowered = tracing.AsLowered(traced, lambda j: any(map(equations.is_on_ref, j.effects)))
    jaxpr, platform = lowered.jaxpr, _platform(lowered.shardings)
    named = Target.named(target, platform) if target else None
    machine = Machine(
        named.real if named else platform, lowered.device_count(), named, lowered.shardings
    )
    chosen = machine.target_of(jaxpr)
    scope = Scope(function=name, supervisor=Supervisor())
    outside = list(_outside_marks(jaxpr, scope, chosen.platform))
    # Much of `jax.numpy` is jitted. Without marks, only automatic placement is of interest.
    if plain_jit and contents(jaxpr).marks:
        real = named or Target.resolve(platform)
        for eqn, where in outside:
            if real.needs_host(eqn):
                place.require_movable(eqn, where, real)
    elif any(eqn.primitive in MARKS or chosen.needs_host(eqn) for eqn, _ in outside):
        program = Program(name, auto=True, rehearse=None, block=True)
        jaxpr = _jaxprs.as_one_equation(jaxpr, program_p, program=program)
    block = partition(jaxpr, machine)

    split = [s is not None and not s.is_fully_replicated for s in lowered.shardings]
    summary = _Summary({var for var, is_split in zip(block.invars, split) if is_split})
    crossings, to_host, to_device = summary.add(block, Position(), set())
    inside = contents(jaxpr)
    device_bytes, host_bytes = _footprint.estimate(block, lowered.shardings, lowered.donated)
    names = {name for segment in summary.segments for name in segment.primitives}
    return Plan(
        target=chosen.name,
        segments=tuple(summary.segments),
        crossings=crossings,
        bytes_to_host=to_host,
        bytes_to_device=to_device,
        exact=summary.exact,
        blocks=inside.blocks and not plain_jit and all(p.block for p in inside.programs[:1]),
        advice=advise(summary.occurrences),
        device_bytes=device_bytes,
        host_bytes=host_bytes,
        _function=name,
        _other_crossings=tuple(name for name in equations.OTHER_CROSSINGS if name in names),
    )


def _platform(shardings: Sequence[jax.sharding.Sharding | None]) -> str:
    for sharding in filter(None, shardings):
        if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return lowering.platform_of_client(next(iter(sharding.device_set)).client)
    return lowering.platform_of_client(jax.extend.backend.get_backend())


def _outside_marks(jaxpr: Jaxpr, scope: Scope, platform: str) -> Iterator[tuple[JaxprEqn, Scope]]:
    """The equations that no mark or `compute_on` holds. Programs are left out, other marks not."""
    waiting, seen = [(jaxpr, scope)], {jaxpr}
    for jaxpr, scope in waiting:
        for eqn in (eqn for eqn in jaxpr.eqns if eqn.primitive is not program_p):
            yield eqn, scope
            if eqn.primitive not in MARKS and eqn.primitive.name != equations.COMPUTE_ON:
                inside = [body for body in equations.bodies(eqn, platform) if body not in seen]
                waiting += [(body, scope.inside(eqn)) for body in inside]
                seen.update(inside)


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


class _Summary:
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
        kind = functools.partial(Overlapped, _is_awaited_later=overlaps, _beside=beside)
        make = kind if overlaps or beside else Segment
        self.segments.append(make(path="/".join(at.path), runs=runs, **fields))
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
