"""A jitted function from the outside: what its trace will lower to, and its dispatch."""

from collections.abc import Callable
from typing import Any

import jax
from jax._src import core, dispatch, effects, tree_util
from jax._src.interpreters import partial_eval as pe
from jax._src.interpreters import pxla
from jax._src.lib import _jax
from jax._src.state import discharge

from placement._compat.jaxprs import _CLOSED, Jaxpr, is_array, lift_consts


def guarded(jitted: Any, choose: Callable[..., Callable[..., Any] | None]) -> Any:
    """A function that calls `jitted`, with no Python frame in a cached call.

    A wrapper in Python would add a seventh to a small call. Here `choose(*args, **kwargs)` is
    asked only where JAX's dispatch cache misses. It returns `None` to let the call through and be
    cached, or a function to call in place of `jitted`, and is then asked again next time.
    """

    def miss(*args: Any, **kwargs: Any) -> Any:
        instead = choose(*args, **kwargs)
        if instead is None:
            return jitted._cache_miss(*args, **kwargs)
        return instead(*args, **kwargs), None, False

    statics = jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
    dispatching = pxla.JitGlobalCppCacheKeys(), tree_util.dispatch_registry, pxla.cc_shard_arg
    function: Any = _jax.pjit(jitted.__name__, jitted._fun, miss, *statics, *dispatching)
    function._fun = jitted._fun  # `debug_nans` runs it again to find the operation.
    return function


def clear_guarded(function: Any) -> None:
    function._clear_cache()


def as_lowered(traced: Any) -> Jaxpr:
    """The jaxpr of a `Traced` as lowering rules will see it: no hijax, refs or dead code."""
    jaxpr = traced.lojax.jaxpr
    if not traced._params["keep_unused"]:
        live, _ = pe.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        jaxpr = _CLOSED(live, jaxpr.consts)
    stateful = (effects.JaxprInputEffect, core.InternalMutableArrayEffect)
    if any(isinstance(effect, stateful) for effect in jaxpr.effects):
        jaxpr, _ = lift_consts(jaxpr, lambda value: not is_array(jax.typeof(value)))
        return discharge.discharge_state(jaxpr)
    return jaxpr


def device_count(traced: Any, jaxpr: Jaxpr) -> int:
    """How many devices a `Traced` would be lowered for."""
    found = [traced._params["ctx_mesh"], jax.sharding.get_abstract_mesh()]
    found += [var.aval.sharding.mesh for var in jaxpr.invars if is_array(var.aval)]
    shardings = [*argument_shardings(traced), *traced._params["out_shardings"]]
    shardings += [sharding for sharding, _ in dispatch.get_intermediate_shardings(jaxpr.jaxpr)]
    counts = [s.num_devices for s in shardings if isinstance(s, jax.sharding.Sharding)]
    return max([1, *counts, *(mesh.size for mesh in found if not mesh.empty)])


def argument_shardings(traced: Any) -> list[Any]:
    """For each argument of a `Traced`, its sharding, or `None` if it has none."""
    pairs = zip(traced._params["in_shardings"], traced._meta_tys_flat)
    return [
        given if isinstance(given, jax.sharding.Sharding) else argument.sharding
        for given, argument in pairs
    ]
