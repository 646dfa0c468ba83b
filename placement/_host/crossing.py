"""`Crossing`, the host's side of one trip, and `ProgramRuntime`, which waits for a program's trips.

JAX keeps only the text of a callback's exception. So a crossing keeps the exception under a random
number, which stands in that text and is the value of the failure flag. A blocking call looks for
the number among the crossings of its own program, and raises what it finds.
"""

import contextlib
import functools
import logging
import math
import re
import secrets
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NoReturn

import jax
import jax.core
import jax.extend.backend
import numpy as np

from placement import _source
from placement._compat import context, effects
from placement._host import interrupts, pending, pullbacks, threads
from placement._host.bodies import Body, Step
from placement._host.guard import Guard, Thread

# How long a polled callback may keep the other devices waiting. XLA complains after 20 s.
POLL_SECONDS = 5.0
# How long a crossing runs before the watchdog warns of it.
WARN_AFTER = 60.0
# Nobody claims the failures of a plain `jax.jit`, so a crossing keeps only its newest.
_KEPT_FAILURES = 256
_NUMBER = re.compile(rf"\[{pending.FAILURE_TAG} (\d+)\]")

_logger = logging.getLogger("placement")
# Each is told of every crossing that ends, and how many seconds it took.
observers: list[Callable[["Crossing", float], None]] = []


class HostFailure(Exception):
    """What a callback raises to fail its program. JAX's own error will quote it."""


