"""`Segment`: one row of a plan."""

from dataclasses import dataclass, field
from typing import Literal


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
    """A segment that runs at the same time as another, with what the picture needs to show it.

    The extra fields are not on `Segment`, because what `astuple` and `asdict` give users for a
    `Segment` must not change.

    Attributes:
        _is_awaited_later: Whether later segments run beside it.
        _beside: The names of the earlier segments that are still running.
    """

    _is_awaited_later: bool = field(repr=False)
    _beside: tuple[str, ...] = field(repr=False)


def is_awaited_later(segment: Segment) -> bool:
    return isinstance(segment, Overlapped) and segment._is_awaited_later


def running_beside(segment: Segment) -> tuple[str, ...]:
    if isinstance(segment, Overlapped):
        return segment._beside
    return ()
