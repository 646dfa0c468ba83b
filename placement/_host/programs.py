"""`ProgramRuntime`: what the crossings of one program share with the calls that wait for it."""

import contextlib
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import jax
import jax.core
import numpy as np

from placement._compat import context, effects
from placement._host import failures, interrupts, jobs, pending, pullbacks
from placement._host.bodies import Body, Step
from placement._targets import target

# What a jitted function returns for a blocking call to wait on:
#   "results": only its results.
#   "marker": its results, and `None` or an array that is ready when the program is.
#   "flag": the same, but that array is the failure flag, which JAX does not raise.
#   "nothing": only its results, and the call does not wait. Ctrl-C still arrives as itself.
Awaits = Literal["results", "marker", "flag", "nothing"]

# How long an interrupted caller waits for its program to end. After that, the next call does.
GRACE_SECONDS = 1.0

_logger = logging.getLogger("placement")
# The runtimes that have a crossing.
every: "weakref.WeakSet[ProgramRuntime]" = weakref.WeakSet()


class BlockingCall:
    """One call that waits for its program.

    Attributes:
        awaited: The arrays that it waits for, once the program has been dispatched.
        saved: The pullbacks that its program has stored.
        took_interrupt: Whether Ctrl-C has failed a crossing that ran on its thread.
    """

    owes_interrupt = False
    took_interrupt = False
    awaited: Any = None

    def __init__(self, runtime: "ProgramRuntime") -> None:
        self.runtime = runtime
        self.thread = threading.get_ident()
        self.saved: list[tuple[pullbacks.Store, int]] = []

    def interrupt(self) -> None:
        self.runtime.interrupt(self)


