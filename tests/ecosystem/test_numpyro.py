"""NUTS on a numpyro model, with part of its density on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ecosystem.comparison import assert_mark_changes_nothing, at_least
from tests.support import library

numpyro = library("numpyro")

TIMES = np.linspace(0, 2, 10, dtype=np.float32)
OBSERVED = np.exp(-0.7 * TIMES)
DRAWS = 10


def decay(rate):
    return jnp.exp(-rate * TIMES)


@pytest.mark.slow
def test_nuts_follows_the_same_trajectories():
    def run(mark):
        def model():
            rate = numpyro.sample("rate", numpyro.distributions.LogNormal())
            numpyro.sample("y", numpyro.distributions.Normal(mark(decay)(rate), 0.2), obs=OBSERVED)

        # The chain is short and its step is fixed, since adaptation amplifies rounding.
        kernel = numpyro.infer.NUTS(model, step_size=0.1, adapt_step_size=False)
        mcmc = numpyro.infer.MCMC(kernel, num_warmup=0, num_samples=DRAWS, progress_bar=False)
        mcmc.run(jax.random.key(0), extra_fields=["num_steps"])
        rates = mcmc.get_samples()["rate"]
        assert len(set(rates.tolist())) > DRAWS / 2
        return rates, mcmc.get_extra_fields()["num_steps"]

    assert_mark_changes_nothing(run, at_least(2 * DRAWS), tolerance=1e-3)
