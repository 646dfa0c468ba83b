"""Calling a `placement.jit` function, by the cheapest form of its program that keeps the promises.

| The call | Form | Why |
| --- | --- | --- |
| does not wait | plain | a cached one runs no Python |
| waits, and could be on a TPU | returns the failure flag | a TPU may ignore an exception |
| waits for effects, untransformed | hides its effects | JAX's dispatch with tokens is slow |
| waits otherwise | plain | |
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.core
import numpy as np

from placement import _arguments, _pytrees
from placement._compat import context, dispatch, effects, tracing, transforms
from placement._host import pending, programs, queues
from placement._host.bodies import Body
from placement._lower import flag
from placement._primitives import counting
from placement._primitives.contents import Contents, contents
from placement._primitives.definitions import Program, bind_traced, hide_effects_p, program_p
from placement._user_function import UserFunction

Function = Callable[..., Any]


# What a call does, by what its trace holds: Python bodies to wait for, only background effects, or
# no Python at all.
Kind = Literal["waits", "queues", "traced"]


@dataclass
class _Traces:
    """What all the traces of one function hold, taken together."""

    kinds: set[Kind] = field(default_factory=set)
    queued: set[Body] = field(default_factory=set)
    have_effects: bool = False


class Calls:
    """Chooses how each call of one function runs.

    Attributes:
        entry: What a call runs. While all traces wait, that skips the dispatch cache, which they
            would only miss.
    """

    def __init__(self, user_fun: UserFunction, program: Program, options: dict[str, Any]) -> None:
        # Nothing below refers to this object strongly, so dropping it frees its executables.
        owner = weakref.ref(self)
        traces = _Traces()

        def choose_entry() -> None:
            calls = owner()
            if calls is None:
                return
            if program.block and traces.kinds == {"waits"} and not traces.queued:
                calls.entry = calls.forms.call_and_wait
            else:
                calls.entry = calls._dispatching

        def staged(*args: Any, **kwargs: Any) -> Any:
            if not context.is_staging():
                return user_fun.fun(*args, **kwargs)  # Under `disable_jit`, or for `debug_nans`.
            result, jaxpr = _as_program(user_fun.fun, args, kwargs, program)
            inside = contents(jaxpr)
            traces.kinds.add(_kind(inside))
            traces.queued.update(inside.queued)
            traces.have_effects |= not effects.OURS.isdisjoint(jaxpr.effects)
            choose_entry()
            if inside.python:
                counting.check(jaxpr.eqns)
            return result

        self._traces = traces
        self.forms = Forms(user_fun, staged, program, options, traces)
        self._dispatching = dispatch.with_own_cache(
            self.forms.plain, self.forms.prepare, self.forms.choose
        )
        self.entry: Function = self._dispatching

    def clear(self) -> None:
        dispatch.clear_own_cache(self._dispatching)
        self.entry = self._dispatching
        self.forms.called.cache_clear()
        self.forms.with_last_result.cache_clear()
        self.forms.plain.clear_cache()  # pyright: ignore[reportAttributeAccessIssue]


class Forms:
    """The jitted forms of one function.

    Attributes:
        plain: The form that JAX sees, which is also the one that is traced and lowered.
        with_last_result: Gives the form for `with_flag` or for `with_hidden_effects`.
        settle: Gives the arguments that any form is traced for, in place of those given.
        prepare: `settle`, for a call that misses a dispatch cache.
        called: Gives one of the forms behind such a cache. That for `None` is the plain one.
    """

    def __init__(
        self,
        user_fun: UserFunction,
        staged: Function,
        program: Program,
        options: dict[str, Any],
        traces: _Traces,
    ) -> None:
        self._program = program
        self._traces = traces
        self.plain = jax.jit(user_fun.dress(staged), **options)
        self.with_last_result = functools.cache(
            functools.partial(_with_last_result, staged, user_fun, options)
        )
        self.settle = functools.partial(_settled, self.plain, options)
        self.prepare = functools.partial(_prepared, self.settle)
        self.called = functools.cache(
            functools.partial(_called, self.plain, self.with_last_result, self.prepare)
        )

    @functools.cached_property
    def _needs_flag(self) -> bool:
        return programs.must_return_flag()

    def choose(self, /, *args: Any, **kwargs: Any) -> Function | None:
        """What to run in place of the plain form, if anything, where the dispatch cache misses.

        JAX never caches the dispatch of a program with effects, so each call of one gets here.
        """
        if jax.config.jax_disable_jit:
            return None
        if not self._program.block and not queues.failures:
            return None
        kind = self._kind_of(args, kwargs)
        if context.is_staging():
            return None  # Nothing runs yet.
        if queues.failures:
            _raise_failure_among(self._traces.queued)
        if not self._program.block or kind == "traced":
            return None
        if kind == "queues":
            return self._call_without_waiting
        return self.call_and_wait

    def call_and_wait(self, /, *args: Any, **kwargs: Any) -> Any:
        is_untransformed = context.is_untransformed()
        if not is_untransformed:
            if context.is_staging():
                return self.called(None)(*args, **kwargs)  # Nothing runs yet.
            context.EAGER_TRACERS.require()
        if self._needs_flag:
            awaits, form = "flag", self.called(with_flag)
        elif self._traces.have_effects and is_untransformed and _can_hide_effects():
            awaits, form = "marker", self.called(with_hidden_effects)
        else:
            awaits, form = "results", self.called(None)
        return self._program.runtime.call(awaits, form, args, kwargs, self._holds_python)

    def _call_without_waiting(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._program.runtime.call("nothing", self.plain, args, kwargs)

    def _holds_python(self, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
        """Of a call that has been dispatched, so that its own trace is among the known ones."""
        if "traced" not in self._traces.kinds or jax.config.jax_disable_jit:
            return True
        args, kwargs = self.settle((tuple(args), kwargs), runs=False)
        return self._kind_of(args, kwargs) != "traced"

    def _kind_of(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Kind:
        """It traces the function if need be, and the call then finds that trace."""
        return _kind(contents(self.plain.trace(*args, **kwargs).jaxpr))


def _settled(
    plain: Any, options: dict[str, Any], given: dispatch.Arguments, runs: bool
) -> dispatch.Arguments:
    if jax.config.jax_disable_jit:
        return given
    # With `in_shardings`, JAX compiles the same program for free and for committed arrays.
    commit = "in_shardings" not in options
    return _arguments.for_jit(plain.trace, given, commit=commit, runs=runs)


def _prepared(settle: Function, given: dispatch.Arguments) -> tuple[dispatch.Arguments, bool]:
    settled = settle(given, runs=True)
    return settled, settled is given or not _arguments.needs_copies(given)


def _called(
    plain: Function, with_last_result: Function, prepare: dispatch.Prepare, around: Function | None
) -> Function:
    if around is None:
        return dispatch.with_own_cache(plain, prepare)
    return dispatch.with_own_cache(with_last_result(around), prepare)


def _kind(inside: Contents) -> Kind:
    if inside.blocks:
        return "waits"
    if inside.queued:
        return "queues"
    return "traced"


def _can_hide_effects() -> bool:
    # To find a NaN, JAX would run each of that form's two jits again.
    is_debugging = jax.debug_nans.value or jax.debug_infs.value
    return not is_debugging and not transforms.HIDDEN_EFFECTS.missing


def _raise_failure_among(bodies: set[Body]) -> None:
    if failed := queues.failed_among(bodies):
        pending.first_failure(pending.own_tokens())  # Earlier programs may queue more calls.
        queues.raise_first_failure(failed)


def with_flag(call: Callable[[], Any]) -> tuple[Any, jax.Array | None]:
    return call(), flag.read()


def with_hidden_effects(call: Callable[[], Any]) -> tuple[Any, jax.Array | None]:
    """The last result is there to wait for, and it keeps JAX from dropping the equation."""
    if not context.is_staging():
        return call(), None
    origin = tracing.origin_of_enclosing_jit(0)
    return bind_traced(hide_effects_p, lambda: (call(), np.bool_(True)), (), origin)[0]


def _with_last_result(
    staged: Function, user_fun: UserFunction, options: dict[str, Any], around: Function
) -> jax.stages.Wrapped:
    """`jax.jit(staged, **options)`, with one more result that `around` adds to a call."""
    # This inner jit finds the trace that the plain one has made.
    statics: dict[str, Any] = {
        name: options.get(name) for name in ("static_argnums", "static_argnames")
    }
    inner = jax.jit(staged, **statics)
    if "out_shardings" in options:
        options = {**options, "out_shardings": (options["out_shardings"], None)}
    return jax.jit(user_fun.dress(lambda *a, **k: around(lambda: inner(*a, **k))), **options)


def _as_program(
    fun: Function, args: tuple[object, ...], kwargs: dict[str, object], program: Program
) -> tuple[Any, tracing.Jaxpr]:
    """Call `fun` as one equation. Static arguments reach it untouched."""
    given = {**dict(enumerate(args)), **kwargs}
    keys = [*range(len(args)), *sorted(kwargs)]
    keys = [
        k for k in keys if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given[k]))
    ]
    arrays, skeleton = _pytrees.split([given[key] for key in keys])

    def body(*inputs: Any) -> Any:
        values = {**given, **dict(zip(keys, skeleton.fill(inputs)))}
        return fun(*(values[i] for i in range(len(args))), **{key: values[key] for key in kwargs})

    origin = tracing.origin_of_enclosing_jit(len(arrays))
    return bind_traced(program_p, body, arrays, origin, program=program)
