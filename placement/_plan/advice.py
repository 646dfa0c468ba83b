"""What to change in a plan, and what that would save."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from placement import _jaxprs
from placement._compat import equations
from placement._compat.equations import flops
from placement._compat.tracing import Atom, array_type
from placement._host import sites
from placement._host.bodies import Body, Call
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
        path: The labels of the enclosing control flow, outermost first.
        trips: The product of the enclosing loops' lengths. A `while` counts as one trip.
        shards: How many shards run the code here.
        known: Whether the number of runs is known. It is not under a `while` or a `cond`.
        in_while: Whether it is under a `while`.
        repeats: For each step of `path`, how often its body runs each time the step is reached.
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


# Pairs of a source line and what to do there. An empty line stands for the segment's own line.
Advice = Iterator[tuple[str, str]]


def advise(occurrences: Sequence[Occurrence]) -> tuple[str, ...]:
    advice = []
    for found in occurrences:
        for check in (_hot_loop, _gather, _obstacle, _heavy_work, _round_trip):
            for line, text in check(found):
                advice.append(f"{line or found.segment.line}: {text}")
    advice.extend(_rebuilt_pullbacks(occurrences))
    return tuple(dict.fromkeys(advice))


def _python_calls(segment: HostSegment) -> Iterator[Call]:
    for eqn in segment.work:
        call = python_call(eqn)
        if call is not None:
            yield call


# The position of a call, with 1 if the call stores a pullback, or -1 if it uses one up.
_Change = tuple[Position, int]
_CHANGE_BY_KIND = {"value": 1, "cotangent": -1}


def _rebuilt_pullbacks(occurrences: Sequence[Occurrence]) -> Iterator[str]:
    changes_by_body: dict[Body, list[_Change]] = {}
    for found in occurrences:
        for call in _python_calls(found.segment):
            # A pullback from another process is rebuilt, however many are kept.
            if call.handle and call.kind in _CHANGE_BY_KIND and not sites.is_pickled(call.body):
                change = found.position, _CHANGE_BY_KIND[call.kind]
                changes_by_body.setdefault(call.body, []).append(change)
    for body, changes in changes_by_body.items():
        _, waiting = _waiting(changes, 0)
        if body.pullbacks is not None and waiting > body.pullbacks:
            yield (
                f"{body.line}: {waiting:,} calls of `{body.name}` wait for their backward pass, "
                f"but it keeps {body.pullbacks:,} pullbacks. Pass `pullbacks={waiting}` if the "
                f"host has the memory. That saves {count(waiting - body.pullbacks, 'call')} of its "
                "`vjp`."
            )


def _waiting(changes: Sequence[_Change], depth: int) -> tuple[int, int]:
    """Count the pullbacks that one run of the code at nesting level `depth` leaves waiting.

    Returns:
        How many more wait after the run than before it, and the largest such excess during it.
    """
    total = most = 0
    for step, group in itertools.groupby(changes, lambda c: c[0].path[depth : depth + 1]):
        inside = list(group)
        if not step:
            # These calls are at this level, not inside further control flow.
            for _, change in inside:
                total += change
                most = max(most, total)
            continue
        net, peak = _waiting(inside, depth + 1)
        position, _ = inside[0]
        repeats = position.repeats[depth]
        most = max(most, total + peak + max(net, 0) * (repeats - 1))
        total += net * repeats
    return total, most


def _hot_loop(found: Occurrence) -> Advice:
    segment = found.segment
    at = found.position
    is_hot = at.in_while or at.trips >= _HOT_LOOP
    if segment.route != "callback" or segment.is_progress_bar or not is_hot:
        return
    bodies = segment.bodies
    if found.overlaps or (bodies and all(body.is_queued for body in bodies)):
        return

    if at.in_while:
        often = "in every trip of a while loop"
        saving = "a crossing per trip"
    else:
        often = f"{at.trips:,} times per call"
        saving = count(at.times - at.shards, "crossing")
    fix = _fix_for_hot_loop(found)
    text = f"`{segment.name}` stalls the device {often}. {fix}. That saves {saving}."

    could_be_queued = []
    for call in _python_calls(segment):
        if call.body.effect and call.result_tree is None and not call.body.background:
            could_be_queued.append(f"`{call.body.name}`")
    if could_be_queued:
        names = ", ".join(dict.fromkeys(could_be_queued))
        text += f" Or pass `background=True` to {names}, which then runs beside the loop."
    yield "", text


def _fix_for_hot_loop(found: Occurrence) -> str:
    if not found.feeds_loop:
        return "Collect its arguments and call it once after the loop, under `vmap`"
    if any(unit.is_python for unit in found.segment.units):
        move = "write the whole loop in Python"
    else:
        move = "mark the whole loop `on_host`"
    return f"The loop needs its result, so if the rest of a step is cheap, {move}"


def _gather(found: Occurrence) -> Advice:
    # Any operation but an elementwise one, such as a norm, could give another value on one shard.
    jax_units = [unit for unit in found.segment.units if not unit.is_python]
    eqns = _jaxprs.walk(eqns_of(jax_units), "cpu")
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
    if len(forced) != 1:
        return
    culprit, scope = forced[0]
    if culprit is None:
        return
    eqns = _jaxprs.walk(eqns_of(segment.units), "cpu")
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
    work = []
    for unit in found.segment.units:
        if unit.is_traced:
            work += [(flops(eqn), eqn, unit) for eqn in unit.eqns]
    total = sum(amount for amount, _, _ in work)
    if total < _HEAVY_FLOPS:
        return
    _, heaviest, unit = max(work, key=lambda entry: entry[0])
    assert unit.host is not None
    what = f"`{unit.host.names[0]}`"
    fix = "Move them out of it"
    if equations.is_backward(heaviest):
        what = f"the backward pass of {what}"
        fix = "Put `jax.custom_vjp` outside the mark"
    text = (
        f"{what} runs matrix products or convolutions on the host. {fix}, or wrap them in "
        f"`on_device`. That saves the host {total / 1e9:.2g} GFLOP per run."
    )
    yield unit.scope.line_of(heaviest), text


def _round_trip(found: Occurrence) -> Advice:
    segment = found.segment
    sent = _device_arrays(segment.invars)
    received = _device_arrays(segment.outvars)
    size = max((size for _, _, size in sent & received), default=0)
    # Work on state in host memory cannot avoid the trip: gradients go in, and updates come back.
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


def _device_arrays(values: Iterable[Atom]) -> set[tuple[object, object, int]]:
    """The shape, the dtype and the size in bytes of each value that is in device memory."""
    return {
        (aval.shape, aval.dtype, _jaxprs.nbytes(aval))
        for aval in map(array_type, values)
        if not _jaxprs.in_host_memory(aval)
    }
