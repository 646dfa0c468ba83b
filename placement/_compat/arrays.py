"""Concrete arrays and shapes whose types say which memory they are in.

JAX reads the memory from a `NamedSharding` only, and knows only pinned host memory. With any other
sharding, the type of an array depends on how it was made. One that was built from its shards, as by
orbax, or returned through `out_shardings`, has the type of a device array.
"""

from typing import Any

import jax
import jax.core

from placement._compat import context, hooks, tracing

Space = jax.memory.Space
PINNED, UNPINNED = "pinned_host", "unpinned_host"

_VIEWS = hooks.Group(otherwise="An array is copied if its type names the wrong memory.")
_array = _VIEWS.names("array", "ArrayImpl")

TYPES = hooks.Group(
    "A marked function that closes over an array in host memory",
    "Marks cannot close over arrays in host memory, and shapes in host memory get a mesh.",
)
_core = TYPES.names("core", "pytype_aval_mappings")


class ShapeDtypeStruct(jax.ShapeDtypeStruct):
    """A shape in host memory, which JAX traces as such whatever the class of its sharding."""

    __slots__ = ()


def _type_of_shape(shape: ShapeDtypeStruct) -> jax.core.ShapedArray:
    plain = _core.pytype_aval_mappings[jax.ShapeDtypeStruct](shape)
    return plain.update(memory_space=Space.Host)


if not TYPES.missing:
    _core.pytype_aval_mappings[ShapeDtypeStruct] = _type_of_shape


def shape_on(like: Any, sharding: jax.sharding.Sharding) -> jax.ShapeDtypeStruct:
    """A shape with that sharding, and with the type of its memory."""
    # `like.update` would keep the memory space that `jax.eval_shape` has recorded.
    cls = jax.ShapeDtypeStruct
    if sharding.memory_kind == PINNED and not isinstance(sharding, jax.NamedSharding):
        if not TYPES.missing:
            cls = ShapeDtypeStruct
        elif sharding.num_devices == 1:
            mesh = jax.sharding.Mesh(list(sharding.device_set), ("device",))
            sharding = jax.NamedSharding(mesh, jax.P(), memory_kind=PINNED)
    return cls(like.shape, like.dtype, sharding=sharding, weak_type=like.weak_type)


def memory_kind(leaf: Any) -> str | None:
    """Where a concrete array or a shape is. `None` for anything else, such as a tracer."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, (jax.Array, jax.ShapeDtypeStruct)):
        return None
    return getattr(leaf.sharding, "memory_kind", None)


def is_plainly_on_device(leaf: Any) -> bool:
    """A quick test for a concrete array that is in device memory, and has that type."""
    if type(leaf) is not context.Array:
        return False
    return leaf.sharding.memory_kind == "device" and leaf.aval.memory_space is Space.Device


def is_stored(leaf: Any) -> bool:
    """Whether `leaf` is a concrete array or a shape in either kind of host memory."""
    return memory_kind(leaf) in (PINNED, UNPINNED)


def truly_typed(leaf: Any) -> Any:
    """`leaf` in a form whose type names its memory. That is `leaf` itself, if it has one.

    An array in unpinned host memory is copied to pinned memory, which is the only kind that a
    program for an accelerator can read. Any other array keeps its buffers.
    """
    kind = memory_kind(leaf)
    if kind is None:
        return leaf
    if kind == UNPINNED:
        return _pinned(leaf)
    space = Space.Host if kind == PINNED else Space.Device
    if getattr(jax.typeof(leaf), "memory_space", space) == space:
        return leaf
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return shape_on(leaf, leaf.sharding)
    if tracing.is_key(leaf):
        return leaf  # JAX works out the type of a key anew each time, so lowering fetches it.
    return _view(leaf, space, leaf.committed)


def committed(array: jax.Array) -> jax.Array:
    """A concrete array in device memory, tied to the device that it is on. It is not copied."""
    if tracing.is_key(array):
        return tracing.map_words(committed, array)
    return _view(array, Space.Device, is_committed=True)


def _pinned(leaf: Any) -> Any:
    sharding = leaf.sharding.with_memory_kind(PINNED)
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return shape_on(leaf, sharding)
    with jax.core.eval_context():
        return jax.device_put(leaf, sharding)


def _view(array: jax.Array, space: Any, is_committed: bool) -> jax.Array:
    """Another array on the same buffers, so that donating either deletes both."""
    if _VIEWS.missing:
        with jax.core.eval_context():
            return jax.device_put(array, array.sharding, may_alias=False)
    aval = jax.typeof(array).update(memory_space=space)
    shards = [shard.data for shard in array.addressable_shards]
    return _array.ArrayImpl(aval, array.sharding, shards, committed=is_committed)
