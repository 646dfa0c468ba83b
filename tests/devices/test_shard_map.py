"""Inside `shard_map`, a body runs once per shard."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import placement
from placement import on_host
from tests.devices.meshes import (
    DATA,
    KINDS,
    centred,
    centring,
    eight_devices,
    mesh_of,
    per_shard,
    split,
)
from tests.support import ROUTES, assert_same, counted
from tests.support.ways import BOTH_JITS, UNREHEARSED, WAYS

pytestmark = eight_devices


def assert_ran_per_shard(kind, program, x, seen, shards):
    result, callbacks = counted(program, x)
    np.testing.assert_array_equal(result, centred(shards))
    assert callbacks == (0 if kind == "compute_on" else shards)
    assert sorted(seen) == ([] if kind in ROUTES else DATA.reshape(shards, -1).tolist())


@pytest.mark.parametrize("jit", UNREHEARSED)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(6)
def test_a_body_runs_once_per_shard(kind, axis_type, check_vma, jit):
    mesh, (body, seen) = mesh_of(axis_type), centring(kind)
    program = WAYS[jit](per_shard(body, mesh, check_vma=check_vma))
    assert_ran_per_shard(kind, program, split(mesh), seen, 8)


@pytest.mark.parametrize("kind", KINDS)
def test_placement_jit_works_inside_shard_map(kind):
    mesh, (body, seen) = mesh_of(), centring(kind)
    assert_ran_per_shard(kind, jax.jit(per_shard(placement.jit(body), mesh)), split(mesh), seen, 8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_partly_manual_shard_map_runs_a_body_once_per_manual_shard(kind):
    mesh, (body, seen) = mesh_of(i=4, j=2), centring(kind)
    program = placement.jit(per_shard(body, mesh, axis_names={"i"}))
    if kind == "effect" and jax.__version_info__ < (0, 11, 2):
        with pytest.raises(placement.PlacementError, match="Make all axes manual"):
            program(split(mesh))
    else:
        assert_ran_per_shard(kind, program, split(mesh), seen, 4)
        assert program.plan(split(mesh)).crossings == 4


@pytest.mark.parametrize("jit", BOTH_JITS)
@pytest.mark.parametrize("check_vma", [True, False])
def test_effects_are_in_order_on_each_shard(check_vma, jit):
    mesh, seen = mesh_of(), collections.defaultdict(list)
    log = on_host.effect(lambda shard, step: seen[int(shard)].append(int(step)))

    def steps(x):
        shard = lax.axis_index("i")
        log(shard, -1)
        x = lax.scan(lambda x, i: (x + lax.pmean(x, "i"), log(shard, i)), x, jnp.arange(5))[0]
        lax.cond(shard % 2 == 1, lambda: log(shard, 5), lambda: None)
        log(shard, 6)
        return x

    WAYS[jit](per_shard(steps, mesh, check_vma=check_vma))(split(mesh)).block_until_ready()
    jax.effects_barrier()
    assert seen == {shard: [-1, 0, 1, 2, 3, 4, *[5] * (shard % 2), 6] for shard in range(8)}


@pytest.mark.parametrize("jit", BOTH_JITS)
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.sampled(1)
def test_gradients_through_a_region_with_a_collective(route, check_vma, jit):
    mesh = mesh_of()

    def local(w, x):
        return jnp.tanh(lax.psum(jnp.sin(w * x), "i")) * x

    def gradient(fun):
        specs = {"in_specs": (P(), P("i")), "out_specs": P("i"), "check_vma": check_vma}
        mapped = jax.shard_map(fun, mesh=mesh, **specs)
        return jax.value_and_grad(lambda w, x: mapped(w, x).sum(), argnums=(0, 1))

    args = jnp.float32(0.3), split(mesh)
    result = WAYS[jit](gradient(on_host(local, via=route)))(*args)
    assert_same(result, jax.jit(gradient(local))(*args), 1e-4)


@pytest.mark.parametrize("rule", ["jvp", "vjp"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_gradients_through_a_python_body_sum_over_shards(rule, check_vma):
    def vjp(w, x):
        return w * x, lambda g: ((g * x).sum(), g * w)

    def jvp(primals, tangents):
        (w, x), (dw, dx) = primals, tangents
        return w * x, dw * x + w * dx

    mesh, rules = mesh_of(), {rule: {"jvp": jvp, "vjp": vjp}[rule]}
    body = on_host.python(np.multiply, returns=lambda w, x: x, **rules)

    def derivatives(fun):
        specs = {"in_specs": (P(), P("i")), "out_specs": P("i"), "check_vma": check_vma}
        mapped = jax.shard_map(fun, mesh=mesh, **specs)
        differentiate = jax.jacfwd if rule == "jvp" else jax.grad
        return differentiate(lambda w, x: mapped(w, x).sum(), argnums=(0, 1))

    dw, dx = placement.jit(derivatives(body))(jnp.float32(3), split(mesh))
    assert dw == DATA.sum()
    np.testing.assert_array_equal(dx, np.full(16, 3))


@pytest.mark.parametrize("kind", KINDS)
def test_the_plan_counts_a_run_for_each_shard(kind):
    mesh, (body, _) = mesh_of(), centring(kind)
    between = placement.on_device(jnp.sin)
    loop = per_shard(lambda x: lax.scan(lambda c, _: (between(body(c)), c), x, length=3)[0], mesh)
    program = placement.jit(loop)
    plan = program.plan(split(mesh))
    (segment,) = plan.host_segments
    assert (segment.path, segment.runs, segment.bytes_in) == ("shard_map[0]/scan[0]", 24, 8)
    assert (plan.crossings, plan.bytes_to_host, plan.exact) == (24, 3 * DATA.nbytes, True)
    assert "gather" not in str(plan)
    assert counted(program, split(mesh))[1] == (0 if kind == "compute_on" else 24)


def test_a_batched_loop_whose_counter_starts_alike_on_all_shards():
    def repeated(fun):
        def one(x, count):
            return lax.while_loop(lambda s: s[0] < count, lambda s: (s[0] + 1, fun(s[1])), (0, x))

        return per_shard(jax.vmap(lambda x, count: one(x, count)[1]), mesh_of(i=2))

    args = np.ones(4, np.float32), np.int32([1, 2, 3, 1])
    marked = repeated(on_host.python(np.sin, returns=lambda x: x))
    np.testing.assert_allclose(jax.jit(marked)(*args), jax.jit(repeated(jnp.sin))(*args), rtol=1e-6)