class Crossing:
    """One host segment of a compiled program, or one eager call of a Python body.

    Args:
        name: As in the plan.
        line: Where the user called it.
        sizes: The bytes that it receives and returns in one run.
        runtime: That of its program. An eager call has none.
        thread: Where its Python bodies run if they have no timeout. A TPU needs `"other"`, since
            its client refuses to read its arrays on the thread of one of its callbacks.
        collective_limit: If other devices may be waiting for it in a collective, the XLA flag
            that says how long they do so before they abort the process.

    Attributes:
        bodies: The Python bodies in it.
        has_traced_work: Whether it also runs JAX code, which no timeout bounds.
        is_split: Whether one callback starts its work and another awaits it. Profiles then see the
            work, through `observed`, and not the callbacks.
        failures: By number, the text of each and the exception, while a caller may claim that.
    """

    def __init__(
        self,
        name: str,
        line: str,
        sizes: tuple[int, int] = (0, 0),
        runtime: "ProgramRuntime | None" = None,
        thread: Thread = "caller",
        collective_limit: str = "",
    ) -> None:
        self.name, self.line, self.sizes = name, line, sizes
        self.thread: Thread = thread
        self.runtime, self.collective_limit = runtime or _NOBODY, collective_limit
        self.bodies: list[Body] = []
        self.has_traced_work = self.is_split = False
        self.failures: dict[int, tuple[str, BaseException | None]] = {}
        if runtime:
            runtime.adopt(self)

    def guard(self, body: Body, settings: context.Settings) -> Guard:
        """What makes `body` safe to call in this crossing."""
        self.bodies.append(body)
        return Guard(body, settings, self.thread)

    def _running(self, step: Step, on_error: Callable[[BaseException], Any]) -> Step:
        """`step`, seen by Ctrl-C, profiles and the watchdog. `on_error` handles what it raises."""
        _start_watchdog()
        running, runtime, thread = threads.running, self.runtime, threading.get_ident
        is_profiled = jax.profiler.TraceAnnotation.is_enabled

        @interrupts.shielded
        def run(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
            key = id(entry := (self, thread()))
            try:
                running[key] = entry
                if runtime.interrupted:
                    runtime.deliver()
                if (observers or is_profiled()) and not self.is_split:
                    return self.observed(step, operands)
                return step(*operands)
            except BaseException as error:
                return on_error(error)
            finally:
                running.pop(key, None)

        return run

    def observed(self, step: Step, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
        """Run `step`, and tell profiles."""
        start = time.perf_counter()
        try:
            with jax.profiler.TraceAnnotation(self.name):
                return step(*operands)
        finally:
            for observe in observers.copy():
                observe(self, time.perf_counter() - start)

    def eager(self, step: Step) -> Step:
        """`step` for a caller in Python, who gets its exception as it is."""

        def fail(error: BaseException) -> NoReturn:
            self._add_note(error)
            raise error

        return self._running(step, fail)

    def raising(self, step: Step) -> Step:
        """`step` as a callback that fails its program by raising."""

        def fail(error: BaseException) -> NoReturn:
            raise failure(self._record(error), [self]) from None

        return self._running(step, fail)

    def reporting(self, step: Step, results: Sequence[jax.core.ShapedArray], polled: bool) -> Step:
        """`step` as a callback that never raises. It takes and returns the failure flag first.

        Once the flag is set it runs nothing, and its other results are zeros. If it is `polled`, it
        returns within `POLL_SECONDS`. If `step` has not finished by then, the flag is a negative
        ticket, with which the callback must be called again.
        """
        clear = np.zeros((), np.int32)
        unfinished: dict[int, threads.Job] = {}

        def without_results(flag: int | np.ndarray) -> tuple[np.ndarray, ...]:
            return np.asarray(flag, np.int32), *(np.zeros(a.shape, a.dtype) for a in results)

        def fail(error: BaseException) -> tuple[np.ndarray, ...]:
            return without_results(self._record(error))

        run = self._running(lambda *operands: (clear, *step(*operands)), fail)

        def poll(ticket: int, operands: Sequence[np.ndarray]) -> tuple[np.ndarray, ...]:
            job = unfinished.pop(ticket) if ticket else threads.Job().start(lambda: run(*operands))
            if job.wait(POLL_SECONDS):
                return job.result()
            unfinished[ticket := -random_number()] = job
            return without_results(ticket)

        if polled:
            threads.prepare_worker()

        @interrupts.shielded
        def callback(flag: np.ndarray, *operands: np.ndarray) -> tuple[np.ndarray, ...]:
            if flag > 0:
                return without_results(flag)
            try:
                return poll(int(flag), operands) if polled else run(*operands)
            except BaseException as error:
                return fail(error)

        return callback

    def _add_note(self, error: BaseException) -> None:
        note = f"Raised on the host, in the segment {_source.describe(self.name, self.line)}."
        # A frozen exception takes no note.
        with contextlib.suppress(Exception):
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)

    def _record(self, error: BaseException) -> int:
        """Keep `error`, and return its number."""
        self._add_note(error)
        number, text = random_number(), _text_of(error)
        with self.runtime.lock:
            # An exception holds its crossing's operands, so keep it only for a caller who waits.
            self.failures[number] = text, error if self.runtime.callers else None
            self.runtime.holds_errors |= bool(self.runtime.callers)
            if len(self.failures) > _KEPT_FAILURES:
                del self.failures[next(iter(self.failures))]
        return number


class ProgramRuntime(interrupts.Interruptible):
    """The crossings of one program, and the blocking calls of it that are under way."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.callers: set[interrupts.Awaited] = set()
        self.holds_errors = False
        self._crossings: weakref.WeakSet[Crossing] = weakref.WeakSet()

    def note_saved(self, store: pullbacks.Store, serial: int) -> None:
        """Tell the blocking call that it has stored pullbacks, if there is only one such call."""
        if len(callers := list(self.callers)) == 1:
            callers[0].saved.append((store, serial))

    def adopt(self, crossing: Crossing) -> None:
        with self.lock:
            self._crossings.add(crossing)

    def crossings(self) -> list[Crossing]:
        with self.lock:
            return list(self._crossings)

    def running_on(self) -> list[int]:
        running = threads.running.copy().values()
        return [thread for crossing, thread in running if crossing.runtime is self]

    def call(
        self,
        awaits: Literal["results", "marker", "flag", "nothing"],
        jitted: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Start the program, wait for it, and raise what its bodies raised.

        | `awaits` | What `jitted` returns |
        | --- | --- |
        | `results` | the results |
        | `marker` | the results, and `None` or an array that is ready when the program is |
        | `flag` | the same, but that array is the failure flag, which JAX does not raise |
        | `nothing` | the results. If JAX waits for them itself, Ctrl-C still arrives as itself |
        """
        call, dispatched = interrupts.Awaited(self), False
        try:
            self.callers.add(call)
            try:
                interrupts.listen(call)
                # An earlier call that did not block may have failed, and would fail this one too.
                waits = awaits != "nothing"
                earlier = pending.settled_tokens() if waits and effects.has_tokens() else ()
                results, last = jitted(*args, **kwargs), None
                dispatched = True
                if awaits in ("marker", "flag"):
                    results, last = results
                if waits:
                    _wait_for(results if last is None else last)
                    if effects.has_tokens():
                        pending.wait_for_programs_since(earlier)
                if awaits == "flag":
                    self._raise_if_set(context.underlying(last))
            finally:
                interrupts.stop(call)
        except BaseException as error:
            self._fail(error, dispatched)
        finally:
            self.callers.discard(call)
            if self.holds_errors:
                self._drop_unclaimed_errors()
        if call.saved:
            pullbacks.free_with_handles(call.saved, results)
        return results

    def _raise_if_set(self, flag: jax.Array | None) -> None:
        if flag is not None and not isinstance(flag, jax.core.Tracer):
            with jax.transfer_guard("allow"):
                number = int(flag.addressable_data(0))
            if number:
                raise jax.errors.JaxRuntimeError(str(failure(number, self.crossings())))

    def _fail(self, error: BaseException, dispatched: bool) -> NoReturn:
        """Raise the body's own exception in place of JAX's, and leave the thread fit for more."""
        for body in (body for crossing in self.crossings() for body in crossing.bodies):
            if body.close_bars:
                body.close_bars()
        if isinstance(error, KeyboardInterrupt):
            self.end() if dispatched else interrupts.interrupt(self.running_on())
            raise error from None
        pending.drop_failed_tokens()
        number = int(match[1]) if (match := _NUMBER.search(str(error))) else 0
        with self.lock:
            found = [c.failures.pop(number)[1] for c in self._crossings if number in c.failures]
        if not found or (original := found.pop()) is None:
            raise error
        cause = original.__context__
        try:
            raise original
        finally:
            # Raising here would otherwise present JAX's error as what led to it.
            original.__context__ = cause

    def _drop_unclaimed_errors(self) -> None:
        with self.lock:
            if not self.callers:
                self.holds_errors = False
                for kept in (crossing.failures for crossing in self._crossings):
                    kept.update({number: (text, None) for number, (text, _) in kept.items()})


def _wait_for(results: Any) -> None:
    if type(results) is context.Array:
        results.block_until_ready()
        return
    for leaf in jax.tree.leaves(results):
        if type(leaf) is not context.Array:
            leaf = context.underlying(leaf)
            if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
                continue
        leaf.block_until_ready()


# Stands in for the runtime of an eager call, which has no program. Nothing interrupts it.
_NOBODY = ProgramRuntime()


def must_return_flag() -> bool:
    """Whether a program could run on a TPU, where a callback's exception can get lost."""
    return "tpu" in jax.extend.backend.backends()


def failure(number: int, crossings: Iterable[Crossing]) -> HostFailure:
    """The exception that fails a program, for the failure of one of its crossings."""
    texts = (kept[0] for crossing in crossings if (kept := crossing.failures.get(number)))
    text = next(texts, "A host segment failed, on another device or in another process.")
    return HostFailure(f"[{pending.FAILURE_TAG} {number}]\n{text}")


def raiser(runtimes: Sequence[ProgramRuntime], logs: bool) -> Step:
    """The callback that raises a flag's failure. It `logs` it too, where a raise can go unseen."""

    def fail(flag: np.ndarray) -> NoReturn:
        error = failure(int(flag), (c for each in runtimes for c in each.crossings()))
        if logs:
            _logger.error("A program failed on the host, so its results are undefined: %s", error)
        raise error

    return fail


def random_number() -> int:
    """One that fits the flag, is not 0, and is unlikely to be in use here or in another process."""
    return 1 + secrets.randbelow(2**31 - 1)


def _text_of(error: BaseException) -> str:
    """Its traceback and message, as text that C++ can hold: no lone surrogate, and no NUL."""
    try:
        text = "".join(traceback.format_exception(error))
    except Exception:
        text = f"{type(error).__name__}, which cannot be shown"
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")


@functools.cache
def _start_watchdog() -> None:
    # Some Pythons start no thread once the main one has ended.
    with contextlib.suppress(RuntimeError):
        threading.Thread(target=_watch, name="placement-watchdog", daemon=True).start()


def _watch() -> None:
    """Warn once of each run that seems stuck. It samples them, so that they read no clock."""
    due: dict[int, tuple[object, float]] = {}  # Holding an entry keeps its key from being reused.
    while True:
        time.sleep(WARN_AFTER / 30)
        now, running = time.monotonic(), threads.running.copy()
        due = {k: due.get(k, (entry, now + _patience(entry[0]))) for k, entry in running.items()}
        for key, entry in running.items():
            if now >= due[key][1]:
                due[key] = entry, math.inf
                _warn(*entry)
        running = entry = None  # Or the last crossing would stay alive.


def _patience(crossing: Crossing) -> float:
    if crossing.collective_limit:
        return WARN_AFTER / 4  # By default XLA aborts after a minute, so warn well before that.
    is_bounded = not crossing.has_traced_work and all(body.timeout for body in crossing.bodies)
    return math.inf if is_bounded else WARN_AFTER


def _warn(crossing: Crossing, thread: int) -> None:
    advice = "Pass `timeout=` to a Python body to bound it."
    if crossing.collective_limit:
        advice = (
            "If another device waits for it in a collective for a minute, XLA aborts the process. "
            "Move the call out of control flow that differs between shards, or raise the limit "
            f"with `XLA_FLAGS=--{crossing.collective_limit}=SECONDS`."
        )
    _logger.warning(
        "The host segment %s has run for %g s, and its program is waiting. %s It is at:\n%s",
        _source.describe(crossing.name, crossing.line),
        _patience(crossing),
        advice,
        threads.stack_of(thread),
    )
