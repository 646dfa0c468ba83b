"""A dispatch cache of our own in front of a jitted function."""

from collections.abc import Callable
from typing import Any

import jax

from placement._compat import hooks
from placement._compat.context import Function

_CACHE = hooks.Group(otherwise="Each call of a `placement.jit` function is slower.")
_CACHE.attributes(
    "jax.jit(f)",
    jax.jit(abs),
    "_fun _cache_miss _clear_cache _jit_info.static_argnums _jit_info.static_argnames",
)
_jaxlib = _CACHE.names("lib._jax", "pjit")
_pxla = _CACHE.names("interpreters.pxla", "JitGlobalCppCacheKeys cc_shard_arg")
_trees = _CACHE.names("tree_util", "dispatch_registry")

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# Gives the arguments to use in place of those given, and whether later calls may do without it.
Prepare = Callable[[Arguments], tuple[Arguments, bool]]


def with_own_cache(
    jitted: Any, prepare: Prepare, choose: Callable[..., Function | None] | None = None
) -> Function:
    """A function that calls `jitted`, with no Python frame in a cached call.

    A wrapper in Python would make a small call about 15% slower. So this is a second dispatch cache
    of JAX's own kind, and `choose(*args, **kwargs)` is called only when that cache misses. If
    `choose` returns `None`, the call goes to `jitted` and is cached. If it returns a function, that
    function is called in place of `jitted`, and `choose` is asked again next time.

    A miss calls `prepare` first. The cache goes by the shardings of arrays and not by their types,
    so a hit runs the program that was compiled for the prepared arguments.
    """

    def always_asking(*args: Any, **kwargs: Any) -> Any:
        (args, kwargs), _ = prepare((args, kwargs))
        instead = choose and choose(*args, **kwargs)
        return (instead or jitted)(*args, **kwargs)

    def miss(*args: Any, **kwargs: Any) -> Any:
        (args, kwargs), may_cache = prepare((args, kwargs))
        instead = choose and choose(*args, **kwargs)
        if instead is None and may_cache:
            return jitted._cache_miss(*args, **kwargs)
        return (instead or jitted)(*args, **kwargs), None, False

    if _CACHE.missing:
        return always_asking
    statics = jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
    dispatching = _pxla.JitGlobalCppCacheKeys(), _trees.dispatch_registry, _pxla.cc_shard_arg
    function = _jaxlib.pjit(jitted.__name__, jitted._fun, miss, *statics, *dispatching)
    # `debug_nans` runs `_fun` again, to find the operation that made a NaN.
    function._fun = jitted._fun
    return function


def clear_own_cache(function: Any) -> None:
    if not _CACHE.missing:
        function._clear_cache()
