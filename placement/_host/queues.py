"""Background effects. Each function has a bounded queue of calls, and one thread for them."""

import contextlib
import contextvars
import functools
import logging
import math
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from placement import _source
from placement._errors import HostTimeout
from placement._host import clients, jobs
from placement._host.bodies import Body, Step
from placement._host.failures import add_note
from placement._wording import count

# What a queue holds, with the call that is running. An empty one takes a call of any size.
MOST_CALLS = 1024
MOST_BYTES = 256 << 20
# How long calls are skipped behind a failure that nobody has seen, before that is logged.
WARN_AFTER = 10.0
_RETRY_SECONDS = 0.0005

_logger = logging.getLogger("placement")


@dataclass
class _Failure:
    error: BaseException
    label: str
    warns_at: float
    skipped: int = 0

    def noted(self) -> BaseException:
        where = f"Raised on the host, in the background effect {self.label}."
        add_note(self.error, f"{where} Skipped behind it: {count(self.skipped, 'call')}.")
        return self.error


class Queue:
    """The calls of one function. After a failure they are skipped, until that has been raised.

    Attributes:
        pool: Has the thread of the calls with a timeout, since the queue's own must never be lost.
        nested: How many calls it has taken from inside Python bodies.
    """

    def __init__(self) -> None:
        self.pool = jobs.Pool()
        self.nested = 0
        self._label = ""
        self.empty()

    def empty(self) -> None:
        """Start without calls and without a thread, as a forked child must."""
        # No `Condition`, since a Ctrl-C inside its Python code could leave the lock held. The
        # worker never takes this one, so a signal handler can wait for it at any time.
        self._putting = threading.RLock()
        self._failing = threading.RLock()
        # The size of each call that has not ended, oldest first.
        self._sizes: dict[jobs.Job, int] = {}
        self._worker: jobs.Worker | None = None
        # All calls run in this, so the function can keep state in context variables.
        self._context = contextvars.Context()

    def putting(self, step: Step, body: Body) -> Step:
        """The step that queues a call of `step`. It takes over its operands."""
        # A call from inside a body never waits for room, since that might be a wait for itself.
        is_nested = clients.current_depth() > 0
        self._start_worker()

        def put(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            call = functools.partial(self._call, body, step, operands)
            worker = self._start_worker()
            if worker is None:
                call()  # Python is shutting down.
                print_unseen_failures()
                return ()
            size = sum([operand.nbytes for operand in operands])
            while not self._try_to_put(call, size, worker, is_nested):
                time.sleep(_RETRY_SECONDS)
            if _is_closed and not is_nested:
                _drain_for_good()
            return ()

        return put

    def _start_worker(self) -> jobs.Worker | None:
        if self._worker is None and not _is_closed:
            # Some Pythons start no thread at exit.
            with self._putting, contextlib.suppress(RuntimeError):
                if self._worker is None:
                    self._worker = jobs.Worker("placement-effect")
                    weakref.finalize(self, self._worker.close).atexit = False
        return self._worker

    def _try_to_put(
        self, call: Callable[[], None], size: int, worker: jobs.Worker, is_nested: bool
    ) -> bool:
        job = jobs.Job()
        with self._putting:
            sizes = list(self._sizes.values())
            is_full = len(sizes) >= MOST_CALLS or sum(sizes) + size > MOST_BYTES
            if is_full and sizes and not is_nested:
                return False
            self.nested += is_nested
            work = functools.partial(self._call_and_make_room, job, call)
            try:
                self._sizes[job] = size
                job.start(work, worker, self._context)
            except BaseException:
                self._sizes.pop(job, None)  # After Ctrl-C the call may never run.
                raise
        return True

    def _call_and_make_room(self, job: jobs.Job, call: Callable[[], None]) -> None:
        call()
        self._sizes.pop(job, None)

    def _call(self, body: Body, step: Step, operands: Sequence[np.ndarray]) -> None:
        self._label = _source.describe(body.name, body.line)
        with self._failing:
            failure = failures.get(self)
            if failure is not None:
                failure.skipped += 1
        try:
            if failure is None:
                with jax.profiler.TraceAnnotation(body.name):
                    step(*operands)
            elif time.monotonic() > failure.warns_at:
                failure.warns_at = math.inf
                text = "The background effect %s failed with %r. Its calls are skipped until %s."
                until = "`placement.wait()` has raised that"
                _logger.error(text, self._label, failure.error, until)
        except BaseException as error:
            failures[self] = _Failure(error, self._label, time.monotonic() + WARN_AFTER)

    def drain(self, timeout: float | None = None) -> bool:
        """Whether the calls that are queued now have ended within `timeout` seconds."""
        worker = self._worker
        if worker is None:
            return True
        last = jobs.Job().start(lambda: None, worker)
        return last.wait(timeout) or not self._sizes

    def overdue(self, timeout: float | None) -> HostTimeout:
        calls = list(self._sizes)
        stack = calls[0].stack() if calls else ""
        return HostTimeout(
            f"`placement.wait` gave up after {timeout} s, since the background effect "
            f"{self._label} has {count(len(calls), 'call')} left. They go on, so wait again, or "
            f"find why it is slow. It was at:\n{stack}"
        )

    def take_failure(self) -> BaseException | None:
        """The exception of its failure, once all that is queued behind that has been skipped."""
        self.drain()
        with self._failing:
            failure = failures.pop(self, None)
        if failure is None:
            return None
        return failure.noted()

    def retire(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.retire()


# Those that nobody has seen, oldest first.
failures: dict[Queue, _Failure] = {}
# Set once nothing will drain the queues any more. A call is then awaited at once.
_is_closed = False
_lock = threading.RLock()
_by_function = weakref.WeakValueDictionary[Hashable, Queue]()
_by_body = weakref.WeakKeyDictionary[Body, Queue]()


def of(body: Body) -> Queue:
    """The queue of a function, however often that is marked. It lives as long as the function."""
    fun = body.fun
    owner: object = fun
    # Each access to a method makes a new object.
    if isinstance(fun, (types.MethodType, types.BuiltinMethodType)) and fun.__self__ is not None:
        owner = fun.__self__
    key = id(owner), getattr(fun, "__func__", None) or _source.name_of(fun)
    with _lock:
        found = _by_function.get(key)
        if found is None:
            found = _by_function[key] = Queue()
            with contextlib.suppress(TypeError):  # A list, for one, takes no weak reference.
                # The finalizer does nothing. It only holds the queue for as long as its owner.
                weakref.finalize(owner, id, found).atexit = False
        _by_body[body] = found
    return found


def every() -> list[Queue]:
    with _lock:
        return list(_by_function.values())


def drain_all(left: Callable[[], float | None]) -> Queue | None:
    """Wait for the queued calls, and those that they queue. Returns one that ran out of time."""
    while True:
        before = _nested_calls()
        for each in every():
            if not each.drain(left()):
                return each
        if _nested_calls() == before:
            return None


def _nested_calls() -> dict[Queue, int]:
    return {each: each.nested for each in every() if each.nested}


def failed_among(bodies: Iterable[Body]) -> list[Queue]:
    theirs = set(map(_by_body.get, bodies))
    return [each for each in failures.copy() if each in theirs]


def raise_first_failure(some: Iterable[Queue]) -> None:
    for each in some:
        error = each.take_failure()
        if error is not None:
            raise error


def close() -> None:
    """From now on, whoever queues a call also waits for it."""
    global _is_closed
    _is_closed = True
    _drain_for_good()


def _drain_for_good() -> None:
    drain_all(lambda: None)
    print_unseen_failures()


def retire_all() -> None:
    """End the threads of the closed queues. Later calls run on the thread that makes them."""
    for each in every():
        each.retire()


def print_unseen_failures() -> None:
    for each in list(failures):
        failure = failures.pop(each, None)
        if failure is None:
            continue  # Another thread has taken it.
        print("placement: a background effect failed, and nothing waited for it.", file=sys.stderr)
        traceback.print_exception(failure.noted())


def _leave_calls_to_parent() -> None:
    global _lock
    _lock = threading.RLock()
    failures.clear()
    for each in every():
        each.empty()


jobs.after_fork(_leave_calls_to_parent)
