"""Arrays in host memory that have one shape and different shardings, on four GPUs."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import placement
from placement import PlacementError, on_device, on_host, to_host
from tests.support import assert_same, everything_is_large
from tests.support.processes import run_script

pytestmark = pytest.mark.gpu

STACKS = [P(), P(None, "d"), P(None, None, "t"), P(None, "d", "t"), P(None, "t", "d")]
STACKS += [P(None, ("d", "t")), P(None, None, ("d", "t"))]
BATCHES = [P("d"), P(("d", "t")), P("d", "t")]


def on_mesh(spec, **options):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("d", "t"))
    return jax.NamedSharding(mesh, spec, **options)


def sharded(shape, spec, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) / 4
    return jax.device_put(values, on_mesh(spec))


def unmarked(fun, **_):
    return fun


def training_step(fetching, updating, microbatches):
    def layer(x, w):
        return x + jnp.tanh(x @ w["q"]) @ w["o"], None

    def loss(w, x):
        return jnp.mean(lax.scan(jax.checkpoint(fetching(layer)), x, w)[0] ** 2)

    descend = updating(lambda w, g: jax.tree.map(lambda w, g: w - g / 8, w, g), outputs="host")

    def step(w, x):
        if not microbatches:
            return descend(w, jax.grad(loss)(w, x))
        zeros = updating(lambda w: jax.tree.map(jnp.zeros_like, w), outputs="host")(w)
        add = lambda total, x: (descend(total, jax.grad(loss)(w, x)), None)  # noqa: E731
        return descend(w, lax.scan(add, zeros, jnp.stack([x, 2 * x]))[0])

    return step


def check_a_step(q, o, batch, updating, microbatches=False):
    w = {"q": sharded((4, 16, 16), q, 1), "o": sharded((4, 16, 16), o, 2)}
    x = sharded((8, 16), batch)
    expected = jax.jit(training_step(unmarked, unmarked, microbatches))(w, x)
    step = placement.jit(training_step(on_device, updating, microbatches))
    found = jax.block_until_ready(step(to_host(w), x))
    assert_same(found, expected, 1e-4)
    for name, stack in found.items():
        assert stack.sharding.is_equivalent_to(to_host(w[name]).sharding, 3)


@pytest.mark.isolated(devices=4)
def test_a_small_tensor_parallel_model_is_updated_on_the_host():
    check_a_step(P(None, None, "t"), P(None, "t"), P("d", "t"), on_host)


@pytest.mark.isolated(devices=4)
def test_a_gradient_that_is_gathered_is_stored_in_its_stacks_layout():
    with everything_is_large(256):
        check_a_step(P(None, "d"), P(), P("d", "t"), on_host)


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(3)
def test_generated_layouts_stream(seed):
    choose = random.Random(seed).choice
    specs = choose(STACKS), choose(STACKS), choose(BATCHES)
    with everything_is_large(256):
        check_a_step(*specs, choose([on_host, on_device]), choose([False, True]))


def test_no_shards_are_exchanged_in_host_memory():
    script = """
        from tests.gpu.test_meshes import *
        with everything_is_large(256):
            for updating in on_host, on_device:
                check_a_step(P(None, "d", "t"), P(None, None, "t"), P("d", "t"), updating)
    """
    assert "host compute" not in run_script(script, devices=4).stderr


@pytest.mark.isolated(devices=4)
def test_stored_activations_may_have_the_shape_of_the_weights():
    def f(w, x, fetching=unmarked, host=unmarked):
        def layer(x, w):
            return jnp.tanh(x @ w), lax.with_sharding_constraint(x, on_mesh(P("d")))

        _, stored = lax.scan(fetching(layer, outputs=("device", "host")), x, w)
        return host(lambda a: 2 * a + 1, outputs="host")(stored)

    w, x = sharded((4, 16, 16), P(None, None, "t")), sharded((16, 16), P("d"))
    found = placement.jit(lambda w, x: f(w, x, on_device, on_host))(to_host(w), x)
    assert_same(found.block_until_ready(), jax.jit(f)(w, x), 1e-4)


@pytest.mark.isolated(devices=4)
def test_arguments_whose_shards_would_have_to_move_are_refused():
    add = placement.jit(on_host(jnp.add, outputs="host"))
    a = sharded((16, 16), P(None, "d"))
    for spec in P(), P("t"), P(None, ("d", "t")):
        b = sharded((16, 16), spec, 1)
        assert_same(add(to_host(a), to_host(b)).block_until_ready(), a + b)
    for spec in P("d"), P(None, "t"):
        with pytest.raises(PlacementError, match=r"`add`.*sharded in different ways.*alike"):
            add(to_host(a), to_host(sharded((16, 16), spec)))


@pytest.mark.isolated(devices=4)
def test_the_first_state_of_an_optimizer_is_on_the_mesh():
    optimizer, w = optax.adam(0.1), sharded((4, 16, 16), P(None, "d"))
    init = on_host(optimizer.init, outputs="host")
    update = placement.jit(on_host(optimizer.update, outputs="host"))
    expected = optimizer.update(w, optimizer.init(w))
    stored = to_host(w)
    for first in init, placement.jit(init, keep_unused=True):
        assert_same(jax.block_until_ready(update(stored, first(stored))), expected, 1e-5)


@pytest.mark.isolated(devices=4)
def test_returned_gradients_follow_out_shardings():
    def loss(w, x):
        return lax.scan(on_device(lambda x, w: (jnp.tanh(x @ w[0]) @ w[1], None)), x, w)[0].sum()

    specs = P(None, "d"), P(None, None, "d")
    w, x = [sharded((4, 16, 16), spec) for spec in specs], sharded((8, 16), P("d"))
    wanted = [on_mesh(spec, memory_kind="pinned_host") for spec in specs]
    with everything_is_large(256):
        found = placement.jit(jax.grad(loss), out_shardings=wanted)(to_host(w), x)
    assert [stack.sharding for stack in found] == wanted
    assert_same(jax.block_until_ready(found), jax.jit(jax.grad(loss))(w, x), 1e-4)


@pytest.mark.isolated(devices=4)
def test_each_argument_reaches_an_effect_in_pieces_along_its_own_free_axis():
    saved = []
    save = placement.jit(on_host.effect(lambda *arrays: saved.extend(arrays)))
    arrays = [sharded((256, 256), P("d")), sharded((256, 256), P(None, "d"), 1)]
    with everything_is_large():
        assert save.plan(*to_host(arrays)).device_bytes < arrays[0].nbytes / 2
        save(*to_host(arrays))
    np.testing.assert_array_equal(saved, arrays)


@pytest.mark.isolated(devices=4)
def test_arrays_that_share_only_a_broadcast_scalar_do_not_meet():
    def floor(a, b, least):
        full = jnp.full_like(a, least)
        return jnp.maximum(a, full), jnp.maximum(b, full)

    a, b = sharded((16, 16), P("d")), sharded((16, 16), P(None, "d"), 1)
    found = placement.jit(on_host(floor, outputs="host"))(to_host(a), to_host(b), 0.1)
    assert_same(jax.block_until_ready(found), floor(a, b, 0.1))


@pytest.mark.isolated(devices=4)
def test_a_stored_value_keeps_its_sharding_beside_a_replicated_argument():
    add = placement.jit(on_device(jnp.add, outputs="host"))
    found = add(to_host(sharded((16, 16), P())), sharded((16, 16), P("d")))
    assert found.sharding.is_equivalent_to(on_mesh(P("d"), memory_kind="pinned_host"), 2)


@pytest.mark.isolated(devices=4)
def test_the_unused_arguments_of_an_eager_mark_may_be_on_different_devices():
    zeros = on_host(lambda *arrays: list(map(jnp.zeros_like, arrays)), outputs="host")
    found = zeros(to_host(sharded((16,), P("d"))), to_host(jnp.ones(16)), np.ones(16, np.float32))
    np.testing.assert_array_equal(jax.block_until_ready(found), np.zeros((3, 16)))
