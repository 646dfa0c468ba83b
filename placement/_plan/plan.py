"""`Plan` and `Segment`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Segment:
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
class Plan:
    target: Literal["cpu", "gpu", "tpu"]
    segments: tuple[Segment, ...]
    crossings: int
    bytes_to_host: int
    bytes_to_device: int
    exact: bool
    blocks: bool
    advice: tuple[str, ...]
    _function: str = "the program"

    @property
    def host_segments(self) -> tuple[Segment, ...]:
        return tuple(segment for segment in self.segments if segment.side == "host")
