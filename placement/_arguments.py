"""The arguments of a program, in the form in which JAX should trace and compile it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np

from placement._compat import arrays, context, tracing
from placement._compat.dispatch import Arguments

Sharding = jax.sharding.Sharding


def settled(leaves: Sequence[Any], *, commit: bool = True, runs: bool = True) -> list[Any]:
    """`leaves` with types that name their memories. One that needs no change is the same object.

    Args:
        leaves: All the arguments of one program.
        commit: Whether to commit free arrays to the device, if others are in its host memory. The
            results of such a program are committed, so a step that is given its own results would
            otherwise be compiled a second time.
        runs: False if the program is only traced. A shape then stands for what would be a copy.
    """
    if not runs:
        leaves = [_shape_if_unpinned(leaf) for leaf in leaves]
    typed = [arrays.truly_typed(leaf) for leaf in leaves]
    stored = filter(arrays.is_stored, typed)
    shardings = {leaf.sharding for leaf in stored}
    if not commit or not shardings or not context.is_untransformed():
        return typed
    home = _only_device(shardings)
    if home is None:
        return typed
    return [_committed(leaf, home, runs) for leaf in typed]


def _shape_if_unpinned(leaf: Any) -> Any:
    if arrays.memory_kind(leaf) == arrays.UNPINNED:
        return arrays.shape_on(leaf, leaf.sharding)
    return leaf


def _only_device(shardings: set[Sharding]) -> Sharding | None:
    """The device memory of the one device that they are all on, if there is one without a mesh."""
    if any(isinstance(sharding, jax.NamedSharding) for sharding in shardings):
        return None
    devices = {device for sharding in shardings for device in sharding.device_set}
    if len(devices) != 1:
        return None
    return jax.sharding.make_single_device_sharding(devices.pop())


def _committed(leaf: Any, home: Sharding, runs: bool) -> Any:
    if type(leaf) is np.ndarray and leaf.dtype.kind in "biufc":
        if runs:
            return jax.device_put(leaf, home)
        return arrays.shape_on(jax.typeof(leaf), home)
    if not isinstance(leaf, jax.Array) or isinstance(leaf, jax.core.Tracer):
        return leaf
    if leaf.committed or leaf.sharding != home:
        return leaf
    return arrays.committed(leaf)


def for_jit(trace: Callable[..., Any], given: Arguments, *, commit: bool, runs: bool) -> Arguments:
    """The `settled` arguments of a function, or `given` itself if they are to stay as they are.

    Args:
        trace: Traces the function for some arguments.
        given: Its positional and its keyword arguments.
        commit: As for `settled`.
        runs: As for `settled`.
    """
    leaves, tree = jax.tree.flatten(given)
    # Each call of a program with effects gets here, since JAX never caches its dispatch.
    others = [leaf for leaf in leaves if not arrays.is_plainly_on_device(leaf)]
    if not any(map(arrays.memory_kind, others)):
        return given
    new = settled(leaves, commit=commit, runs=runs)
    changed = [(old, leaf) for old, leaf in zip(leaves, new) if leaf is not old]
    if not changed:
        return given
    new_args, new_kwargs = tree.unflatten(new)
    args = tuple(map(_unless_same, new_args, given[0]))
    kwargs = {name: _unless_same(new_kwargs[name], old) for name, old in given[1].items()}
    if any(_space(old) != _space(leaf) for old, leaf in changed):
        try:
            trace(*args, **kwargs)
        except (TypeError, ValueError) as error:
            if not tracing.names_host_memory(error):
                raise
            # Unmarked code computes on the array, as `jax.jit` lets it. Lowering fetches it whole.
            return given
    return args, kwargs


def _unless_same(new: Any, old: Any) -> Any:
    """`old` if it has the same leaves, so that a static argument stays the very same object."""
    if all(map(operator.is_, jax.tree.leaves(new), jax.tree.leaves(old))):
        return old
    return new


def _space(leaf: Any) -> Any:
    return jax.typeof(leaf).memory_space


def needs_copies(given: Arguments) -> bool:
    """Whether some array must be copied for each call, so that the call cannot be cached."""
    return any(arrays.memory_kind(leaf) == arrays.UNPINNED for leaf in jax.tree.leaves(given))
