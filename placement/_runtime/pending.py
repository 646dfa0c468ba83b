"""Waiting for queued programs that hold callbacks: for a profile, and at exit."""

import atexit
import contextlib
import os
import signal
import sys
import time
from typing import Any

from placement._compat import effects, runtime
from placement._runtime import activity, clients, interrupts

_backends: set[Any] = set()


def watch(backend: Any) -> None:
    """Note that programs on `backend` may call back."""
    if not _backends:
        # Handlers run last in, first out, so this one runs while JAX's backends still exist.
        atexit.register(_at_exit)
    _backends.add(backend)
    effects.watch_this_thread()


def wait() -> None:
    """Wait for all that is queued on the watched backends."""
    if clients.current_depth():
        return  # One of those programs is waiting for this very body.
    # A client keeps the order of each thread's programs, but not between threads.
    effects.wait_for_all_threads()
    for backend in list(_backends):
        for device in backend.local_devices():
            runtime.wait_for_device(device)


def _at_exit() -> None:
    """Let pending effects finish. A callback that starts after Python has gone aborts."""
    if not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        with contextlib.suppress(KeyboardInterrupt):
            wait()
            return
    deadline = time.monotonic() + 0.5
    while activity.running and time.monotonic() < deadline:
        interrupts.interrupt()
        time.sleep(0.05)
    if activity.running:
        # The body is in a call that cannot be interrupted, and JAX's shutdown would wait for it.
        sys.stdout.flush()
        sys.stderr.flush()
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.kill(os.getpid(), signal.SIGINT)
