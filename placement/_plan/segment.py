"""`Segment`, and what a plan's text, page and checks share: their view of it, and its wording."""

from dataclasses import dataclass, field
from typing import Literal

from placement._plan.columns import count, human_bytes


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A group of operations that run together, on the host or on the device.

    Attributes:
        name: The marked function's name. Fused regions are joined by `+`, and unmarked device
            work is called `"device"`.
        side: Where it runs, `"host"` or `"device"`.
        route: How a host segment is reached, `"compute_on"` or `"callback"`. `None` on the
            device.
        reason: Why it runs there and by that route. Names the operation that decided it.
        path: Its place in the control flow, such as `"scan[0]/cond[1]"`; `""` at top level.
        source: The line of your code that it comes from, as `"file.py:12"`; `""` if unknown.
        runs: How often it runs in one call, with trip counts multiplied in. `None` where a
            `while` or a `cond` decides.
        bytes_in: Bytes per run that cross to the host. For a device segment, the bytes that it
            fetches from host memory.
        bytes_out: Bytes per run that cross back. For a device segment, the bytes that it stores
            in host memory.
        primitives: The distinct names of its JAX primitives, in order of first use.
    """

    name: str
    side: Literal["host", "device"]
    route: Literal["compute_on", "callback"] | None
    reason: str
    path: str
    source: str
    runs: int | None
    bytes_in: int
    bytes_out: int
    primitives: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Overlapped(Segment):
    """A segment that runs at the same time as another, with what the picture needs for that.

    Attributes:
        _is_awaited_later: Whether later segments run beside it.
        _beside: The names of the earlier ones that are still running.
    """

    _is_awaited_later: bool = field(repr=False)
    _beside: tuple[str, ...] = field(repr=False)


def is_awaited_later(segment: Segment) -> bool:
    return isinstance(segment, Overlapped) and segment._is_awaited_later


def running_beside(segment: Segment) -> tuple[str, ...]:
    return segment._beside if isinstance(segment, Overlapped) else ()


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanFields:
    """The fields of a `Plan`, which documents them, for the modules that `Plan` itself imports."""

    target: Literal["cpu", "gpu", "tpu"]
    segments: tuple[Segment, ...]
    crossings: int
    bytes_to_host: int
    bytes_to_device: int
    exact: bool
    blocks: bool
    advice: tuple[str, ...]
    device_bytes: int = 0
    host_bytes: int = 0
    _function: str = "the program"
    _other_crossings: tuple[str, ...] = ()

    @property
    def host_segments(self) -> tuple[Segment, ...]:
        """The segments that run on the host, in execution order."""
        return tuple(segment for segment in self.segments if segment.side == "host")


HEADER: tuple[str, ...] = ("segment", "where", "runs", "in", "out", "source", "reason")
NUMERIC: tuple[int, ...] = (2, 3, 4)

INEXACT = (
    "A while or a cond decides at run time how often some segments run, so the totals count one "
    "trip of each while and the dearest branch of each cond."
)


def _dispatch(plan: PlanFields) -> str:
    if plan.blocks:
        return "blocks"
    # A GPU's runtime runs a program's host work from the thread that calls it.
    if plan.target == "gpu" and plan.host_segments:
        return "blocks until its last crossing"
    return "async"


def verdict(plan: PlanFields) -> str:
    """What one call costs, in a line."""
    traffic = f"{human_bytes(plan.bytes_to_host)} to host, {human_bytes(plan.bytes_to_device)} back"
    manner = f"{'exact' if plan.exact else 'inexact'}; {_dispatch(plan)}"
    counts = []
    if plan.host_segments:
        routes = "+".join(sorted({segment.route or "" for segment in plan.host_segments}))
        counts.append(f"{count(plan.crossings, 'crossing')}/call ({routes})")
    on_device = [segment for segment in plan.segments if segment.side == "device"]
    fetches = sum(runs_of(segment) for segment in on_device if segment.bytes_in)
    stores = sum(runs_of(segment) for segment in on_device if segment.bytes_out)
    counts += [f"{fetches:,} fetch{'es' * (fetches > 1)}"] * bool(fetches)
    counts += [count(stores, "store")] * bool(stores)
    if counts:
        return f"{plan.target}: {', '.join(counts)}, {traffic}; {manner}"
    if others := plan._other_crossings:
        return f"{plan.target}: no crossings other than those of {', '.join(others)}"
    return f"{plan.target}: no crossings, everything runs on the device"


def runs_of(segment: Segment) -> int:
    """How often it runs, or 1 where a `while` or a `cond` decides."""
    return 1 if segment.runs is None else segment.runs


def memory(plan: PlanFields) -> str:
    """The estimate of memory as a sentence, or nothing if the program uses none."""
    device, host = human_bytes(plan.device_bytes), human_bytes(plan.host_bytes)
    used = plan.device_bytes or plan.host_bytes
    return f"Estimated peak memory per device: {device}, and {host} on the host." if used else ""


def cells(segment: Segment) -> tuple[str, ...]:
    """A segment's row, in the order of `HEADER`."""
    on_host = segment.side == "host"
    return (
        segment.name,
        f"host {segment.route}" if on_host else "device",
        "?" if segment.runs is None else f"{segment.runs:,}",
        human_bytes(segment.bytes_in) if on_host or segment.bytes_in else "-",
        human_bytes(segment.bytes_out) if on_host or segment.bytes_out else "-",
        segment.source,
        segment.reason,
    )
