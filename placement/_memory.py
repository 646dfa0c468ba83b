"""`to_host` and `to_device`."""

from typing import Any, TypeVar

import jax
import jax.core

from placement import _jaxprs, _source
from placement._compat import arrays, context, tracing
from placement._errors import PlacementError
from placement._pytrees import is_array

Tree = TypeVar("Tree")
Space = jax.memory.Space


def _moved(tree: Tree, space: Any) -> Tree:
    # Moving commits an array to its devices. One that was free to go anywhere, such as the step
    # count of an optimizer, must end up on those of the others.
    mesh = None
    if not context.is_staging():
        mesh = _mesh_of(tree)
    return jax.tree.map(lambda leaf: _move(leaf, space, mesh), tree)


def _mesh_of(tree: object) -> Any:
    """The one mesh that the leaves of `tree` are on, or else the one that is set, or `None`."""
    placed = [x for x in jax.tree.leaves(tree) if isinstance(x, (jax.Array, jax.ShapeDtypeStruct))]
    concrete = [x for x in placed if not isinstance(x, jax.core.Tracer)]
    meshes = {x.sharding.mesh for x in concrete if isinstance(x.sharding, jax.NamedSharding)}
    if not meshes:
        meshes = {context.current_mesh()}
    meshes = {mesh for mesh in meshes if not mesh.empty}
    if len(meshes) != 1:
        return None
    return meshes.pop()


def _memory_kind(space: Any) -> str:
    return "pinned_host" if space == Space.Host else "device"


def _move(leaf: Any, space: Any, mesh: Any) -> Any:
    if isinstance(leaf, jax.Ref):
        if space == Space.Device and not _jaxprs.in_host_memory(jax.typeof(leaf).inner_aval):
            return leaf
        raise PlacementError(
            f"`to_{space.name.lower()}` ({_source.current_line()}) got a `Ref`, which stays in the "
            "memory that it was made in. Move its value, `ref[...]`."
        )
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return _moved_shape(leaf, _memory_kind(space), mesh)
    if (
        not is_array(leaf)
        or not tracing.is_array(jax.typeof(leaf))
        or leaf.dtype == jax.dtypes.float0
    ):
        return leaf
    if isinstance(leaf, jax.core.Tracer):
        current = jax.typeof(leaf).memory_space
        if current == space:
            return leaf
        # Without `src`, JAX leaves the cotangent in the memory of the result.
        return jax.device_put(leaf, space, src=current)
    if tracing.is_key(leaf):
        # The type of a key does not say which memory it is in.
        with jax.ensure_compile_time_eval():
            return tracing.map_words(lambda words: _move(words, space, mesh), leaf)
    return _move_concrete(leaf, space, mesh)


def _move_concrete(leaf: Any, space: Any, mesh: Any) -> Any:
    """Move a NumPy value or a concrete JAX array."""
    kind = _memory_kind(space)
    if context.is_staging():
        return _move_constant(arrays.truly_typed(leaf), space)
    if arrays.memory_kind(leaf) == kind:
        return arrays.truly_typed(leaf)
    is_free = not isinstance(leaf, jax.Array) or not leaf.committed
    if is_free and isinstance(mesh, jax.sharding.Mesh):
        return jax.device_put(leaf, jax.NamedSharding(mesh, jax.P(), memory_kind=kind))
    if not isinstance(leaf, jax.Array) and space == Space.Host:
        # A NumPy array goes straight to host memory, since it may be too large for the device.
        device = jax.sharding.make_single_device_sharding(default_device(), memory_kind=kind)
        return jax.device_put(leaf, device)
    if not isinstance(leaf, jax.Array):
        return jax.device_put(leaf)
    # A move to a sharding compiles nothing, and can read unpinned memory. But the CPU client
    # refuses it for a result that a program has left in pinned memory.
    if leaf.is_fully_addressable and arrays.memory_kind(leaf) != arrays.PINNED:
        return jax.device_put(leaf, leaf.sharding.with_memory_kind(kind))
    return jax.device_put(arrays.truly_typed(leaf), space)


def _move_constant(leaf: Any, space: Any) -> Any:
    """Move a concrete value under a jit. A constant is in device memory, whatever its type."""
    if not isinstance(leaf, jax.Array):
        leaf = jax.device_put(leaf)
    if space == Space.Device and jax.typeof(leaf).memory_space == space:
        return leaf
    return jax.device_put(leaf, space)


def default_device() -> tracing.Device:
    chosen = jax.default_device.value
    if isinstance(chosen, tracing.Device):
        return chosen
    return jax.local_devices(backend=chosen)[0]


def _moved_shape(shape: jax.ShapeDtypeStruct, kind: str, mesh: Any) -> jax.ShapeDtypeStruct:
    sharding = shape.sharding
    if sharding is None or getattr(sharding, "mesh", None) == jax.sharding.AbstractMesh((), ()):
        if kind == "device" and not _jaxprs.in_host_memory(jax.typeof(shape)):
            return shape
        if mesh is None:
            sharding = jax.sharding.make_single_device_sharding(default_device())
        else:
            sharding = jax.NamedSharding(mesh, jax.P())
    moved = sharding.with_memory_kind(kind)
    if moved.memory_kind != kind and isinstance(sharding, jax.NamedSharding):
        # A sharding on some compile-only devices loses its memory kind. An abstract mesh keeps it.
        moved = jax.NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind=kind)
    return arrays.shape_on(shape, moved)


def to_host(tree: Tree) -> Tree:
    """Move the arrays of a pytree to host memory, keeping their sharding.

    Works inside and outside jit, and on `ShapeDtypeStruct`s. An array that is on no particular
    device is replicated over the mesh of the others. Other leaves are returned as they are, but a
    `Ref` is refused. A marked function accepts the result; unmarked code needs `to_device` first.

    Examples:
        >>> import jax, jax.numpy as jnp, placement
        >>> placement.to_host(jnp.ones(3)).sharding.memory_kind
        'pinned_host'
    """
    return _moved(tree, Space.Host)


def to_device(tree: Tree) -> Tree:
    """Move the arrays of a pytree to device memory, keeping their sharding.

    Works inside and outside jit. Other leaves are returned as they are.

    Examples:
        >>> import jax.numpy as jnp, placement
        >>> placement.to_device(placement.to_host(jnp.ones(3))).sharding.memory_kind
        'device'
    """
    return jax.tree.map(_fetch_traced_key, fetched(tree))


def fetched(tree: Tree) -> Tree:
    """`to_device` for the arguments and results of a mark, whose traced keys lowering fetches."""
    return _moved(tree, Space.Device)


def _fetch_traced_key(leaf: Any) -> Any:
    """Fetch any traced key: the type of one passed to a jit says "device", wherever it is."""
    if isinstance(leaf, jax.core.Tracer) and tracing.is_key(leaf):
        return jax.device_put(leaf, Space.Device)
    return leaf
