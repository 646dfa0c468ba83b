"""What to change in a plan, and what that would save."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from placement import _jaxprs
from placement._compat import equations
from placement._compat.equations import flops
from placement._compat.tracing import array_type
from placement._host.bodies import Body
from placement._passes.ir import HostSegment, eqns_of
from placement._primitives.definitions import python_call
from placement._wording import count, human_bytes

_HOT_LOOP = 100
_MANY_OPERATIONS = 10
_HEAVY_FLOPS = 30_000_000
_LARGE_ARRAY = 16 << 20


@dataclass(frozen=True)
class Position:
    """A position in the control flow.

    Attributes:
        trips: The product of the enclosing loops' lengths, with one for a `while`.
        shards: How many shards run it.
        known: False under a `while` or a `cond`.
        in_while: Whether it is under a `while`.
        repeats: For each step of `path`, how often its inside runs each time that it is reached.
    """

    path: tuple[str, ...] = ()
    trips: int = 1
    shards: int = 1
    known: bool = True
    in_while: bool = False
    repeats: tuple[int, ...] = ()

    @property
    def times(self) -> int:
        return self.trips * self.shards


@dataclass(frozen=True)
class Occurrence:
    """A host segment at one position in a program.

    Attributes:
        gathered: How many bytes of sharded arrays it gathers.
        feeds_loop: Whether later steps of a loop around it depend on its results.
        overlaps: Whether other work runs beside it.
    """

    segment: HostSegment
    position: Position
    gathered: int
    feeds_loop: bool
    overlaps: bool


# A line, or "" for that of the segment, and what to do there.
Advice = Iterator[tuple[str, str]]


def advise(occurrences: Sequence[Occurrence]) -> tuple[str, ...]:
    advice = (
        f"{line or found.segment.line}: {text}"
        for found in occurrences
        for check in (_hot_loop, _gather, _obstacle, _heavy_work, _round_trip)
        for line, text in check(found)
    )
    return tuple(dict.fromkeys([*advice, *_rebuilt_pullbacks(occurrences)]))


# Where a call stores a pullback (1) or uses one up (-1).
_Change = tuple[Position, int]


def _rebuilt_pullbacks(occurrences: Sequence[Occurrence]) -> Iterator[str]:
    changes: dict[Body, list[_Change]] = {}
    for found in occurrences:
        for call in filter(None, map(python_call, found.segment.work)):
            if call.handle and (change := {"value": 1, "cotangent": -1}.get(call.kind)):
                changes.setdefault(call.body, []).append((found.position, change))
    for body, some in changes.items():
        waiting = _waiting(some, 0)[1]
        if body.pullbacks is not None and waiting > body.pullbacks:
            yield (
                f"{body.line}: {waiting:,} calls of `{body.name}` wait for their backward pass, "
                f"but it keeps {body.pullbacks:,} pullbacks. Pass `pullbacks={waiting}` if the "
                f"host has the memory. That saves {count(waiting - body.pullbacks, 'call')} of its "
                "`vjp`."
            )


def _waiting(changes: Sequence[_Change], depth: int) -> tuple[int, int]:
    """How many more pullbacks wait after one run of the code at `depth`, and at most during it."""
    total = most = 0
    for step, group in itertools.groupby(changes, lambda c: c[0].path[depth : depth + 1]):
        inside = list(group)
        if not step:
            for _, change in inside:
                most = max(most, total := total + change)
            continue
        (net, peak), repeats = _waiting(inside, depth + 1), inside[0][0].repeats[depth]
        most = max(most, total + peak + max(net, 0) * (repeats - 1))
        total += net * repeats
    return total, most


def _hot_loop(found: Occurrence) -> Advice:
    segment, at = found.segment, found.position
    is_hot = at.in_while or at.trips >= _HOT_LOOP
    if segment.route != "callback" or segment.is_progress_bar or not is_hot:
        return
    bodies = segment.bodies
    if found.overlaps or (bodies and all(body.is_queued for body in bodies)):
        return
    often, saving = f"{at.trips:,} times per call", count(at.times - at.shards, "crossing")
    if at.in_while:
        often, saving = "in every trip of a while loop", "a crossing per trip"
    fix = "Collect its arguments and call it once after the loop, under `vmap`"
    if found.feeds_loop:
        has_python = any(unit.is_python for unit in segment.units)
        move = "write the whole loop in Python" if has_python else "mark the whole loop `on_host`"
        fix = f"The loop needs its result, so if the rest of a step is cheap, {move}"
    text = f"`{segment.name}` stalls the device {often}. {fix}. That saves {saving}."
    calls = filter(None, map(python_call, segment.work))
    silent = (c.body for c in calls if c.body.effect and c.result_tree is None)
    if names := dict.fromkeys(f"`{body.name}`" for body in silent if not body.background):
        text += (
            f" Or pass `background=True` to {', '.join(names)}, which then runs beside the loop."
        )
    yield "", text


def _gather(found: Occurrence) -> Advice:
    # Any operation but an elementwise one, such as a norm, could give another value on one shard.
    eqns = _jaxprs.walk(eqns_of(unit for unit in found.segment.units if not unit.is_python), "cpu")
    operations = (
        e for e in eqns if not equations.callee(e, "cpu") and not equations.is_annotation(e)
    )
    if found.gathered and all(eqn.primitive.name in equations.ELEMENTWISE for eqn in operations):
        text = (
            f"`{found.segment.name}` gathers sharded arrays on one device. If it can work shard by "
            f"shard, call it inside `shard_map`. That saves gathering "
            f"{human_bytes(found.gathered)} per run."
        )
        yield "", text


def _obstacle(found: Occurrence) -> Advice:
    segment = found.segment
    forced = [(u.host.obstacle, u.scope) for u in segment.units if u.host and u.route == "callback"]
    if len(forced) != 1 or (culprit := forced[0][0]) is None:
        return
    scope, eqns = forced[0][1], _jaxprs.walk(eqns_of(segment.units), "cpu")
    others = [eqn for eqn in eqns if eqn is not culprit and not equations.bodies(eqn, "cpu")]
    large = len(others) >= _MANY_OPERATIONS or sum(map(flops, others)) >= _HEAVY_FLOPS
    if large and not segment.target.obstacle(others, scope.devices > 1):
        text = (
            f"only `{culprit.primitive.name}` keeps `{segment.name}` off compute_on. Mark just "
            f"that step. That saves running {count(len(others), 'other operation')} in a callback, "
            "which stalls the device."
        )
        yield scope.line_of(culprit), text


def _heavy_work(found: Occurrence) -> Advice:
    work = [(flops(e), e, u) for u in found.segment.units if u.is_traced for e in u.eqns]
    total = sum(amount for amount, _, _ in work)
    if total < _HEAVY_FLOPS:
        return
    _, heaviest, unit = max(work, key=lambda entry: entry[0])
    assert unit.host is not None
    what, fix = f"`{unit.host.names[0]}`", "Move them out of it"
    if equations.is_backward(heaviest):
        what, fix = f"the backward pass of {what}", "Put `jax.custom_vjp` outside the mark"
    text = (
        f"{what} runs matrix products or convolutions on the host. {fix}, or wrap them in "
        f"`on_device`. That saves the host {total / 1e9:.2g} GFLOP per run."
    )
    yield unit.scope.line_of(heaviest), text


def _round_trip(found: Occurrence) -> Advice:
    segment = found.segment
    sent, received = (
        {
            (aval.shape, aval.dtype, _jaxprs.nbytes(aval))
            for aval in map(array_type, values)
            if not _jaxprs.in_host_memory(aval)
        }
        for values in (segment.invars, segment.outvars)
    )
    size = max((size for _, _, size in sent & received), default=0)
    # Work on state in host memory has to get its gradients, and to give its updates.
    if size < _LARGE_ARRAY or any(unit.scope.on_host_memory for unit in segment.units):
        return
    fix = "return only the part that changes, or do this step on the device"
    if segment.route == "compute_on":
        fix = 'keep it on the host with `to_host` and `outputs="host"`'
    text = (
        f"an array of {human_bytes(size)} goes to `{segment.name}` and one like it comes back. If "
        f"you can, {fix}. That saves up to {human_bytes(2 * size)} per run."
    )
    yield "", text
