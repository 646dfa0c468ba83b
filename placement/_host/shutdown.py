"""The end of the process: pending and queued effects run first, however it ends normally."""

import atexit
import functools
import multiprocessing.util
import os
import signal
import sys
import time
from collections.abc import Sequence

from placement._host import jobs, pending, programs, queues
from placement._host.programs import ProgramRuntime

# How long a program without effects may go on. Nothing is left to read its results.
_PATIENCE_SECONDS = 2.0
# How long the crossings of a cancelled program may take to end.
_GRACE_SECONDS = 0.5

# The process that has run `_finish_for_good`.
_finished_in: int | None = None


@functools.cache
def prepare() -> None:
    """Call it once JAX's backends exist, so that we finish before their own handlers run."""
    atexit.register(_finish)


def _finish() -> None:
    """Let pending work end. A callback that starts after Python has gone aborts the process."""
    if _finished_in == os.getpid():
        return
    runtimes = list(programs.every)
    try:
        is_stuck = not _cancel([each for each in runtimes if each.has_interrupted_program()])
        if not is_stuck:
            _wait_for_programs(runtimes)
        queues.drain_all(lambda: None)
    except KeyboardInterrupt:
        print("placement: interrupted, so queued effects were not run.", file=sys.stderr)
        _note_finished()
        is_stuck = not _cancel(runtimes)
    queues.print_unseen_failures()
    if is_stuck:
        _die_of_interrupt()


def _wait_for_programs(runtimes: Sequence[ProgramRuntime]) -> None:
    # JAX's own waits take no timeout, and not all of them take Ctrl-C.
    jobs.Job().start(pending.wait_for_effects).wait(None)
    everything = jobs.Job().start(pending.wait)
    if not everything.wait(_PATIENCE_SECONDS):
        _cancel([each for each in runtimes if not any(body.effect for body in each.bodies())])
        everything.wait(None)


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


def _finish_for_good() -> None:
    """Finish what later handlers have started. After this, an effect runs as it is queued."""
    _finish()
    if _finished_in != os.getpid():
        _note_finished()
        queues.close()


def _finish_in_child(_: object = None) -> None:
    """A forked child of `multiprocessing` runs these finalizers, and no handler of `atexit`."""
    multiprocessing.util.Finalize(None, _finish_for_good, exitpriority=100)


atexit.register(_finish_for_good)
multiprocessing.util.register_after_fork(_finish_in_child, _finish_in_child)
if multiprocessing.parent_process() is not None:
    _finish_in_child()
