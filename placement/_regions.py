"""Applying `on_host` and `on_device`, whose functions are traced."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from placement import _arguments, _closures, _memory, _pytrees, _source, _x64
from placement._compat import context, tracing, wrappers
from placement._errors import OptionValueError, PlacementError
from placement._host import clients
from placement._primitives.definitions import Mark, bind_body, region_p, trace_body
from placement._targets import platforms
from placement._user_function import UserFunction

Traced = tuple[tracing.Jaxpr, _pytrees.Skeleton]

_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
)
_STILL_STORED = (
    "it uses a value in host memory that the mark could not fetch. Pass that as an argument, or "
    "call `to_device` on it."
)


def marked(user_fun: UserFunction, mark: Mark, outputs: Any, x64: bool) -> Callable[..., Any]:
    fun = user_fun.fun
    side = mark.side

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if side == "device" and clients.current_depth():
            raise _called_inside_a_body(user_fun)
        if not x64:
            return apply(args, kwargs)
        try:
            return apply(*_x64.packed((args, kwargs), integers=True))
        except TypeError as error:
            if "int32" not in str(error) or not _x64.has_integers_to_pack((args, kwargs)):
                raise
        # The function needs its NumPy integers to match an int32, as in the bounds of a loop.
        return apply(*_x64.packed((args, kwargs), integers=False))

    def apply(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arrays, skeleton = _pytrees.split((args, kwargs), _crosses)

        def call(*args: Any, **kwargs: Any) -> Any:
            before = [jax.tree.leaves(value) for value in (*args, *kwargs.values())]
            result = fun(*args, **kwargs)
            _warn_of_lost_changes(user_fun, args, kwargs, before, result)
            return result

        def body(*inputs: Any, fetches: bool = True) -> Any:
            if fetches:
                inputs = _memory.fetched(inputs)
            args, kwargs = skeleton.fill(inputs)
            if x64:
                result = _x64.call(call, args, kwargs, user_fun)
            else:
                result = call(*args, **kwargs)
            return _stored(result, outputs, user_fun)

        if jax.config.jax_disable_jit and not context.is_staging():
            with _explaining_memories(user_fun):
                if side == "device":
                    return body(*arrays)
                return _step_by_step(body, arrays)
        try:
            return _as_region(body, arrays, user_fun, mark)
        except _NEEDS_VALUES as error:
            if side == "device":
                raise
            raise _needs_concrete_values(user_fun, error) from error

    return user_fun.dress(wrapper)


def _called_inside_a_body(user_fun: UserFunction) -> PlacementError:
    return PlacementError(
        "The `on_device` function "
        f"{_source.describe(user_fun.name, _source.current_line())} is called inside a "
        "Python body, while the device is waiting for that body. Return from the body, "
        "and call it on the result."
    )


def _needs_concrete_values(user_fun: UserFunction, error: Exception) -> PlacementError:
    return PlacementError(
        f"`{user_fun.name}` is marked `on_host`, so it is traced, but at "
        f"{_source.line_that_raised(error) or user_fun.line} it hands a traced array to "
        "NumPy or to Python. Use `jax.numpy` and `jax.lax` there, or mark it "
        "`on_host.python(returns=...)`, which gives it NumPy arrays."
    )


@contextlib.contextmanager
def _explaining_memories(user_fun: UserFunction) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        if tracing.names_host_memory(error):
            error.add_note(user_fun.problem(_STILL_STORED))
        raise


def _as_region(
    body: Callable[..., Any], arrays: list[Any], user_fun: UserFunction, mark: Mark
) -> Any:
    params: dict[str, object] = {"mark": mark}
    arrays = _arguments.settled(arrays)

    def trace(fun: Callable[..., Any]) -> Traced:
        return trace_body(fun, arrays, user_fun.origin, params)

    with _explaining_memories(user_fun):
        if mark.side == "device":
            jaxpr, skeleton = _traced_for_device(trace, body)
        else:
            jaxpr, skeleton = _traced_for_host(trace, body)
    jaxpr, stored = _closures.as_arguments(jaxpr)
    return skeleton.fill(bind_body(region_p, jaxpr, [*stored, *arrays], params)[0])


def _traced_for_device(trace: Callable[..., Traced], body: Callable[..., Any]) -> Traced:
    plain = _unless_memories_clash(trace, body)
    if plain is not None and not _closures.is_used_unfetched(plain[0]):
        return plain
    with wrappers.closures_as_fetched():
        if plain is None:
            return trace(body)
        return _unless_memories_clash(trace, body) or plain


def _traced_for_host(trace: Callable[..., Traced], body: Callable[..., Any]) -> Traced:
    # Code that was written for `compute_on` moves its other operands to host memory, to match
    # the arguments that are there. So the second try leaves those arguments in host memory.
    for fun in (body, functools.partial(body, fetches=False)):
        traced = _unless_memories_clash(trace, fun)
        if traced is not None:
            return traced
    with wrappers.closures_as_fetched():
        return trace(body)


def _unless_memories_clash(trace: Callable[..., Traced], fun: Callable[..., Any]) -> Traced | None:
    try:
        return trace(fun)
    except (TypeError, ValueError) as error:
        if not tracing.names_host_memory(error):
            raise
    return None


def _crosses(leaf: object) -> bool:
    """Whether to trace `leaf`. NumPy values that would not survive narrowing stay as they are."""
    if isinstance(leaf, (np.float64, np.complex128)):
        with np.errstate(over="ignore"):
            return bool(leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)) == leaf)
    return _pytrees.is_array(leaf) and not _pytrees.overflows(leaf)


def _warn_of_lost_changes(
    user_fun: UserFunction,
    args: tuple[object, ...],
    kwargs: dict[str, object],
    before: list[list[object]],
    result: object,
) -> None:
    """The function got copies of its arguments' containers, so its changes to them are lost."""
    arguments = [*enumerate(args), *kwargs.items()]
    for (key, value), old in zip(arguments, before):
        new = set(map(id, jax.tree.leaves(value))).difference(map(id, old))
        if new and not new.issubset(map(id, jax.tree.leaves(result))):
            # A positional argument is called by its name, if the signature gives one.
            with contextlib.suppress(TypeError, ValueError, IndexError):
                key = [*inspect.signature(user_fun.fun).parameters][key]  # pyright: ignore
            warnings.warn(
                user_fun.problem(
                    f"it changes its argument `{key}` in place, but a marked function gets a copy, "
                    "so the caller will not see that. Return the new value."
                ),
                stacklevel=_source.depth_of_user(),
            )


