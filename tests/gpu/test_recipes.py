"""The recipes of the page on host memory run on a GPU, at sizes that are really streamed."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import to_host
from tests.support.pages import names_on
from tests.support.processes import run_script

optax = pytest.importorskip("optax")
pytestmark = pytest.mark.gpu
isolated = pytest.mark.isolated(timeout=400)


def recipes(marked):
    return names_on("host-memory.md", marked)


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, np.float32) / 64


def run(fun_in, stored, *others, says, **options):
    """Run `fun_in(names)` with `stored` in host memory, and unmarked on a CPU. Returns memories."""
    marked = placement.jit(fun_in(recipes(True)), **options)
    args = *to_host(stored), *others
    assert re.search(says, str(marked.plan(*args))), marked.plan(*args)
    with jax.default_matmul_precision("highest"):
        got = marked(*args)
    unmarked = jax.jit(fun_in(recipes(False)))
    wanted = unmarked(*jax.device_put((*stored, *others), jax.devices("cpu")[0]))
    close = functools.partial(np.testing.assert_allclose, rtol=2e-3, atol=1e-5)
    jax.tree.map(close, jax.device_get(got), jax.device_get(wanted))
    return jax.tree.map(lambda x: x.sharding.memory_kind, got)


def everywhere(memories):
    (kind,) = set(jax.tree.leaves(memories))
    return kind


def empty_state(optimizer, params):
    shapes = jax.eval_shape(optimizer.init, params)
    return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)


@isolated
@pytest.mark.parametrize("mark", ["on_host", pytest.param("on_device", marks=pytest.mark.slow)])
def test_optimizer_state(mark):
    optimizer = recipes(True)["optimizer"]
    params = {"a": normal(2048, 2048), "b": normal(2048, 2048), "bias": normal(2048)}

    def update(names):
        marked = names[mark](optimizer.update, outputs=("device", "host"))
        return lambda state, params: marked(params, state, params)

    updates, state = run(update, [empty_state(optimizer, params)], params, says="streamed in")
    assert (everywhere(updates), everywhere(state)) == ("device", "pinned_host")


@isolated
@pytest.mark.slow
def test_weights():
    weights = normal(4, 2048, 2048)
    stored = weights, empty_state(optax.sgd(0.1, 0.9), weights)

    def train(names):
        # Adam's first step would turn the rounding of a tiny gradient into its sign.
        names["optimizer"] = optax.sgd(0.1, 0.9)
        return names["train"]

    try:
        memories = run(train, stored, normal(4, 2048), says="10 fetches", donate_argnums=(0, 1))
    finally:
        names_on.cache_clear()
    assert everywhere(memories) == "pinned_host"


@isolated
@pytest.mark.slow
def test_activations():
    gradient = lambda names: jax.grad(names["long_loss"])  # noqa: E731
    assert run(gradient, [], normal(4, 128, 128), normal(4096, 128), says="5 stores") == "device"


@isolated
def test_embedding_table():
    train, ids = lambda names: names["train_rows"], np.int32([3, 9000, 3, 77])
    memory = run(train, [normal(16384, 256)], ids, says="rows for", donate_argnums=0)
    assert memory == "pinned_host"


@isolated
def test_experts():
    expert = lambda names: names["expert"]  # noqa: E731
    assert run(expert, [normal(8, 512, 512)], 3, normal(4, 512), says="rows for") == "device"


@isolated
@pytest.mark.slow
def test_kv_cache():
    attend, cache = lambda names: names["attend"], normal(2, 16384, 128)
    memories = run(attend, [cache], 5000, normal(2, 1, 128), says="rows for", donate_argnums=0)
    assert memories == ("device", "pinned_host")


def losses_of_a_large_model(marked):
    """Two steps on 256 MiB of weights, with marks on a GPU or without on a CPU."""
    on_host, on_device, to_host = map(recipes(marked).get, ("on_host", "on_device", "to_host"))
    layer = jax.checkpoint(on_device(lambda x, w: (jnp.tanh(x @ w), None)))
    descend = on_host(lambda w, g: w - 1e-6 * g, outputs="host")

    def loss(weights, x):
        return jnp.square(jax.lax.scan(layer, x, weights)[0] - 0.1).sum()

    @placement.jit(donate_argnums=0)
    def step(weights, x):
        value, grads = jax.value_and_grad(loss)(weights, x)
        return descend(weights, grads), value

    device = jax.devices(None if marked else "cpu")[0]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        weights, x = to_host(2 * normal(64, 1024, 1024)), 64 * normal(2, 1024)
        weights, first = step(weights, x)
        return float(first), float(step(weights, x)[1])


@pytest.mark.slow
def test_a_model_trains_on_a_device_with_half_the_memory_that_its_weights_need():
    # By default JAX takes three quarters of a GPU.
    whole = jax.devices()[0].memory_stats()["bytes_limit"] / 0.75
    limited = {"XLA_PYTHON_CLIENT_MEM_FRACTION": f"{(127 << 20) / whole:.6f}"}
    script = f"""
        import jax, {__name__} as tests
        print(jax.devices()[0].memory_stats()["bytes_limit"])
        print(*tests.losses_of_a_large_model(True), *tests.losses_of_a_large_model(False))
    """
    limit, *losses = map(float, run_script(script, env=limited, timeout=400).stdout.split())
    assert limit <= 128 << 20 and losses[1] < losses[0]
    np.testing.assert_allclose(losses[:2], losses[2:], rtol=1e-3)
