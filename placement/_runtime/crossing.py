"""The function that a callback runs: a segment's steps, with failures and bookkeeping."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from placement._runtime import activity, failures, profile, watchdog
from placement._runtime.activity import Label
from placement._runtime.rules import Step

_serials = itertools.count()


def _observed(step: Step, label: Label, operands: Sequence[Any]) -> tuple[Any, ...]:
    start = time.perf_counter()
    try:
        with jax.profiler.TraceAnnotation(label.name):
            return step(*operands)
    finally:
        profile.record(label, time.perf_counter() - start)


def tracked(
    step: Step, label: Label, on_error: Callable[[BaseException], tuple[Any, ...]] | None = None
) -> Step:
    """`step`, seen by profiles and the watchdog. `on_error` handles what it raises."""
    watchdog.start()
    running, profiles, thread = activity.running, profile.active, threading.get_ident
    serials, is_tracing = _serials, jax.profiler.TraceAnnotation.is_enabled

    def run(*operands: Any) -> tuple[Any, ...]:
        serial = next(serials)
        try:
            running[serial] = label, thread()
            if profiles or is_tracing():
                return _observed(step, label, operands)
            return step(*operands)
        except BaseException as error:
            if on_error is None:
                raise
            return on_error(error)
        finally:
            running.pop(serial, None)

    return run


def raising(step: Step, label: Label) -> Step:
    """A callback that fails its program if `step` raises."""

    def fail(error: BaseException) -> tuple[Any, ...]:
        raise failures.failure(failures.record(error, label)) from None

    return tracked(step, label, fail)


def reporting(step: Step, label: Label, results: Sequence[Any], takes_flag: bool) -> Step:
    """A callback that returns a flag first: 0, or the number of a failure and then zeros.

    With `takes_flag` its first operand is such a flag, and it runs nothing once that is set.
    """
    good = np.zeros((), np.int32)

    def failed(number: Any) -> tuple[Any, ...]:
        return np.asarray(number, np.int32), *(np.zeros(a.shape, a.dtype) for a in results)

    run = tracked(
        lambda *operands: (good, *step(*operands)),
        label,
        lambda error: failed(failures.record(error, label)),
    )
    return (lambda flag, *xs: failed(flag) if flag else run(*xs)) if takes_flag else run


def raise_reported(flag: np.ndarray) -> tuple[Any, ...]:
    raise failures.failure(int(flag))
