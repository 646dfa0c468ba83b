"""`on_host.python` and `on_host.effect`: checking their options, and reading `returns`."""

import functools
import inspect
import math
import numbers
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from placement import _memory, _pytrees
from placement._compat import context, tracing, wrappers
from placement._compat.tracing import PyTreeDef
from placement._errors import OptionTypeError, OptionValueError, PlacementError
from placement._host import clients
from placement._host.bodies import Body, Call, Type
from placement._host.guard import Guard
from placement._primitives.rules import bind_python
from placement._user_function import UserFunction

Function = Callable[..., Any]
# The structure of a body's result, which is `None` if that is ignored, and the types of its leaves.
Declaration = tuple[PyTreeDef | None, Sequence[Type]]
_PROBED = "its probed result"
# For how many signatures a function remembers its `Call`.
_REMEMBERED = 64


def _check_common(user_fun: UserFunction, options: dict[str, Any]) -> None:
    clients.require_hooks()
    vectorized, timeout = options["vectorized"], options["timeout"]
    user_fun.require_flag(background=options["background"])
    tests = inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction
    if any(test(user_fun.fun) for test in tests):
        raise OptionTypeError(
            user_fun.problem(
                "calling an `async def` or a generator function runs none of its code. Mark a "
                "plain function that runs it, with `asyncio.run` or a loop."
            )
        )
    if not (isinstance(vectorized, str) and vectorized == "expand_dims"):
        user_fun.require_type("vectorized", vectorized, bool, 'True or False, or "expand_dims"')
    user_fun.require_type("timeout", timeout, (numbers.Real, type(None)), "a number of seconds")
    if timeout is not None and not 0 < timeout < 1e9:
        raise OptionValueError(
            user_fun.problem(f"`timeout={timeout}` is not valid. Pass seconds above 0, or None.")
        )


def _check_count(user_fun: UserFunction, option: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        user_fun.require_type(option, value, (), "a whole number")
    elif int(value) < least:
        raise OptionValueError(
            user_fun.problem(f"`{option}={value}` is not valid. Pass {least} or more.")
        )


def _check_rules(user_fun: UserFunction, options: dict[str, Any]) -> None:
    for rule in ("jvp", "vjp"):
        user_fun.require_type(rule, options[rule], (Callable, type(None)), "a function")
    for rule in ("jacobian", "hessian"):
        if not (isinstance(options[rule], str) and options[rule] == "finite_difference"):
            wanted = 'a function, or "finite_difference"'
            user_fun.require_type(rule, options[rule], (Callable, type(None)), wanted)
    if callable(options["hessian"]) and all(options[r] is None for r in ("jacobian", "jvp", "vjp")):
        raise OptionTypeError(
            user_fun.problem(
                "`hessian=` needs a first derivative too. Pass `jacobian=`, which may be "
                '"finite_difference".'
            )
        )
    argnums = options["argnums"]
    each = list(argnums) if (several := isinstance(argnums, (tuple, list, range))) else [argnums]
    are_whole = all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in each)
    if not each or not are_whole or len(set(each)) < len(each):
        user_fun.require_type("argnums", argnums, (), "a position, or a tuple of different ones")
    options["argnums"] = tuple(map(int, each)) if several else int(each[0])


def function(fun: Function, *, returns: object, name: str | None, **options: Any) -> Function:
    user_fun = UserFunction("on_host.python", fun, name)
    _check_common(user_fun, options)
    _check_rules(user_fun, options)
    _check_count(user_fun, "workers", options["workers"], 1)
    if options["pullbacks"] is not None:
        _check_count(user_fun, "pullbacks", options["pullbacks"], 0)
    if returns is None:
        raise OptionTypeError(
            user_fun.problem(
                "`returns` is missing, and JAX needs the result's shape before the body runs. Pass "
                'a `jax.ShapeDtypeStruct`, a function such as `lambda x: x`, or `"probe"`. If it '
                "returns nothing, mark it `on_host.effect`."
            )
        )
    return _marked(
        user_fun, Body(fun=fun, name=user_fun.name, line=user_fun.line, **options), returns
    )


