"""The thread-local mesh."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import config, mesh

NO_MESH = jax.sharding.AbstractMesh((), ())
NO_DEVICES = mesh.empty_concrete_mesh


def _setting(name: str) -> Any:
    return getattr(config, name, None) or getattr(mesh, name)


abstract = _setting("abstract_mesh_context_manager")
concrete = _setting("device_context")


def automatic(size: int) -> jax.sharding.AbstractMesh:
    """A mesh over all `size` devices of the program: the user's, if one is set."""
    current = mesh.get_concrete_mesh()
    if current.empty or current.size != size:
        return jax.sharding.AbstractMesh((size,), ("placement",))
    return jax.sharding.AbstractMesh(current.axis_sizes, current.axis_names)


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    before = abstract.swap_local(NO_MESH)
    try:
        yield
    finally:
        abstract.set_local(before)
