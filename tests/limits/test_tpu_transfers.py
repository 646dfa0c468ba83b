"""One TPU program holds 65,535 host transfers."""

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import PlacementError, on_host

# Each array is too large to share a transfer with another.
ARRAY = jax.ShapeDtypeStruct((2048,), jnp.float32)
LIMIT = 65_535
# The failure flag crosses both ways in each of 15 crossings, and in the step that raises it.
FOR_FAILURES = 2 * 16
REFUSAL = r"`loads` need 65,536 host transfers.*TPU.*65,535.*lax\.scan"


def program_with(transfers):
    """Fifteen crossings, with this many transfers in all. Each sends one array to the host."""
    each, extra = divmod(transfers - FOR_FAILURES, 15)
    load = on_host.effect(
        lambda x, count: [x] * count, returns=lambda x, count: [x] * count, name="load"
    )
    on_device = placement.on_device(lambda *parts: jax.lax.optimization_barrier(parts)[0])

    def loads(x):
        for count in [each - 1 + extra] + [each - 1] * 14:
            x = on_device(*load(x, count))
        return x

    return loads


@pytest.fixture(scope="module")
def too_large():
    return placement.jit(program_with(LIMIT + 1), rehearse="tpu")


@pytest.mark.slow
def test_a_program_at_the_limit_is_planned():
    plan = placement.plan(program_with(LIMIT), target="tpu")(ARRAY)
    assert plan.bytes_to_host + plan.bytes_to_device == (LIMIT - FOR_FAILURES) * 2048 * 4


@pytest.mark.parametrize("stage", ["plan", "lower"])
@pytest.mark.slow
def test_one_more_is_refused_before_anything_is_compiled(too_large, stage):
    with pytest.raises(PlacementError, match=REFUSAL):
        getattr(too_large, stage)(ARRAY)


@pytest.mark.slow
def test_a_gpu_has_no_such_limit(too_large):
    assert placement.plan(too_large, target="gpu")(ARRAY).crossings == 15


def test_the_steps_of_a_scan_share_their_transfers():
    step = on_host.effect(lambda x: x, returns=ARRAY)

    def loop(x):
        return jax.lax.fori_loop(0, 10 * LIMIT, lambda _, x: step(x) + 1, x)

    assert placement.plan(loop, target="tpu")(ARRAY).crossings == 10 * LIMIT
