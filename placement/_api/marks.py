"""`on_host` and `on_device`: their signatures and their documentation."""

from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, overload

from placement._api import python, traced
from placement._api.options import LATER, decorator

P = ParamSpec("P")
R = TypeVar("R")
Via = Literal["auto", "compute_on", "callback"]
Rule = Callable[..., tuple[Any, Any]] | None


class _Decorator(Protocol):
    def __call__(self, fun: Callable[P, R], /) -> Callable[P, R]: ...


class _PythonDecorator(Protocol):
    def __call__(self, fun: Callable[P, Any], /) -> Callable[P, Any]: ...


class OnHost:
    """The type of `on_host`, which is a mark itself and has the marks for Python as attributes."""

    @overload
    def __call__(
        self, fun: Callable[P, R], *, name: str | None = ..., via: Via = ..., outputs: Any = ...
    ) -> Callable[P, R]: ...
    @overload
    def __call__(
        self, *, name: str | None = ..., via: Via = ..., outputs: Any = ...
    ) -> _Decorator: ...
    def __call__(
        self,
        fun: Any = LATER,
        *,
        name: str | None = None,
        via: Via = "auto",
        outputs: Any = "device",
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

        Examples:
            >>> import jax.numpy as jnp
            >>> from placement import on_host
            >>> on_host(jnp.linalg.eigvals)(jnp.diag(jnp.array([2.0, 3.0]))).real.tolist()
            [2.0, 3.0]
        """
        return decorator(traced.mark, fun, side="host", name=name, via=via, outputs=outputs)

    @overload
    def python(
        self,
        fun: Callable[P, Any],
        *,
        returns: Any,
        name: str | None = ...,
        vectorized: bool = ...,
        jvp: Rule = ...,
        vjp: Rule = ...,
        timeout: float | None = ...,
    ) -> Callable[P, Any]: ...
    @overload
    def python(
        self,
        *,
        returns: Any,
        name: str | None = ...,
        vectorized: bool = ...,
        jvp: Rule = ...,
        vjp: Rule = ...,
        timeout: float | None = ...,
    ) -> _PythonDecorator: ...
    def python(
        self,
        fun: Any = LATER,
        *,
        returns: Any = None,
        name: str | None = None,
        vectorized: bool = False,
        jvp: Rule = None,
        vjp: Rule = None,
        timeout: float | None = None,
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
                the declared dtype where no more than precision is lost.
            name: Its name in plans, profiles and errors.
            vectorized: Whether, under `vmap`, it and its rules take the whole batch in one call,
                with the batch axes in front of every array. Otherwise the host loops.
            jvp: `jvp(primals, tangents)` returns `(output, tangent)`. A tangent that is known to
                be zero, or belongs to an integer or a non-array, is `None`.
            vjp: `vjp(*primals)` returns `(output, pullback)`, and `pullback(cotangent)` returns a
                cotangent or `None` for each positional argument. The pullback stays on the host.
                Both rules get the call's keyword arguments by keyword.
            timeout: Seconds after which the call fails with `HostTimeout`.

        Examples:
            >>> import jax, jax.numpy as jnp, numpy as np
            >>> from placement import on_host
            >>> sort = on_host.python(np.sort, returns=lambda x: x)
            >>> jax.jit(sort)(jnp.array([3, 1, 2])).tolist()
            [1, 2, 3]
        """
        options = {"vectorized": vectorized, "jvp": jvp, "vjp": vjp, "timeout": timeout}
        return decorator(python.function, fun, returns=returns, name=name, **options)

    @overload
    def effect(
        self,
        fun: Callable[P, Any],
        *,
        returns: Any = ...,
        name: str | None = ...,
        vectorized: bool = ...,
        exact: bool = ...,
        timeout: float | None = ...,
    ) -> Callable[P, Any]: ...
    @overload
    def effect(
        self,
        *,
        returns: Any = ...,
        name: str | None = ...,
        vectorized: bool = ...,
        exact: bool = ...,
        timeout: float | None = ...,
    ) -> _PythonDecorator: ...
    def effect(
        self,
        fun: Any = LATER,
        *,
        returns: Any = None,
        name: str | None = None,
        vectorized: bool = False,
        exact: bool = True,
        timeout: float | None = None,
    ) -> Any:
        """Run Python for its side effect, in program order, once each time that it is reached.

        Under `vmap` it runs once for each element if any argument is batched. Where JAX cannot
        promise the count, tracing fails: in a vmapped `cond`, in a `while_loop` with a batched
        predicate, and in `remat` under `grad`. Its results carry no derivative.

        Args:
            fun: Any callable.
            returns: As for `on_host.python`, without `"probe"`. If `None`, the call gives `None`.
            name: Its name in plans, profiles and errors.
            vectorized: Whether, under `vmap`, it takes the whole batch in one call.
            exact: If false it works in all those places, but it may run again, out of order, or
                for elements that a branch or a loop has left. It then returns nothing.
            timeout: Seconds after which the call fails with `HostTimeout`.

        Examples:
            >>> import jax.numpy as jnp, placement
            >>> log = placement.on_host.effect(lambda x: print("got", x))
            >>> placement.jit(log)(jnp.arange(3))
            got [0 1 2]
        """
        options = {"vectorized": vectorized, "exact": exact, "timeout": timeout}
        return decorator(python.effect, fun, returns=returns, name=name, **options)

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
    return decorator(traced.mark, fun, side="device", name=name, via="auto", outputs=outputs)
