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


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    before = abstract.swap_local(NO_MESH)
    try:
        yield
    finally:
        abstract.set_local(before)
