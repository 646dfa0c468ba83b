"""A warning for a crossing that seems stuck. It samples, so crossings read no clock."""

import contextlib
import logging
import threading
import time

from placement import _source
from placement._runtime import activity, workers

WARN_AFTER = 60.0

_logger = logging.getLogger("placement")
_started = threading.Lock()


def start() -> None:
    if _started.acquire(blocking=False):
        # Some Pythons start no thread once the main one has ended.
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=_watch, name="placement-watchdog", daemon=True).start()


def _watch() -> None:
    due: dict[int, float] = {}
    while True:
        time.sleep(WARN_AFTER / 30)
        now, running = time.monotonic(), activity.running.copy()
        due = {serial: due.get(serial, now + WARN_AFTER) for serial in running}
        for serial, (label, thread) in running.items():
            if now >= due[serial] and not label.timed:
                due[serial] = float("inf")
                _logger.warning(
                    "The host segment %s has run for %g s, and its program is waiting. Pass "
                    "`timeout=` to a Python body to bound it. It is at:\n%s",
                    _source.describe(label.name, label.line),
                    WARN_AFTER,
                    workers.stack_of(thread),
                )
