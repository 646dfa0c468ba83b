"""Outside `shard_map`, a body runs once on the whole of a sharded array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import placement
from placement import on_device, on_host
from tests.devices.meshes import (
    DATA,
    KINDS,
    centred,
    centring,
    eight_devices,
    mesh_of,
    split,
)
from tests.support import ROUTES, assert_same, counted
from tests.support.ways import UNREHEARSED, WAYS

pytestmark = eight_devices


@pytest.mark.parametrize("jit", UNREHEARSED)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(6)
def test_a_body_runs_once_on_the_whole_array(kind, axis_type, jit):
    x, (body, seen) = split(mesh_of(axis_type)), centring(kind)
    result, callbacks = counted(WAYS[jit](lambda x: body(x) + x), x)
    np.testing.assert_array_equal(result, centred(1) + DATA)
    assert result.sharding.is_equivalent_to(x.sharding, 1)
    assert callbacks == (kind != "compute_on")
    assert seen == ([] if kind in ROUTES else [DATA.tolist()])


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_stays_on_all_the_devices(kind):
    x = split(mesh_of())
    result = placement.jit(centring(kind)[0])(x)
    assert result.sharding.device_set == x.sharding.device_set
    np.testing.assert_array_equal(result + x, centred(1) + DATA)


@pytest.mark.parametrize("route", ROUTES)
def test_an_explicit_mesh_types_results_and_gradients_as_if_unmarked(route):
    def fun(x):
        return jnp.sin(x) * jnp.ones_like(x) + x.sum()

    def with_gradient(f):
        return lambda x: (f(x), jax.grad(lambda x: f(x).sum())(x))

    mesh = mesh_of("Explicit", i=4, j=2)
    with jax.set_mesh(mesh):
        x = jax.device_put(DATA.reshape(4, 4), P("i", "j"))
        results = placement.jit(with_gradient(on_host(fun, via=route)))(x)
        assert_same(results, jax.jit(with_gradient(fun))(x))
    assert [result.sharding.spec for result in results] == [P("i", "j")] * 2


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_vmap_over_a_sharded_axis_crosses_once(axis_type):
    x, (body, seen) = split(mesh_of(axis_type), DATA.reshape(8, 2)), centring("python")
    result, callbacks = counted(placement.jit(jax.vmap(body)), x)
    np.testing.assert_array_equal(result.ravel(), centred(8))
    assert (callbacks, seen) == (1, DATA.reshape(8, 2).tolist())


def test_effects_run_in_program_order():
    seen = []
    log = on_host.effect(lambda x: seen.append(x.sum()))

    def steps(x):
        log(x)
        x = jax.lax.scan(lambda x, _: (x + 1, log(x + 1)), x, length=3)[0]
        log(-x)

    placement.jit(steps)(split(mesh_of()))
    assert seen == [120, 136, 152, 168, -168]


def test_results_reach_every_device_bit_for_bit():
    values = [
        jnp.array([-0.0, jnp.nan, jnp.inf]),
        jnp.array([True, False]),
        jnp.array([-1j]),
        jnp.array([-0.0, 3], jnp.bfloat16),
        jnp.array([-128, 127], jnp.int8),
    ]
    echo = on_host.python(lambda x, values: values, returns=lambda x, values: values)
    results, key = placement.jit(echo)(split(mesh_of()), (values, jax.random.key(1)))
    assert_same(key, jax.random.key(1))
    for result, value in zip(results, values):
        copies = [np.asarray(shard.data).tobytes() for shard in result.addressable_shards]
        assert copies == [np.asarray(value).tobytes()] * 8


def test_automatic_placement_takes_sharded_operands():
    a = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
    radius = placement.jit(lambda a: jnp.abs(jnp.linalg.eigvals(a)).max(), rehearse="tpu")
    result, callbacks = counted(radius, split(mesh_of(), a))
    np.testing.assert_allclose(result, np.abs(np.linalg.eigvals(a)).max(), rtol=1e-4)
    assert callbacks == 1


@pytest.mark.parametrize("side", ["host", "device"])
def test_state_in_host_memory_keeps_its_sharding(side):
    x, mark = split(mesh_of()), {"host": on_host, "device": on_device}[side]
    state = placement.jit(mark(jnp.add, outputs="host"))(placement.to_host(x), x)
    assert state.sharding.is_equivalent_to(x.sharding.with_memory_kind("pinned_host"), 1)
    np.testing.assert_array_equal(state, 2 * DATA)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_the_plan_shows_the_gather(axis_type):
    mesh, (body, _) = mesh_of(axis_type), centring("python")
    program = placement.jit(lambda x: body(2 * x))
    plan = program.plan(split(mesh))
    (segment,) = plan.host_segments
    assert (segment.runs, segment.bytes_in) == (1, DATA.nbytes)
    assert "gathers its operands from 8 devices" in segment.reason
    assert "call it inside `shard_map`. That saves gathering 64 B" in plan.advice[0]
    replicated = jax.device_put(DATA, jax.NamedSharding(mesh, P()))
    assert "gather" not in str(program.plan(replicated))


def test_a_gather_counts_the_devices_of_the_automatic_axes_alone():
    mesh, (body, _) = mesh_of(i=2, j=4), centring("python")
    mapped = jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"), axis_names={"i"})
    for fun, count in ((body, 8), (mapped, 4)):
        (segment,) = placement.plan(fun)(split(mesh)).host_segments
        assert f"gathers its operands from {count} devices" in segment.reason


def test_an_accelerator_takes_compute_on_for_elementwise_work_only():
    x = split(mesh_of())
    plans = [placement.plan(on_host(f), target="tpu")(x) for f in (jnp.sin, jnp.sum)]
    elementwise, reduction = (plan.host_segments[0] for plan in plans)
    assert (elementwise.route, reduction.route) == ("compute_on", "callback")
    assert "reduce_sum is not supported under compute_on across several" in reduction.reason


@pytest.mark.parametrize("jit", UNREHEARSED)
@pytest.mark.sampled(1)
def test_a_key_in_offloaded_state_can_be_passed_back_in(jit):
    def advance(key, x):
        key, draw = jax.random.split(key)
        return key, x + jax.random.normal(draw, x.shape)

    expected = jax.device_put((jax.random.key(0), DATA), jax.NamedSharding(mesh_of(), P()))
    step, state = WAYS[jit](on_host(advance, outputs="host")), placement.to_host(expected)
    for _ in range(3):
        state, expected = step(*state), advance(*expected)
    assert [x.sharding.memory_kind for x in state] == ["device", "pinned_host"]
    np.testing.assert_allclose(state[1], expected[1], rtol=1e-5)
