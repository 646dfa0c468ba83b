"""`executor=`: sending chunks to the user's executor, which is never shut down."""

import abc
import concurrent.futures
import contextvars
import math
import threading
import time
from collections.abc import Callable
from typing import Any

from placement._errors import WorkerDied
from placement._host import failures, jobs, parcels
from placement._host.bodies import Body
from placement._host.chunks import Chunk, Flight, Landing, Outcome, Site
from placement._host.work import copied

# A worker in another process enforces the timeout itself. If it has not answered this long after,
# it is stuck or the task has never started. That leaves it the time to start and to import.
ANSWER_SECONDS = 10.0

# Its attribute `executor` is the one whose task this thread is running.
_serving = threading.local()


class ExecutorSite(Site):
    """An executor, with the tasks of one function on it."""

    def __init__(self, executor: concurrent.futures.Executor, width: int, on_threads: bool) -> None:
        super().__init__(width)
        self.executor = executor
        self.keeps_pullbacks = on_threads
        self.sender = parcels.Sender()
        self.tasks: set[_Task] = set()

    def launch(self, chunk: Chunk) -> Flight:
        if self.keeps_pullbacks:
            return _OnThread(self, chunk)
        return _Pickled(self, chunk)

    def is_serving(self) -> bool:
        """Whether the caller is a body on this executor, which may have its only thread."""
        return getattr(_serving, "executor", None) is self.executor

    def section(self) -> int:
        if self.is_serving():
            return threading.get_ident()  # It must not wait for the seat that it has itself.
        return 0


def _submitted(
    executor: concurrent.futures.Executor, task: Callable[[], Any], body: Body
) -> concurrent.futures.Future[Any]:
    try:
        return executor.submit(task)
    except Exception as error:
        note = (
            f"The executor of {body.label} takes no task. If it is shut down or broken, mark the "
            "function again with a new one."
        )
        failures.add_note(error, note)
        raise


class _Task(Flight):
    """One submitted chunk.

    No executor tells when a task starts. So it is taken to start when it is submitted, and again
    whenever an earlier task of its function ends, for which it may have been waiting.
    """

    def __init__(self, site: ExecutorSite, chunk: Chunk, task: Callable[[], Any]) -> None:
        self._site = site
        self._chunk = chunk
        self._submitted = self._since = time.monotonic()
        if site.is_serving():
            self._future = concurrent.futures.Future()
            self._future.set_result(task())
        else:
            self._future = _submitted(site.executor, task, chunk.body)
        site.tasks.add(self)
        self._future.add_done_callback(chunk.wake)

    def poll(self) -> Landing | None:
        if self._future.done():
            self._end()
            return self._landing()
        if self._chunk.body.timeout is None:
            return None
        return self._landing_if_overdue()

    def abandon(self) -> None:
        self._future.cancel()
        self._end()

    @abc.abstractmethod
    def _landing(self) -> Landing: ...

    @abc.abstractmethod
    def _landing_if_overdue(self) -> Landing | None: ...

    def _end(self) -> None:
        self._site.tasks.discard(self)
        for other in self._site.tasks.copy():
            if other._submitted > self._submitted:
                other._since = time.monotonic()

    def _is_late(self, position: int, since: float, allowance: float = 0) -> bool:
        calls = self._chunk.items[position].work.routine.calls
        limit = calls * (self._chunk.body.timeout or math.inf)
        return time.monotonic() > since + limit + allowance

    def _overdue(self, whereabouts: str) -> Outcome:
        body = self._chunk.body
        return Outcome(error=jobs.overdue(body.label, body.timeout, whereabouts))


class _OnThread(_Task):
    """A chunk on a thread of this process, for which nothing is pickled."""

    def __init__(self, site: ExecutorSite, chunk: Chunk) -> None:
        self._job = jobs.Job()
        self._job.context = contextvars.copy_context()
        self._outcomes: list[Outcome] = []
        self._seconds = 0.0
        # The position of the call that is running, and when that started.
        self._running: tuple[int, float] | None = None
        super().__init__(site, chunk, self._task)

    def _task(self) -> None:
        assert self._job.context is not None
        before = getattr(_serving, "executor", None)
        try:
            _serving.executor = self._site.executor
            self._job.run_here(self._job.context.run, [self._calls])
        finally:
            _serving.executor = before

    def _calls(self) -> None:
        start = time.monotonic()
        for position, item in enumerate(self._chunk.items):
            self._running = position, time.monotonic()
            try:
                result = self._chunk.isolated(item.work.routine.here)(*copied(item.row))
                outcome = Outcome(copied(result))
            except BaseException as error:
                outcome = Outcome(error=error)
            self._outcomes.append(outcome)
            self._seconds = time.monotonic() - start
            must_stop = outcome.error is not None and self._chunk.body.catch is None
            if must_stop or self._job.is_stopped or self._seconds > self._chunk.budget:
                return

    def abandon(self) -> None:
        super().abandon()
        self._job.stop()

    def _landing(self) -> Landing:
        self._future.result()
        return Landing(dict(enumerate(self._outcomes)), self._seconds)

    def _landing_if_overdue(self) -> Landing | None:
        running = self._running
        if running is None:
            position, whereabouts = 0, "It never started, since its executor was busy."
            is_late = self._is_late(position, self._since, 2 * self._chunk.budget)
        else:
            position, since = running
            is_late = self._is_late(position, since)
            whereabouts = f"It was at:\n{self._job.stack()}" if is_late else ""
        if not is_late:
            return None
        outcomes = dict(enumerate(self._outcomes[:position]))
        outcomes[position] = self._overdue(whereabouts)
        self.abandon()
        return Landing(outcomes)


class _Pickled(_Task):
    """A chunk that may run in any process."""

    def __init__(self, site: ExecutorSite, chunk: Chunk) -> None:
        parcel = site.sender.parcel(chunk, with_functions=True, abandons=True)
        super().__init__(site, chunk, parcel)

    def _landing(self) -> Landing:
        try:
            reports = self._future.result()
        except Exception as error:
            label = self._chunk.body.label
            # Dask raises this once a task has been on several workers as they died.
            if type(error).__name__ == "KilledWorker":
                died = WorkerDied(f"The workers that ran {label} have died. {error}")
                return self._blaming(Outcome(error=died))
            note = f"The executor of {label} has failed. With `processes=`, a crash fails one call."
            failures.add_note(error, note)
            raise
        return parcels.landing_of(self._chunk, reports)

    def _landing_if_overdue(self) -> Landing | None:
        if not self._is_late(0, self._since, self._chunk.budget + ANSWER_SECONDS):
            return None
        self.abandon()
        whereabouts = "Its executor has not answered, so it holds the GIL or has never started."
        return self._blaming(self._overdue(whereabouts))

    def _blaming(self, outcome: Outcome) -> Landing:
        """Nothing says which call of a chunk was at fault, so they go again one at a time."""
        if len(self._chunk.items) > 1:
            return Landing(goes_singly=True)
        return Landing({0: outcome})
