"""`Crossing`: the host's side of one trip, as a callback or as an eager call."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.core
import numpy as np

from placement import _source
from placement._compat import context
from placement._host import catching, failures, interrupts, jobs, shutdown, watchdog
from placement._host.bodies import Body, Step
from placement._host.programs import ProgramRuntime
from placement._host.runner import BodyRunner, Thread

Arrays = tuple[np.ndarray, ...]

# How long a polled callback may keep the other devices waiting. XLA complains after 20 s.
POLL_SECONDS = 5.0

# Each is told of every crossing that ends, and how many seconds it took.
observers: list[Callable[["Crossing", float], None]] = []
# Each is told of every failure that `catch=` has turned into a false `ok`.
failure_observers: list[Callable[["Crossing"], None]] = []
# Stands in for the runtime of an eager call, which has no program. Nothing interrupts it.
_NO_PROGRAM = ProgramRuntime()


class Crossing:
    """One host segment of a compiled program, or one eager call of a Python body.

    Args:
        name: As in the plan.
        line: Where the user called it.
        sizes: The bytes that it receives and returns in one run.
        runtime: That of its program. An eager call has none.
        thread: Where its Python bodies run if they have no timeout.
        collective_limit: If other devices may be waiting for it in a collective, the XLA flag
            that says how long they do so before they abort the process.
        is_split: Whether one callback starts its work and another awaits it. Profiles then see the
            work, through `observed`, and not the callbacks.

    Attributes:
        bodies: The Python bodies in it.
        has_traced_work: Whether it also runs JAX code, which no timeout bounds.
    """

    def __init__(
        self,
        name: str,
        line: str,
        sizes: tuple[int, int] = (0, 0),
        runtime: ProgramRuntime | None = None,
        thread: Thread = "caller",
        collective_limit: str = "",
        is_split: bool = False,
    ) -> None:
        self.name = name
        self.label = _source.describe(name, line)
        self.sizes = sizes
        self.runtime = runtime or _NO_PROGRAM
        self.collective_limit = collective_limit
        self.is_split = is_split
        self.bodies: list[Body] = []
        self.has_traced_work = False
        self._thread: Thread = thread
        if runtime is not None:
            runtime.adopt(self)
        watchdog.start()
        shutdown.prepare()

    def runner_for(self, body: Body, settings: context.Settings) -> BodyRunner:
        self.bodies.append(body)
        if self.runtime is not _NO_PROGRAM:
            self.runtime.note_body(body)
        return BodyRunner(body, settings, self._thread)

    def note_caught(self, body: Body, error: BaseException) -> None:
        catching.log_if_first(body, error)
        for observe in failure_observers.copy():
            observe(self)

    def is_bounded(self) -> bool:
        """Whether timeouts bound all its work."""
        return not self.has_traced_work and all(body.timeout for body in self.bodies)

    def eager(self, step: Step) -> Step:
        """`step` for a caller in Python, who gets its exception as it is."""

        def fail(error: BaseException) -> NoReturn:
            self._add_note(error)
            raise error

        return self._running(step, fail)

    def raising(self, step: Step) -> Step:
        """`step` as a callback that fails its program by raising."""

        def fail(error: BaseException) -> NoReturn:
            number = self._record(error)
            raise failures.HostFailure(number, self.runtime.failures.text(number)) from None

        return self._running(step, fail)

    def reporting(self, step: Step, results: Sequence[jax.core.ShapedArray], polled: bool) -> Step:
        """`step` as a callback that never raises. It takes and returns the failure flag first.

        Once the flag is set it runs nothing, and its other results are zeros. If it is `polled`, it
        returns within `POLL_SECONDS`. If `step` has not finished by then, the flag is a negative
        ticket, with which the callback must be called again.
        """
        clear = np.zeros((), np.int32)

        def without_results(flag: int | np.ndarray) -> Arrays:
            zeros = (np.zeros(aval.shape, aval.dtype) for aval in results)
            return np.asarray(flag, np.int32), *zeros

        def fail(error: BaseException) -> Arrays:
            return without_results(self._record(error))

        run = self._running(lambda *operands: (clear, *step(*operands)), fail)

        def poll(ticket: int, operands: Sequence[np.ndarray]) -> Arrays:
            if ticket:
                job = claim(ticket)
            else:
                job = jobs.Job().start(functools.partial(run, *operands))
            if finished(job, POLL_SECONDS):
                return job.result()
            return without_results(-job.ticket(self))

        if polled:
            jobs.reserve()

        @interrupts.shielded
        def callback(flag: np.ndarray, *operands: np.ndarray) -> Arrays:
            if flag > 0:
                return without_results(flag)
            try:
                if polled:
                    return poll(-int(flag), operands)
                return run(*operands)
            except BaseException as error:
                return fail(error)

        return callback

    def observed(self, step: Step, operands: Sequence[np.ndarray]) -> Arrays:
        """Run `step`, and tell profiles."""
        start = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation(self.name):
                return step(*operands)
        finally:
            for observe in observers.copy():
                observe(self, time.perf_counter() - start)

    def _running(self, step: Step, on_error: Callable[[BaseException], Any]) -> Step:
        """`step`, seen by Ctrl-C, profiles and the watchdog. `on_error` handles what it raises."""
        # This is on the path of every crossing, and local names are quicker.
        runtime, new_job = self.runtime, jobs.Job
        is_profiled = jax.profiler.TraceAnnotation.is_enabled

        @interrupts.shielded
        def run(*operands: np.ndarray) -> Arrays:
            try:
                if runtime.interrupted is not None:
                    runtime.raise_if_interrupted()
                job = new_job()
                job.owner = self
                if (observers or is_profiled()) and not self.is_split:
                    return job.run_here(self.observed, (step, operands))
                return job.run_here(step, operands)
            except BaseException as error:
                return on_error(error)

        return run

    def _add_note(self, error: BaseException) -> None:
        failures.add_note(error, f"Raised on the host, in the segment {self.label}.")

    def _record(self, error: BaseException) -> int:
        self._add_note(error)
        return self.runtime.record(error)


def claim(ticket: int) -> jobs.Job:
    """The job that an earlier callback of this program has started."""
    job = jobs.claim(ticket)
    if job is None:
        raise KeyboardInterrupt  # Only that takes a job away from its program.
    return job


def finished(job: jobs.Job, timeout: float | None) -> bool:
    """`job.wait(timeout)`. If the wait is interrupted, the job is stopped."""
    try:
        return job.wait(timeout)
    except BaseException:
        job.stop()
        raise
