"""`placement.plan`."""

import functools
import types
from collections.abc import Callable
from typing import Any

import jax

from placement import _explain
from placement._api import memory
from placement._api.jit import Jitted
from placement._api.options import Subject
from placement._errors import PlacementError
from placement._marks import leaves
from placement._plan import Plan
from placement._targets.target import CHOICES, Name

_NUMBERS = (int, float, complex)


def plan(fun: Callable[..., Any], *, target: Name | None = None) -> Callable[..., Plan]:
    """A function with the arguments of `fun` that returns its `Plan`.

    Shapes are enough: planning compiles nothing, and needs no accelerator. A jitted function
    with marks is planned as it will run, and so is one that only wraps `placement.jit` functions,
    such as `jax.grad(f)`. Any other is planned as `placement.jit(fun)`.

    Args:
        fun: Any function that JAX can trace.
        target: `"cpu"`, `"gpu"` or `"tpu"`. By default, the one that `fun` rehearses, or else the
            platform of the arguments.

    Examples:
        >>> import jax, jax.numpy as jnp, placement
        >>> a = jax.ShapeDtypeStruct((8, 8), jnp.float32)
        >>> plan = placement.plan(jnp.linalg.eigvals, target="tpu")(a)
        >>> plan.crossings, plan.bytes_to_host
        (1, 256)
    """
    subject = Subject("placement.plan", fun)
    subject.require_choice("target", target, CHOICES)
    bound: tuple[Any, ...] = ()
    if isinstance(fun, types.MethodType) and isinstance(fun.__func__, jax.stages.Wrapped):
        fun, bound = fun.__func__, (fun.__self__,)

    def planned(*args: Any, **kwargs: Any) -> Plan:
        if isinstance(fun, jax.stages.Wrapped):
            trace = functools.partial(fun.trace, *bound, *args, **kwargs)
            return _explain.plan_of(trace, subject.name, target, not isinstance(fun, Jitted))
        return _explain.plan_of(lambda: _trace(fun, (args, kwargs)), subject.name, target)

    return planned


def _trace(fun: Callable[..., Any], arguments: Any) -> jax.stages.Traced:
    """Python numbers are traced, as `jit` would, unless the function needs their values."""
    found, tree = jax.tree.flatten(memory.typed_by_memory(arguments))

    def attempt(kinds: tuple[type, ...]) -> jax.stages.Traced:
        dynamic = {i: x for i, x in enumerate(found) if leaves.is_array(x) or isinstance(x, kinds)}

        def flat(traced: dict[int, Any]) -> list[Any]:
            args, kwargs = tree.unflatten([traced.get(i, x) for i, x in enumerate(found)])
            return leaves.split(fun(*args, **kwargs))[0]

        return jax.jit(flat).trace(dynamic)

    try:
        return attempt((jax.ShapeDtypeStruct, *_NUMBERS))
    except (TypeError, ValueError, IndexError, PlacementError):
        if not any(isinstance(leaf, _NUMBERS) for leaf in found):
            raise
    return attempt((jax.ShapeDtypeStruct,))
