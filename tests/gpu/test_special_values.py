"""What takes `compute_on` by itself gives the device's results, also on special values."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_host
from placement._targets.target import Target
from tools.capabilities import values
from tools.capabilities.catalogue import NUMBERS, probes

pytestmark = [pytest.mark.gpu, pytest.mark.isolated(timeout=400)]

BATCH, TRIALS, MOST_ELEMENTS = 48, 24, 5000


def takes_compute_on(probe):
    if probe.primitive in values.LEFT_OUT:
        return False
    if any(math.prod(operand.shape) > MOST_ELEMENTS for operand in probe.operands):
        return False
    try:
        with probe.precision():
            probe.equation()
            eqns = jax.make_jaxpr(probe.fun)(*probe.arguments()).eqns
    except Exception:
        return False  # The primitive does not take this dtype, or this JAX lacks it.
    return not Target.resolve("cuda").obstacle(eqns, sharded=False)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NUMBERS)
def test_each_probe(dtype):
    chosen = [p for p in probes().values() if p.dtype == dtype and takes_compute_on(p)]
    found = {}
    warnings.filterwarnings("ignore", "Using reduced precision for gradient of reduce-window")
    for wide in (False, True):
        alike = [probe for probe in chosen if probe.wide == wide]
        for start in range(0, len(alike), BATCH):
            found |= values.differences(alike[start : start + BATCH], TRIALS)
    assert len(chosen) > 20 and not found, "\n".join(map(str, found.items()))


def extrema(x):
    pooled = lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "VALID")
    scattered = jnp.zeros(2).at[jnp.array([0, 0, 1])].max(x)
    clamped = lax.clamp(jnp.zeros(3), x, jnp.ones(3))
    return jnp.abs(x).max(), x.min(), lax.cummax(x), pooled, scattered, clamped


def test_extrema_keep_nan_and_the_sign_of_zero():
    marked, x = placement.jit(on_host(extrema)), np.float32([1, np.nan, 2])
    assert [segment.route for segment in marked.plan(x).host_segments] == ["compute_on"]
    jax.tree.map(np.testing.assert_array_equal, marked(x), jax.jit(extrema)(x))
    for zeros in np.float32([[0, -0.0], [-0.0, 0]]):
        least, most = placement.jit(on_host(lambda x: (x.min(), x.max())))(zeros)
        assert np.signbit([least, most]).tolist() == [True, False]


def test_a_complex_power_keeps_nan():
    power = placement.jit(on_host(lax.pow))
    assert np.isnan(power(np.complex64([complex(0, np.nan)]), np.int32([2**31 - 2]))).all()
