"""`Job`: the one way in which host work gets onto a thread, is awaited, and is stopped."""

import _thread
import atexit
import contextlib
import contextvars
import ctypes
import functools
import itertools
import math
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from placement._errors import HostTimeout

T = TypeVar("T")

# The longest that a wait goes without running Python code. Only then can an exception that was
# sent to the waiting thread, or a signal that another thread took, be raised in it.
_WAKE_SECONDS = 0.1
# How long a stopped job gets to end, before it is stopped again or the process exits without it.
_ENDING_SECONDS = 1.0
# XLA's own threads have this much, and LAPACK needs it.
_LEAST_STACK = 8 << 20
# Stands for a stack without a limit. Only the pages that are used take memory.
_LARGE_STACK = 256 << 20

# The jobs that are running now, each with the identifier of its thread.
running: dict["Job", int] = {}
# The jobs that a later callback will ask for by number.
_by_ticket: dict[int, "Job"] = {}
_numbers = itertools.count()
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_starting = threading.Lock()


class Stopped(BaseException):
    """Ends a job that nobody waits for. It is no `Exception`, which a retry loop would catch."""


class Job:
    """One call of a function, on a worker or on the thread that asks for it.

    Attributes:
        owner: The crossing that it belongs to, if Ctrl-C and the watchdog should see it.
        context: Its context variables, if it runs on a worker.
        seconds: How long it took on a worker, from `start` to its end.
    """

    # Each crossing makes a job, so there is no `__init__` to call.
    owner: object = None
    context: contextvars.Context | None = None
    seconds = 0.0
    is_stopped = False
    is_finished = False
    _finished: "queue.SimpleQueue[None]"
    _awaited_by: int | None = None
    _stops_again_at = math.inf
    _value: Any = None
    _error: BaseException | None = None

    def run_here(self, fun: Callable[..., T], args: Sequence[object]) -> T:
        """Call `fun` on this thread, where `stop` can end it."""
        try:
            running[self] = threading.get_ident()
            if self.is_stopped:
                raise Stopped
            return fun(*args)
        finally:
            # Python raises a sent exception only after a call, so this one is always made.
            running.pop(self, None)

    def start(
        self,
        fun: Callable[[], object],
        on: "Pool | Worker | None" = None,
        context: contextvars.Context | None = None,
    ) -> Self:
        """Call `fun` on a worker, with this thread's context variables, such as `np.errstate`."""
        self._finished = queue.SimpleQueue()
        self.context = contextvars.copy_context() if context is None else context
        task = _Task(self, fun, self.context, time.monotonic())
        try:
            (on or _shared).submit(task)
        except RuntimeError:
            # Some Pythons start no thread at exit, when effects may still be pending.
            task.run()
            task.announce()
        return self

    def wait(self, timeout: float | None) -> bool:
        """Whether a job that has been started has finished within `timeout` seconds."""
        left = math.inf if timeout is None else timeout
        deadline = time.monotonic() + left
        try:
            self._awaited_by = threading.get_ident()
            while not self.is_finished and left > 0:
                try:  # noqa: SIM105  (`suppress` would show `Empty` as the context of a Ctrl-C.)
                    self._finished.get(timeout=min(left, _WAKE_SECONDS))
                except queue.Empty:
                    pass
                left = deadline - time.monotonic()
        finally:
            self._awaited_by = None
        return self.is_finished

    def result(self) -> Any:
        """What the finished function returned. If it raised, so does this."""
        if self._error is None:
            return self._value
        try:
            raise self._error
        finally:
            self._error = None  # Its traceback leads back to this job.

    def stop(self, error: type[BaseException] = Stopped) -> None:
        """Raise `error` in this job when it next runs Python code, unless it has ended."""
        if self.is_finished or (self.is_stopped and error is Stopped):
            return  # A second `Stopped` would only cut its cleaning up short.
        self._send(error)

    def _send(self, error: type[BaseException]) -> None:
        threads = map(ctypes.c_ulong, filter(None, map(running.get, [self])))
        errors = itertools.repeat(ctypes.py_object(error))
        sending = map(ctypes.pythonapi.PyThreadState_SetAsyncExc, threads, errors)
        if error is Stopped:  # A body may catch Ctrl-C, and go on.
            self._stops_again_at = time.monotonic() + _ENDING_SECONDS
        self.is_stopped = True
        if self in running:
            _notices_of_stops().put(None)
        # This line runs no Python code and keeps the GIL. So the job cannot end between the look
        # at its thread and the sending, and the exception never reaches other work on that thread.
        list(sending)

    def stack(self) -> str:
        """Where it is now, or where the job is that it waits for."""
        thread = running.get(self)
        if thread is None:
            return ""
        for other in running.copy():
            if other._awaited_by == thread:
                return other.stack()
        frame = sys._current_frames().get(thread)
        if frame is None:
            return ""
        return "".join(traceback.format_stack(frame))

    def ticket(self, owner: object) -> int:
        """A positive int32, by which `find` and `claim` give this job of the crossing `owner`."""
        self.owner = owner
        number = 1 + next(_numbers) % (2**31 - 1)
        _by_ticket[number] = self
        return number