class ProgramRuntime:
    """Runs the blocking calls of a program, and passes Ctrl-C on to its crossings.

    Attributes:
        failures: What its crossings have raised.
        interrupted: The call that Ctrl-C has ended. Each crossing looks at this first.
    """

    def __init__(self) -> None:
        self.interrupted: BlockingCall | None = None
        self._lock = threading.RLock()
        self._calls: set[BlockingCall] = set()
        self._crossings: weakref.WeakSet[object] = weakref.WeakSet()
        self._bodies: weakref.WeakSet[Body] = weakref.WeakSet()
        self.failures = failures.KeptFailures(self._calls)
        # A result of a program that went on after its caller was interrupted.
        self._left_running: list[Any] = []

    def adopt(self, crossing: object) -> None:
        with self._lock:
            self._crossings.add(crossing)
        every.add(self)

    def note_body(self, body: Body) -> None:
        with self._lock:
            self._bodies.add(body)

    def bodies(self) -> list[Body]:
        with self._lock:
            return list(self._bodies)

    def note_saved(self, store: pullbacks.Store, serial: int) -> None:
        """Tell the blocking call that it has stored pullbacks, if there is only one such call."""
        calls = list(self._calls)
        if len(calls) == 1:
            calls[0].saved.append((store, serial))

    def record(self, error: BaseException) -> int:
        """Keep the exception of a crossing, and return its number."""
        for call in list(self._calls):
            if call.thread == threading.get_ident() and isinstance(error, KeyboardInterrupt):
                call.took_interrupt = True
        return self.failures.add(error)

    def call(
        self,
        awaits: Awaits,
        jitted: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        must_wait: Callable[..., bool] | None = None,
    ) -> Any:
        """Start the program, wait for it, and raise what its bodies raised.

        `must_wait(args, kwargs)` is asked once it has started, and may call the wait off.
        """
        if self._left_running:
            self._wait_for_interrupted_program()
        call = BlockingCall(self)
        try:
            self._calls.add(call)
            arguments = call, awaits, jitted, args, kwargs, must_wait
            results = interrupts.listening(call, self._run, arguments)
        except KeyboardInterrupt as interrupt:
            self._end_interrupted(call)
            # What it displaced is only JAX's report of the same interrupt.
            raise interrupt from None
        finally:
            self._calls.discard(call)
            if self.failures.errors:
                self.failures.drop_unclaimed()
        if call.saved:
            pullbacks.free_with_handles(call.saved, results)
        return results

    def _run(
        self,
        call: BlockingCall,
        awaits: Awaits,
        jitted: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        must_wait: Callable[..., bool] | None,
    ) -> Any:
        try:
            if awaits == "nothing":
                results = jitted(*args, **kwargs)
                if call.took_interrupt:
                    # A GPU reports the failure only to those who wait, and this call does not.
                    pending.drop_failed_tokens()
                    raise KeyboardInterrupt
                return results
            # An earlier call that did not block may have failed, and would fail this one too.
            earlier = pending.settled_tokens() if effects.has_tokens() else ()
            results = jitted(*args, **kwargs)
            last = None
            if awaits != "results":
                results, last = results
            if must_wait is not None and not must_wait(args, kwargs):
                return results
            call.awaited = results if last is None else last
            _wait_for(call.awaited)
            if effects.has_tokens():
                pending.wait_for_programs_since(earlier)
            if awaits == "flag":
                self._raise_if_set(context.underlying(last))
            return results
        except Exception as error:
            self._close_bars()
            pending.drop_failed_tokens()  # Or they would fail this thread's next call.
            original = self.failures.original_of(error)
            if original is None:
                raise
        # Outside the handler, so that JAX's error is not shown as what led to it.
        try:
            raise original
        finally:
            del original  # Its traceback has this frame.

    def _raise_if_set(self, flag: jax.Array | None) -> None:
        if flag is None or isinstance(flag, jax.core.Tracer):
            return
        with jax.transfer_guard("allow"):
            number = int(flag.addressable_data(0))
        if number:
            failure = failures.HostFailure(number, self.failures.text(number))
            raise jax.errors.JaxRuntimeError(str(failure))

    def _close_bars(self) -> None:
        for body in self.bodies():
            if body.close_bars:
                body.close_bars()

    def interrupt(self, call: BlockingCall) -> None:
        """Fail the crossings that are running now, and the later ones of `call`'s program.

        A crossing on the thread of a blocking call is left alone. That thread is either the main
        one, where Python raises by itself, or it is running another call.
        """
        self.interrupted = call
        callers = self._calling_threads()
        for job in self.running_crossings():
            if jobs.running.get(job) not in callers:
                job.stop(KeyboardInterrupt)

    def raise_if_interrupted(self) -> None:
        """A crossing calls this if `interrupted` is set."""
        call = self.interrupted
        if call is None:
            return
        if call not in self._calls and not self.has_interrupted_program():
            self.interrupted = None
        elif threading.get_ident() not in self._calling_threads():
            raise KeyboardInterrupt
        elif threading.get_ident() == call.thread and call.owes_interrupt:
            call.owes_interrupt = False
            raise KeyboardInterrupt
        elif threading.get_ident() == call.thread:
            # Python has raised it on this thread, and a body has caught it.
            self.interrupted = None

    def _calling_threads(self) -> set[int]:
        return {call.thread for call in list(self._calls)}

    def running_crossings(self) -> list[jobs.Job]:
        return [job for job in jobs.running_without_worker() if job.owner in self._crossings]

    def _end_interrupted(self, call: BlockingCall) -> None:
        """End the program of a call that has raised `KeyboardInterrupt`, if it is still running."""
        self._close_bars()
        if call.thread != threading.main_thread().ident:
            return  # Only a body raises it there, so the program has failed.
        interrupts.forget_signals()
        if self.interrupted is not call:
            self.interrupt(call)
        self._left_running = _arrays_in(call.awaited)[:1]
        deadline = time.monotonic() + GRACE_SECONDS
        try:
            while self.has_interrupted_program() and time.monotonic() < deadline:
                time.sleep(0.01)
        except KeyboardInterrupt:
            self.interrupt(call)  # A body may have caught the first one.
            raise
        if self.has_interrupted_program():
            return
        if self._left_running:
            pending.drop_failed_tokens()  # Or the next wait would report this Ctrl-C again.
        self._left_running = []
        if self._calls == {call}:
            jobs.stop_unclaimed(lambda owner: owner in self._crossings)

    def _wait_for_interrupted_program(self) -> None:
        """It ends at its next crossing. Until then, those of a new call would be failed too."""
        while self.has_interrupted_program():
            if any(job.is_stopped for job in self.running_crossings()):
                self.interrupted = None  # Its body cannot be interrupted, and may never end.
                return
            time.sleep(0.01)
        self._left_running = []
        pending.drop_failed_tokens()

    def has_interrupted_program(self) -> bool:
        """Whether a program is still running whose caller was interrupted."""
        with contextlib.suppress(Exception):  # It has failed.
            return not all(array.is_ready() for array in self._left_running)
        return False

    def cancel(self) -> None:
        """Fail all its crossings from now on, since the process is ending."""
        forever = BlockingCall(self)
        self._calls.add(forever)
        self.interrupt(forever)


def _arrays_in(results: Any) -> list[jax.Array]:
    """The concrete arrays in a pytree, also those inside the tracers of an eager `grad`."""
    arrays = []
    for leaf in jax.tree.leaves(results):
        if type(leaf) is not context.Array:
            leaf = context.underlying(leaf)
            if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
                continue
        arrays.append(leaf)
    return arrays


def _wait_for(results: Any) -> None:
    if type(results) is context.Array:
        results.block_until_ready()
        return
    for array in _arrays_in(results):
        array.block_until_ready()


def must_return_flag() -> bool:
    """Whether a program could run where a callback's exception can get lost, as on a TPU."""
    return any(platform.ignores_exceptions for platform in target.at_hand())


def raiser(runtimes: Sequence[ProgramRuntime], logs: bool) -> Step:
    """The callback that raises a flag's failure. It `logs` it too, where a raise can go unseen."""

    def fail(flag: np.ndarray) -> NoReturn:
        number = int(flag)
        texts = (runtime.failures.text(number) for runtime in runtimes)
        error = failures.HostFailure(number, next(filter(None, texts), None))
        if logs:
            _logger.error("A program failed on the host, so its results are undefined: %s", error)
        raise error

    return fail