def _stored(result: Any, outputs: Any, user_fun: UserFunction) -> Any:
    if outputs == "device":
        arrays, skeleton = _pytrees.split(result)
        return skeleton.fill(_memory.fetched(arrays))
    try:
        choices = jax.tree.broadcast(outputs, result)
    except ValueError:
        raise OptionValueError(
            user_fun.problem(
                f"`outputs={outputs!r}` is not a prefix of its result, "
                f"{jax.tree.structure(result)}. Give one string for the whole result, or one for "
                "each of its parts."
            )
        ) from None
    moves = {"host": _memory.to_host, "device": _memory.fetched}
    leaves, skeleton = _pytrees.split(result, lambda _: True)
    moved = [moves[choice](leaf) for choice, leaf in zip(jax.tree.leaves(choices), leaves)]
    return skeleton.fill(moved)


def _step_by_step(body: Callable[..., Any], arrays: list[Any]) -> Any:
    """Under `disable_jit` the body sees concrete arrays, on a CPU even if the default is not."""
    if not platforms.named(jax.default_backend()).is_accelerator:
        return body(*arrays)
    host = clients.device_at(0)
    with jax.default_device(host):
        results, skeleton = _pytrees.split(body(*jax.device_put(arrays, host)))
    return skeleton.fill(jax.device_put(results, jax.local_devices()[0]))
