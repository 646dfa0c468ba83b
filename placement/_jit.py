"""`placement.jit`."""

import operator
import types
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, Protocol, TypeVar, overload

import jax
import jax.core

from placement import _shapes
from placement._calls import Calls
from placement._plan import Plan, planning
from placement._primitives.definitions import Program
from placement._targets.platforms import CHOICES, Name
from placement._user_function import LATER, UserFunction, decorator

P = ParamSpec("P")
R = TypeVar("R")


class Jitted(Generic[P, R]):
    """What `placement.jit` returns: a `jax.jit` function with a `plan`."""

    def __init__(
        self, fun: Callable[P, R], *, auto: bool, rehearse: Name | None, block: bool, **options: Any
    ) -> None:
        user_fun = UserFunction("placement.jit", fun)
        user_fun.require_flag(auto=auto, block=block)
        user_fun.require_choice("rehearse", rehearse, CHOICES)
        # An iterator can be read only once, and the options go to several calls of `jax.jit`.
        options = {name: _rereadable(value) for name, value in options.items()}
        jax.jit(fun, **options)  # Only so that bad options raise JAX's own errors.
        program = Program(user_fun.name, auto, rehearse, block, user_fun.line)
        self._calls = Calls(user_fun, program, options)
        self._jitted = self._calls.forms.plain
        self._program = program
        self._options = options
        user_fun.dress(self)

    if TYPE_CHECKING:

        def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R: ...

    else:
        __call__ = property(operator.attrgetter("_calls.entry"))

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        return types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<placement.jit of {self._program.name}>"

    def __reduce__(self) -> Any:
        program = self._program
        own = {"auto": program.auto, "rehearse": program.rehearse, "block": program.block}
        return _rebuild, (vars(self)["__wrapped__"], {**own, **self._options})

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """What would run where for these arguments, which may be `ShapeDtypeStruct`s."""
        return planning.plan(self)(*args, **kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As for `jax.jit`."""
        args, kwargs = self._calls.forms.settle((args, kwargs), runs=False)
        return self._jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for `jax.jit`. What is compiled from it does not wait for Python bodies."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """As for `jax.jit`. If a result is in host memory, each shape has its sharding.

        So a checkpoint can be restored into the shapes. Where the compiler chooses the shardings,
        as on a mesh with automatic axes, this compiles the function to learn them.
        """
        return _shapes.of_results(self.trace(*args, **kwargs))

    def clear_cache(self) -> None:
        """As for `jax.jit`."""
        self._calls.clear()


def _rereadable(value: object) -> object:
    if isinstance(value, Iterator):
        return tuple(value)
    return value


def _rebuild(fun: Callable[P, R], options: dict[str, Any]) -> Jitted[P, R]:
    return jit(fun, **options)


class _Decorator(Protocol):
    def __call__(self, fun: Callable[P, R], /) -> Jitted[P, R]: ...


@overload
def jit(
    fun: Callable[P, R],
    *,
    auto: bool = ...,
    rehearse: Name | None = ...,
    block: bool = ...,
    **jax_jit_options: Any,
) -> Jitted[P, R]: ...
@overload
def jit(
    *,
    auto: bool = ...,
    rehearse: Name | None = ...,
    block: bool = ...,
    **jax_jit_options: Any,
) -> _Decorator: ...
def jit(
    fun: Any = LATER,
    *,
    auto: bool = True,
    rehearse: Name | None = None,
    block: bool = True,
    **jax_jit_options: Any,
) -> Any:
    """A drop-in `jax.jit` that places the whole program.

    It fuses host regions into as few crossings as it can, moves what the target cannot run to
    the host, and raises the exceptions of Python bodies as themselves. The target is the
    platform that the program is lowered for.

    Args:
        fun: Any function that `jax.jit` takes.
        auto: Whether unmarked operations that the target cannot run move to the host.
        rehearse: Take the decisions of `"cpu"`, `"gpu"` or `"tpu"` on whatever machine runs it.
        block: Whether a function that holds Python bodies returns only once they have run. If
            false, dispatch stays asynchronous and an exception arrives inside JAX's own error.
            A function with only traced bodies and background effects never blocks.
        **jax_jit_options: Passed to `jax.jit`.

    Examples:
        >>> import jax, jax.numpy as jnp, placement
        >>> f = placement.jit(jax.scipy.linalg.sqrtm, rehearse="tpu")
        >>> f(4 * jnp.eye(2)).real.tolist()
        [[2.0, 0.0], [0.0, 2.0]]
        >>> [s.reason for s in f.plan(jnp.eye(2)).host_segments]
        ['moved automatically: schur cannot run on a tpu']
    """
    return decorator(Jitted, fun, auto=auto, rehearse=rehearse, block=block, **jax_jit_options)