@functools.cache
def _notices_of_stops() -> "queue.SimpleQueue[None]":
    notices: queue.SimpleQueue[None] = queue.SimpleQueue()
    with contextlib.suppress(RuntimeError):
        # Unlike `threading`, this is safe from Ctrl-C, and no debugger traces the new thread.
        _thread.start_new_thread(_follow_stops, (notices,))
    return notices


def _follow_stops(notices: "queue.SimpleQueue[None]") -> None:
    """Look after the jobs that have been stopped, for as long as any of them is running.

    Python 3.11 has one flag for all threads that says that an exception has been sent. While it is
    set, a thread under a profiler or debugger spins at its next function call. A job that is stuck
    in C code may never take its exception, so this thread takes one of its own, which clears the
    flag. The job's thread sets the flag again whenever it gets the GIL.
    """
    this_thread = ctypes.c_ulong(threading.get_ident())
    while True:
        notices.get()
        while _is_any_still_stopping():
            time.sleep(_WAKE_SECONDS)
            _stop_again()
            with contextlib.suppress(Stopped):
                ctypes.pythonapi.PyThreadState_SetAsyncExc(this_thread, ctypes.py_object(Stopped))


def _is_any_still_stopping() -> bool:
    return any(job.is_stopped for job in running.copy())


def _stop_again() -> None:
    """Python drops an exception that lands in a finalizer, or in JAX's hook for garbage."""
    now = time.monotonic()
    handled = sys._current_exceptions()
    for job, thread in running.copy().items():
        # Python 3.11 has a triple for each thread.
        is_cleaning_up = handled.get(thread) not in (None, (None, None, None))
        if now > job._stops_again_at and not is_cleaning_up and not job.is_finished:
            job._send(Stopped)


def running_without_worker() -> list[Job]:
    """The running jobs that are on the thread which asked for them, as each crossing is."""
    return [job for job in running.copy() if job.context is None]


def find(ticket: int) -> Job | None:
    return _by_ticket.get(ticket)


def claim(ticket: int) -> Job | None:
    """The job of a ticket, which is then spent. `None` if Ctrl-C has stopped that job."""
    return _by_ticket.pop(ticket, None)


def stop_unclaimed(is_chosen: Callable[[object], bool]) -> None:
    """Stop the jobs with a ticket whose owners are chosen, since their program has been ended."""
    for ticket, job in _by_ticket.copy().items():
        if is_chosen(job.owner):
            _by_ticket.pop(ticket, None)
            job.stop()


def run(
    fun: Callable[[], T],
    label: str,
    timeout: float | None,
    pool: "Pool | None" = None,
) -> T:
    """Call `fun` on a worker and wait for it. It is stopped if the wait ends in any other way."""
    job = Job()
    try:
        job.start(fun, pool)
        if not job.wait(timeout):
            whereabouts = f"It was at:\n{job.stack()}"
        elif timeout is not None and job.seconds > timeout:
            whereabouts = f"It took {job.seconds:.3g} s, and may have held the GIL all that time."
        else:
            return job.result()
    finally:
        job.stop()
    raise overdue(label, timeout, whereabouts)


