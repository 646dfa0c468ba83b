"""Streaming gives exactly the unmarked values, on generated programs with lowered thresholds.

`PLACEMENT_PROGRAMS=1000` tries that many in place of the usual share.
"""

import os

import jax.numpy as jnp
import numpy as np
import pytest

import placement
from tests.support import everything_is_large, streamed_programs

pytestmark = pytest.mark.isolated(devices=4, timeout=300)


@pytest.mark.parametrize("number", range(int(os.environ.get("PLACEMENT_PROGRAMS", 150))))
@pytest.mark.sampled(5)
def test_a_generated_program(number):
    streamed_programs.check(number)


@pytest.mark.slow
def test_the_programs_reach_each_rewrite_and_each_kind_of_refusal():
    text = " ".join(" ".join(str(streamed_programs.check(n)) for n in range(70)).split())
    for sign in ("streamed in", "scan[0]", "rows for", "not streamed by layer", "a whole array"):
        assert sign in text


def test_no_result_is_written_over_an_input_that_every_layer_reads():
    def step(u, a):
        b = 0.5 * a
        return u + jnp.broadcast_to(a, u.shape) * b[:, None], b

    u, a = np.zeros((8, 8, 128), np.float32), np.ones((8, 128), np.float32)
    with everything_is_large(size=256):
        marked = placement.jit(placement.on_device(step, outputs=("host", "device")))
        assert "scan[0]" in str(marked.plan(placement.to_host(u), a))
        assert (np.asarray(marked(placement.to_host(u), a)[0].block_until_ready()) == 0.5).all()
