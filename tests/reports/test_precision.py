"""A Python body computes as it would outside JAX, on whichever thread runs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host


@jax.jit
def late(x):
    """`x`, after enough work that a program which reads it is queued on a runtime thread."""
    a = jnp.eye(300) * (x == x).all()
    return jnp.where(jnp.linalg.matrix_power(a, 31)[0, 0] == 1, x, jnp.zeros_like(x))


OPTIONS = [{}, {"block": False}, {"rehearse": "tpu"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("timeout", [None, 60])
def test_subnormal_numbers_are_not_flushed_to_zero(options, timeout):
    """jax#29594"""

    @on_host.python(returns=jnp.zeros(2), timeout=timeout)
    def logs(one):
        return np.log([np.float64(1e-310) * one, np.float32(1e-40) * one])

    jitted = placement.jit(logs, **options)
    # The runtime treats the first calls of a body differently from later ones.
    for _ in range(20):
        np.testing.assert_allclose(jitted(late(jnp.ones(()))), [-713.8014, -92.1034], rtol=1e-6)


def magnify(x):
    return (x - 1) * 1e12


MARKS = {
    "python": on_host.python(magnify, returns=lambda x: x),
    "effect": on_host.effect(magnify, returns=lambda x: x),
    "traced": on_host(magnify, via="callback"),
    "jnp in python": on_host.python(lambda x: magnify(jnp.asarray(x)), returns=lambda x: x),
}


def assert_magnified(result):
    assert result.dtype == np.float64
    np.testing.assert_allclose(result, 1.0000889, rtol=1e-7)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("mark", MARKS)
def test_float64_survives_on_an_input_that_is_still_being_computed(mark, options):
    jitted = placement.jit(MARKS[mark], **options)
    with jax.enable_x64(True):
        for _ in range(3):
            assert_magnified(jitted(late(jnp.array(1 + 1e-12))))


@pytest.mark.isolated(devices=2)
@pytest.mark.parametrize("mark", MARKS)
def test_float64_survives_in_shard_map(mark):
    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    sharded = jax.shard_map(MARKS[mark], mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    with jax.enable_x64(True):
        assert_magnified(placement.jit(sharded)(jnp.full(2, 1 + 1e-12)))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("value", [2**62 + 1, 1e-300 + 1e300j])
def test_other_wide_types_survive_too(value, options):
    jitted = placement.jit(on_host.python(np.negative, returns=lambda x: x), **options)
    with jax.enable_x64(True):
        for _ in range(3):
            assert jitted(late(jnp.array(value))).item() == -value
