"""Kinds of program that aborted a compiler, or failed inside it, as a whole."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax, random
from jax.experimental import pallas

import placement
from placement import PlacementError, _calls, on_device, on_host, to_device, to_host
from tests.compilers.compiling import (
    compile_as_planned,
    devices,
    each_count,
    found_in,
    on_target,
    only_cuda,
    only_tpu,
    promised_by,
    shaped,
)
from tests.support.mixed_programs import PRODUCERS

pytestmark = pytest.mark.compiler

A = np.ones((8, 128), np.float32)
identity = on_host.python(lambda x: x, returns=lambda x: x)
draw = on_host(lambda key: random.normal(key, (8,)))
jitted_draw = jax.jit(draw)

SHARING = {
    "randint": on_host(lambda key: random.randint(key, (8,), 0, 9)),
    "splits": on_host(lambda key: random.split(random.split(key)[0])),
    "gamma": on_host(lambda key: random.gamma(key, 2.0, (4,))),
    "one mark twice": lambda key: draw(random.fold_in(key, on_device(jnp.argmax)(draw(key)))),
    "one jit twice": lambda key: jitted_draw(random.fold_in(key, jitted_draw(key).argmax())),
    "unrolled": lambda key: lax.scan(
        lambda k, _: (random.fold_in(k, on_device(jnp.argmax)(draw(k))), None),
        key,
        length=5,
        unroll=2,
    )[0],
}


@pytest.mark.parametrize("plain", [False, True], ids=["placement.jit", "jax.jit"])
@pytest.mark.parametrize("name", SHARING)
def test_host_code_that_reaches_one_function_twice(name, plain, machine):
    jitted = (jax.jit if plain else placement.jit)(SHARING[name])
    plan = placement.plan(jitted)(key := on_target(random.key(0), machine))
    text = jitted.lower(key).compile().as_text()
    assert ('async_execution_thread="host"' in text) == bool(promised_by(plan)["compute_on"])
    assert promised_by(plan)["compute_on"] or (name, machine) == ("gamma", "v5e")


@each_count
@pytest.mark.parametrize("memory", ["device", "host"])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_an_operand_that_is_not_row_major(producer, memory, count, machine):
    def f(x):
        return on_host(jnp.sin)(
            (to_host if memory == "host" else to_device)(PRODUCERS[producer](x))
        )

    plan = compile_as_planned(f, [np.ones((4, 8, 8), np.float32)], machine, count, by_name=True)
    assert promised_by(plan) == {"compute_on": 1}


@only_cuda
@pytest.mark.parametrize(
    ("move", "shape"), [(to_device, "4, 8, 8"), (to_device, "n, 8, 8"), (to_host, "4, 8, 8")]
)
@pytest.mark.parametrize("producer", PRODUCERS)
def test_such_an_operand_in_an_export(producer, move, shape, machine):
    f = placement.jit(lambda x: on_host(jnp.sin)(move(PRODUCERS[producer](x))))
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    call = jax.jit(jax.export.export(f, platforms=["cuda"])(like).call)
    compiled = call.lower(on_target(np.ones((4, 8, 8), np.float32), machine)).compile()
    assert found_in(compiled.as_text()) == {"compute_on": 1}


@each_count
@pytest.mark.parametrize("kind", ["traced", "python"])
@pytest.mark.parametrize(
    "dtype", ["complex64", "complex128", "float64", "int64", "int4", "uint2", "float4_e2m1fn"]
)
def test_a_type_that_cannot_cross_as_it_is(dtype, kind, count, machine):
    body = identity if kind == "python" else on_host(jnp.flip, via="callback")
    with jax.enable_x64(dtype in ("complex128", "float64", "int64")):
        plan = compile_as_planned(body, [np.ones((512, 128), dtype)], machine, count)
    assert promised_by(plan) == {"callback": 1}


def test_complex_eigenvalues_on_four_devices(machine):
    args = [np.ones((8, 8), np.complex64)]
    assert compile_as_planned(on_host(jnp.linalg.eigvals), args, machine, 4).crossings == 1


@only_tpu
def test_a_two_bit_array_that_a_tpu_cannot_convert_is_refused(machine):
    refusal = r"test_whole_programs.py:\d+.*2-bit.*Use `int4`"
    with pytest.raises(PlacementError, match=refusal):
        compile_as_planned(lambda x: identity(x), [np.ones(3, jnp.int2)], machine)


@each_count
@pytest.mark.parametrize("plain", [False, True], ids=["placement.jit", "jax.jit"])
def test_an_exact_effect_beside_host_memory(plain, count, machine):
    def step(state, x):
        on_host.effect(print)(x.sum())
        return on_host(jnp.add, outputs="host")(state, x), x

    jit = jax.jit if plain else placement.jit
    plan = compile_as_planned(step, [to_host(A), A], machine, count, jit)
    assert promised_by(plan) == {"compute_on": 1, "callback": 1}


@each_count
@pytest.mark.parametrize("plain", [False, True], ids=["placement.jit", "jax.jit"])
@pytest.mark.parametrize("outputs", ["device", "host"])
@pytest.mark.parametrize("how", ["returned twice", "twice from the region", "computed twice"])
def test_equal_results_in_donated_buffers(how, outputs, plain, count, machine):
    add = on_host(jnp.add, outputs=outputs, name="both")
    f = {
        "returned twice": lambda a, b: (add(a, b),) * 2,
        "twice from the region": on_host(lambda a, b: (a + b,) * 2, outputs=outputs, name="both"),
        "computed twice": lambda a, b: (add(a, b), add(a, b)),
    }[how]
    # For CUDA, a shape in host memory names no devices. So the third argument says which they are.
    jitted = (jax.jit if plain else placement.jit)(
        lambda a, b, x: (*f(a, b), x), donate_argnums=(0, 1)
    )
    args = [*[to_host(A) if outputs == "host" else A] * 2, A]
    assert compile_as_planned(jitted, args, machine, count, None, by_name=True).crossings


stored_sine = on_host(jnp.sin, outputs="host")
ROUND_TRIPS = {
    "region": lambda x: to_device(stored_sine(x)),
    "plain": lambda x: to_device(to_host(on_device(jnp.sin)(x))),
    "callback": lambda x: on_device(jnp.cos)(on_host(jnp.sin, outputs="host", via="callback")(x)),
    "into a body": lambda x: identity(stored_sine(x)),
    "in a scan": lambda x: lax.fori_loop(0, 3, lambda _, y: to_device(stored_sine(y)) @ A.T @ A, x),
    "into a scan": lambda x: (
        lambda h: lax.fori_loop(0, 3, lambda _, y: on_device(jnp.multiply)(y, h), x)
    )(stored_sine(x)),
    "into a cond": lambda x: lax.cond(x[0, 1] > 0, to_device, on_device(jnp.cos), stored_sine(x)),
    "through a stack": lambda x: to_device(
        lax.map(lambda y: to_host(on_device(jnp.multiply)(y, x)), x[:3, 0])
    ).sum(0),
    "through a carry": lambda x: to_device(
        lax.fori_loop(0, 3, lambda _, h: on_device(jnp.cos, outputs="host")(h), stored_sine(x))
    ),
}


@pytest.mark.parametrize("plain", [False, True], ids=["placement.jit", "jax.jit"])
@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_a_round_trip_through_host_memory_in_a_branch(name, plain, machine):
    def f(x):
        return lax.cond(x[0, 0] > 0, ROUND_TRIPS[name], jnp.cos, x)

    compile_as_planned(f, [A], machine, jit=jax.jit if plain else placement.jit, by_name=True)


WITH_CONTROL_FLOW = {
    "loop": lambda x: lax.fori_loop(0, 3, lambda _, y: jnp.sin(y), x),
    "cond": lambda x: lax.cond(x[0, 0] > 0, lambda: x @ x.T @ x, lambda: jnp.cos(x)),
    "draw": lambda x: random.normal(random.key(x[0, 0].astype(int)), x.shape),
    "scatter": lambda x: x.at[x[0].astype(int)].add(1),
}


def _with_an_unused_result(region):
    def f(x, n):
        y, m = lax.cond(n > 0, lambda: (region(x) @ x.T, n + 3), lambda: (x @ x.T, n * n))
        return y, 0 * m

    return f


@only_cuda
@pytest.mark.parametrize("unused", ["result", "result under jax.jit", "token"])
@pytest.mark.parametrize("name", WITH_CONTROL_FLOW)
def test_a_host_region_in_a_branch_that_the_compiler_would_simplify(name, unused, machine):
    region, log = on_host(WITH_CONTROL_FLOW[name], name="region"), on_host.effect(print)

    def logged(x, n):
        return lax.cond(n > 0, lambda: region(x) @ x.T, lambda: log(x) or x @ x.T)

    f = logged if unused == "token" else _with_an_unused_result(region)
    jit = jax.jit if "jax.jit" in unused else placement.jit
    args = A, np.int32(1)
    plan = compile_as_planned(f, args, machine, jit=jit, by_name=True, as_called=f is logged)
    assert promised_by(plan)["compute_on"] == 1


@only_cuda
def test_the_passes_that_a_user_disables_stay_disabled(machine):
    f = _with_an_unused_result(on_host(WITH_CONTROL_FLOW["loop"]))
    lowered = placement.jit(f).lower(*on_target((A, np.int32(1)), machine))
    assert "loop_add_fusion" in lowered.compile().as_text()
    without_names = lowered.compile({"xla_disable_hlo_passes": "rename_fusions"})
    assert "loop_add_fusion" not in without_names.as_text()


@each_count
@pytest.mark.parametrize("store", ["to_host", "on_host", "on_device"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), "float32"), ((1, 1), "int8"), ((4096,), "bfloat16"), ((30, 50), "bfloat16")],
)
def test_a_scan_that_stacks_small_values_in_host_memory(shape, dtype, store, count, machine):
    keep = to_host if store == "to_host" else getattr(placement, store)(jnp.abs, outputs="host")

    def f(x, earlier):
        return lax.scan(lambda c, y: (c * to_device(y), keep(c)), x, earlier)

    args = np.ones(shape, dtype), to_host(np.ones((32, *shape), dtype))
    jitted = placement.jit(f)
    compile_as_planned(jitted, args, machine, count, by_name=True)
    results = jitted.lower(*on_target(args, machine, count)).compile().as_text().split("->")[1]
    assert results.split("}, allow_spmd")[0].count("S(5)") == 1, "one result is in host memory"


@only_tpu
@pytest.mark.parametrize(("length", "shape"), [(1 << 20, (1024,)), (1 << 10, (4, 100, 768))])
def test_a_large_stack_still_goes_to_host_memory_step_by_step(length, shape, machine):
    def f(x):
        return lax.scan(lambda c, _: (jnp.sin(c), to_host(c)), x, length=length)

    compiled = placement.jit(f).lower(on_target(np.ones(shape, np.float32), machine)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 << 20


@only_tpu
@pytest.mark.parametrize("shape", [(3,), (1000,), (30, 50)])
def test_a_long_trajectory_in_host_memory(shape, machine):
    def f(x):
        return lax.scan(lambda c, _: (jnp.sin(c), to_host(c)), x, length=1 << 17)

    compile_as_planned(f, [np.ones(shape, np.float32)], machine)


@pytest.mark.parametrize("via", ["auto", "callback"])
@pytest.mark.parametrize(
    "precision",
    ["TF32_TF32_F32", "TF32_TF32_F32_X3", "F32_F32_F32", "F16_F16_F16", "BF16_BF16_F32_X6"],
)
def test_a_dot_algorithm_in_a_host_region(precision, via, machine):
    with jax.default_matmul_precision(precision):
        plan = compile_as_planned(on_host(lambda x: x @ x.T, via=via), [A], machine)
    offloads = via == "auto" and precision != "F16_F16_F16"
    assert promised_by(plan) == {"compute_on" if offloads else "callback": 1}


@only_cuda
@pytest.mark.parametrize("plain", [False, True], ids=["placement.jit", "jax.jit"])
def test_the_step_that_raises_is_scheduled_after_every_host_region(plain, machine):
    def f(x):
        return on_host(jnp.sin)(x), identity(x @ x.T) @ x

    options = {"compiler_options": {"xla_gpu_enable_latency_hiding_scheduler": True}}
    jitted = (jax.jit if plain else placement.jit)(f, **options)
    text = jitted.lower(on_target(A, machine)).compile().as_text()
    entry = text[text.index("\nENTRY") :]
    (raising,) = (match.start() for match in re.finditer(r" conditional\(", entry))
    ends = [match.start() for match in re.finditer(r"-done\(", entry)]
    assert ends and max(ends) < raising


@only_tpu
@each_count
def test_the_form_that_returns_its_failure_flag(count, machine):
    """A blocking call on a TPU runs this form, which `lower` does not show."""
    mesh = jax.sharding.Mesh(devices(machine)[:count], ("device",))
    log, update = on_host.effect(print), on_host(jnp.add, outputs="host")
    step = placement.jit(
        lambda state, x: (log(x), update(state, identity(x)))[1],
        donate_argnums=0,
        out_shardings=jax.NamedSharding(mesh, P("device"), memory_kind="pinned_host"),
    )
    compiled = (
        step._calls.forms.with_last_result(_calls.with_flag)
        .lower(*on_target((to_host(A), A), machine, count))
        .compile()
    )
    state, flag = compiled.output_shardings
    assert (state.memory_kind, flag.is_fully_replicated) == ("pinned_host", True)


@each_count
def test_jaxs_own_print_after_a_body(count, machine):
    def f(x):
        jax.debug.print("{}", (y := identity(x)).sum())
        return y

    text = placement.jit(f).lower(on_target(A, machine, count)).compile().as_text()
    assert found_in(text)["callback"] >= 2


SLICES = {
    "of an operand": lambda f, x: f(x[0]) + 1,
    "of a result": lambda f, x: 2 * lax.dynamic_update_index_in_dim(x, f(x.sum(0)), 2, 0),
    "of a scan": lambda f, x: 2 * lax.map(f, x),
}


@each_count
@pytest.mark.parametrize("name", SLICES)
def test_an_effect_next_to_a_slice(name, count, machine):
    effect = on_host.effect(lambda x: x, returns=lambda x: x)
    plan = compile_as_planned(lambda x: SLICES[name](effect, x), [A], machine, count)
    assert promised_by(plan) == {"callback": 1}


@only_tpu
@pytest.mark.parametrize("loops", [False, True])
def test_a_kernel_after_a_body(loops, machine):
    def kernel(x, out):
        out[...] = x[...] + (lax.while_loop(lambda i: i < 3, lambda i: i + 1, 0) if loops else 1)

    def f(x):
        return pallas.pallas_call(kernel, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(
            identity(x)
        )

    assert promised_by(compile_as_planned(f, [A], machine)) == {"callback": 1}


@only_cuda
def test_many_small_leaves_add_no_kernel_to_compile(machine):
    def kernels(count):
        crossing = placement.jit(identity)
        leaves = [shaped(np.zeros(4, np.float32), machine)] * count
        return crossing.lower(leaves).compile().as_text().count(" fusion(")

    assert kernels(100) == kernels(2)
