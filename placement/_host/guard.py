"""`Guard`: the thread, the isolation and the timeout of each call of a Python body."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

import numpy as np

from placement import _source
from placement._compat import context, isolation
from placement._host import clients, queues, threads
from placement._host.bodies import Body, Step

T = TypeVar("T")
Function = Callable[..., Any]
Thread = Literal["caller", "any", "other"]

# A body that has returned this often in a row, each time this soon, needs no worker.
_QUICK_CALLS, _QUICK_SECONDS = 16, 0.005
# After a failure, how long the calls of later items may go on before they are abandoned.
_GRACE_SECONDS, _POLL_SECONDS = 1.0, 0.05


class Guard:
    """Gives each call JAX on a private client, ordinary floating point, and the whole timeout.

    Isolating costs as much as a small body. So without a timeout a whole step is isolated once, and
    its loops undo whatever one call has changed before they make the next.

    Args:
        thread: Where a step without a timeout runs.
    """

    def __init__(self, body: Body, settings: context.Settings, thread: Thread = "caller") -> None:
        self._body, self._thread = body, "caller" if body.is_queued else thread
        self._confinement = isolation.Isolation(clients.device_for_body(body.name), settings)

    def _isolated(self, fun: Function) -> Function:
        return threads.with_ordinary_floats(self._confinement.around(fun))

    def _on_worker(self, fun: Function) -> Function:
        body = self._body
        pool = queues.of(body).workers if body.is_queued else None
        threads.prepare_worker(pool)
        label, timeout = _source.describe(body.name, body.line), body.timeout
        return lambda *args: threads.run(functools.partial(fun, *args), label, timeout, pool)

    def each(self, fun: Function) -> Function:
        """Guard a function that calls the user's code once."""
        return fun if self._body.timeout is None else self._on_worker(self._isolated(fun))

    def whole(self, step: Function) -> Function:
        """Guard a step, which makes all its calls through `each`."""
        if self._body.timeout is not None:
            return threads.with_ordinary_floats(step)
        here = self._isolated(step)
        if self._thread == "caller":
            return here
        elsewhere = self._on_worker(here)
        return elsewhere if self._thread == "other" else _interruptible(here, elsewhere)

    def spread(
        self, run: Callable[[Iterator[tuple[int, T]]], None], items: Iterable[T], lanes: int
    ) -> None:
        """Have `run` loop over the numbered `items`, on `lanes` threads that share them."""
        if lanes <= 1:
            run(_restoring(enumerate(items)))
        else:
            in_parallel(self._isolated(lambda some: run(_restoring(some))), items, lanes)


def _restoring(items: Iterable[T]) -> Iterator[T]:
    read, restore = isolation.saved_state()
    isolated, smallest = read(), threads.SMALLEST_NORMAL
    for item in items:
        yield item
        if read() != isolated or not smallest * 0.5:
            restore()
            threads.stop_flushing()


def in_parallel(
    run: Callable[[Iterator[tuple[int, T]]], None], items: Iterable[T], lanes: int
) -> None:
    """Call `run` on `lanes` workers, each with an iterator that takes the next numbered item.

    After a failure no item is started. The exception of the first item that fails is raised.
    """
    numbered, lock, stopped = enumerate(items), threading.Lock(), threading.Event()
    current, failures = [-1] * lanes, dict[int, BaseException]()
    waiting: dict[int, threads.Job] = {}

    def share(lane: int) -> Iterator[tuple[int, T]]:
        while not stopped.is_set():
            with lock:
                if (item := next(numbered, None)) is None:
                    return
                current[lane] = item[0]
            yield item

    def work(lane: int) -> None:
        try:
            run(share(lane))
        except BaseException as error:
            failures[current[lane]] = error
            stopped.set()

    # In a function of its own: some Pythons skip a `finally` if the loop inside is interrupted.
    def start_and_wait() -> None:
        for lane in range(lanes):
            waiting[lane] = threads.Job()
            waiting[lane].start(functools.partial(work, lane))
        deadline = math.inf
        while waiting:
            first = min(failures.copy(), default=math.inf)
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS if failures else math.inf)
            lane = min(waiting, key=current.__getitem__)
            if current[lane] > first and time.monotonic() > deadline:
                break
            if waiting[lane].wait(_POLL_SECONDS):
                del waiting[lane]

    try:
        start_and_wait()
    finally:
        stopped.set()
        threads.abandon_all(waiting.values())
    if failures:
        try:
            raise failures[min(failures.copy())]
        finally:
            failures.clear()


def _interruptible(here: Step, on_worker: Step) -> Step:
    """Choose a thread on which Ctrl-C can end a body.

    It can on the main thread. On a thread of XLA's it cannot, so there the body goes to a worker,
    until it has proved so quick that the hand-over would be most of its cost.
    """
    calls_to_prove = _QUICK_CALLS

    def run(*args: np.ndarray) -> tuple[np.ndarray, ...]:
        nonlocal calls_to_prove
        if not calls_to_prove:
            return here(*args)
        start = time.perf_counter()
        is_main = threading.get_ident() == threading.main_thread().ident
        result = here(*args) if is_main else on_worker(*args)
        was_quick = time.perf_counter() - start < _QUICK_SECONDS
        calls_to_prove = max(calls_to_prove - 1, 0) if was_quick else _QUICK_CALLS
        return result

    return run
