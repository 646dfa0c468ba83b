"""`on_host` and `on_device`. The marks for Python are declared here, and built in `_python`."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, Protocol, Required, TypedDict, TypeVar, Unpack, overload

import jax
import numpy as np

from placement import _memory, _python, _pytrees, _source, _x64
from placement._compat import context, tracing
from placement._errors import OptionValueError, PlacementError
from placement._host import clients
from placement._host.bodies import DenseRule
from placement._host.pullbacks import CAPACITY
from placement._primitives.definitions import Mark, bind_traced, region_p
from placement._user_function import LATER, UserFunction, decorator

P = ParamSpec("P")
R = TypeVar("R")
Via = Literal["auto", "compute_on", "callback"]
Vectorized = bool | Literal["expand_dims"]
Rule = Callable[..., tuple[Any, Any]] | None


class _Traced(TypedDict, total=False):
    name: str | None
    via: Via
    outputs: Any
    x64: bool
    background: bool


class _AnyPython(TypedDict, total=False):
    name: str | None
    vectorized: Vectorized
    timeout: float | None
    background: bool


class _Python(_AnyPython, total=False):
    returns: Required[Any]
    jvp: Rule
    vjp: Rule
    jacobian: DenseRule
    hessian: DenseRule
    argnums: int | Sequence[int]
    workers: int
    pullbacks: int | None


class _Effect(_AnyPython, total=False):
    returns: Any
    exact: bool


class _Decorator(Protocol):
    def __call__(self, fun: Callable[P, R], /) -> Callable[P, R]: ...


class _PythonDecorator(Protocol):
    def __call__(self, fun: Callable[P, Any], /) -> Callable[P, Any]: ...


class OnHost:
    """The type of `on_host`, which is a mark itself and has the marks for Python as attributes."""

    @overload
    def __call__(self, fun: Callable[P, R], **options: Unpack[_Traced]) -> Callable[P, R]: ...
    @overload
    def __call__(self, **options: Unpack[_Traced]) -> _Decorator: ...
    def __call__(
        self,
        fun: Any = LATER,
        *,
        name: str | None = None,
        via: Via = "auto",
        outputs: Any = "device",
        x64: bool = False,
        background: bool = False,
    ) -> Any:
        """Run JAX code on the host.

        The function is traced like the rest of the program, so it needs no declared shapes, and
        its derivative and its batched form run on the host too. Arrays among its arguments
        cross, from either memory. Other leaves reach it as they are. A collective or an effect
        inside it is cut out, and stays on the device.

        Args:
            fun: Any callable.
            name: Its name in plans, profiles and errors.
            via: `"auto"` takes `compute_on` where the target is known to support everything in
                the segment, and the callback otherwise. `"compute_on"` raises `PlacementError`
                where it is not supported. `"callback"` always takes the callback.
            outputs: `"device"` or `"host"`, the memory that the results are left in, or a pytree
                prefix of these.
            x64: Whether it and its derivatives compute in 64 bits. Its float32 and complex64
                arguments are widened, and NumPy values keep their precision. Its results are
                narrowed, unless `jax_enable_x64` is on. Nothing can then be cut out of it.
            background: Whether device work that does not need its results runs beside it.

        Examples:
            >>> import jax.numpy as jnp
            >>> from placement import on_host
            >>> on_host(jnp.linalg.eigvals)(jnp.diag(jnp.array([2.0, 3.0]))).real.tolist()
            [2.0, 3.0]
        """
        options = {"name": name, "via": via, "outputs": outputs, "x64": x64}
        options |= {"background": background}
        return decorator(_mark_region, fun, side="host", **options)

    @overload
    def python(self, fun: Callable[P, Any], **options: Unpack[_Python]) -> Callable[P, Any]: ...
    @overload
    def python(self, **options: Unpack[_Python]) -> _PythonDecorator: ...
    def python(
        self,
        fun: Any = LATER,
        *,
        returns: Any = None,
        name: str | None = None,
        vectorized: Vectorized = False,
        jvp: Rule = None,
        vjp: Rule = None,
        jacobian: DenseRule = None,
        hessian: DenseRule = None,
        argnums: int | Sequence[int] = 0,
        workers: int = 1,
        pullbacks: int | None = CAPACITY,
        timeout: float | None = None,
        background: bool = False,
    ) -> Any:
        """Run Python that computes a value: NumPy, SciPy, or JAX with Python control flow.

        It runs anew in every call of the program, so it may read state that changes between
        calls, and it may raise. Within a call it must be a function of its arguments, since it
        may be dropped, merged or run again. It gets NumPy arrays that it may write to and keep.

        Args:
            fun: Any callable.
            returns: Required. A pytree of arrays or `ShapeDtypeStruct`s; a function from the
                arguments, with `ShapeDtypeStruct`s for their arrays, to one; or `"probe"`, which
                calls `fun` once for each input signature on stand-in values. Results are cast to
                the declared dtype where no more than precision is lost. A dtype stands for a
                scalar, and a `None` in a container drops whatever comes back there.
            name: Its name in plans, profiles and errors.
            vectorized: Whether, under `vmap`, it and its rules take the whole batch in one call,
                with the batch axes in front of every array. Otherwise the host loops.
                With `"expand_dims"`, an argument that is not batched has size 1 there.
            jvp: `jvp(primals, tangents)` returns `(output, tangent)`. A tangent that is known to
                be zero, or belongs to an integer or a non-array, is `None`.
            vjp: `vjp(*primals)` returns `(output, pullback)`, and `pullback(cotangent)` returns a
                cotangent or `None` for each positional argument. The pullback stays on the host.
                Both rules get the call's keyword arguments by keyword.
            jacobian: Takes the arguments of `fun`, and returns what `jax.jacobian(fun, argnums)`
                would. It serves each mode that has no rule above. `"finite_difference"` takes
                central differences of `fun`.
            hessian: The same for `jax.hessian(fun, argnums)`. `"finite_difference"` takes central
                differences of a first derivative's rule, or else of `fun`.
            argnums: The positional arguments that `jacobian` and `hessian` cover.
            workers: How many calls of it and its rules may run at once, on threads.
            pullbacks: How many calls keep their pullback. An older one is rebuilt by calling `vjp`
                again. `None` keeps all, and a whole `vmap` batch counts as one call.
            timeout: Seconds after which the call fails with `HostTimeout`.
            background: Whether device work that does not need its results runs beside it.

        Examples:
            >>> import jax, jax.numpy as jnp, numpy as np
            >>> from placement import on_host
            >>> sort = on_host.python(np.sort, returns=lambda x: x)
            >>> jax.jit(sort)(jnp.array([3, 1, 2])).tolist()
            [1, 2, 3]
        """
        options = {"vectorized": vectorized, "jvp": jvp, "vjp": vjp, "timeout": timeout}
        options |= {"jacobian": jacobian, "hessian": hessian, "argnums": argnums}
        options |= {"workers": workers, "pullbacks": pullbacks, "background": background}
        return decorator(_python.function, fun, returns=returns, name=name, **options)

    @overload
    def effect(self, fun: Callable[P, Any], **options: Unpack[_Effect]) -> Callable[P, Any]: ...
    @overload
    def effect(self, **options: Unpack[_Effect]) -> _PythonDecorator: ...
    def effect(
        self,
        fun: Any = LATER,
        *,
        returns: Any = None,
        name: str | None = None,
        vectorized: Vectorized = False,
        exact: bool = True,
        timeout: float | None = None,
        background: bool = False,
    ) -> Any:
        """Run Python for its side effect, in program order, once each time that it is reached.

        Under `vmap` it runs once for each element if any argument is batched. Where JAX cannot
        promise the count, tracing fails: in a vmapped `cond`, in a `while_loop` with a batched
        predicate, and in `remat` under `grad`. Its results carry no derivative.

        Args:
            fun: Any callable.
            returns: As for `on_host.python`, without `"probe"`. If `None`, the call gives `None`.
            name: Its name in plans, profiles and errors.
            vectorized: Whether, under `vmap`, it takes the whole batch in one call. As for
                `on_host.python`.
            exact: If false it works in all those places, but it may run again, out of order, or
                for elements that a branch or a loop has left. It then returns nothing.
            timeout: Seconds after which the call fails with `HostTimeout`.
            background: If true, the program only queues the call, and one thread runs the calls of
                `fun` in order. It then returns nothing. `placement.wait` waits for the queue, and
                raises its exception.

        Examples:
            >>> import jax.numpy as jnp, placement
            >>> log = placement.on_host.effect(lambda x: print("got", x))
            >>> placement.jit(log)(jnp.arange(3))
            got [0 1 2]
        """
        options = {"vectorized": vectorized, "exact": exact, "timeout": timeout}
        options |= {"background": background}
        return decorator(_python.effect, fun, returns=returns, name=name, **options)

    def __repr__(self) -> str:
        return "placement.on_host"


on_host = OnHost()
on_host.__doc__ = OnHost.__call__.__doc__


@overload
def on_device(
    fun: Callable[P, R], *, name: str | None = ..., outputs: Any = ...
) -> Callable[P, R]: ...
@overload
def on_device(*, name: str | None = ..., outputs: Any = ...) -> _Decorator: ...
def on_device(fun: Any = LATER, *, name: str | None = None, outputs: Any = "device") -> Any:
    """Run JAX code on the accelerator. No pass moves it, and it cuts a host region in two.

    Arguments in host memory are fetched, so state can be stored on the host and updated on the
    device. Calling it inside a Python body is a `PlacementError`.

    Args:
        fun: Any callable.
        name: Its name in plans and errors.
        outputs: `"device"` or `"host"`, the memory that the results are left in, or a pytree
            prefix of these.

    Examples:
        >>> import jax.numpy as jnp, placement
        >>> halve = placement.on_device(lambda x: x / 2, outputs="host")
        >>> halve(placement.to_host(jnp.ones(2))).sharding.memory_kind
        'pinned_host'
    """
    return decorator(_mark_region, fun, side="device", name=name, via="auto", outputs=outputs)


_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
)


def _mark_region(
    fun: Callable[..., Any],
    *,
    side: Literal["host", "device"],
    name: str | None,
    via: Via,
    outputs: Any,
    x64: bool = False,
    background: bool = False,
) -> Callable[..., Any]:
    user_fun = UserFunction(f"on_{side}", fun, name)
    user_fun.require_choice("via", via, ("auto", "compute_on", "callback"))
    for choice in jax.tree.leaves(outputs, is_leaf=lambda node: node is None):
        user_fun.require_choice("outputs", choice, ("device", "host"))
    user_fun.require_flag(x64=x64, background=background)
    mark = Mark(user_fun.name, side, via, user_fun.line, background)

    def marked(*args: Any, **kwargs: Any) -> Any:
        if side == "device" and clients.current_depth():
            raise PlacementError(
                "The `on_device` function "
                f"{_source.describe(user_fun.name, _source.current_line())} is called inside a "
                "Python body, while the device is waiting for that body. Return from the body, "
                "and call it on the result."
            )
        if x64:
            args, kwargs = _x64.packed((args, kwargs))
        arrays, skeleton = _pytrees.split((args, kwargs), _crosses)

        def call(*args: Any, **kwargs: Any) -> Any:
            before = [jax.tree.leaves(value) for value in (*args, *kwargs.values())]
            result = fun(*args, **kwargs)
            _warn_of_lost_changes(user_fun, args, kwargs, before, result)
            return result

        def body(*inputs: Any, fetches: bool = True) -> Any:
            args, kwargs = skeleton.fill(_memory.fetched(inputs) if fetches else inputs)
            result = _x64.call(call, args, kwargs, user_fun) if x64 else call(*args, **kwargs)
            return _stored(result, outputs, user_fun)

        if jax.config.jax_disable_jit and not context.is_staging():
            return body(*arrays) if side == "device" else _step_by_step(body, arrays)
        try:
            return _as_region(body, arrays, user_fun, mark)
        except _NEEDS_VALUES as error:
            if side == "device":
                raise
            raise PlacementError(
                f"`{user_fun.name}` is marked `on_host`, so it is traced, but at "
                f"{_source.line_that_raised(error) or user_fun.line} it hands a traced array to "
                "NumPy or to Python. Use `jax.numpy` and `jax.lax` there, or mark it "
                "`on_host.python(returns=...)`, which gives it NumPy arrays."
            ) from error

    return user_fun.dress(marked)


def _as_region(
    body: Callable[..., Any], arrays: list[Any], user_fun: UserFunction, mark: Mark
) -> Any:
    try:
        return bind_traced(region_p, body, arrays, user_fun.origin, mark=mark)[0]
    except ValueError as error:
        if mark.side == "device" or not tracing.is_memory_mismatch(error):
            raise
    # Code that was written for `compute_on` moves its other operands to host memory, to match
    # those that are there. So trace it again without fetching these.
    as_given = functools.partial(body, fetches=False)
    return bind_traced(region_p, as_given, arrays, user_fun.origin, mark=mark)[0]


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
    for key, value, old in zip([*range(len(args)), *kwargs], [*args, *kwargs.values()], before):
        new = set(map(id, jax.tree.leaves(value))).difference(map(id, old))
        if new and not new.issubset(map(id, jax.tree.leaves(result))):
            with contextlib.suppress(TypeError, ValueError, IndexError):
                key = [*inspect.signature(user_fun.fun).parameters][key]  # pyright: ignore
            warnings.warn(
                user_fun.problem(
                    f"it changes its argument `{key}` in place, but a marked function gets a copy, "
                    "so the caller will not see that. Return the new value."
                ),
                stacklevel=2,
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
    every, skeleton = _pytrees.split(result, lambda _: True)
    return skeleton.fill([moves[choice](x) for choice, x in zip(jax.tree.leaves(choices), every)])


def _step_by_step(body: Callable[..., Any], arrays: list[Any]) -> Any:
    """Under `disable_jit` the body sees concrete arrays, on a CPU even if the default is not."""
    if jax.default_backend() == "cpu":
        return body(*arrays)
    host = clients.device_at(0)
    with jax.default_device(host):
        results, skeleton = _pytrees.split(body(*jax.device_put(arrays, host)))
    return skeleton.fill(jax.device_put(results, jax.local_devices()[0]))
