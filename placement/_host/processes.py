"""`processes=`: the worker processes of one function. Importing this needs the extra.

Each worker is a Pebble pool of one process, which loky starts without running the user's script
again. The workers of a larger pool would share a lock and a pipe, which one that is killed at the
wrong moment leaves broken for all. Here its pool is simply replaced.
"""

import atexit
import contextlib
import functools
import math
import multiprocessing.util
import os
import signal
import struct
import subprocess
import sys
import threading
import time
import weakref
from typing import Any

import pebble
import pebble.pool.process
import psutil
from loky.backend.context import LokyContext
from loky.backend.process import LokyProcess

from placement._errors import WorkerDied
from placement._host import guard, jobs, parcels, serving
from placement._host.bodies import Body
from placement._host.chunks import Chunk, Flight, Landing, Outcome, Site

_WITHOUT_ACCELERATORS = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
}
# A thread of Pebble's may have waited for a worker, and be about to note its exit code.
_REAPING_SECONDS = 0.1
_STAMP = struct.Struct(serving.STAMP)
_every = weakref.WeakSet["_Worker"]()


class _Context(LokyContext):
    """Starts processes that see no accelerator, and remembers them."""

    def __init__(self) -> None:
        self.processes: list[LokyProcess] = []

    def Process(self, **options: Any) -> LokyProcess:  # pyright: ignore
        self.processes.append(LokyProcess(**options, env=_WITHOUT_ACCELERATORS))
        return self.processes[-1]