def overdue(label: str, timeout: float | None, whereabouts: str) -> HostTimeout:
    return HostTimeout(
        f"{label} ran past its timeout of {timeout:g} s. Raise `timeout=`, or find why it is "
        f"slow. {whereabouts}"
    )


class _Task:
    """A job on its way to a worker. The job does not hold its function, and so its arguments."""

    def __init__(
        self, job: Job, fun: Callable[[], object], context: contextvars.Context, since: float
    ) -> None:
        self.job = job
        self._fun = fun
        self._context = context
        self._since = since

    def run(self) -> None:
        try:
            self.job._value = self.job.run_here(self._context.run, [self._fun])
        except BaseException as error:
            self.job._error = error
        del self._fun
        self.job.seconds = time.monotonic() - self._since

    def announce(self) -> None:
        self.job.is_finished = True
        self.job._finished.put(None)


class Worker:
    """A thread that runs jobs in order. It is a daemon, since a body may never return.

    Args:
        idle: The list that it joins whenever it has finished a job.
    """

    def __init__(self, name: str, idle: list["Worker"] | None = None) -> None:
        self._idle = idle
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._thread = start_thread(name, self._serve)

    def submit(self, task: _Task) -> None:
        self._tasks.put(task)

    def close(self) -> None:
        """Have the thread end after the jobs that it has been given."""
        self._tasks.put(None)

    def retire(self) -> None:
        """Let the thread free its state before Python ends. SciPy's sparse solver needs that."""
        self.close()
        self._thread.join(1)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        task = self._tasks.get()
        if task is None:
            return False
        task.run()
        # A job that was stopped may have left anything in the thread's own state.
        is_fit = not task.job.is_stopped
        if is_fit and self._idle is not None:
            self._idle.append(self)
        task.announce()
        return is_fit


class Pool:
    """Workers that are used again. Each job gets one to itself."""

    def __init__(self) -> None:
        self._idle: list[Worker] = []
        _pools.add(self)
        weakref.finalize(self, _close_all, self._idle).atexit = False

    def submit(self, task: _Task) -> None:
        try:
            worker = self._idle.pop()
        except IndexError:
            worker = Worker("placement-body", self._idle)
        worker.submit(task)

    def reserve(self) -> None:
        """Have a worker ready for a job that starts at exit, when some Pythons start no thread."""
        if not self._idle:
            with contextlib.suppress(RuntimeError):
                self._idle.append(Worker("placement-body", self._idle))

    def retire(self) -> None:
        while self._idle:
            self._idle.pop().retire()


def _close_all(workers: list[Worker]) -> None:
    for worker in workers:
        worker.close()


_shared = Pool()


def reserve(pool: Pool | None = None) -> None:
    (pool or _shared).reserve()


def start_thread(name: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread whose stack is at least as large as that of the main thread."""
    thread = threading.Thread(target=target, name=name, daemon=True)
    with _starting:
        # Python has only one setting for all new threads, which cannot be read without a change.
        before = threading.stack_size()
        try:
            threading.stack_size(max(before, _stack_size()))
            thread.start()
        finally:
            threading.stack_size(before)
    return thread


def _stack_size() -> int:
    if sys.platform == "win32":
        return _LEAST_STACK
    import resource

    limit = resource.getrlimit(resource.RLIMIT_STACK)[0]
    if limit == resource.RLIM_INFINITY:
        return _LARGE_STACK
    return min(max(limit, _LEAST_STACK), _LARGE_STACK)


def after_fork(reset: Callable[[], object]) -> None:
    """Have a forked child call `reset`. It has only the thread that forked."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def _forget_other_threads() -> None:
    global _starting
    _starting = threading.Lock()
    _by_ticket.clear()
    running.clear()
    _notices_of_stops.cache_clear()
    for pool in _pools:
        pool._idle.clear()


def _retire_all() -> None:
    for pool in list(_pools):
        pool.retire()
    # A thread that returns from C++ code while Python is ending aborts the process.
    deadline = time.monotonic() + _ENDING_SECONDS
    while _is_any_still_stopping() and time.monotonic() < deadline:
        time.sleep(0.01)


after_fork(_forget_other_threads)
# Handlers run last in, first out, so this one runs after those of `shutdown`.
atexit.register(_retire_all)
