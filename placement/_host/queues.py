"""Background effects. Each function has a bounded queue of calls, and one thread for them."""

import atexit
import contextlib
import functools
import logging
import os
import queue
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from placement import _source
from placement._errors import HostTimeout
from placement._host import clients, threads
from placement._host.bodies import Body, Step
from placement._wording import count

# What a queue holds, with the call that is running. An empty one takes a call of any size.
MOST_CALLS, MOST_BYTES = 1024, 256 << 20
# How long calls are skipped behind a failure that nobody has seen, before that is logged.
WARN_AFTER = 10.0
_RETRY_SECONDS = 0.0005

_logger = logging.getLogger("placement")
_Jobs = queue.SimpleQueue[Callable[[], None] | None]


@dataclass
class _Failure:
    error: BaseException
    label: str
    warns_at: float
    skipped: int = 0

    def noted(self) -> BaseException:
        note = f"Raised on the host, in the background effect {self.label}. "
        # A frozen exception takes no note.
        with contextlib.suppress(Exception):
            self.error.add_note(note + f"Skipped behind it: {count(self.skipped, 'call')}.")
        return self.error


class Queue:
    """The calls of one function. After a failure they are skipped, until that has been raised.

    Attributes:
        workers: Holds the thread of its calls if they have a timeout, which must be abandonable.
        nested: How many calls it has taken from inside Python bodies.
    """

    def __init__(self) -> None:
        self.workers: threads.Pool = []
        self._jobs: _Jobs = queue.SimpleQueue()
        # No `Condition`, since a Ctrl-C inside its Python code could leave the lock held.
        self._lock = threading.Lock()
        self._calls = self._bytes = self.nested = 0
        self._label = ""
        # The thread holds no reference to this object, and ends with it.
        arguments = self._jobs, self.workers
        self._thread = threading.Thread(None, _serve, "placement-effect", arguments, daemon=True)
        # The process in which the thread runs, if it does. Before Python 3.13, a Ctrl-C inside
        # `Thread.is_alive` makes that false for good.
        self._served_in: int | None = None
        with contextlib.suppress(RuntimeError):  # Some Pythons start no thread at exit.
            self._thread.start()
            self._served_in = os.getpid()
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def putting(self, step: Step, body: Body) -> Step:
        """The step that queues a call of `step`. It takes over its operands."""
        label = _source.describe(body.name, body.line)
        # A call from inside a body never waits for room, since that might be a wait for itself.
        is_bounded = not clients.current_depth()

        def put(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            size = sum([operand.nbytes for operand in operands])
            job = functools.partial(self._call, step, operands, size, label)
            while True:
                with self._lock:
                    has_room = self._calls < MOST_CALLS and self._bytes + size <= MOST_BYTES
                    if has_room or not self._calls or not is_bounded:
                        self._calls, self._bytes = self._calls + 1, self._bytes + size
                        self.nested += not is_bounded
                        self._jobs.put(job)
                        break
                time.sleep(_RETRY_SECONDS)
            if self._served_in != os.getpid():
                self._jobs.put(None)
                _serve(self._jobs, self.workers)  # Python is shutting down.
            return ()

        return put

    def _call(self, step: Step, operands: Sequence[np.ndarray], size: int, label: str) -> None:
        self._label = label
        with self._lock:
            if failure := failures.get(self):
                failure.skipped += 1
        try:
            if failure is None:
                step(*operands)
            elif time.monotonic() > failure.warns_at:
                failure.warns_at = float("inf")
                text = "The background effect %s failed with %r. Its calls are skipped until %s."
                _logger.error(text, label, failure.error, "`placement.wait()` has raised that")
        except BaseException as error:
            failures[self] = _Failure(error, label, time.monotonic() + WARN_AFTER)
        with self._lock:
            self._calls, self._bytes = self._calls - 1, self._bytes - size

    def drain(self, timeout: float | None = None) -> bool:
        """Whether the calls that are queued now have ended within `timeout` seconds."""
        if not self._calls:
            return True
        reached = queue.SimpleQueue[bool]()
        self._jobs.put(lambda: reached.put(True))
        try:
            return threads.receive(reached, timeout)
        except queue.Empty:
            return False

    def overdue(self, timeout: float | None) -> HostTimeout:
        return HostTimeout(
            f"`placement.wait` gave up after {timeout} s, since the background effect "
            f"{self._label} has {count(self._calls, 'call')} left. They go on, so wait again, or "
            f"find why it is slow. It was at:\n{threads.stack_of(self._thread.ident or 0)}"
        )

    def take_failure(self) -> BaseException | None:
        """The exception of its failure, once all that is queued behind that has been skipped."""
        self.drain()
        with self._lock:
            failure = failures.pop(self, None)
        return failure and failure.noted()

    def retire(self) -> None:
        self._jobs.put(None)
        if self._served_in == os.getpid():
            self._thread.join(1)
        self._served_in = None


def _serve(jobs: _Jobs, workers: threads.Pool) -> None:
    while job := jobs.get():
        job()
        del job
    threads.retire(workers)


# Those that nobody has seen, oldest first.
failures: dict[Queue, _Failure] = {}
_lock = threading.RLock()
_by_function = weakref.WeakValueDictionary[Hashable, Queue]()
_by_body = weakref.WeakKeyDictionary[Body, Queue]()


def of(body: Body) -> Queue:
    """The queue of a function, however often that is marked. It lives as long as the function."""
    fun = body.fun
    # Each access to a method makes a new object.
    is_method = isinstance(fun, (types.MethodType, types.BuiltinMethodType))
    owner = fun.__self__ if is_method and fun.__self__ is not None else fun
    key = id(owner), getattr(fun, "__func__", None) or _source.name_of(fun)
    with _lock:
        if (found := _by_function.get(key)) is None:
            found = _by_function[key] = Queue()
            with contextlib.suppress(TypeError):  # A list, for one, takes no weak reference.
                weakref.finalize(owner, id, found).atexit = False
        _by_body[body] = found
    return found


def every() -> list[Queue]:
    with _lock:
        return list(_by_function.values())


def drain_all(left: Callable[[], float | None]) -> Queue | None:
    """Wait for the queued calls, and those that they queue. Returns one that ran out of time."""
    before = None
    while before != (before := {each: each.nested for each in every() if each.nested}):
        for each in every():
            if not each.drain(left()):
                return each
    return None


def failed_among(bodies: Iterable[Body]) -> list[Queue]:
    theirs = set(map(_by_body.get, bodies))
    return [each for each in failures.copy() if each in theirs]


def raise_first_failure(some: Iterable[Queue]) -> None:
    for each in some:
        if (error := each.take_failure()) is not None:
            raise error


# Registered on import, so that it runs after the handler that lets pending programs finish.
@atexit.register
def _drain_at_exit() -> None:
    try:
        drain_all(lambda: None)
        for each in every():
            each.retire()
    except KeyboardInterrupt:
        print("placement: interrupted, so queued effects were not run.", file=sys.stderr)
    for failure in failures.copy().values():
        print("placement: a background effect failed, and nothing waited for it.", file=sys.stderr)
        traceback.print_exception(failure.noted())
