"""One warning for each run of a crossing that seems stuck."""

import contextlib
import functools
import logging
import math
import time
import weakref
from typing import Protocol, cast

from placement._host import jobs

# How long a crossing runs before the warning.
WARN_AFTER = 60.0

_logger = logging.getLogger("placement")


class Watched(Protocol):
    """What the watchdog needs of a crossing."""

    name: str
    label: str
    collective_limit: str

    def is_bounded(self) -> bool: ...


def running_crossings() -> dict[jobs.Job, Watched]:
    """The crossings that a program or an eager caller is waiting for, by their jobs."""
    return {job: cast(Watched, job.owner) for job in jobs.running_without_worker()}


@functools.cache
def start() -> None:
    with contextlib.suppress(RuntimeError):  # Some Pythons start no thread at exit.
        jobs.start_thread("placement-watchdog", _watch)


jobs.after_fork(start.cache_clear)


def _watch() -> None:
    """Look at the running crossings from time to time, so that they need not read a clock."""
    due: weakref.WeakKeyDictionary[jobs.Job, float] = weakref.WeakKeyDictionary()
    while True:
        time.sleep(WARN_AFTER / 30)
        _look(due)


def _look(due: "weakref.WeakKeyDictionary[jobs.Job, float]") -> None:
    now = time.monotonic()
    for job, crossing in running_crossings().items():
        if now >= due.setdefault(job, now + _patience(crossing)):
            due[job] = math.inf
            _warn(crossing, job)


def _patience(crossing: Watched) -> float:
    if crossing.collective_limit:
        return WARN_AFTER / 4  # By default XLA aborts after a minute, so warn well before that.
    if crossing.is_bounded():
        return math.inf
    return WARN_AFTER


def _warn(crossing: Watched, job: jobs.Job) -> None:
    advice = "Pass `timeout=` to a Python body to bound it."
    if crossing.collective_limit:
        advice = (
            "If another device waits for it in a collective for a minute, XLA aborts the process. "
            "Move the call out of control flow that differs between shards, or raise the limit "
            f"with `XLA_FLAGS=--{crossing.collective_limit}=SECONDS`."
        )
    _logger.warning(
        "The host segment %s has run for %g s, and its program is waiting. %s It is at:\n%s",
        crossing.label,
        _patience(crossing),
        advice,
        job.stack(),
    )
