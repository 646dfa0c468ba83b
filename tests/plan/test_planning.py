"""The plans of real programs, their advice, and profiles."""

import dataclasses
import gzip
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_host, to_host
from tests.support.processes import run_script

M = jnp.eye(4)
sine = on_host(jnp.sin, via="callback")


def shape(*dimensions):
    return jax.ShapeDtypeStruct(dimensions, jnp.float32)


def here(function, offset):
    return f"test_planning.py:{function.__code__.co_firstlineno + offset}"


def repeated(x, times=10):
    return lax.fori_loop(0, times, lambda _, y: sine(y @ M), x)


def test_the_fields_of_a_plan():
    plan = placement.plan(repeated, target="gpu")(shape(4))
    (segment,) = plan.host_segments
    assert dataclasses.astuple(segment) == (
        *("sin", "host", "callback", 'marked via="callback"', "scan[0]", here(repeated, 1)),
        *(10, 16, 16, ("sin",)),
    )
    assert (plan.target, plan.crossings, plan.exact) == ("gpu", 10, True)
    assert (plan.bytes_to_host, plan.bytes_to_device) == (160, 160)
    assert [(s.side, s.route) for s in plan.segments] == [("device", None), ("host", "callback")]
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.crossings = 0


def test_a_while_counts_one_trip_and_a_cond_its_dearest_branch():
    def f(x, n):
        x = lax.cond(n > 0, repeated, sine, x)
        return repeated(x, n)

    plan = placement.plan(f)(shape(4), 3)
    assert (plan.crossings, plan.exact) == (10 + 1, False)
    assert [(s.path, s.runs) for s in plan.host_segments] == [
        ("cond[0]", None),
        ("cond[1]/scan[0]", None),
        ("while[0]", None),
    ]


def test_planning_compiles_nothing_and_runs_nothing(caplog):
    def never(x):
        raise AssertionError

    def f(x):
        return on_host.python(never, returns=lambda x: x)(sine(x))

    with jax.log_compiles():
        plan = placement.plan(f, target="tpu")(shape(1 << 20, 1 << 20))
    assert plan.bytes_to_host == 4 << 40
    assert "Compiling" not in caplog.text


def test_arguments_that_are_not_arrays_reach_the_planned_function():
    def f(x, k, *, target):
        return sine(x[:k]) if target == "host" else x

    assert placement.plan(f, target="tpu")(shape(4), 2, target="host").bytes_to_host == 8


@pytest.mark.slow
def test_text_and_json_are_the_same_in_another_run_and_folder(tmp_path):
    source = (
        "import jax, jax.numpy as jnp, placement\n"
        "f = lambda a: abs(placement.on_host(lambda b: jnp.linalg.eigvals(b))(a @ a)).max()\n"
        "plan = placement.plan(jax.grad(f), target='tpu')(jnp.eye(3))\n"
        "print(plan, plan.to_json())\n"
    )
    outputs = []
    for seed in ("1", "2"):
        (tmp_path / seed).mkdir()
        (script := tmp_path / seed / "model.py").write_text(source)
        outputs.append(run_script(script, env={"PYTHONHASHSEED": seed}).stdout)
    assert outputs[0] == outputs[1] and "model.py:2" in outputs[0]


def only_advice(fun, *args):
    (advice,) = placement.plan(fun, target="tpu")(*args).advice
    return advice


def test_advice_for_a_callback_in_a_hot_loop():
    advice = only_advice(lambda x: repeated(x, 5000), shape(4))
    assert advice.startswith(here(repeated, 1)) and "saves 4,999 crossings" in advice


def test_advice_moves_a_call_out_of_a_loop_only_if_the_loop_does_not_need_it():
    def kept(x):
        return lax.scan(lambda y, _: (y @ M, sine(y)), x, length=5000)

    def fed_back(x):
        return lax.scan(lambda y, _: (lax.cond(y[0] > 0, sine, abs, y @ M), None), x, length=5000)

    assert "call it once after the loop" in only_advice(kept, shape(4))
    assert "The loop needs its result" in only_advice(fed_back, shape(4))


def test_advice_for_one_operation_that_forces_the_callback():
    def body(a):
        for _ in range(12):
            a = jnp.tanh(a)
        return lax.linalg.schur(a)[0]

    advice = only_advice(on_host(body), shape(4, 4))
    assert advice.startswith(here(body, 3)) and "`schur`" in advice and "12 other" in advice


