"""`Segment`, and the view of a plan that its renderers and checks read."""

from dataclasses import dataclass
from typing import Literal, Protocol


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


class PlanView(Protocol):
    """The fields of a `Plan`, for the modules that `Plan` itself imports."""

    @property
    def target(self) -> str: ...
    @property
    def segments(self) -> tuple[Segment, ...]: ...
    @property
    def host_segments(self) -> tuple[Segment, ...]: ...
    @property
    def crossings(self) -> int: ...
    @property
    def bytes_to_host(self) -> int: ...
    @property
    def bytes_to_device(self) -> int: ...
    @property
    def exact(self) -> bool: ...
    @property
    def blocks(self) -> bool: ...
    @property
    def advice(self) -> tuple[str, ...]: ...
