"""`BodyRunner`: the thread, the isolation and the timeout of each call of a Python body."""

import functools
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from placement._compat import context, isolation
from placement._host import clients, floats, jobs, queues, sites, workers
from placement._host.bodies import Body
from placement._host.work import Item, Routine, Work, items_of

T = TypeVar("T")
Function = Callable[..., Any]
# Where a body without a timeout runs: on the thread of its crossing, on a worker, or on whichever
# of these lets Ctrl-C end it.
Thread = Literal["caller", "other", "any"]

# A body that has returned this often in a row, each time this soon, needs no worker.
_QUICK_CALLS = 16
_QUICK_SECONDS = 0.005


class BodyRunner:
    """Gives each call JAX on a private client, ordinary floating point, and the whole timeout.

    Isolating a call costs as much as a small body. So without a timeout a whole step is isolated
    once, and its loops undo whatever one call has changed before they make the next.

    Attributes:
        copies_rows: Whether each call gets a copy of its row, so that rows may share arrays.
    """

    def __init__(self, body: Body, settings: context.Settings, thread: Thread = "caller") -> None:
        self._body = body
        self._thread = "caller" if body.is_queued else thread
        self._depth = clients.depth_for_body(body.name)
        self._isolation = isolation.Isolation(clients.device_at(self._depth), settings)
        self._settings = settings
        self.copies_rows = body.is_sent
        floats.remember()

    def each(self, fun: Function) -> Function:
        """Wrap a function that calls the user's code once."""
        if self._body.timeout is None:
            return fun
        if self._body.is_sent:
            return functools.partial(_timed, self._body, fun)  # Its site ends one that hangs.
        return self._on_worker(self._isolated(fun))

    def whole(self, step: Function) -> Function:
        """Wrap a step, which makes all its calls through `each`."""
        here = self._isolated(step)
        if self._thread == "caller" or self._body.timeout is not None:
            return here
        if self._thread == "other":
            return self._on_worker(here)
        if sites.is_on_threads(self._body):
            # The caller may be the executor's only thread. Ctrl-C can end its wait on any thread.
            return here
        return self._isolated(step, _Trial(here, self._on_worker(here)))

    def run(self, works: Sequence[Work]) -> None:
        """Do `works` where the body runs. All their rows share its workers."""
        body = self._body
        if body.is_sent:
            sites.of(body).run(body, self._settings, self._isolated, works)
        elif len(works) > 1:
            self.spread(_run_items, items_of(works), sum(work.count for work in works))
        elif works[0].count == 1:
            works[0].run(enumerate(works[0].rows))
        else:
            self.spread(works[0].run, works[0].rows, works[0].count)

    def restoring(self, items: Iterable[T]) -> Iterator[T]:
        """For a loop of the caller's own, whose calls must not see each other's settings."""
        return _restoring(items)

    def once(self, routine: Routine, *row: object) -> Any:
        """The result of one call, from where the body runs."""
        found = {}
        self.run([Work(routine, [row], 1, found.__setitem__, _raise)])
        return found[0]

    def spread(self, loop: workers.Loop[T], items: Iterable[T], count: int) -> None:
        """Have `loop` go through the `count` numbered `items`, on the body's workers."""
        if not workers.are_several(self._body, count):
            loop(_restoring(enumerate(items)))
            return
        isolated = self._isolated(lambda some: loop(_restoring(some)))
        workers.spread(self._body, isolated, items, count)

    def _isolated(self, fun: Function, trial: "_Trial | None" = None) -> Function:
        """`fun`, isolated on the calling thread. Until `trial` is over, that runs in its place."""
        inner = self._isolation.around(fun)
        # This is on the path of every crossing, and local names are quicker.
        nesting, depth, smallest = clients.nesting, self._depth, floats.SMALLEST_NORMAL

        def call(*args: object) -> Any:
            if trial is not None and trial.calls_left > 0:
                return trial.run(args)
            outer_depth = nesting.depth
            try:
                nesting.depth = depth
                if smallest * 0.5:
                    return inner(*args)
                return floats.without_flushing(inner, args)
            finally:
                nesting.depth = outer_depth

        return call

    def _on_worker(self, fun: Function) -> Function:
        body = self._body
        pool = queues.of(body).pool if body.is_queued else None
        jobs.reserve(pool)
        label = body.label
        return lambda *args: jobs.run(functools.partial(fun, *args), label, body.timeout, pool)


def _raise(_: int, error: BaseException) -> NoReturn:
    raise error


def _timed(body: Body, fun: Function, *args: object) -> Any:
    start = time.monotonic()
    result = fun(*args)
    seconds = time.monotonic() - start
    if body.timeout is not None and seconds > body.timeout:
        raise jobs.overdue(body.label, body.timeout, f"It took {seconds:.3g} s.")
    return result


def _run_items(items: Iterator[tuple[int, Item]]) -> None:
    for _, item in items:
        item.work.run(iter([(item.number, item.row)]))


def _restoring(items: Iterable[T]) -> Iterator[T]:
    """`items`, with the thread's settings put back after each, if the user's code changed them."""
    read, restore = isolation.saved_state()
    isolated = read()
    smallest = floats.SMALLEST_NORMAL
    for item in items:
        yield item
        if read() != isolated or not smallest * 0.5:
            restore()
            floats.stop_flushing()


class _Trial:
    """Runs a body on a thread on which Ctrl-C can end it, until it has proved quick.

    Ctrl-C can on the main thread. On a thread of XLA's it cannot end a sleep or a read, so there
    the body goes to a worker. For a quick body, that hand-over would be most of the cost.
    """

    def __init__(self, here: Function, on_worker: Function) -> None:
        self.calls_left = _QUICK_CALLS
        self._here = here
        self._on_worker = on_worker

    def run(self, args: Sequence[object]) -> Any:
        start = time.perf_counter()
        if threading.get_ident() == threading.main_thread().ident:
            result = self._here(*args)
        else:
            result = self._on_worker(*args)
        if time.perf_counter() - start < _QUICK_SECONDS:
            self.calls_left -= 1
        else:
            self.calls_left = _QUICK_CALLS
        return result
