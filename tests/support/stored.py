"""The ways in which an array comes to be in host memory, and a count of compilations."""

import contextlib
import importlib.util
import warnings

import jax
import pytest

from placement import to_host
from tests.support import library
from tests.support.processes import ON_GPU


def _sharding(kind):
    return jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind=kind)


def _from_shards(value):
    stored = to_host(value)
    return jax.make_array_from_single_device_arrays(stored.shape, stored.sharding, [stored])


def _from_a_jit(value):
    return jax.jit(lambda x: x, out_shardings=_sharding("pinned_host"))(value)


def _from_callback(value):
    return jax.make_array_from_callback(value.shape, _sharding("pinned_host"), value.__getitem__)


# Each takes a NumPy array. JAX gives all but the first the type of a device array.
MAKERS = {
    "to_host": to_host,
    "shards": _from_shards,
    "callback": _from_callback,
    "out_shardings": _from_a_jit,
    "unpinned": lambda value: jax.device_put(value, _sharding("unpinned_host")),
}
# Before JAX 0.12, a GPU has no such memory.
_has_unpinned = not ON_GPU or jax.__version_info__ >= (0, 12)
needs_unpinned = pytest.mark.skipif(not _has_unpinned, reason="there is no unpinned host memory")
WAYS_TO_MAKE = [
    *sorted(MAKERS.keys() - {"unpinned"}),
    pytest.param("unpinned", marks=needs_unpinned),
]


def kinds(tree):
    """The kinds of memory that the leaves are in."""
    return {leaf.sharding.memory_kind for leaf in jax.tree.leaves(tree)}


@contextlib.contextmanager
def compilations():
    """Gives a list of the names of the programs that XLA compiles meanwhile."""
    names = []

    def note(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)


def needs(*packages):
    """Skips a test without those. A test that runs in a subprocess cannot skip itself."""
    missing = [name for name in packages if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@contextlib.contextmanager
def orbax():
    """Gives `orbax.checkpoint`, or skips. It may use names that JAX has deprecated."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=DeprecationWarning, module="orbax")
        yield library("orbax.checkpoint")
