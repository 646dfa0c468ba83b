"""The schedules that the CUDA compiler makes for weights in host memory, and the plans of those."""

import functools

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import on_device, on_host, to_host
from tests.compilers.compiling import devices, each_count

pytest.importorskip("optax")
from benchmarks import offloading
from tests.support import large_programs as large

pytestmark = [pytest.mark.compiler, pytest.mark.parametrize("machine", ["h100"])]

CACHE, POSITION = 32 * 16 * 2048 * 1024 * 4, 32 * 16 * 1024 * 4
# The most that each case may need on one GPU. The seconds are those of a model, and no measurement.
LIMITS = {
    "forward": {"crossing": 16.5e9, "modelled seconds": 0.72},
    "gradients": {"crossing": 49e9, "modelled seconds": 2.3},
    "step": {"host_memory": 155e9, "device_memory": 6e9, "crossing": 97e9},
    "microbatches": {"device_memory": 4e9},
    "checkpoint": {"device_memory": 4e9},
    "decoding": {"to_device": 1.04 * CACHE, "to_host": POSITION, "host_memory": 1.01 * CACHE},
}


def assert_plan_is_true(program, figures):
    planned = offloading.planned(*program)
    assert planned[:2] == pytest.approx(figures[:2], rel=0.1)
    for estimate, real in zip(planned[2:], figures[2:]):
        assert 1 / 1.5 <= estimate / real <= 1.5, (planned, figures)


@each_count
@pytest.mark.parametrize("case", offloading.CASES)
def test_a_case_is_within_its_limits_and_its_plan_is_true(case, count, machine):
    program = getattr(offloading.Programs(devices(machine)[:count]), case)()
    figures, seconds = offloading.compiled(*program)
    assert_plan_is_true(program, figures)
    found = figures._asdict() | {"crossing": sum(figures[:2]), "modelled seconds": seconds}
    if count == 1:
        assert all(found[name] <= limit for name, limit in LIMITS[case].items()), found


def layers(weights, x):
    return jax.lax.scan(on_device(lambda x, w: (jnp.tanh(x @ w), None)), x, weights)[0].sum()


def test_a_plain_jit_gets_the_same_schedule(machine):
    weights, x = large.placed(
        (large.f32(16, 4096, 4096), large.f32(8192, 4096)), devices(machine)[:1]
    )
    ours, plain = (
        offloading.compiled(jit(jax.grad(layers)), to_host(weights), x)
        for jit in (placement.jit, jax.jit)
    )
    assert ours == plain
    assert ours[0].to_host == 17 * 4096 * 4096 * 4


def test_the_update_of_a_single_stack_needs_no_second_copy(machine):
    weights = large.f32(100, 4096, 4096)
    stored = to_host(
        large.placed((weights, jax.eval_shape(large.CLIPPED.init, weights)), devices(machine)[:1])
    )
    update = on_host(offloading.large_model.update, outputs="host")
    step = placement.jit(
        lambda w, s, x: update(w, s, jax.grad(layers)(w, x)), donate_argnums=(0, 1)
    )
    program = step, *stored, large.placed(large.f32(128, 4096), devices(machine)[:1])
    figures, _ = offloading.compiled(*program)
    assert figures.host_memory <= 16.1 * weights.size
    assert_plan_is_true(program, figures)


@pytest.mark.parametrize("spec", [jax.P(), jax.P(None, "chips")], ids=str)
def test_gradients_are_stored_as_out_shardings_asks(spec, machine):
    weights = to_host(large.placed(large.f32(16, 2048, 2048), devices(machine), large.by_width))
    x = large.placed(large.f32(512, 2048), devices(machine), large.by_rows)
    wanted = jax.NamedSharding(x.sharding.mesh, spec, memory_kind="pinned_host")
    lowered = placement.jit(jax.grad(layers), out_shardings=wanted).lower(weights, x)
    assert lowered.compile().memory_analysis().host_temp_size_in_bytes == 0


@pytest.mark.parametrize("mark", [on_device, on_host], ids=["on_device", "on_host"])
def test_a_window_of_a_cache_crosses_alone_in_a_loop_over_tokens(mark, machine):
    @functools.partial(mark, outputs=("device", "host"))
    def attend(key, cache, position):
        cache = cache.at[:, position].set(key)
        return jax.lax.dynamic_slice_in_dim(cache, position - 63, 64, 1).sum(1), cache

    def token(state, position):
        return jax.lax.scan(lambda key, cache: attend(key, cache, position), *state), None

    cache, key = large.placed(
        (large.f32(8, 4, 65536, 128), large.f32(4, 128)), devices(machine)[:1]
    )
    generate = placement.jit(
        lambda cache, key: jax.lax.scan(token, (key, cache), jnp.arange(5))[0], donate_argnums=0
    )
    figures, _ = offloading.compiled(generate, to_host(cache), key)
    windows = 5 * 8 * 64 * 4 * key.size
    assert figures.to_device <= 1.1 * windows and figures.to_host <= windows / 10
    assert figures.device_memory < 1e6 and figures.host_memory == 4 * cache.size
