"""What tests share."""

import jax
import numpy as np

import placement

ROUTES = ("compute_on", "callback")
TARGETS = ("cpu", "gpu", "tpu")


def assert_same(actual, expected, tolerance=1e-5):
    """Two pytrees agree in structure, value, dtype and weak type."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        a, b = jax.typeof(got), jax.typeof(want)
        assert (a.shape, a.dtype, a.weak_type) == (b.shape, b.dtype, b.weak_type)
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            np.testing.assert_array_equal(jax.random.key_data(got), jax.random.key_data(want))
        elif jax.dtypes.issubdtype(a.dtype, np.inexact):
            wide = [np.asarray(x).astype(np.complex128) for x in (got, want)]
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)
        elif a.dtype != jax.dtypes.float0:
            np.testing.assert_array_equal(got, want)


def counted(fun, *args, **kwargs):
    """The result of a call, and how many callbacks it ran."""
    with placement.profile() as seen:
        result = jax.block_until_ready(fun(*args, **kwargs))
    return result, sum(segment.calls for segment in seen.segments)


def planned_callbacks(plan):
    return sum(segment.runs for segment in plan.host_segments if segment.route == "callback")
