"""Bars on loops that belong to other libraries."""

import warnings

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import progress
from tests.support import assert_same, library
from tests.support.ways import settled


@pytest.fixture(autouse=True)
def their_deprecations_ignored():
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        yield


@pytest.mark.parametrize("differentiated", [False, True], ids=["value", "grad"])
@pytest.mark.sampled(1)
def test_a_diffrax_solve_has_a_bar_over_its_steps(bars, differentiated):
    diffrax = library("diffrax")

    def solve(rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate * y)
        solution = diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 1 / 32, 1.0, args=rate)
        return solution.ys[0], solution.stats["num_steps"]

    transform = (lambda f: jax.grad(f, has_aux=True)) if differentiated else (lambda f: f)
    result = settled(placement.jit(transform(progress(solve))), 2.0)
    assert_same(result, jax.jit(transform(solve))(2.0))
    assert [bar.finished_at for bar in bars] == [result[1]] == [32]


def test_numpyro_sampling_has_a_bar_over_its_draws(bars):
    infer = library("numpyro.infer")

    def sample(key):
        kernel = infer.HMC(potential_fn=lambda x: x**2 / 2, adapt_step_size=False, step_size=0.5)
        mcmc = infer.MCMC(kernel, num_warmup=10, num_samples=30, progress_bar=False)
        mcmc.run(key, init_params=jnp.float32(0))
        return mcmc.get_samples()

    key = jax.random.key(0)
    assert_same(placement.jit(progress(sample))(key), jax.jit(sample)(key), 1e-3)
    assert [bar.finished_at for bar in bars] == [40]
