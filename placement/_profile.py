"""`placement.profile`: what the callbacks really did."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from placement._host import crossing, pending
from placement._wording import human_bytes, table

# Guards the totals of every profile, since callbacks end on any thread.
_lock = threading.Lock()


@dataclass(frozen=True)
class SegmentProfile:
    """The totals of the callback segments with one name.

    Attributes:
        name: As in the plan.
        calls: How many crossings ran.
        seconds: The time that they spent on the host.
        bytes_in: All that they received.
        bytes_out: All that they returned.
        failures: How many failures `catch=` has turned into a false `ok`.
    """

    name: str
    calls: int = 0
    seconds: float = 0.0
    bytes_in: int = 0
    bytes_out: int = 0
    failures: int = 0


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
                f"{s.seconds / max(s.calls, 1) * 1e6:,.0f} us",
                human_bytes(s.bytes_in),
                human_bytes(s.bytes_out),
            )
            for s in self.segments
        ]
        if any(s.failures for s in self.segments):
            header += ("failures",)
            rows = [(*row, f"{s.failures:,}") for row, s in zip(rows, self.segments)]
        return table(header, rows, right_aligned=header[1:])

    def _record(self, ended: crossing.Crossing, seconds: float) -> None:
        with _lock:
            total = self._totals.get(ended.name) or SegmentProfile(ended.name)
            self._totals[ended.name] = dataclasses.replace(
                total,
                calls=total.calls + 1,
                seconds=total.seconds + seconds,
                bytes_in=total.bytes_in + ended.sizes[0],
                bytes_out=total.bytes_out + ended.sizes[1],
            )

    def _record_failure(self, running: crossing.Crossing) -> None:
        with _lock:
            total = self._totals.get(running.name) or SegmentProfile(running.name)
            self._totals[running.name] = dataclasses.replace(total, failures=total.failures + 1)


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
    crossing.observers.append(result._record)
    crossing.failure_observers.append(result._record_failure)
    try:
        yield result
        pending.wait()
    finally:
        crossing.observers.remove(result._record)
        crossing.failure_observers.remove(result._record_failure)