def test_advice_for_a_heavy_backward_pass():
    @jax.custom_vjp
    def cheap(a):
        return a * 2

    def backward(_, g):
        return (g @ g,)

    cheap.defvjp(lambda a: (a * 2, None), backward)

    def loss(a):
        return jnp.sum(on_host(cheap)(a) ** 2)

    advice = only_advice(jax.grad(loss), shape(1000, 1000))
    # JAX 0.12.2 records the line of the product itself, and earlier releases that of the call.
    assert advice.startswith((here(backward, 1), here(loss, 1)))
    assert "backward pass of `cheap`" in advice and "2 GFLOP" in advice


def test_advice_for_a_large_round_trip():
    advice = only_advice(lambda x: on_host(jnp.sin)(x), shape(1 << 24))
    assert advice.startswith("test_planning.py:") and "to_host" in advice and "128.0 MiB" in advice


@pytest.mark.parametrize(
    ("fun", "argument"),
    [
        (lambda a: jnp.abs(on_host(jnp.linalg.eigvals)(a @ a)).max(), shape(500, 500)),
        (lambda x: lax.fori_loop(0, 5000, lambda _, y: sine(y), x), shape(4)),
        (repeated, shape(4)),
        (lambda x: on_host(jnp.sin, outputs="host")(to_host(x)), shape(1 << 24)),
        (lambda a: a @ a, shape(4096, 4096)),
    ],
)
def test_a_good_plan_gets_no_advice(fun, argument):
    assert placement.plan(fun, target="tpu")(argument).advice == ()


def test_a_profile_counts_only_its_own_block_and_prints_as_a_table():
    f, x = placement.jit(repeated), jnp.ones(4)
    f(x)
    with placement.profile() as outer:
        f(x)
        with placement.profile() as inner:
            f(x)
    f(x).block_until_ready()
    (segment,) = inner.segments
    assert (segment.name, segment.calls, segment.bytes_in, segment.bytes_out) == (
        "sin",
        10,
        160,
        160,
    )
    assert segment.seconds > 0 and outer.segments[0].calls == 20
    header, row = str(inner).splitlines()
    assert header.split()[:3] == ["segment", "calls", "seconds"] and row.split()[:2] == [
        "sin",
        "10",
    ]


@pytest.mark.isolated
def test_segments_carry_their_names_in_jaxs_profiler(tmp_path):
    f = placement.jit(on_host.python(np.sort, returns=lambda x: x, name="my_sorter"))
    f(jnp.ones(4))
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        f(jnp.ones(4))
    (file,) = tmp_path.rglob("perfetto_trace.json.gz")
    events = json.loads(gzip.decompress(file.read_bytes()))["traceEvents"]
    assert "my_sorter" in {event.get("name") for event in events}


def test_sibling_programs_are_each_planned_for_what_they_rehearse():
    first = placement.jit(on_host(jnp.linalg.cholesky), rehearse="tpu")
    second = placement.jit(lambda x: jnp.linalg.eigvals(x).real)
    f = jax.jit(lambda x: second(first(x)))
    with placement.profile() as ran:
        f(M).block_until_ready()
    planned = [s.name for s in placement.plan(f)(M).host_segments if s.route == "callback"]
    assert planned == [s.name for s in ran.segments] == ["cholesky"]


def test_a_plan_names_jaxs_own_callbacks():
    plan = placement.plan(lambda x: jax.pure_callback(np.sin, x, x), target="tpu")(M)
    assert str(plan).startswith("tpu: no crossings other than those of pure_callback")


def test_an_operation_that_moves_for_its_dtype_says_so():
    with jax.enable_x64():
        (segment,) = placement.plan(jnp.fft.fft, target="tpu")(np.ones(8, complex)).host_segments
    assert segment.reason == "moved automatically: fft cannot run on a tpu in complex128"


def test_a_body_that_cannot_run_on_the_target_is_not_in_the_plan():
    body = on_host.python(np.sin, returns=lambda x: x)
    f = lambda x: lax.platform_dependent(x, tpu=body, default=jnp.sin)  # noqa: E731
    assert [placement.plan(f, target=name)(M).crossings for name in ("cpu", "tpu")] == [0, 1]


def test_the_plan_of_a_plain_jit_names_the_line_of_what_cannot_run():
    def f(x):
        return jnp.linalg.eigvals(sine(x))

    with pytest.raises(placement.PlacementError, match=rf"`eig` \({here(f, 1)}\) cannot run"):
        placement.plan(jax.jit(f), target="tpu")(M)