def effect(
    fun: Function, *, returns: object, name: str | None, exact: bool, **options: Any
) -> Function:
    user_fun = UserFunction("on_host.effect", fun, name)
    _check_common(user_fun, options)
    wrappers.COUNTS.require()
    user_fun.require_flag(exact=exact)
    if isinstance(returns, str):
        raise OptionValueError(
            user_fun.problem(
                f'`returns="{returns}"` is not possible, since an effect never runs on stand-in '
                "values. Declare the shapes."
            )
        )
    if returns is not None and not exact:
        raise OptionValueError(
            user_fun.problem(
                "with `exact=False` it may run again or out of order, so it can return nothing. "
                "Drop `returns`, or drop `exact=False`."
            )
        )
    if returns is not None and options["background"]:
        raise OptionValueError(
            user_fun.problem(
                "with `background=True` the program does not wait for it, so it can return "
                "nothing. Drop `returns`, or drop `background=True`."
            )
        )
    kind = "exact" if exact else "inexact"
    body = Body(fun=fun, name=user_fun.name, line=user_fun.line, effect=kind, **options)
    return _marked(user_fun, body, returns)


def _marked(user_fun: UserFunction, body: Body, returns: object) -> Callable[..., Any]:
    declared = _Returns(user_fun, body, returns)

    def marked(*args: Any, **kwargs: Any) -> Any:
        arrays, arguments = _pytrees.split((args, kwargs))
        if len(arguments.leaves) > len(arrays) or set(map(type, arrays)) != {context.Array}:
            for leaf in (*arrays, *arguments.leaves):
                _require_crossable(leaf, user_fun)
            # A concrete array is read from whichever memory it is in.
            arrays = [_memory.fetched(x) if isinstance(x, jax.core.Tracer) else x for x in arrays]
        return bind_python(declared.call(arguments, arrays), arrays)

    return user_fun.dress(marked)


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


