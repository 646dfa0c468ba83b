"""`background=True` on a function with a result."""

import functools
import itertools
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import placement
from placement import HostTimeout, PlacementError, on_host
from placement._passes import overlap
from tests.support import assert_same, counted, planned_callbacks
from tests.support.background import BACKGROUND_MARKS, meeting, training_step
from tests.support.derivatives import FORWARD, REVERSE, X, Y, host_wave, wave
from tests.support.processes import DOUBLE, run_script
from tests.support.ways import JITS, every_way, like_first, logger, settled

pytestmark = pytest.mark.isolated
jits = pytest.mark.parametrize("jit", JITS.values(), ids=JITS)
A = np.linspace(0, 1, 16, dtype=np.float32).reshape(4, 4)


def order(plan):
    return [(s.name, s.reason.partition("runs beside ")[2]) for s in plan.segments]


def in_scan(f):
    return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=3)[0]


PLACES = {
    "top": lambda f: f,
    "scan": in_scan,
    "while": lambda f: (
        lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]
    ),
    "cond": lambda f: lambda x: lax.cond(x.sum() > 0, f, jnp.sin, x),
    "inner jit": lambda f: jax.jit(f),
    "grad": lambda f: lambda x: jax.value_and_grad(lambda x: f(x).sum())(x),
}


@jits
@pytest.mark.parametrize(
    # Under a double the other work is a host segment, which goes after the backward pass starts.
    "place",
    [place for place in PLACES if not (DOUBLE and place == "grad")],
)
@pytest.mark.parametrize("written", ["before", "after"])
@pytest.mark.sampled(3)
def test_other_work_runs_between_its_start_and_its_end(jit, place, written):
    """Each side waits for the other, so this passes only if both are running at one time."""
    body, work = meeting()

    def f(x):
        if written == "before":
            return work(x @ x) + 2 * body(x / 2)
        return 2 * body(x / 2) + work(x @ x)

    assert_same(settled(jit(PLACES[place](f)), A / 4), PLACES[place](lambda x: x @ x + x)(A / 4))


@every_way
@pytest.mark.parametrize("route", BACKGROUND_MARKS)
@pytest.mark.sampled(1)
def test_a_training_step_has_the_unmarked_values(way, route):
    step, args = training_step(BACKGROUND_MARKS[route])
    assert_same(way(step)(*args), jax.jit(training_step(lambda f: f)[0])(*args), 1e-4)


@pytest.mark.parametrize("case", [*REVERSE, *FORWARD])
@pytest.mark.sampled(1)
def test_derivatives_are_those_without_the_option(case):
    def beside(f):
        return lambda x, y: f(x, y) + jnp.cos(x * y)

    transform = {**REVERSE, **FORWARD}[case]
    expected = jax.jit(transform(beside(wave)))(X, Y)
    for f in (host_wave(background=True), on_host(wave, background=True)):
        assert_same(placement.jit(transform(beside(f)))(X, Y), expected)


@pytest.mark.slow
def test_any_graph_keeps_its_values_its_effects_and_its_planned_crossings():
    check_graph()


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 99), st.integers(0, 99)), max_size=14))
def check_graph(steps):
    seen, log = logger()

    def program(marks):
        def f(x):
            values = [x, x + 1]
            for kind, i, j in steps:
                a, b = values[i % len(values)], values[j % len(values)]
                values.append(
                    [*marks, lambda a, b: a @ b / 4, lambda a, b: log(a[0, 0]) or b][kind](a, b)
                )
            return values

        return f

    marks = [
        on_host(jnp.subtract, background=True),
        like_first(np.subtract, background=True),
        like_first(np.subtract),
        on_host(jnp.subtract, via="compute_on", background=True),
    ]
    expected, logged = program([jnp.subtract] * 4)(A), seen.copy()
    for rehearse in (None, "gpu"):
        seen.clear()
        f = placement.jit(program(marks), rehearse=rehearse)
        found, crossings = counted(f, A)
        assert_same(found, expected)
        assert seen == pytest.approx(logged, abs=1e-5) and crossings == planned_callbacks(f.plan(A))


def test_each_step_of_an_unrolled_loop_overlaps_its_own_work():
    solve = like_first(np.sin, background=True, name="solve")

    def f(x, y):
        for _ in range(3):
            x, y = 2 * solve(x), y @ y
        return x, y

    found = order(placement.plan(f)(A, A))
    assert found == [("solve", ""), ("device", "solve"), ("device", "")] * 3


def test_a_chain_shares_one_crossing_and_a_plain_mark_does_not_join_it():
    first, second = (on_host(f, background=True) for f in (jnp.sin, jnp.cos))
    f = placement.jit(lambda x: (second(first(x)), on_host(jnp.tan, via="callback")(x)))
    assert order(f.plan(A)) == [("sin+cos", ""), ("tan", "sin+cos")]


def test_the_plan_says_when_nothing_overlaps():
    alone = placement.plan(on_host(jnp.sin, background=True))(A)
    assert "no independent work" in alone.host_segments[0].reason
    inline = on_host(jnp.sin, via="compute_on", background=True)
    plan = placement.plan(lambda x: (inline(x), x @ x), target="cpu")(A)
    assert "not in the background" in plan.host_segments[0].reason


def test_the_option_holds_inside_a_region_and_for_all_that_is_in_one():
    inner = on_host(lambda x: (on_host(jnp.sin, background=True)(x), x @ x), name="outer")
    assert ("outer", "sin") in order(placement.plan(inner)(A))
    outer = on_host(lambda x: like_first(np.sin)(x + 1) * 2, background=True, name="outer")
    plan = placement.plan(lambda x: (outer(x), x @ x))(A)
    assert order(plan) == [("outer+sin", ""), ("device", "outer+sin")]


