"""The recipes for training a large model run on a GPU, stream, and give the unmarked results."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import to_host
from tests.support import everything_is_large
from tests.support.pages import names_on
from tests.support.stored import compilations, kinds, needs, orbax

optax = pytest.importorskip("optax")
pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.isolated(timeout=400)]

PAGE = "host-memory.md"
LAYERS, WIDTH = 32, 256
SHAPE = LAYERS, WIDTH, WIDTH
# What XLA sets aside for cuBLAS, however small the product is.
WORKSPACE = 4 << 20
# With the usual `eps`, Adam's first step would turn the rounding of a tiny gradient into its sign.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, eps=0.1))


@contextlib.contextmanager
def recipes():
    """Gives the names of the page with and without marks. Meanwhile these sizes are streamed."""
    both = names_on(PAGE), names_on(PAGE, marked=False)
    with (
        mock.patch.dict(both[0], optimizer=OPTIMIZER),
        mock.patch.dict(both[1], optimizer=OPTIMIZER),
        everything_is_large(1 << 17),
        jax.default_matmul_precision("highest"),
    ):
        yield both


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) / WIDTH**0.5


def empty_state(params):
    shapes = jax.eval_shape(OPTIMIZER.init, params)
    return jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)


def on_a_cpu(fun, *args):
    return jax.jit(fun)(*jax.device_put(args, jax.devices("cpu")[0]))


def values(tree):
    return jax.tree.map(lambda x: np.asarray(x, np.float32), jax.block_until_ready(tree))


def assert_close(got, wanted, share=1e-3):
    """Each leaf is within that share of its own norm."""
    assert jax.tree.structure(got) == jax.tree.structure(wanted)
    for a, b in zip(jax.tree.leaves(values(got)), jax.tree.leaves(values(wanted))):
        assert np.linalg.norm(a - b) <= share * np.linalg.norm(b)


def assert_streams(step, *args):
    """By the compiler's own account, the device holds less than half of the first argument."""
    temporaries = step.lower(*args).compile().memory_analysis().temp_size_in_bytes
    assert temporaries - WORKSPACE < args[0].nbytes / 2, step.plan(*args)


@needs("safetensors")
def test_loading_takes_no_device_memory(tmp_path):
    from safetensors.numpy import save_file

    weights = normal(*SHAPE).astype(jnp.bfloat16)
    save_file({f"layers.{i}.w": layer for i, layer in enumerate(weights)}, tmp_path / "model")
    x = normal(2, WIDTH)
    with recipes() as (marked, unmarked):
        allocations = jax.devices()[0].memory_stats()["num_allocs"]
        stack = marked["load_stack"](tmp_path / "model", "layers.{}.w", LAYERS, jnp.float32)
        assert kinds(jax.block_until_ready(stack)) == {"pinned_host"}
        assert jax.devices()[0].memory_stats()["num_allocs"] == allocations
        np.testing.assert_array_equal(stack, values(weights))
        loss = placement.jit(marked["loss"])
        assert_streams(loss, stack, x)
        assert_close(loss(stack, x), on_a_cpu(unmarked["loss"], values(weights), x))


def test_a_working_copy_in_bfloat16():
    masters, x = normal(*SHAPE), 16 * normal(2, WIDTH)
    stored = masters.astype(jnp.bfloat16), masters, empty_state(masters)
    with recipes() as (marked, unmarked):
        wanted = on_a_cpu(unmarked["train_mixed"], *stored, x)
        step = placement.jit(marked["train_mixed"], donate_argnums=(0, 1, 2))
        assert_streams(step, *to_host(stored), x)
        got = step(*to_host(stored), x)
    assert kinds(got) == {"pinned_host"}
    working, new = values(got[:2])
    assert got[0].dtype == jnp.bfloat16 and (working == new.astype(jnp.bfloat16)).all()
    # Each of the layers rounds to bfloat16, and a GPU does so at other points than a CPU.
    assert_close((new - masters, got[2]), (values(wanted[1]) - masters, wanted[2]), 0.1)


def test_lora():
    frozen, x = normal(*SHAPE), 16 * normal(2, WIDTH)
    adapters = normal(LAYERS, WIDTH, 2), normal(LAYERS, 2, WIDTH)
    others = adapters, empty_state(adapters), x
    with recipes() as (marked, unmarked):
        wanted = on_a_cpu(unmarked["train_lora"], frozen, *others)
        step = placement.jit(marked["train_lora"])
        plan = step.plan(to_host(frozen), *others)
        assert plan.bytes_to_host == 0 and plan.bytes_to_device <= 2.1 * frozen.nbytes, plan
        assert_streams(step, to_host(frozen), *others)
        got = step(to_host(frozen), *others)
    assert kinds(got) == {"device"}
    assert_close(got, wanted)


def test_accumulation():
    weights, xs = normal(*SHAPE), 16 * normal(3, 2, WIDTH)
    stored = weights, empty_state(weights)
    with recipes() as (marked, unmarked):
        wanted = on_a_cpu(unmarked["train_in_microbatches"], *stored, xs)
        step = placement.jit(marked["train_in_microbatches"], donate_argnums=(0, 1))
        got = step(*to_host(stored), xs)
        assert kinds(got) == {"pinned_host"}
        assert_close(got, wanted)
        assert_streams(step, *got, xs)


def after_steps(unmarked, run, xs):
    for x in xs:
        run = on_a_cpu(unmarked["train"], *run, x)
    return run


@needs("orbax")
def test_saving_and_resuming(tmp_path):
    weights, xs = normal(*SHAPE), 16 * normal(2, 2, WIDTH)
    start = weights, empty_state(weights)
    with recipes() as (marked, unmarked), orbax():
        wanted = after_steps(unmarked, start, xs)
        step = placement.jit(marked["train"], donate_argnums=(0, 1))
        with compilations() as compiled:
            run = jax.block_until_ready(step(*to_host(start), xs[0]))
            marked["save"](tmp_path / "1", run)
            restored = marked["restore"](tmp_path / "1", SHAPE)
            assert str(step.plan(*restored, xs[1])) == str(step.plan(*run, xs[1]))
            assert_streams(step, *restored, xs[1])
            got = step(*restored, xs[1])
    assert compiled.count("jit(train)") == 1
    assert kinds(got) == {"pinned_host"}
    assert_close(got, wanted)


@needs("orbax")
def test_saving_from_an_effect(tmp_path):
    weights, xs = normal(*SHAPE), 16 * normal(3, 2, WIDTH)
    start = weights, empty_state(weights)
    with recipes() as (marked, unmarked), orbax():
        second = after_steps(unmarked, start, xs[:2])
        third = after_steps(unmarked, second, xs[2:])
        loop = placement.jit(marked["train_and_save"], static_argnums=3, donate_argnums=(0, 1))
        got = loop(*to_host(start), xs, tmp_path)
        placement.wait()
        assert [path.name for path in tmp_path.iterdir()] == ["2"]
        restored = marked["restore"](tmp_path / "2", SHAPE)
        assert kinds((got, restored)) == {"pinned_host"}
        assert_close((restored, got), (second, third))
        assert_streams(loop, *got, xs, tmp_path)