class _Returns:
    """The `returns` of one marked function."""

    def __init__(self, user_fun: UserFunction, body: Body, returns: Any) -> None:
        self._subject, self._body, self._returns = user_fun, body, returns
        self._probed = functools.lru_cache(maxsize=256)(self._probe)
        self._calls: dict[Hashable, tuple[Call, list[Any], Any]] = {}
        self._is_function = (
            callable(returns)
            and not isinstance(returns, type)
            and jax.tree_util.all_leaves([returns])
        )
        if isinstance(returns, str) and returns != "probe":
            raise OptionValueError(
                user_fun.problem(
                    f'`returns="{returns}"` is unknown. Use "probe", or declare shapes.'
                )
            )
        if not self._is_function and not isinstance(returns, str):
            self._types(returns, "`returns`", when_called=False)

    def __reduce__(self) -> Any:
        return _Returns, (self._subject, self._body, self._returns)  # The cache does not pickle.

    def call(self, arguments: _pytrees.Skeleton, arrays: Sequence[Any]) -> Call:
        """The `value` call for these arguments. An eager loop gets the same one each time."""
        settings, avals = clients.settings(), [jax.typeof(x) for x in arrays]
        signature = [(aval.shape, aval.dtype) for aval in avals]
        # Other leaves than arrays could be large, or change. So could the static part of a node.
        repeats = context.is_untransformed() and arguments.is_plain
        key = (arguments.tree, arguments.orders, settings, *signature) if repeats else None
        known, leaves, tree = self._calls.get(key, (None, [], None))
        in_types = known.in_types if known else tuple(Type(*pair) for pair in signature)
        declared = None
        if self._is_function:  # It may read state, so it is asked each time.
            args, kwargs = arguments.fill(in_types)
            declared = self._returns(*args, **kwargs)
        elif not isinstance(self._returns, str):
            declared = self._returns
        now = jax.tree.flatten(declared)
        if known and now[1] == tree and all(map(_is_same_type, now[0], leaves)):
            return known
        if isinstance(self._returns, str):
            result_tree, out_types = self._probed(arguments, in_types, settings)
        elif self._returns is None:
            result_tree, out_types = None, ()
        else:
            origin = "what `returns` gave" if self._is_function else "`returns`"
            result_tree, out_types = self._types(declared, origin)
        call = Call(
            body=self._body,
            arguments=arguments,
            in_types=in_types,
            result_tree=result_tree,
            out_types=tuple(out_types),
            settings=settings,
        )
        if repeats:
            if len(self._calls) >= _REMEMBERED:
                self._calls.clear()
            self._calls[key] = call, *now
        return call

    def _types(self, declared: object, origin: str, when_called: bool = True) -> Declaration:
        found, tree = jax.tree.flatten_with_path(declared)
        types = []
        for path, leaf in found:
            # In `returns=(3, 4)` the integers were meant as a shape, not as two scalars.
            scalars = (int, float, complex) if origin == _PROBED else (bool, float, complex)
            typed = np.asarray(leaf) if isinstance(leaf, scalars) else leaf
            if origin != _PROBED and _is_dtype(leaf):
                is_python = any(leaf is kind for kind in (bool, int, float, complex))
                typed = (
                    np.zeros((), jax.dtypes.canonicalize_dtype(leaf))
                    if is_python
                    else Type((), leaf)
                )
            if not (isinstance(typed, Type) or _pytrees.is_array(typed)):
                raise OptionTypeError(
                    self._subject.problem(
                        f"{origin}{jax.tree_util.keystr(path)} is {leaf!r:.80}, which has no shape "
                        "and dtype. Use arrays, a dtype for a scalar, or "
                        "`jax.ShapeDtypeStruct(shape, dtype)`."
                    )
                )
            dtype = jax.dtypes.canonicalize_dtype(typed.dtype, allow_extended_dtype=True)
            if isinstance(typed, Type) and dtype != typed.dtype and when_called:
                warnings.warn(
                    self._subject.problem(
                        f"{origin}{jax.tree_util.keystr(path)} is {typed.dtype}, but results are "
                        f"cast to {dtype} while `jax_enable_x64` is off. Turn that on, or declare "
                        f"{dtype}."
                    ),
                    stacklevel=4,
                )
            types.append(Type(typed.shape, dtype))
        if not types and not self._body.effect:
            raise OptionValueError(
                self._subject.problem(
                    f"{origin} holds no array, so the call would be dropped. Return arrays, or "
                    "mark it `on_host.effect`."
                )
            )
        return tree, types

    def _probe(
        self, arguments: _pytrees.Skeleton, in_types: tuple[Type, ...], settings: context.Settings
    ) -> Declaration:
        def run() -> Any:
            args, kwargs = arguments.fill([_stand_in(declared) for declared in in_types])
            return self._body.fun(*args, **kwargs)

        try:
            guard = Guard(self._body, settings)
            result = guard.whole(guard.each(run))()
        except Exception as error:
            raise PlacementError(
                self._subject.problem(
                    f'`returns="probe"` ran it on stand-in values, and it raised {error!r}. '
                    "Declare the result's shapes with `returns=` instead."
                )
            ) from error
        return self._types(result, _PROBED)


def _is_same_type(leaf: Any, known: Any) -> bool:
    if type(leaf) is Type and type(known) is Type:
        return leaf.shape == known.shape and leaf.dtype == known.dtype
    return leaf is known


def _is_dtype(leaf: object) -> bool:
    if not isinstance(leaf, (type, np.dtype)):
        return False
    try:
        return _pytrees.is_array(np.empty(0, leaf))
    except TypeError:  # An abstract type, such as `np.floating`.
        return False


def _stand_in(declared: Type) -> np.ndarray | jax.Array:
    """Values that solvers accept: inside (0, 1), and positive definite if they are square."""
    shape, dtype = declared.shape, declared.dtype
    if tracing.is_key(declared):
        return jax.random.split(jax.random.key(0, dtype=dtype), shape)
    if not jnp.issubdtype(dtype, jnp.inexact):
        return np.ones(shape, dtype)
    if len(shape) < 2:
        return np.linspace(0.25, 0.75, math.prod(shape)).reshape(shape).astype(dtype)
    rows, columns = np.ogrid[: shape[-2], : shape[-1]]
    matrix = 0.1 / (1.0 + abs(rows - columns)) ** 2 + (rows == columns) * (
        0.5 + 0.25 * rows / max(shape[-2], 1)
    )
    return np.array(np.broadcast_to(matrix, shape), dtype)