def test_the_picture_shows_the_wait_below_the_work_beside_it():
    page = placement.plan(lambda x: like_first(np.sin, background=True)(x) + x @ x)(A).to_html()
    parts = ["<title>sin:", "<title>device: runs beside sin", "sin is awaited", "<title>device<"]
    assert sorted(parts, key=page.index) == parts and "pl-bar pl-callback" in page


@pytest.mark.parametrize("workers", [1, 3])
def test_calls_of_one_body_keep_to_its_workers_and_may_reuse_a_buffer(workers):
    local, running, most, full = threading.local(), [], [], threading.Event()

    def body(x):
        running.append(None)
        if len(running) == workers:
            most.append(workers), full.set()
        full.wait(20), time.sleep(0.02)
        most.append(len(running))
        running.pop()
        return np.negative(x, out=vars(local).setdefault("buffer", np.empty_like(x)))

    f = like_first(body, background=True, workers=workers)

    def many(x):
        return [f(x + i) for i in range(12)], lax.map(f, x[None])

    assert_same(placement.jit(many)(A), ([-A - i for i in range(12)], -A[None]))
    assert max(most) == workers


@pytest.mark.parametrize("rehearse", [None, "tpu"])
@pytest.mark.parametrize("failing", ["itself", "the work beside it"])
@pytest.mark.sampled(1)
def test_an_exception_arrives_as_itself_and_leaves_nothing_running(rehearse, failing):
    error, (seen, log) = KeyError("refused"), logger()

    def picky(x):
        if x[0, 0] < 0:
            raise error
        return x

    bodies = [picky, lambda x: time.sleep(0.01) or x][:: 1 if failing == "itself" else -1]
    slow, quick = like_first(bodies[0], background=True), like_first(bodies[1])
    f = placement.jit(
        in_scan(lambda x: log((y := slow(x) + quick(x))[0, 0]) or y), rehearse=rehearse
    )
    before = threading.active_count()
    for _ in range(40):
        with pytest.raises(KeyError) as caught:
            f(A - 1)
        assert caught.value is error and not seen
    assert threading.active_count() - before < 12
    assert_same(f(A), 8 * A)


def test_a_timeout_holds_in_the_background():
    stuck = like_first(lambda x: time.sleep(30), background=True, timeout=0.1)
    with pytest.raises(HostTimeout):
        placement.jit(lambda x: stuck(x) + x @ x)(A)


def test_ctrl_c_ends_the_wait():
    done = run_script(
        """
        import os, signal, time, jax.numpy as jnp, placement
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        def body(x):
            if x[0, 0]:
                time.sleep(0.2), os.kill(os.getpid(), signal.SIGINT), time.sleep(600)
            return x
        slow = placement.on_host.python(body, returns=lambda x: x, background=True)
        f = placement.jit(lambda x: slow(x) + x @ x)
        try:
            f(jnp.ones((2, 2)))
        except KeyboardInterrupt:
            print("interrupted", f(jnp.zeros((2, 2))).sum())
    """,
        timeout=60,
    )
    assert done.stdout == "interrupted 0.0\n"


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.sampled(1)
def test_on_a_mesh(kind):
    axis = jax.sharding.AxisType.Explicit if kind == "explicit" else jax.sharding.AxisType.Auto
    mesh, split = jax.make_mesh((4,), ("d",), (axis,)), jax.P("d")
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=split, out_specs=split)

    def program(f):
        step = in_scan(lambda x: f(x) + jnp.cumsum(x, 1) / 4)
        step = mapped(step) if kind == "shard_map" else step
        return jax.value_and_grad(lambda x: step(x).sum())

    def refuse(x):
        raise KeyError(x.shape)

    with jax.set_mesh(mesh):
        x = jax.device_put(A, split)
        for route, jit in itertools.product(BACKGROUND_MARKS.values(), (jax.jit, placement.jit)):
            assert_same(jit(program(route(jnp.sin)))(x), jax.jit(program(jnp.sin))(x))
        with pytest.raises(KeyError):
            placement.jit(program(like_first(refuse, background=True, vjp=refuse)))(x)


def test_the_option_is_a_flag():
    for mark in (on_host, like_first, on_host.effect):
        with pytest.raises(PlacementError, match=r"`background='yes'`.*True or False"):
            mark(np.sin, background="yes")


@pytest.mark.parametrize("rehearse", [None, "tpu"])
def test_the_effects_before_a_failing_body_run_and_those_after_it_do_not(rehearse):
    (seen, log), failing = logger(), like_first(lambda x: 1 // 0, background=True, name="failing")
    f = placement.jit(lambda x: (log((x @ x)[0, 0] * 0), failing(x), log(1)), rehearse=rehearse)
    with pytest.raises(ZeroDivisionError):
        f(A)
    assert seen == [0] and ("device", "failing") in order(f.plan(A))


@pytest.mark.slow
def test_the_order_between_bodies_and_effects_grows_in_proportion_to_the_program():
    body, (_, log) = like_first(np.copy, background=True), logger()

    def pairs_for(count):
        def f(x, y):
            for _ in range(count):
                y = lax.sin(y)
                x = body(x) + lax.map(body, y)
                log(y)
            return x

        with mock.patch.object(overlap, "_Order", wraps=overlap._Order) as order:
            placement.plan(f)(A, A)
        before = overlap._dependencies(*order.call_args.args)[0]
        return sum(map(len, before.values()))

    assert pairs_for(80) < 5 * pairs_for(20)
