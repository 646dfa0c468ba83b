"""Calling a `placement.jit` function, by the cheapest form of its program that keeps the promises.

| The call | Form | Why |
| --- | --- | --- |
| does not wait | plain | a cached one runs no Python |
| waits, and could be on a TPU | returns the failure flag | a TPU may ignore an exception |
| waits for effects, outside any transformation | sealed | JAX's dispatch with tokens is slow |
| waits otherwise | plain | |
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.core
import numpy as np

from placement import _pytrees
from placement._compat import context, dispatch, effects, tracing, transforms
from placement._host import crossing, pending, queues
from placement._host.bodies import Body
from placement._lower import flag
from placement._primitives import counting
from placement._primitives.contents import Contents, contents
from placement._primitives.definitions import Program, bind_traced, hide_effects_p, program_p
from placement._user_function import UserFunction

Function = Callable[..., Any]


class Calls:
    """The jitted forms of one function.

    Attributes:
        plain: The form that JAX sees, which is also the one that is traced and lowered.
        entry: What a call runs. While all traces wait, it skips the dispatch cache, which they
            would only miss.
    """

    def __init__(self, user_fun: UserFunction, program: Program, options: dict[str, Any]) -> None:
        # These closures hold `self` only weakly, so dropping it frees its executables at once.
        fun, owner, supervised = user_fun.fun, weakref.ref(self), program.runtime.call
        # For each set of static arguments, the `_kind` of each of its traces. Most have only one.
        answers: dict[Hashable, set[str]] = {}
        queued: set[Body] = set()
        has_effects, needs_flag = False, functools.cache(crossing.must_return_flag)
        can_seal = not transforms.HIDDEN_EFFECTS.missing

        def staged(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_effects
            if not context.is_staging():
                return fun(*args, **kwargs)  # Under `disable_jit`, or for `debug_nans`.
            result, jaxpr = _as_program(fun, args, kwargs, program)
            inside = contents(jaxpr)
            if (static := statics(args, kwargs)) is not None:
                answers.setdefault(static, set()).add(_kind(inside))
            queued.update(inside.queued)
            has_effects |= not effects.OURS.isdisjoint(jaxpr.effects)
            if calls := owner():
                calls.entry = calls._dispatching
            counting.check(jaxpr.eqns if inside.python else ())
            return result

        plain = jax.jit(user_fun.dress(staged), **options)
        statics = dispatch.static_arguments_of(plain)
        form = functools.cache(functools.partial(_with_last_result, staged, user_fun, options))

        def call_and_wait(*args: Any, **kwargs: Any) -> Any:
            is_plain = context.is_untransformed()
            if not is_plain:
                if context.is_staging():
                    return plain(*args, **kwargs)  # Nothing runs yet.
                context.EAGER_TRACERS.require()
            if needs_flag():
                return supervised("flag", form(with_flag), args, kwargs)
            # To find a NaN, JAX would run each of that form's two jits again.
            is_debugging = jax.debug_nans.value or jax.debug_infs.value
            if is_plain and has_effects and can_seal and not is_debugging:
                return supervised("marker", form(with_hidden_effects), args, kwargs)
            return supervised("results", plain, args, kwargs)

        def choose(*args: Any, **kwargs: Any) -> Function | None:
            # JAX never caches the dispatch of a program with effects, so each call gets here.
            if queues.failures and not context.is_staging() and not jax.config.jax_disable_jit:
                plain.trace(*args, **kwargs)  # A first call has yet to learn which effects it has.
                _raise_failure_among(queued)
            if not program.block:
                return None
            # Looking up the trace costs more than a crossing, so skip that where all traces agree.
            kinds = None
            with contextlib.suppress(TypeError):  # JAX has the error for an unhashable argument.
                kinds = answers.get(statics(args, kwargs))
            if kinds not in ({"waits"}, {"queues"}) and not jax.config.jax_disable_jit:
                kinds = {_kind(contents(plain.trace(*args, **kwargs).jaxpr))}  # The call reuses it.
            if answers == {(): {"waits"}} and not queued and (calls := owner()):
                calls.entry = call_and_wait
            if kinds == {"queues"} and not context.is_staging():
                return lambda *a, **k: supervised("nothing", plain, a, k)
            return call_and_wait if kinds == {"waits"} else None

        self.entry = self._dispatching = dispatch.with_own_cache(plain, choose)
        self.plain, self.form, self._answers = plain, form, answers

    def clear(self) -> None:
        dispatch.clear_own_cache(self._dispatching)
        self.entry = self._dispatching
        self.form.cache_clear()
        self._answers.clear()
        self.plain.clear_cache()  # pyright: ignore[reportAttributeAccessIssue]


def _kind(inside: Contents) -> str:
    """Whether a call waits for Python bodies, only queues background effects, or has no Python."""
    return "waits" if inside.blocks else "queues" if inside.queued else "traced"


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
