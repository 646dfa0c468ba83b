"""`workers=`: how many calls of a body run at once, on threads.

The elements of a batch, the points of a finite difference, independent calls in one crossing and
background runs all draw on one semaphore. Whichever of them is outermost makes it, and hands it
down in a context variable. So each shard, and each thread that calls a program, has its own.

A body with `processes=` or `executor=` is also limited as a whole, by the seats of its `Site`.
"""

import contextlib
import contextvars
import functools
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from placement._host.bodies import Body
from placement._host.jobs import Job

T = TypeVar("T")
Loop = Callable[[Iterator[tuple[int, T]]], None]

# After a failure, how long the calls of later items may go on before they are stopped.
GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.05

# For each body that this job is running, its workers that are still free.
_free: contextvars.ContextVar[Mapping[Body, threading.Semaphore]] = contextvars.ContextVar("free")


def are_several(body: Body, count: int) -> bool:
    """Whether `count` independent calls of `body` may use more than one thread."""
    return body.workers > 1 and count > 1


def spread(body: Body, loop: Loop[T], items: Iterable[T], count: int) -> None:
    """Run `loop` on as many threads as `body` has free, each over a share of the `count` items.

    After a failure no item is started. The exception of the first item that fails is raised.
    """
    free = _free.get({}).get(body)
    if free is None:
        free = threading.Semaphore(body.workers - 1)  # This thread stands for one.
    team = _Team(body, free, loop, items, count)
    try:
        team.start_thread()
        team.wait()
    finally:
        team.stop()
    team.raise_first_failure()


class _Team(Generic[T]):
    """The threads of one `spread`. Whenever one takes an item, it starts another if it may."""

    def __init__(
        self, body: Body, free: threading.Semaphore, loop: Loop[T], items: Iterable[T], count: int
    ) -> None:
        self._body = body
        self._free = free
        self._loop = loop
        self._items = enumerate(items)
        self._count = count
        self._lock = threading.Lock()
        self._borrowed = 0
        self._is_over = False
        # For each job, the number of the last item that it took.
        self._numbers: dict[Job, int] = {}
        self._failures: dict[int, BaseException] = {}

    def start_thread(self) -> None:
        job = Job()
        self._numbers[job] = -1
        try:
            job.start(functools.partial(self._work, job))
        except BaseException:
            if job.context is None:
                del self._numbers[job]  # It will never start.
            raise

    def wait(self) -> None:
        deadline = math.inf
        while True:
            # A job that ends may first start another, so the jobs are listed before and after.
            numbers = self._numbers.copy()
            unfinished = [job for job in numbers if not job.is_finished]
            if not unfinished and len(numbers) == len(self._numbers):
                return
            started = [job for job in unfinished if job.context is not None]
            if not started:
                time.sleep(0)
                continue
            earliest = min(started, key=numbers.__getitem__)
            failed = list(self._failures)
            # An effect is never cut short, and has ended before the next one starts.
            if failed and not self._body.effect:
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
                if numbers[earliest] > min(failed) and time.monotonic() > deadline:
                    return
            earliest.wait(_POLL_SECONDS)

    def stop(self) -> None:
        self._is_over = True
        for job in list(self._numbers):
            job.stop()

    def raise_first_failure(self) -> None:
        if not self._failures:
            return
        try:
            raise self._failures[min(list(self._failures))]
        finally:
            self._failures.clear()

    def _work(self, job: Job) -> None:
        _free.set({**_free.get({}), self._body: self._free})
        try:
            self._loop(self._items_for(job))
        except BaseException as error:
            self._failures[self._numbers[job]] = error
            self._is_over = True
        with self._lock:
            # The last thread to end has the worker of the caller, who keeps that.
            if self._borrowed:
                self._borrowed -= 1
                self._free.release()

    def _items_for(self, job: Job) -> Iterator[tuple[int, T]]:
        while not self._is_over:
            with self._lock:
                item = next(self._items, None)
                if item is None:
                    return
                self._numbers[job] = item[0]
                gets_help = item[0] + 1 < self._count and self._free.acquire(blocking=False)
                self._borrowed += gets_help
            if gets_help:
                self.start_thread()
            yield item


def start_in_turn(
    job: Job, fun: Callable[[], object], bodies: Iterable[Body], rivals: Sequence[Job]
) -> None:
    """Start a background run of `bodies`, which shares their workers with the runs `rivals`."""
    free = {body: threading.Semaphore(body.workers) for body in bodies}
    for rival in rivals:
        assert rival.context is not None
        theirs = rival.context[_free]
        free.update((body, theirs[body]) for body in free.keys() & theirs.keys())
    context = contextvars.copy_context()
    context.run(_free.set, free)
    job.start(functools.partial(_in_turn, fun, free), context=context)


def _in_turn(fun: Callable[[], T], free: Mapping[Body, threading.Semaphore]) -> T:
    with contextlib.ExitStack() as held:
        # Every run takes them in one order, so that no two wait for each other.
        for body in sorted(free, key=id):
            while not free[body].acquire(timeout=_POLL_SECONDS):
                pass  # Only Python code can be stopped.
            held.callback(free[body].release)
        return fun()
