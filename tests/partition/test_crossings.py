"""The fewest crossings and the fewest bytes, with values and the order of effects unchanged."""

import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_device, on_host
from tests.support import ROUTES, assert_same, counted

X = jnp.linspace(0.1, 0.9, 4)
M = jnp.eye(4) * 0.5 + 0.1
host = functools.partial(on_host, via="callback")


def crossings(build, *args):
    """The plan of `build(host)`, once its value and its callbacks have been checked."""
    f = placement.jit(build(host))
    result, callbacks = counted(f, *args)
    assert_same(result, jax.jit(build(lambda f: f))(*args))
    plan = f.plan(*args)
    assert callbacks == plan.crossings
    return plan


def test_independent_calls_between_device_work_share_one_crossing():
    cosine = on_host.python(np.cos, returns=lambda x: x)

    def build(mark):
        bodies = [mark(jnp.sin), cosine if mark is host else jnp.cos] * 4
        return lambda x: sum(f(x @ M * i) @ M for i, f in enumerate(bodies))

    assert crossings(build, X).crossings == 1


def random_graph(seed, sides):
    rng = random.Random(seed)
    size = rng.randint(4, 7)
    return [
        (rng.choice(sides), rng.sample(range(i), min(i, rng.randint(0, 2)))) for i in range(size)
    ]


def graph_program(graph, log):
    work = {
        "device": lambda x: x @ M,
        "glue": lambda x: x * 0.5,
        "callback": host(jnp.sin),
        "compute_on": on_host(jnp.sin, via="compute_on"),
    }

    def f(x):
        values = []
        for i, (side, parents) in enumerate(graph):

            def node(*inputs, i=i):
                return sum(inputs[1:], inputs[0]) + i

            inputs = [values[p] for p in parents] or [x]
            if side == "effect":
                effect = on_host.effect(lambda *xs, i=i: log.append(i) or node(*xs, i=i), returns=x)
                values.append(effect(*inputs))
            elif side in ROUTES:
                values.append(on_host(lambda *xs: jnp.sin(node(*xs)), via=side)(*inputs))
            else:
                mark = on_device if side == "device" else lambda f: f
                values.append(mark(lambda *xs, side=side: work[side](node(*xs)))(*inputs))
        return values

    return f


def fewest_by_brute_force(graph):
    """Try every order of the nodes, and every side for glue, and count the runs of host work."""
    effects = [i for i, (side, _) in enumerate(graph) if side == "effect"]
    edges = [(p, i) for i, (_, parents) in enumerate(graph) for p in parents]
    edges += itertools.pairwise(effects)
    best = len(graph)
    for order in itertools.permutations(range(len(graph))):
        if all(order.index(a) < order.index(b) for a, b in edges):
            sides = (graph[i][0] == "device" for i in order if graph[i][0] != "glue")
            best = min(best, sum(not on for on, _ in itertools.groupby(sides)))
    return best


@pytest.mark.parametrize(
    "sides", [("device", "callback", "effect"), ("device", "glue", "callback")]
)
@pytest.mark.sampled(1)
def test_one_route_crosses_the_minimum_number_of_times(sides):
    for seed in range(60):
        graph, log = random_graph(seed, sides), []
        f = placement.jit(graph_program(graph, log))
        assert f.plan(X).crossings == fewest_by_brute_force(graph), graph
        if seed < 8:
            result, order = f(X), list(log)
            assert order == [i for i, (side, _) in enumerate(graph) if side == "effect"]
            with jax.disable_jit():
                assert_same(result, graph_program(graph, [])(X))


def test_both_routes_are_never_worse_than_the_program_order():
    for seed in range(100):
        graph = random_graph(seed, ("device", "glue", *ROUTES))
        plan = placement.plan(graph_program(graph, []))(X)
        assert plan.crossings <= sum(side in ROUTES for side, _ in graph), graph
        assert {s.route for s in plan.host_segments} == {side for side, _ in graph} & set(ROUTES)


def test_a_region_next_to_a_callback_joins_it():
    def f(a):
        return on_host(jnp.linalg.eigvals)(on_host(jnp.sin)(a))

    (segment,) = placement.plan(f, target="tpu")(M).host_segments
    assert (segment.name, segment.route) == ("sin+eigvals", "callback")


def between(middle):
    return lambda mark: lambda x: mark(jnp.cos)(middle(mark(jnp.sin)(x)))


def test_glue_moves_to_the_host_and_the_plan_says_so():
    plan = crossings(between(lambda y: (y.reshape(2, 2) * 3).astype(jnp.float16)), X)
    (segment,) = plan.host_segments
    assert "moved here to save a crossing: reshape, mul, convert_element_type" in segment.reason


@pytest.mark.parametrize(
    "middle",
    [
        lambda y: y @ M,
        lambda y: jnp.convolve(y, y),
        on_device(lambda y: y * 2),
        lambda y: (y[:, None] * jnp.ones(1 << 16)).sum(1) / (1 << 16),
    ],
    ids=["product", "convolution", "on_device", "large values"],
)
def test_heavy_or_pinned_work_never_moves(middle):
    assert crossings(between(middle), X).crossings == 2


def test_glue_stays_if_moving_it_saves_nothing():
    plan = crossings(between(lambda y: (y * 2) @ M + y * 3), X)
    assert [segment.primitives for segment in plan.host_segments] == [("sin",), ("cos",)]


