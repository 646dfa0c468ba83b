"""`placement.when`: running Python bodies and effects only for the elements that need them."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.core
import jax.numpy as jnp

from placement import _jaxprs, _memory, _pytrees
from placement._compat import constructs, tracing
from placement._errors import OptionTypeError, OptionValueError, PlacementError
from placement._primitives import gating, refusals
from placement._user_function import UserFunction

P = ParamSpec("P")
R = TypeVar("R")


def when(condition: Any, fun: Callable[P, R]) -> Callable[P, R]:
    """A function like `fun`, whose Python bodies and effects run only where `condition` is true.

    Where it is false, the results and their derivatives are zeros. That holds for each element
    under `vmap`, where a `lax.cond` would run the bodies for all. Exact effects stay exact, and a
    `vectorized` body gets only the chosen elements. The JAX code in `fun` may still be computed.

    Args:
        condition: A boolean scalar. As in `lax.cond`, a number is true unless it is 0.
        fun: Any traceable function. JAX arrays among its arguments are traced, and other leaves
            reach it as they are.

    Examples:
        >>> import jax, jax.numpy as jnp, placement
        >>> log = placement.on_host.effect(lambda x: print("large:", x))
        >>> jax.vmap(lambda x: placement.when(x > 1, log)(x))(jnp.arange(4))
        large: 2
        large: 3
    """
    user_fun = UserFunction("placement.when", fun)
    gate = _as_gate(condition, user_fun)
    traceable: Callable[..., Any] = fun

    def gated(*args: Any, **kwargs: Any) -> Any:
        varies = bool(tracing.varying_axes(jax.typeof(gate)))
        arrays, arguments = _pytrees.split((args, kwargs), _pytrees.is_array if varies else _is_jax)
        if varies:
            # In a `shard_map`, what a body returns differs between shards wherever the gate does.
            arrays = [tracing.vary_alike([gate, array])[1] for array in arrays]

        def on_arrays(*arrays: Any) -> Any:
            args, kwargs = arguments.fill(arrays)
            return traceable(*args, **kwargs)

        jaxpr, result = gating.traced(on_arrays, arrays)
        if any(map(constructs.is_write_to_input, jaxpr.effects)):
            problem = "it writes to a `Ref`, which `when` cannot undo. Return the value instead."
            raise PlacementError(user_fun.problem(problem))
        with refusals.Explaining({"call_jaxpr": jaxpr}):
            outs = gating.run(jaxpr, gate, *arrays)
        return result.fill([_zero_unless(gate, out) for out in outs])

    return user_fun.dress(gated)


def _is_jax(leaf: object) -> bool:
    """Tracing a NumPy value would narrow it, before a mark could keep it or refuse it."""
    return isinstance(leaf, (jax.Array, jax.core.Tracer))


def _as_gate(condition: Any, user_fun: UserFunction) -> jax.Array:
    is_number = isinstance(condition, (bool, int, float))
    if not (is_number or _pytrees.is_array(condition)) or tracing.is_key(condition):
        problem = f"the condition is {condition!r:.80}. Pass a boolean scalar, then the function."
        raise OptionTypeError(user_fun.problem(problem))
    if jnp.shape(condition):
        raise OptionValueError(
            user_fun.problem(
                f"the condition has the shape {jnp.shape(condition)}, but it must be a scalar. For "
                "one condition for each element, call `when` inside `jax.vmap`."
            )
        )
    if not _is_jax(condition):
        return jnp.asarray(bool(condition))
    return jnp.asarray(condition).astype(bool)


def _zero_unless(gate: jax.Array, x: Any) -> Any:
    aval = jax.typeof(x)
    if aval.dtype == jax.dtypes.float0:
        return x
    if _jaxprs.in_host_memory(aval):
        return _memory.to_host(gating.zero_unless(gate, _memory.to_device(x)))
    return gating.zero_unless(gate, x)
