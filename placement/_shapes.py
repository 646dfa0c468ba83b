"""The shapes of a program's results, with the memory that each result will be in."""

from typing import Any

import jax

from placement import _jaxprs, _memory
from placement._compat import arrays, context, equations, tracing

Sharding = jax.sharding.Sharding


def of_results(traced: jax.stages.Traced) -> Any:
    """`traced.out_info`, with a sharding for each result if one of them is in host memory."""
    shapes, tree = jax.tree.flatten(traced.out_info)
    avals = [var.aval for var in traced.jaxpr.outvars]
    is_stored = any(map(_jaxprs.in_host_memory, avals)) or any(map(arrays.is_stored, shapes))
    if not is_stored or not all(map(tracing.is_array, avals)) or context.is_staging():
        return tree.unflatten(shapes)
    tracing.PLANS.require()
    lowered = tracing.AsLowered(traced, lambda j: any(map(equations.is_on_ref, j.effects)))
    home = _home(lowered)
    if not all(map(_is_placed, shapes)) and _is_up_to_compiler(home):
        shardings = jax.tree.leaves(traced.lower().compile().output_shardings)
    else:
        shardings = [_sharding(shape, aval, home) for shape, aval in zip(shapes, avals)]
    return tree.unflatten(map(arrays.shape_on, shapes, shardings))


def _home(lowered: tracing.AsLowered) -> Sharding:
    """A sharding on the devices of the program. Its mesh is concrete if any of theirs is."""
    default = jax.sharding.make_single_device_sharding(_memory.default_device())

    def rank(sharding: Sharding) -> tuple[int, bool, bool, bool]:
        is_named = isinstance(sharding, jax.NamedSharding)
        # An array that is free to go anywhere is on the default device, and decides nothing.
        return sharding.num_devices, _is_concrete(sharding), is_named, sharding != default

    return max([default, *lowered.all_shardings()], key=rank)


def _is_concrete(sharding: Sharding) -> bool:
    return not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)


def _is_placed(shape: jax.ShapeDtypeStruct) -> bool:
    """Whether `out_shardings` says where this result is."""
    return shape.sharding is not None and _is_concrete(shape.sharding)


def _is_up_to_compiler(home: Sharding) -> bool:
    """Whether the program can run here, and its types do not say how its results are sharded."""
    if home.num_devices == 1 or not _is_concrete(home):
        return False
    if isinstance(home, jax.NamedSharding) and home.mesh.are_all_axes_explicit:
        return False
    return home.device_set <= set(jax.devices())


def _sharding(shape: jax.ShapeDtypeStruct, aval: Any, home: Sharding) -> Sharding:
    if _is_placed(shape):
        return shape.sharding
    kind = arrays.PINNED if _jaxprs.in_host_memory(aval) else "device"
    if isinstance(home, jax.NamedSharding):
        return jax.NamedSharding(home.mesh, aval.sharding.spec, memory_kind=kind)
    return home.with_memory_kind(kind)
