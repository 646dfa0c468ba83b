"""`placement.profile`: what the callbacks really did."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from placement._plan import units
from placement._runtime import pending
from placement._runtime.activity import Label


@dataclass(frozen=True)
class SegmentProfile:
    """The totals of the callback segments with one name.

    Attributes:
        name: As in the plan.
        calls: How many crossings ran.
        seconds: The time that they spent on the host.
        bytes_in: All that they received.
        bytes_out: All that they returned.
    """

    name: str
    calls: int = 0
    seconds: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0


class Profile:
    """The callbacks that ran in a `with placement.profile()` block. It prints as a table."""

    def __init__(self) -> None:
        self._totals: dict[str, SegmentProfile] = {}

    @property
    def segments(self) -> tuple[SegmentProfile, ...]:
        """One entry for each name, in the order of their first calls."""
        return tuple(self._totals.values())

    def __repr__(self) -> str:
        if not self._totals:
            return "no callback ran"
        header = ("segment", "calls", "seconds", "per call", "bytes in", "bytes out")
        rows = [
            (
                s.name,
                f"{s.calls:,}",
                f"{s.seconds:.4f}",
                f"{s.seconds / s.calls * 1e6:,.0f} us",
                units.human_bytes(s.bytes_in),
                units.human_bytes(s.bytes_out),
            )
            for s in self.segments
        ]
        return units.table(header, rows, right_aligned=header[1:])


# Not thread-local, since callbacks run on the runtime's threads.
active: list[Profile] = []
_lock = threading.Lock()


def record(label: Label, seconds: float) -> None:
    with _lock:
        for open_profile in active:
            total = open_profile._totals.get(label.name) or SegmentProfile(label.name)
            open_profile._totals[label.name] = dataclasses.replace(
                total,
                calls=total.calls + 1,
                seconds=total.seconds + seconds,
                bytes_in=total.bytes_in + label.bytes_in,
                bytes_out=total.bytes_out + label.bytes_out,
            )


@contextlib.contextmanager
def profile() -> Iterator[Profile]:
    """Count and time the callback segments that run in a `with` block, on any thread.

    Entering and leaving the block wait for queued programs, so it sees exactly its own calls.
    `compute_on` segments run inside XLA and do not appear; JAX's profiler shows them by name.

    Examples:
        >>> import jax.numpy as jnp, placement
        >>> f = placement.jit(placement.on_host(jnp.sin, via="callback"))
        >>> with placement.profile() as seen:
        ...     _ = f(jnp.ones(4))
        >>> [(s.name, s.calls, s.bytes_in) for s in seen.segments]
        [('sin', 1, 16)]
    """
    result = Profile()
    pending.wait()
    with _lock:
        active.append(result)
    try:
        yield result
        pending.wait()
    finally:
        with _lock:
            active.remove(result)
