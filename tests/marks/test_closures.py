"""A marked function reads an array in host memory that it closes over as it does an argument."""

import functools
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_device, on_host, to_device, to_host
from tests.support import assert_same
from tests.support.stored import MAKERS, WAYS_TO_MAKE, kinds

W = np.arange(1.0, 5.0, dtype=np.float32)
X = jnp.linspace(0.0, 1.0, 4)
MARKS = {
    "compute_on": on_host,
    "callback": functools.partial(on_host, via="callback"),
    "device": on_device,
}


def scanning(w):
    return lambda x: jax.lax.scan(lambda c, _: (jnp.tanh(c * w), None), x, length=2)[0]


def through_an_object(w):
    module = types.SimpleNamespace(weights={"w": w})
    return lambda x: module.weights["w"] * x


# Each makes a function of `x` that closes over `w`.
USES = {
    "partial": lambda w: functools.partial(jnp.multiply, w),
    "object": through_an_object,
    "reduced": lambda w: lambda x: jnp.sin(w).sum() * x,
    "gathered": lambda w: lambda x: w[jnp.argsort(-x)] * x,
    "jit": lambda w: jax.jit(lambda x: w * jnp.sin(x)),
    "checkpoint": lambda w: jax.checkpoint(lambda x: w * jnp.sin(x)),
    "scan": scanning,
    "carry": lambda w: lambda x: jax.lax.scan(lambda c, _: (c * x, None), w, length=2)[0],
    "cond": lambda w: lambda x: jax.lax.cond(x[0] > 0, lambda: x, lambda: w) * x,
    "vmap": lambda w: lambda x: jax.vmap(jnp.multiply)(w, x),
}
# Each runs a function of `w` and `x`.
REACHED = {
    "eager": lambda f, w: f(w, X),
    "constant": lambda f, w: placement.jit(functools.partial(f, w))(X),
    "tracer": lambda f, w: placement.jit(f)(w, X),
    "jax.jit": lambda f, w: jax.jit(f)(w, X),
}


@pytest.mark.parametrize("reached", ["eager", "constant", "tracer"])
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("mark", ["compute_on", "device"])
@pytest.mark.sampled(3)
def test_value_and_gradient_are_those_of_the_unmarked_function(mark, use, reached):
    def both(mark):
        def f(w, x):
            return jax.value_and_grad(lambda x: mark(USES[use](w))(x).sum())(x)

        return f

    got = REACHED[reached](both(MARKS[mark]), to_host(W))
    assert_same(got, both(lambda f: f)(jnp.asarray(W), X))
    assert kinds(got) == {"device"}


@pytest.mark.parametrize("reached", ["eager", "constant", "tracer"])
@pytest.mark.parametrize("made", WAYS_TO_MAKE)
@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.sampled(3)
def test_it_does_not_matter_how_the_array_was_made(mark, made, reached):
    got = REACHED[reached](lambda w, x: MARKS[mark](lambda x: w * x)(x), MAKERS[made](W))
    assert_same(got, W * X)


@pytest.mark.parametrize("use", ["partial", "reduced", "gathered"])
@pytest.mark.sampled(1)
def test_the_plan_is_that_for_an_argument(use):
    def closing(w, x):
        return on_device(USES[use](w))(x)

    passing = on_device(lambda w, x: USES[use](w)(x))
    w = to_host(jax.ShapeDtypeStruct((1 << 20,), jnp.float32))
    x = jax.ShapeDtypeStruct((1 << 20,), jnp.float32)
    plans = [placement.plan(f, target="gpu")(w, x) for f in (closing, passing)]
    assert len({(p.bytes_to_device, p.bytes_to_host, p.device_bytes) for p in plans}) == 1
    assert plans[0].bytes_to_device >= 4 << 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [lambda f: f, jax.jit, placement.jit], ids=["eager", "jax", "placement"]
)
def test_a_layer_closes_over_its_slice_of_a_stack(way):
    def loss(mark, stack):
        def step(x, w):
            return jax.checkpoint(mark(lambda x: jnp.tanh(x * w)))(x), None

        return jax.lax.scan(step, X, stack)[0].sum()

    stack = np.stack([W, -W, W / 2])
    got = way(jax.grad(functools.partial(loss, on_device)))(to_host(stack))
    assert kinds(got) == {"pinned_host"}
    assert_same(to_device(got), jax.grad(loss, 1)(lambda f: f, stack))


def test_a_stack_that_only_inner_marks_read_is_still_fetched_by_layer():
    def model(stack, x):
        layer = on_device(lambda x, w: (x @ w, None))
        return on_device(lambda x: jax.lax.scan(layer, x, stack)[0])(x)

    stack = to_host(jax.ShapeDtypeStruct((64, 1024, 1024), jnp.float32))
    plan = placement.plan(model, target="gpu")(stack, jnp.ones((2, 1024)))
    assert plan.device_bytes < 32 << 20


@pytest.mark.parametrize("reached", REACHED)
@pytest.mark.parametrize("outputs", ["host", "device"])
@pytest.mark.sampled(2)
def test_the_array_itself_can_be_a_result(outputs, reached):
    got = REACHED[reached](lambda w, _: on_device(lambda: w, outputs=outputs)(), to_host(W))
    assert kinds(got) == {{"host": "pinned_host", "device": "device"}[outputs]}
    assert_same(to_device(got), W)


@pytest.mark.parametrize("reached", REACHED)
@pytest.mark.sampled(1)
def test_a_key_in_host_memory(reached):
    def draw(key, x):
        return on_device(lambda x: x + jax.random.uniform(key, (4,)))(x)

    key = jax.random.key(0)
    assert_same(REACHED[reached](draw, to_host(key)), draw(key, X))


def test_other_code_still_sees_the_array_in_host_memory():
    w, seen = to_host(W), []

    def look():
        seen.append(jax.typeof(w).memory_space)

    def scale(x):
        result = w * x
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        return result

    on_device(scale)(X)
    look()
    assert seen == [jax.memory.Space.Host] * 2
    with pytest.raises(ValueError, match="memory_space"):
        w * X


def test_a_value_that_the_function_stores_itself_must_be_fetched():
    w = to_host(W)
    with pytest.raises(ValueError, match=r"(?s)memory_space.*mixing.*`to_device`"):
        on_device(lambda x: to_host(w * x) * x, name="mixing")(X)


@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.sampled(1)
def test_under_disable_jit_the_error_says_to_pass_it(mark):
    w = to_host(W)
    with jax.disable_jit(), pytest.raises(ValueError, match="Pass that as an argument"):
        MARKS[mark](lambda x: w * x)(X)


def test_an_effect_runs_once_although_its_function_is_traced_twice():
    seen = []

    def scale(w):
        return on_device(lambda x: (on_host.effect(seen.append)(x), w * x)[1])(X)

    assert_same(placement.jit(scale)(to_host(W)), W * X)
    assert len(seen) == 1


@pytest.mark.slow
@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_sharded_array(axis_type):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType[axis_type],))
    with jax.set_mesh(mesh):
        w, x = to_host(jax.device_put(W, jax.P("i"))), jax.device_put(W, jax.P("i"))
        for mark in (on_host, on_device):
            assert_same(mark(lambda x: w * x)(x), W * W)
            under_jit = placement.jit(lambda w, x, mark=mark: mark(lambda x: w * x)(x))
            assert_same(under_jit(w, x), W * W)