class _Worker:
    """One process, from its start to its death.

    Attributes:
        has_answered: Whether it has finished a chunk, and so has the function.
        has_failed_to_start: Whether it has died before its first call.
        is_second_try: Whether it replaces such a worker.
        is_busy: Whether it has a chunk whose results have not been taken.
        position: That of the latest call in its chunk, or -1 before the first.
        since: When that call started, or infinity if none is running.
    """

    has_answered = False
    has_failed_to_start = False
    is_busy = False
    position = -1
    since = math.inf
    _process: psutil.Process | None = None
    _guard: "subprocess.Popen[bytes] | None" = None
    _is_closed = False

    def __init__(self, is_second_try: bool) -> None:
        self.is_second_try = is_second_try
        self._context = _Context()
        self._progress, self._worker_end = self._context.Pipe(duplex=False)
        os.set_blocking(self._progress.fileno(), False)
        start = parcels.ByValue(serving.start_worker)
        context: Any = self._context
        self._pool = pebble.ProcessPool(1, 0, start, [self._worker_end], context)  # pyright: ignore
        _every.add(self)

    def schedule(self, parcel: parcels.Parcel) -> Any:
        self.is_busy = True
        self.position, self.since = -1, math.inf
        future = self._pool.schedule(parcel)
        if self._guard is None:
            pid = self._context.processes[0].pid
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process = psutil.Process(pid)
            command = [sys.executable, "-P", guard.__file__, str(pid)]
            self._guard = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        return future

    @property
    def exit_code(self) -> int | None:
        return self._context.processes[0].exitcode

    @property
    def is_dead(self) -> bool:
        """It gets no exit code if `SIGCHLD` is ignored, or if other code has waited for it."""
        return self.exit_code is not None or self._process is None or not self._process.is_running()

    @property
    def is_fit(self) -> bool:
        is_idle = self.has_answered and not self.is_busy and not self._is_closed
        return is_idle and self._pool.active and not self.is_dead

    def read_progress(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while stamps := os.read(self._progress.fileno(), 4096 * _STAMP.size):
                position, self.since = _STAMP.unpack(stamps[-_STAMP.size :])
                self.position = int(position)

    def close(self) -> None:
        """Kill it. The garbage collector calls this too, so it waits for no lock and no thread."""
        if self._is_closed:
            return
        self._pool.stop()
        if self._process is not None:
            guard.kill_family(self._process)
        self._is_closed = True
        if multiprocessing.util.is_exiting():
            self._clean_up()
            return
        try:
            threading.Thread(target=self._clean_up, name="placement-reaper", daemon=True).start()
        except RuntimeError:  # Some Pythons start no thread at exit.
            self._clean_up()

    def _clean_up(self) -> None:
        if self._guard is not None:
            self._guard.kill()
            self._guard.communicate()
        self._pool.join()
        self._progress.close()
        self._worker_end.close()

    def leave_to_parent(self) -> None:
        """A forked child must not keep the guard from learning of the parent's death."""
        self._is_closed = True
        if self._guard is not None and self._guard.stdin is not None:
            self._guard.stdin.close()
            self._guard.poll()  # It is no child of this process, and is then taken for ended.


class ProcessSite(Site):
    """The workers of one function. Each starts when a chunk first needs it."""

    def __init__(self, body: Body) -> None:
        super().__init__(body.workers)
        self._sender = parcels.Sender()
        self._workers: dict[int, _Worker] = {}
        _stop_pebble_last()
        # This runs when the function is dropped, or at exit once all pending programs have ended.
        multiprocessing.util.Finalize(body, _close_all, [self._workers], exitpriority=10)

    def launch(self, chunk: Chunk) -> Flight:
        if multiprocessing.util.is_exiting():
            raise chunk.body.error(
                "is called after its workers were ended at exit. Call it sooner."
            )
        if multiprocessing.current_process().daemon:
            raise chunk.body.error(
                "has `processes=`, but is called in a daemonic process, such as a worker of "
                "`multiprocessing.Pool`, which Python allows no children. Use a "
                "`concurrent.futures.ProcessPoolExecutor` in place of that pool."
            )
        worker = self._workers.get(chunk.seat)
        if worker is not None and worker.is_fit:
            parcel = self._sender.parcel(chunk, with_functions=False, abandons=False)
            # Its pool refuses the task if the worker has died just now.
            with contextlib.suppress(RuntimeError):
                return _OnWorker(worker, chunk, parcel)
        if worker is not None:
            worker.close()
        parcel = self._sender.parcel(chunk, with_functions=True, abandons=False)
        is_second_try = worker is not None and worker.has_failed_to_start
        worker = self._workers[chunk.seat] = _Worker(is_second_try)
        return _OnWorker(worker, chunk, parcel)


class _OnWorker(Flight):
    def __init__(self, worker: _Worker, chunk: Chunk, parcel: parcels.Parcel) -> None:
        self._worker = worker
        self._chunk = chunk
        try:
            self._future = worker.schedule(parcel)
            self._future.add_done_callback(chunk.wake)
        except BaseException:
            worker.close()
            raise

    def poll(self) -> Landing | None:
        worker, body = self._worker, self._chunk.body
        # The worker has written all its stamps by the time that either of these is true.
        is_dead, is_done = worker.is_dead, self._future.done()
        worker.read_progress()
        if is_done and self._future.exception() is None:
            worker.has_answered, worker.is_busy = True, False
            return parcels.landing_of(self._chunk, self._future.result())
        if is_done or is_dead:
            return self._after_death()
        if time.monotonic() > worker.since + (body.timeout or math.inf):
            worker.close()
            error = jobs.overdue(body.label, body.timeout, "Its worker process was killed.")
            return Landing({worker.position: Outcome(error=error)})
        return None

    def abandon(self) -> None:
        self._worker.close()

    def _after_death(self) -> Landing:
        worker = self._worker
        if worker.exit_code is None:
            time.sleep(_REAPING_SECONDS)
        exit_code, is_done = worker.exit_code, self._future.done()
        worker.close()
        if worker.position < 0 and worker.has_answered:
            return Landing()  # It died between two chunks, and no call was running.
        if worker.position < 0 and not worker.is_second_try:
            # Until it has a session of its own, a terminal's Ctrl-C kills it. No call is at fault.
            worker.has_failed_to_start = True
            return Landing()
        if exit_code is None and is_done:
            how = f"was lost ({self._future.exception()!r})"
        elif exit_code is None:
            how = "ended with an unknown status"
        elif exit_code < 0:
            how = f"was killed by {_name_of_signal(-exit_code)}"
        else:
            how = f"ended with exit status {exit_code}"
        when = "as it started" if worker.position < 0 else "during a call"
        error = WorkerDied(
            f"The worker process of {self._chunk.body.label} {how} {when}. The next call gets a "
            "new one. Pass `catch=placement.WorkerDied` to go on without that result."
        )
        return Landing({max(worker.position, 0): Outcome(error=error)})


def _name_of_signal(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def _close_all(workers: dict[int, _Worker]) -> None:
    while workers:
        _, worker = workers.popitem()
        worker.close()


@functools.cache
def _stop_pebble_last() -> None:
    """Pebble's own handler would stop all pools before our pending programs have ended."""
    handler = getattr(pebble.pool.process, "interpreter_shutdown", None)
    if handler is not None:
        atexit.unregister(handler)
        multiprocessing.util.Finalize(None, handler, exitpriority=5)


def _leave_workers_to_parent() -> None:
    _stop_pebble_last.cache_clear()
    for worker in list(_every):
        worker.leave_to_parent()


jobs.after_fork(_leave_workers_to_parent)
