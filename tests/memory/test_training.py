"""At a small size, offloaded models train to the losses of unmarked ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_device, on_host, to_device, to_host

optax = pytest.importorskip("optax")
from examples import large_model  # noqa: E402
from tests.support import everything_is_large, library, quoted_errors  # noqa: E402
from tests.support import large_programs as large  # noqa: E402

MARKS = {"on_host": on_host, "on_device": on_device}


def sharded(tree, count):
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("chips",))
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, large.by_width(x.shape))), tree
    )


def loss(params, x):
    def layer(x, weights):
        return jnp.tanh(x @ weights[0] * weights[1]), None

    x, _ = jax.lax.scan(layer, x, (params["stack"], params["scales"]))
    return ((x @ params["head"] - 0.5) ** 2).mean()


@pytest.mark.isolated(devices=4, timeout=200)
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("name", large.OPTIMIZERS)
@pytest.mark.sampled(1)
def test_a_streamed_optimizer_gives_the_unmarked_values(name, mark, count):
    optimizer, rng = large.OPTIMIZERS[name], np.random.default_rng(0)
    shapes = {"stack": (3, 128, 128), "scales": (3, 128), "head": (128, 128)}
    start = {key: rng.normal(0, 0.3, shape).astype(np.float32) for key, shape in shapes.items()}
    x = rng.normal(size=(8, 128)).astype(np.float32)

    def train(step, store):
        params = sharded(start, count)
        state, losses = store(sharded(optimizer.init(params), count)), []
        plan = step.plan(params, state, x)
        for i in range(5):
            # One step is not finite, if the optimizer is to skip such a step.
            batch = x * np.nan if (name, i) == ("apply_if_finite", 2) else x
            params, state, value = step(params, state, batch)
            losses.append(value)
        return plan, jax.device_get((losses, params, to_device(state)))

    _, expected = train(large.offloaded_step(loss, optimizer, lambda f, **_: f), lambda s: s)
    with everything_is_large():
        step = large.offloaded_step(loss, optimizer, MARKS[mark], rehearse="tpu")
        plan, found = train(step, to_host)
    plan.check(allow_callback=False)
    assert any(s.path == "scan[0]" and (s.bytes_in or s.bytes_out) for s in plan.segments), plan
    assert "streamed in" in str(plan) and not plan.advice
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4), found, expected
    )


@pytest.mark.isolated(devices=4, timeout=200)
@pytest.mark.parametrize(("count", "remat"), [(1, False), (4, True)])
@pytest.mark.slow
def test_a_model_in_host_memory_gives_the_unmarked_losses(count, remat):
    params, state, tokens = large_model.toy_problem()
    plain = to_device((params, state))
    expected = large_model.losses(jax.jit(large_model.unmarked_step), *plain, tokens, 5)
    step = large_model.make_step(large_model.TOY, remat=jax.checkpoint if remat else lambda f: f)
    stored = to_host(sharded(jax.device_get(plain), count)) if count > 1 else (params, state)
    np.testing.assert_allclose(large_model.losses(step, *stored, tokens, 5), expected, rtol=0.01)


@pytest.fixture
def flax():
    library("flax.nnx")


@pytest.mark.usefixtures("flax")
@pytest.mark.isolated(devices=4, timeout=200)
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.sampled(1)
def test_a_flax_model_in_host_memory_gives_the_unmarked_losses(count):
    from flax import nnx

    make = nnx.vmap(lambda key: nnx.Linear(128, 128, rngs=nnx.Rngs(key)))
    graph, start = nnx.split(make(jax.random.split(jax.random.key(0), 3)))
    x = np.random.default_rng(0).normal(size=(8, 128)).astype(np.float32)

    def train(in_scan, on_update, store):
        def error(weights):
            layer = in_scan(lambda x, w: (jnp.tanh(nnx.merge(graph, w)(x)), None))
            return ((jax.lax.scan(layer, x, weights)[0] - 0.5) ** 2).mean()

        @placement.jit(donate_argnums=(0, 1), rehearse="tpu")
        def step(weights, state, _):
            value, grads = jax.value_and_grad(error)(weights)
            return *on_update(large_model.update)(weights, state, grads), value

        weights = sharded(jax.device_get(start), count)
        return large_model.losses(
            step, *store((weights, large_model.optimizer.init(weights))), x, 5
        )

    expected = train(*[lambda f: f] * 3)
    with everything_is_large():
        found = train(on_device, on_host(outputs="host"), to_host)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert found[-1] < found[0]


def test_the_backward_pass_fetches_a_layer_again_and_does_not_save_it():
    weights, x = to_host(large.f32(16, 1024, 1024)), large.f32(8, 1024)
    layer = on_device(lambda x, w: (jnp.tanh(x @ (2 * w)), None))
    gradient = jax.grad(lambda weights, x: jax.lax.scan(layer, x, weights)[0].sum())
    plan = placement.plan(gradient, target="tpu")(weights, x)
    assert (plan.bytes_to_device, plan.bytes_to_host) == (2 * 64 << 20, 64 << 20)
    assert plan.device_bytes < 16 << 20 and plan.host_bytes >= 128 << 20
    assert str(plan).startswith("tpu: 32 fetches, 16 stores, 64.0 MiB to host")


@pytest.mark.parametrize("jit", [jax.jit, placement.jit, lambda f: f])
def test_the_gradient_of_a_weight_that_a_loop_closes_over(jit):
    def total(w, mark=on_device):
        return jax.lax.map(lambda x: mark(jnp.dot)(x, w), jnp.eye(3)).sum()

    w = jnp.arange(3.0)
    for gradient in (jit(jax.grad(total)), jax.grad(jit(total))):
        with pytest.raises(placement.PlacementError, match=r"`dot` .* closes over .* `to_device`"):
            gradient(to_host(w))
    fixed = jit(jax.grad(lambda w: total(to_device(w))))(to_host(w))
    np.testing.assert_allclose(to_device(fixed), jax.grad(total)(w, lambda f: f))


@pytest.mark.isolated(devices=4)
def test_a_step_count_follows_the_mesh_of_the_state_into_host_memory():
    adam, params = optax.adam(0.1), sharded(jnp.ones((4, 8)), 4)
    step = large.offloaded_step(lambda w, x: (w * x).sum(), adam, on_host)
    params, state, _ = step(params, to_host(adam.init(params)), 2.0)
    np.testing.assert_allclose(step(params, state, 2.0)[0], 0.8, rtol=1e-4)


@pytest.mark.isolated(devices=4)
def test_no_advice_would_take_a_norm_shard_by_shard():
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.sgd(1))
    grads = sharded(jnp.ones((4, 8)), 4)
    plan = placement.plan(on_host(optimizer.update), target="tpu")(grads, optimizer.init(grads))
    assert "gathers its operands" in plan.host_segments[0].reason
    assert not any("shard_map" in advice for advice in plan.advice)


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda w: jnp.cumsum(w, 0), "not streamed by layer: cumsum mixes the layers"),
        (lambda w: w.reshape(-1) * 2, "not streamed by layer: reshape mixes the layers"),
        (lambda w: to_device(to_host(w * 2)) + 1, "it reads back what it has stored"),
        (lambda w: (jax.debug.print("step"), w * 2)[1], "not streamed: it has an effect"),
    ],
)
def test_a_plan_says_why_it_does_not_stream(update, reason):
    stack = to_host(large.f32(24, 4096, 4096))
    plan = placement.plan(on_device(update, outputs="host"), target="tpu")(stack)
    assert any(reason in segment.reason for segment in plan.segments), plan


@pytest.mark.isolated(devices=4)
def test_a_gradient_that_would_hang_the_tpu_compiler_is_refused():
    layer = on_device(lambda x, w: (jnp.tanh(x @ w[0] * w[1]), None))
    gradient = jax.grad(lambda stacks, x: jax.lax.scan(jax.checkpoint(layer), x, stacks)[0].sum())
    shapes = large.f32(3, 128, 128), large.f32(3, 128), large.f32(8, 128)
    matrices, scales, x = large.placed(shapes, jax.devices())
    with pytest.raises(placement.PlacementError, match=r"training.py.*float32\[128\].*one chip"):
        placement.plan(gradient, target="tpu")(to_host((matrices, scales)), x)
    assert placement.plan(gradient, target="tpu")((to_host(matrices), scales), x).bytes_to_host
    assert placement.plan(gradient, target="gpu")(to_host((matrices, scales)), x).bytes_to_host


def test_a_loop_that_fetches_such_a_weight_itself_is_explained_under_placement_jit():
    def total(w):
        return jax.lax.map(lambda x: x @ to_device(w), jnp.eye(3)).sum()

    w = to_host(jnp.arange(3.0))
    for gradient in (placement.jit(jax.grad(total)), jax.grad(placement.jit(total))):
        with pytest.raises(placement.PlacementError, match=r"`total` .* closes over"):
            gradient(w)
    with pytest.raises(ValueError, match="<host>") as caught:
        jax.jit(jax.grad(total))(w)
    assert any(words in str(caught.value) for words in quoted_errors())


def test_a_layer_with_complex_values_has_its_gradient():
    def loss(w):
        return jnp.abs(jnp.sin(jnp.fft.fft(w))).sum()

    w = jnp.eye(2) + 0.3
    slope = placement.jit(jax.grad(on_device(loss)))(to_host(w)).block_until_ready()
    np.testing.assert_allclose(slope, jax.grad(loss)(w), rtol=1e-5)
