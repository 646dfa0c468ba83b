"""The end of the process: pending and queued effects run first, however it ends normally."""

import atexit
import functools
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence

from placement._host import jobs, pending, programs, queues
from placement._host.programs import ProgramRuntime

# How long a program without effects may go on. Nothing is left to read its results.
_PATIENCE_SECONDS = 2.0
# How long the crossings of a cancelled program may take to end.
_GRACE_SECONDS = 0.5
# How long the exit waits for effects before it says so.
_SILENT_SECONDS = 5.0

# Some Pythons start no thread at exit, and pending bodies may need all the shared workers.
_pool = jobs.Pool()
# The process that has run `_finish_for_good`.
_finished_in: int | None = None


@functools.cache
def prepare() -> None:
    """Call it before a body can run, so that effects end before the handlers that exist by now."""
    atexit.register(_finish, [_wait_for_effects])
    _pool.reserve()


def _finish(waits: Sequence[Callable[[], None]]) -> None:
    """Run `waits`, unless Ctrl-C gives up on them, and report the failures that nobody has seen."""
    if _finished_in == os.getpid():
        return
    runtimes = list(programs.every)
    try:
        is_stuck = not _cancel([each for each in runtimes if each.has_interrupted_program()])
        if is_stuck:
            waits = [_wait_for_queues]
        for wait in waits:
            wait()
    except KeyboardInterrupt:
        print("placement: interrupted, so queued effects were not run.", file=sys.stderr)
        _note_finished()
        is_stuck = not _cancel(runtimes)
    queues.print_unseen_failures()
    if is_stuck:
        _die_of_interrupt()


def _wait_for_queues() -> None:
    queues.drain_all(lambda: None)


def _wait_for_effects() -> None:
    if programs.every:
        # JAX's wait for an effect takes no Ctrl-C, so it runs on a worker.
        effects = jobs.Job().start(pending.wait_for_effects, _pool)
        if not effects.wait(_SILENT_SECONDS):
            print("placement: waiting for effects. Ctrl-C gives up on them.", file=sys.stderr)
            effects.wait(None)
    _wait_for_queues()


def _wait_for_other_programs() -> None:
    """A callback that starts after Python has gone would abort the process."""
    runtimes = list(programs.every)
    if not runtimes:
        return
    without_effects = [each for each in runtimes if not any(b.effect for b in each.bodies())]
    have_ended = threading.Event()

    def cancel_if_slow() -> None:
        if not have_ended.wait(_PATIENCE_SECONDS):
            _cancel(without_effects)

    timer = jobs.Job().start(cancel_if_slow, _pool)
    try:
        # A client keeps the order of each thread's programs alone, so this thread must do the wait.
        pending.wait()
    finally:
        have_ended.set()
    timer.wait(None)


def _cancel(runtimes: Sequence[ProgramRuntime]) -> bool:
    """End the programs of `runtimes`. False if a body is in a call that cannot be interrupted."""
    for runtime in runtimes:
        runtime.cancel()
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(runtime.running_crossings() for runtime in runtimes):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _die_of_interrupt() -> None:
    """JAX's own shutdown would wait for the stuck body that the user has interrupted."""
    sys.stdout.flush()
    sys.stderr.flush()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.kill(os.getpid(), signal.SIGINT)


def _note_finished() -> None:
    global _finished_in
    _finished_in = os.getpid()


def _finish_for_good(threads_have_ended: bool = True) -> None:
    """Finish all that is pending. After this, whoever queues an effect also waits for it."""
    _finish([_wait_for_effects, _wait_for_other_programs, _wait_for_queues])
    if _finished_in != os.getpid():
        _note_finished()
        queues.close()
        if threads_have_ended:
            queues.retire_all()


def _finish_in_child(_: object = None) -> None:
    """A forked child of `multiprocessing` runs these finalizers, and no handler of `atexit`."""
    # They run before its other threads are joined, and those may go on queuing calls.
    multiprocessing.util.Finalize(None, _finish_for_good, args=[False], exitpriority=100)


atexit.register(_finish_for_good)
multiprocessing.util.register_after_fork(_finish_in_child, _finish_in_child)
if multiprocessing.parent_process() is not None:
    _finish_in_child()
