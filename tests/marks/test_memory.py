"""Host memory: `to_host`, `to_device`, `outputs=` and streaming."""

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import on_device, on_host, to_device, to_host
from tests.support import assert_same

X = jnp.arange(4.0)
MARKS = {
    "compute_on": on_host,
    "callback": lambda f, **options: on_host(f, via="callback", **options),
    "device": on_device,
}


def kinds(tree):
    return jax.tree.map(lambda x: x.sharding.memory_kind, tree)


def update(gradient, state):
    state = 0.5 * state + gradient
    return -state, state


@pytest.mark.parametrize("runner", [lambda f: f, jax.jit, placement.jit])
def test_arrays_move_between_memories(runner):
    stored = runner(to_host)({"x": X, "key": jax.random.key(0)})
    assert kinds(stored) == {"x": "pinned_host", "key": "pinned_host"}
    assert kinds(runner(to_device)(stored)) == {"x": "device", "key": "device"}
    assert_same(to_device(stored)["x"], X)


def test_other_leaves_are_not_moved():
    assert to_host([1.5, "name", None]) == [1.5, "name", None]


@pytest.mark.parametrize("runner", [lambda f: f, jax.jit, placement.jit])
@pytest.mark.parametrize("mark", MARKS)
def test_state_stays_in_host_memory(mark, runner):
    step = runner(MARKS[mark](update, outputs=("device", "host")))
    result = step(X, step(X, to_host(X))[1])
    assert kinds(result) == ("device", "pinned_host")
    assert_same(to_device(result), update(X, update(X, X)[1]))


@pytest.mark.parametrize("mark", MARKS)
def test_gradients_pass_through_host_memory(mark):
    def f(x):
        stored = MARKS[mark](jnp.sin, outputs="host")(to_host(x * x))
        return jnp.sum(MARKS[mark](jnp.cos)(stored) * x)

    expected = jax.grad(lambda x: jnp.sum(jnp.cos(jnp.sin(x * x)) * x))(X)
    assert_same(placement.jit(jax.grad(f))(X), expected)


@pytest.mark.parametrize(
    ("mark", "to_host_bytes", "to_device_bytes"),
    # A callback reads only device memory, so the state crosses twice each way.
    [("compute_on", 16, 16), ("device", 16, 16), ("callback", 48, 48)],
)
def test_the_plan_counts_the_bytes_that_really_cross(mark, to_host_bytes, to_device_bytes):
    step = MARKS[mark](update, outputs=("device", "host"))
    plan = placement.plan(step, target="tpu")(X, to_host(X))
    assert (plan.bytes_to_host, plan.bytes_to_device) == (to_host_bytes, to_device_bytes)


def test_work_on_host_memory_alone_moves_no_bytes():
    stored = jax.ShapeDtypeStruct((4,), jnp.float32, sharding=to_host(X).sharding)
    plan = placement.plan(on_host(jnp.sin, outputs="host"), target="gpu")(stored)
    assert (plan.crossings, plan.bytes_to_host, plan.bytes_to_device) == (1, 0, 0)


def momentum_step(mark, coupled=False):
    def update_all(gradients, state):
        scale = sum(jnp.sum(g) for g in gradients) if coupled else 0.5
        state = [scale * s + g for g, s in zip(gradients, state)]
        return [-s for s in state], state

    def step(params, state):
        changes, state = mark(update_all)([2 * p for p in params], state)
        return [p + change for p, change in zip(params, changes)], state

    return step


def offloaded(mark):
    return lambda f: mark(f, outputs=("device", "host"))


LARGE = [jnp.full((2048, 2048), i + 1.0) for i in range(3)]


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.sampled(1)
def test_a_large_region_on_host_memory_runs_part_by_part(mark):
    step = placement.jit(momentum_step(offloaded(MARKS[mark])), rehearse="tpu")
    plan = step.plan(LARGE, to_host(LARGE))
    assert plan.crossings == (0 if mark == "device" else 3)
    assert "optimization_barrier" in {name for s in plan.segments for name in s.primitives}
    assert_same(to_device(step(LARGE, to_host(LARGE))), momentum_step(lambda f: f)(LARGE, LARGE))


@pytest.mark.parametrize(
    ("step", "params", "state"),
    [
        (momentum_step(offloaded(on_host)), [X, X], to_host([X, X])),
        (momentum_step(on_host), LARGE, LARGE),
    ],
    ids=["small", "device memory"],
)
def test_other_regions_stay_whole(step, params, state):
    assert placement.plan(step, target="tpu")(params, state).crossings == 1


def test_a_region_is_cut_at_a_sum_over_its_leaves_and_streams_on_both_sides_of_it():
    step = placement.jit(momentum_step(offloaded(on_host), coupled=True), rehearse="tpu")
    plan = step.plan(LARGE, to_host(LARGE))
    assert sum("streamed in" in segment.reason for segment in plan.host_segments) == 5
    expected = momentum_step(lambda f: f, coupled=True)(LARGE, LARGE)
    assert_same(to_device(step(LARGE, to_host(LARGE))), expected)


@pytest.mark.slow
def test_a_streamed_region_that_does_not_depend_on_its_loop_runs_once():
    def build(mark):
        def f(state, gradients):
            gradients = [jnp.cumsum(g, axis=0) for g in gradients]
            add = mark(lambda ws, gs: [w + g for w, g in zip(ws, gs)])

            def step(c, _):
                first, second, third = add(state, gradients)
                return jnp.cumsum(c * first + second + third, axis=1) / 1e7, None

            return jax.lax.scan(step, gradients[0], length=2)[0]

        return f

    f = placement.jit(build(on_host))
    assert f.plan(to_host(LARGE), LARGE).crossings == 3
    assert_same(f(to_host(LARGE), LARGE), jax.jit(build(lambda f: f))(LARGE, LARGE), 1e-4)
