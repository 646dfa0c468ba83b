"""`placement.wait`."""

import numbers
import time

from placement import _source
from placement._compat import context, effects
from placement._errors import HostTimeout, OptionTypeError, OptionValueError, PlacementError
from placement._host import clients, jobs, pending, queues, watchdog


def wait(timeout: float | None = None) -> None:
    """Wait until every effect of the programs that this thread has dispatched has run.

    That includes the queues of background effects, which `jax.effects_barrier` does not see. A
    queue is shared between threads, so the wait also covers what others have queued by then.

    Args:
        timeout: Seconds after which it raises `HostTimeout`. The effects go on, and none is lost.

    Raises:
        BaseException: The exception of a background effect that has failed, unchanged.

    Examples:
        >>> import jax.numpy as jnp, placement
        >>> seen = []
        >>> log = placement.on_host.effect(lambda x: seen.append(int(x)), background=True)
        >>> placement.jit(log)(jnp.int32(7))
        >>> placement.wait()
        >>> seen
        [7]
    """
    effects.TOKENS.require()
    _check(timeout)
    start = time.monotonic()

    def seconds_left() -> float | None:
        if timeout is None:
            return None
        return max(start + float(timeout) - time.monotonic(), 0)

    error = _wait_for_programs(timeout)
    late = queues.drain_all(seconds_left)
    if late:
        raise late.overdue(timeout)
    failed = list(queues.failures)
    pending.drop_failed_tokens(log=bool(failed))
    queues.raise_first_failure(failed)
    if error:
        raise error


def _check(timeout: object) -> None:
    def problem(text: str) -> str:
        return f"{_source.describe('placement.wait', _source.current_line())}: {text}"

    if isinstance(timeout, bool) or not isinstance(timeout, (numbers.Real, type(None))):
        raise OptionTypeError(problem(f"`timeout={timeout!r:.80}` is not valid. Pass seconds."))
    if timeout is not None and not 0 <= float(timeout) < 1e9:
        fix = "Pass 0 or more seconds, or None."
        raise OptionValueError(problem(f"`timeout={timeout}` is not valid. {fix}"))
    if clients.current_depth():
        where = "inside a Python body, where it could wait for itself"
    elif context.is_staging():
        where = "while JAX traces a function, which is before any effect of that runs"
    else:
        return
    raise PlacementError(problem(f"it is called {where}. Call it after the program."))


def _wait_for_programs(timeout: float | None) -> Exception | None:
    """Wait for the programs that this thread has dispatched. Returns JAX's error if one failed."""
    tokens = pending.own_tokens()
    # JAX's own wait takes no timeout and ignores Ctrl-C, so another thread does the waiting.
    job = jobs.Job().start(lambda: pending.first_failure(tokens))
    seconds = None
    if timeout is not None:
        # Even a timeout of 0 must leave time to hand the job to that thread.
        seconds = max(float(timeout), 0.05)
    if job.wait(seconds):
        return job.result()
    job.stop()
    names = ", ".join(f"`{crossing.name}`" for crossing in watchdog.running_crossings().values())
    where = f"(in {names})" if names else "on the device"
    raise HostTimeout(
        f"`placement.wait` gave up after {timeout} s, since a program is still running {where}. "
        "It goes on, so wait again, or find why it is slow."
    )
