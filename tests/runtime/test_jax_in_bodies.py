"""JAX code in a Python body cannot deadlock, and runs under the caller's settings."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import PlacementError, on_host
from tests.support import assert_same
from tests.support.ways import WAYS, every_way, like_first, settled

slow = jax.jit(lambda x: x @ x @ x @ x @ x @ x)
SIZE = 400


def bodies(ones, key):
    """Ways to add 1, with arrays of the default client at hand."""
    return {
        "numpy": lambda x: x + 1,
        "jnp": lambda x: jnp.add(x, jnp.ones(x.shape)),
        "jitted": jax.jit(lambda x: x + 1),
        "closed-over array": lambda x: ones * ones + x,
        "closed-over key": lambda x: x + jax.random.bernoulli(key, 1.0),
        "jitted closure": jax.jit(lambda x: x + ones),
        "jitted on a closed-over array": functools.partial(jax.jit(jnp.add), ones),
        "indexing": lambda x: x + float(ones[0, 0]),
        "device_put": lambda x: jax.device_put(x) + jnp.array(ones),
        "grad": lambda x: x + jax.grad(jnp.sum)(ones),
        "vmap": lambda x: jax.vmap(jnp.add)(x, ones),
        "placement.jit": placement.jit(on_host(lambda x: x + ones, via="callback")),
        "another body": placement.jit(like_first(lambda x: ones + x)),
        "an effect": placement.jit(on_host.effect(lambda x: x + 1, returns=lambda x: x)),
    }


@pytest.mark.isolated(cores=1)
@pytest.mark.slow
def test_more_queued_calls_than_the_device_has_slots_finish_on_one_core():
    x = jnp.full((600, 600), 1 / 600, jnp.float32)
    adders = bodies(jnp.ones((2, 2)), jax.random.key(0))
    f = jax.jit(lambda x: {name: like_first(add)(x[:2, :2] * 2) for name, add in adders.items()})
    jax.block_until_ready(f(slow(x)))
    results = jax.block_until_ready([f(slow(x)) for _ in range(40)])
    assert_same(results, [dict.fromkeys(adders, 2 * x[:2, :2] + 1)] * 40)


@pytest.mark.isolated(cores=1)
@pytest.mark.parametrize("jit", ["placement", "jax"])
def test_an_effect_can_call_effects_while_others_are_queued(jit):
    seen = []
    inner = on_host.effect(lambda i: seen.append(int(i)))
    jitted = WAYS[jit](inner)
    outer = jax.jit(on_host.effect(lambda x, i: (jitted(i), inner(i + 1))))
    settled(outer, slow(jnp.ones((SIZE, SIZE))), 0)
    x = slow(slow(jnp.zeros((SIZE, SIZE))))
    for i in range(2, 80, 2):
        outer(x, i)
    jax.effects_barrier()
    assert seen == list(range(80))


@pytest.mark.isolated
def test_a_body_that_calls_itself_without_end_is_refused():
    endless = like_first(lambda x: endless(x))
    with pytest.raises(PlacementError, match="unmarked function"):
        placement.jit(endless)(1.0)


def late(value):
    """`value`, not yet computed, so that a JAX that can runs the callback on its own thread."""
    return value + 0 * slow(jnp.zeros((SIZE, SIZE), jnp.float32))[0, 0].astype(value.dtype)


@every_way
@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.isolated
def test_the_body_sees_the_callers_64_bit_setting(way, timeout):
    seen = []

    def body(x):
        seen.append(jnp.zeros(()).dtype)
        return jnp.asarray(x) + 1

    f = way(like_first(body, timeout=timeout))
    with jax.enable_x64():
        for _ in range(2):
            assert f(late(np.float64(2**-40))).item() == 1 + 2**-40
            assert f(late(np.int64(2**40))).item() == 1 + 2**40
    settled(f, late(np.float32(1)))
    assert seen == [np.float64] * 4 + [np.float32]


@every_way
@pytest.mark.parametrize("timeout", [None, 60])
@pytest.mark.isolated
@pytest.mark.sampled(4)
def test_subnormal_numbers_are_not_flushed(way, timeout):
    def body(x):
        return np.array([np.float32(1e-38) / (8 * x) > 0, sys.float_info.min / 8 > 0])

    f = way(on_host.python(body, returns=np.zeros(2, bool), timeout=timeout))
    assert all(f(late(np.float32(1))).all() for _ in range(20))
    assert sys.float_info.min / 8 > 0


@every_way
@pytest.mark.parametrize(
    ("setting", "value"), [("threefry_partitionable", False), ("default_prng_impl", "rbg")]
)
@pytest.mark.isolated
def test_random_numbers_in_a_body_follow_the_callers_settings(way, setting, value):
    def draw(seed):
        return jax.random.bits(jax.random.key(seed), (4,))

    with getattr(jax, setting)(value):
        f = way(on_host.python(draw, returns=np.zeros(4, np.uint32)))
        assert_same([f(late(np.int32(1))) for _ in range(2)], [draw(np.int32(1))] * 2)


@every_way
@pytest.mark.isolated
def test_a_body_leaves_the_callers_settings_as_they_were(way):
    settled(way(like_first(jnp.sin)), 1.0)
    assert jax.config.jax_default_device is None
    assert jnp.ones(1).devices() == {jax.devices()[0]}


@every_way
@pytest.mark.isolated
def test_an_array_that_a_body_made_and_kept_can_be_used_by_the_caller(way):
    kept, x = [], jax.device_put(jnp.ones(2), jax.devices()[0])
    settled(way(on_host.effect(lambda y: kept.append(x + y))), x)
    assert_same([kept[0] + x, jax.jit(jnp.add)(kept[0], x)], [3 * x] * 2)
