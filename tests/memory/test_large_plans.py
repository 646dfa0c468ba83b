"""Plans of the large programs in `docs/host-memory.md`, which need no compiler."""

import jax
import pytest

import placement

pytest.importorskip("optax")
from tests.support.large_programs import PROGRAMS

# Gigabytes on one chip, by the TPU v5e compiler of JAX 0.12.1.
COMPILED = dict(zip(PROGRAMS, [2.4, 3.1, 4.7, 8.3, 16.3, 16.3, 0.12, 0.034, 0.034], strict=True))


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sampled(4)
def test_the_estimate_is_near_the_compilers_figure_and_a_recipe_gets_no_advice(name):
    step, args = PROGRAMS[name][0](jax.devices())
    plan = placement.plan(step, target="tpu")(*args)
    plan.check(allow_callback=False)
    assert 1 / 1.5 <= plan.device_bytes / 1e9 / COMPILED[name] <= 1.5
    assert not plan.advice
