"""Applying `on_host.python` and `on_host.effect`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.core
import numpy as np

from placement import _eager, _memory, _options, _pytrees
from placement._compat import context, wrappers
from placement._errors import OptionTypeError, OptionValueError, PlacementError
from placement._host import clients, sites
from placement._host.bodies import Body
from placement._options import EffectOptions, PythonOptions
from placement._primitives.rules import bind_python
from placement._returns import Returns
from placement._user_function import UserFunction

Function = Callable[..., Any]


def function(user_fun: UserFunction, options: PythonOptions) -> Function:
    _require_plain_function(user_fun)
    first_derivatives = options.jacobian, options.jvp, options.vjp
    if callable(options.hessian) and all(rule is None for rule in first_derivatives):
        raise OptionTypeError(
            user_fun.problem(
                "`hessian=` needs a first derivative too. Pass `jacobian=`, which may be "
                '"finite_difference".'
            )
        )
    if options.processes is not None and options.executor is not None:
        problem = "`processes=` and `executor=` both say where it runs. Drop one of them."
        raise OptionValueError(user_fun.problem(problem))
    if options.returns is None:
        raise OptionTypeError(
            user_fun.problem(
                "`returns` is missing, and JAX needs the result's shape before the body runs. Pass "
                'a `jax.ShapeDtypeStruct`, a function such as `lambda x: x`, or `"probe"`. If it '
                "returns nothing, mark it `on_host.effect`."
            )
        )
    return _marked(user_fun, options, effect=None)


def effect(user_fun: UserFunction, options: EffectOptions) -> Function:
    _require_plain_function(user_fun)
    wrappers.COUNTS.require()
    returns = options.returns
    if isinstance(returns, str):
        raise OptionValueError(
            user_fun.problem(
                f'`returns="{returns}"` is not possible, since an effect never runs on stand-in '
                "values. Declare the shapes."
            )
        )
    if returns is not None and not options.exact:
        raise OptionValueError(
            user_fun.problem(
                "with `exact=False` it may run again or out of order, so it can return nothing. "
                "Drop `returns`, or drop `exact=False`."
            )
        )
    if returns is not None and options.background:
        raise OptionValueError(
            user_fun.problem(
                "with `background=True` the program does not wait for it, so it can return "
                "nothing. Drop `returns`, or drop `background=True`."
            )
        )
    return _marked(user_fun, options, effect="exact" if options.exact else "inexact")


def _require_plain_function(user_fun: UserFunction) -> None:
    tests = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(test(user_fun.fun) for test in tests):
        raise OptionTypeError(
            user_fun.problem(
                "calling an `async def` or a generator function runs none of its code. Mark a "
                "plain function that runs it, with `asyncio.run` or a loop."
            )
        )


def _marked(
    user_fun: UserFunction,
    options: PythonOptions | EffectOptions,
    effect: Literal["exact", "inexact"] | None,
) -> Function:
    clients.require_hooks()
    body = Body(
        fun=user_fun.fun,
        name=user_fun.name,
        line=user_fun.line,
        effect=effect,
        **_options.for_body(options),
    )
    lacking = sites.lacking(body)
    if lacking:
        raise PlacementError(user_fun.problem(lacking))
    sites.prepare(body)
    returns = Returns(user_fun, body, options.returns)

    def marked(*args: Any, **kwargs: Any) -> Any:
        arrays, arguments = _pytrees.split((args, kwargs))
        is_eager = context.is_untransformed()
        watched: tuple[int, ...] = ()
        # The usual eager call has only JAX's own arrays, and needs none of this.
        if len(arguments.leaves) > len(arrays) or set(map(type, arrays)) != {context.Array}:
            for leaf in (*arrays, *arguments.leaves):
                _require_crossable(leaf, user_fun)
            watched = _meant_for_writing(arrays, body)
            is_eager &= not any(isinstance(x, jax.core.Tracer) for x in arrays)
            arrays = list(map(_fetched_if_traced, arrays))
        signature = returns.signature(arguments, arrays, watched)
        if is_eager:
            results = _eager.run_python(signature.call, arrays, signature.prepared)
        else:
            results = bind_python(signature.call, arrays)
        return signature.result(results)

    return user_fun.dress(marked)


def _fetched_if_traced(array: Any) -> Any:
    """A concrete array is read from whichever memory it is in."""
    if isinstance(array, jax.core.Tracer):
        return _memory.fetched(array)
    return array


def _meant_for_writing(arrays: Sequence[Any], body: Body) -> tuple[int, ...]:
    """A write is meant for the caller if it is to a memory map, or an effect's to NumPy's array."""
    kind = np.ndarray if body.effect else np.memmap
    return tuple(i for i, x in enumerate(arrays) if isinstance(x, kind) and x.flags.writeable)


def _require_crossable(leaf: Any, user_fun: UserFunction) -> None:
    if isinstance(leaf, jax.Ref):
        problem = "an argument is a `Ref`, which cannot cross. Pass its value, `ref[...]`."
    elif _pytrees.overflows(leaf):
        problem = (
            f"an argument of type {leaf.dtype} has values that do not fit 32 bits. Turn on "
            "`jax_enable_x64`, or let the body close over it."
        )
    else:
        return
    raise PlacementError(user_fun.problem(problem))