LOOPS = {
    "scan": lambda f: lambda x: lax.scan(lambda c, s: (f(c) * s, c), x, jnp.ones(50)),
    "while": lambda f: lambda x: lax.while_loop(lambda y: y[0] > 0.01, lambda y: f(y) / 2, x),
    "nested": lambda f: lambda x: lax.fori_loop(0, 5, lambda _, y: LOOPS["scan"](f)(y)[0], x),
    "cond": lambda f: lambda x: lax.map(lambda y: lax.cond(y > 0.5, f, jnp.negative, y), x),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_of_host_work_and_glue_crosses_once(loop):
    plan = crossings(lambda mark: LOOPS[loop](mark(jnp.sin)), X)
    assert plan.crossings == 1 and "runs on the host" in plan.host_segments[0].reason


def test_a_loop_with_an_effect_crosses_in_every_step():
    seen = []
    log = on_host.effect(lambda i: seen.append(int(i)))
    f = placement.jit(lambda x: lax.fori_loop(0, 5, lambda i, y: log(i) or host(jnp.sin)(y), x))
    assert counted(f, X)[1] == f.plan(X).crossings == 5
    assert seen == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("trips", [5, jnp.int32(5)], ids=["scan", "while"])
def test_a_region_that_does_not_depend_on_the_loop_runs_once_before_it(trips):
    def build(mark):
        return lambda x, m: lax.fori_loop(0, trips + 0, lambda _, y: mark(jnp.sin)(m @ m) @ y, x)

    plan = crossings(build, X, M)
    assert [(s.path, s.runs) for s in plan.host_segments] == [("", 1)]
    assert "hoisted out of" in plan.host_segments[0].reason


def test_a_loop_of_no_steps_crosses_never():
    assert crossings(lambda mark: lambda x: lax.map(mark(jnp.sin), x[:0]), X).crossings == 0


def test_unused_inputs_and_outputs_neither_cross_nor_are_computed():
    def build(mark):
        return lambda x, m: mark(lambda a, b, c: (jnp.sin(a), jnp.cos(b), a))(x, m, m)[::2]

    (segment,) = crossings(build, X, M).host_segments
    assert (segment.bytes_in, segment.bytes_out, segment.primitives) == (16, 16, ("sin",))


def test_a_value_that_two_regions_read_crosses_once():
    plan = crossings(lambda mark: lambda x: mark(jnp.sin)(x) @ mark(jnp.cos)(x), X)
    assert (plan.bytes_to_host, plan.bytes_to_device) == (16, 32)


@pytest.mark.parametrize("table", [np.ones((1000, 4), np.float32), jnp.ones((1000, 4))], ids=type)
def test_constants_are_held_on_the_host(table):
    def build(mark):
        return lambda x: lax.fori_loop(
            0, 3, lambda _, y: mark(lambda z: table.T @ (table @ z) / 4000)(y) @ M, x
        )

    assert crossings(build, X).bytes_to_host == 3 * 16


@pytest.mark.cpu
def test_many_small_operands_cross_in_one_buffer():
    f = placement.jit(host(lambda xs: [jnp.sin(x) for x in xs]))
    xs = [X[:n] for n in range(1, 5)] * 2
    (call,) = [line for line in f.lower(xs).as_text().splitlines() if "python_cpu_callback" in line]
    assert call.endswith("(tensor<20xf32>) -> tensor<20xf32>")
    assert_same(f(xs), [jnp.sin(x) for x in xs])


def test_identical_segments_compile_once(monkeypatch):
    compiled, compile_ = [], jax.stages.Lowered.compile

    def counting(self, *args, **kwargs):
        compiled.append(self)
        return compile_(self, *args, **kwargs)

    def f(x):
        for i in range(6):
            x = host(lambda y, i=i: jnp.arcsinh(y) * np.full(4, i, np.float32))(x) @ M
        return x

    monkeypatch.setattr(jax.stages.Lowered, "compile", counting)
    placement.jit(f).lower(X)
    assert len(compiled) == 1


def test_a_long_chain_needs_no_recursion():
    def f(x):
        for i in range(3000):
            x = (on_host(lax.sin) if i % 1000 == 0 else lax.neg)(x)
        return x

    assert placement.plan(f)(X).crossings == 1


def test_glue_between_both_routes_never_makes_a_segment_of_its_own():
    def build(offload, call):
        def f(x):
            for _ in range(3):
                x = offload(jnp.sin)(x) * 2
            return call(jnp.add)(x, offload(jnp.sin)(x))

        return f

    f = placement.jit(build(on_host(via="compute_on"), host))
    assert all(segment.name for segment in f.plan(X).host_segments)
    assert_same(f(X), build(lambda f: f, lambda f: f)(X))


def test_keep_unused_keeps_dead_callbacks_in_the_plan_as_in_the_run():
    def f(x):
        return lax.scan(lambda c, _: (c @ M, host(jnp.sin)(c)), x, length=5)[0]

    placed = placement.jit(f, keep_unused=True)
    assert counted(placed, X)[1] == placed.plan(X).crossings


def test_a_rehearsal_takes_the_targets_branch_in_the_plan_as_in_the_run():
    f = placement.jit(
        lambda x: lax.platform_dependent(x, cpu=host(jnp.sin), default=jnp.cos), rehearse="tpu"
    )
    result, callbacks = counted(f, X)
    assert_same(result, jnp.cos(X))
    assert callbacks == f.plan(X).crossings == 0
