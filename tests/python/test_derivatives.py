"""Derivative rules that are host Python, and JAX's own rules round a Python body."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import PlacementError, on_host
from placement._options import RuleOptions
from tests.support import assert_same
from tests.support.derivatives import (
    FORWARD,
    REVERSE,
    X,
    Y,
    gradient,
    host_wave,
    pushed,
    scanned,
    wave,
)
from tests.support.ways import both_jits, every_way, like_first, settled, three_ways


@pytest.mark.parametrize("case", [*REVERSE, *FORWARD])
@pytest.mark.sampled(2)
def test_rules_agree_with_jax_however_they_are_called(case):
    transform, rule = (REVERSE[case], "vjp") if case in REVERSE else (FORWARD[case], "jvp")
    expected = jax.jit(transform(wave))(X, Y)
    alone, vectorized = host_wave(rules=[rule]), host_wave(vectorized=True)
    assert_same(transform(alone)(X, Y), expected)
    assert_same(jax.jit(transform(alone))(X, Y), expected)
    assert_same(placement.jit(transform(alone))(X, Y), expected)
    assert_same(placement.jit(transform(vectorized), rehearse="tpu")(X, Y), expected)


@three_ways
@pytest.mark.parametrize("case", ["grad", "jacrev"])
def test_reverse_mode_runs_the_vjp_once_and_nothing_else(way, case):
    calls = collections.Counter()
    settled(way(REVERSE[case](host_wave(calls))), X, Y)
    assert calls == {"vjp": 1}


@three_ways
def test_forward_mode_runs_the_jvp_once_and_never_the_vjp(way):
    calls = collections.Counter()
    settled(way(pushed(host_wave(calls))), X, Y)
    assert (calls["jvp"], calls["vjp"]) == (1, 0)


@three_ways
def test_zero_integer_and_static_tangents_are_none(way):
    seen = []

    def jvp(primals, tangents, *, scale):
        seen.append(tangents)
        return scale * primals[0], scale * tangents[0]

    f = like_first(lambda x, *_, scale: scale * x, jvp=jvp)
    g = way(pushed(lambda x, _: f(x, Y, {"n": x.argmax()}, "text", 2.0, scale=3)))
    assert_same(settled(g, X, Y), (3 * X, 3 * Y))
    assert_same(seen, [(Y, None, {"n": None}, None, None)])


@every_way
def test_pullbacks_take_and_give_pytrees_with_none_for_zero(way):
    def body(p, unused, label):
        return {"product": p["a"] * p["b"], "where": p["a"].argmax(), "ignored": p["a"]}

    def vjp(p, unused, label):
        def pullback(g):
            assert g["where"] is None
            return {"a": g["product"] * p["b"] + g["ignored"], "b": None}, None, None

        return body(p, unused, label), pullback

    f = on_host.python(body, returns=lambda p, *_: jax.eval_shape(body, p, 0, 0), vjp=vjp)
    loss = jax.grad(lambda p, z: f(p, z, "label")["product"].sum(), (0, 1))
    assert_same(way(loss)({"a": X, "b": Y}, X), ({"a": Y, "b": 0 * Y}, 0 * X))


@three_ways
def test_complex_cotangents_follow_jaxs_convention(way):
    def vjp(z):
        return abs(z) ** 2, lambda g: (2 * g * z.conj(),)

    f = on_host.python(lambda z: abs(z) ** 2, returns=np.float32(0), vjp=vjp)
    z = np.complex64(1 + 2j)
    assert_same(way(jax.grad(f))(z), jax.grad(lambda z: jnp.abs(z) ** 2)(z))


@every_way
def test_rules_may_write_to_what_they_are_given(way):
    def vjp(x, y):
        y *= np.cos(x)
        x[...] = np.sin(x)
        return x, lambda g: (np.multiply(g, y, out=g), None)

    f = like_first(np.sin, vjp=vjp)
    jacobian = way(lambda x: (jax.jacrev(f)(x, jnp.ones(3)), x))(X)
    assert_same(jacobian, (np.diag(np.cos(X)), X))


@both_jits
def test_evicted_pullbacks_are_rebuilt_from_the_primals(way):
    count, calls = RuleOptions.pullbacks + 20, collections.Counter()
    x, y = np.random.default_rng(0).uniform(1, 2, 2).astype(np.float32)
    found = way(gradient(scanned(host_wave(calls), count)))(x, y)
    assert_same(found, gradient(scanned(wave, count))(x, y), 1e-4)
    assert calls["vjp"] == count + 20


def test_pullbacks_can_be_called_late_twice_and_in_any_order():
    f = placement.jit(host_wave())
    early, late = jax.vjp(f, X, Y)[1], jax.vjp(f, Y, X)[1]
    first, second = jax.vjp(wave, X, Y)[1](X), jax.vjp(wave, Y, X)[1](X)
    assert_same([early(X), late(X), early(X), early(X)], [first, second, first, first])


def test_the_store_holds_a_bounded_number_of_pullbacks():
    alive = weakref.WeakSet()

    def vjp(x):
        alive.add(pullback := lambda g: (g,))
        return x, pullback

    f = like_first(np.copy, vjp=vjp)
    step = placement.jit(jax.grad(f))
    for _ in range(10):
        step(1.0)
    assert not alive
    jitted = jax.jit(f)
    for _ in range(2 * RuleOptions.pullbacks):
        jax.block_until_ready(jax.vjp(jitted, 1.0))
    gc.collect()
    assert len(alive) <= RuleOptions.pullbacks + 1


@three_ways
def test_custom_vjp_and_custom_jvp_work_round_a_body(way):
    sin, cos = like_first(lambda x: np.sin(x)), like_first(np.cos)
    backward, forward = jax.custom_vjp(sin), jax.custom_jvp(sin)
    backward.defvjp(lambda x: (sin(x), x), lambda x, g: (g * cos(x),))
    forward.defjvp(lambda xs, ts: (forward(xs[0]), ts[0] * jnp.cos(xs[0])))
    assert_same(way(jax.vmap(jax.grad(backward)))(X), np.cos(X))
    assert_same(way(jax.vmap(jax.hessian(forward)))(X), -np.sin(X))


@three_ways
@pytest.mark.parametrize(
    ("transform", "rules", "text"),
    [
        (gradient, [], "reverse mode.*vjp="),
        (gradient, ["jvp"], "reverse mode.*vjp="),
        (pushed, [], "forward mode.*jvp="),
        (pushed, ["vjp"], "forward mode.*jvp="),
        (jax.hessian, ["jvp", "vjp"], "twice.*custom_linear_solve"),
        (lambda f: gradient(lambda x, y: f(x, y=y)), ["vjp"], "keyword.*position"),
    ],
)
def test_a_missing_rule_is_named(way, transform, rules, text):
    with pytest.raises(PlacementError, match=f"`ripple`.*derivatives.py.*{text}"):
        way(transform(host_wave(rules=rules, name="ripple")))(X, Y)


@three_ways
def test_a_body_that_no_derivative_reaches_needs_no_rule(way):
    def loss(sort, argsort, x):
        auxiliary = sort(x)
        return (x[argsort(x)] * sort(Y) * sort(lax.stop_gradient(x))).sum(), auxiliary

    marked = like_first(np.sort), on_host.python(np.argsort, returns="probe")
    result = way(jax.grad(lambda x: loss(*marked, x), has_aux=True))(X)
    assert_same(result, jax.grad(lambda x: loss(jnp.sort, jnp.argsort, x), has_aux=True)(X))


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ({"vjp": lambda x, y: x}, r"pair `\(output, pullback\)`"),
        ({"vjp": lambda x, y: (x, y)}, "ndarray as its pullback"),
        ({"vjp": lambda x, y: (x, lambda g: g)}, "a tuple of 2"),
        ({"vjp": lambda x, y: (x, lambda g: (g, g[:1]))}, r"float32\[1\].*args\[1\].*float32\[3\]"),
        ({"jvp": lambda xs, ts: ts[0]}, r"pair `\(output, tangent\)`"),
        ({"jvp": lambda xs, ts: (xs[0], 1j * ts[0])}, "complex64.*tangent of result"),
    ],
)
def test_a_rule_that_returns_the_wrong_thing_is_explained(rule, text):
    transform = gradient if "vjp" in rule else pushed
    with pytest.raises(PlacementError, match=text):
        placement.jit(transform(like_first(np.add, **rule)))(X, Y)


def scaled_sine(calls, **options):
    def vjp(x, k):
        calls.append(x)
        return np.sin(k * x), lambda g: (g * k * np.cos(k * x), None)

    return like_first(lambda x, k: np.sin(k * x), vjp=vjp, **options)


@pytest.mark.parametrize("options", [{}, {"pullbacks": 1}, {"vectorized": True}], ids=str)
@pytest.mark.parametrize("way", [lambda f: f, placement.jit], ids=["eager", "placement"])
@pytest.mark.parametrize("other", ["arguments", "shapes", "body"])
@pytest.mark.sampled(4)
def test_the_branches_of_a_batched_cond_keep_their_pullbacks_apart(other, way, options):
    """JAX hands each branch the other's residuals. At zero, the outputs of both are equal."""

    def slopes(first, second):
        def branch(x):
            if other == "shapes":
                return first(jnp.stack([x, 2 * x]), jnp.ones(2)).sum()
            return (second if other == "body" else first)(x, 5.0)

        return jax.vmap(jax.grad(lambda x, c: jax.lax.cond(c, lambda x: first(x, 1.0), branch, x)))

    def unmarked(x, k):
        return jnp.sin(k * x)

    xs, chosen = np.float32([0, 0, 0.3, 0.7]), np.array([True, False, True, False])
    marked = slopes(scaled_sine([], **options), scaled_sine([], **options))
    assert_same(way(marked)(xs, chosen), slopes(unmarked, unmarked)(xs, chosen))


@pytest.mark.parametrize(
    "options", [{}, {"vectorized": True}, {"vectorized": "expand_dims"}, {"workers": 2}], ids=str
)
@pytest.mark.parametrize("way", [lambda f: f, placement.jit], ids=["eager", "placement"])
@pytest.mark.parametrize("guard", ["abs", "when", "catch"])
@pytest.mark.parametrize("other", ["jax", "body"])
@pytest.mark.sampled(4)
def test_a_rule_never_gets_the_residuals_of_another_branch(other, guard, way, options):
    def vjp(w, x):
        if (x <= 0).any():
            raise ArithmeticError("out of its domain")
        return w * np.log(x), lambda g: (g * np.log(x), g * w / x)

    options = {**options, "returns": float}
    log = on_host.python(lambda w, x: vjp(w, x)[0], vjp=vjp, **options)
    caught = on_host.python(lambda w, x: vjp(w, x)[0], vjp=vjp, catch=ArithmeticError, **options)
    times = on_host.python(
        np.multiply, vjp=lambda w, x: (w * x, lambda g: (g * x, g * w)), **options
    )
    first = {
        "abs": lambda w, x: log(w, abs(x)),
        "when": lambda w, x: placement.when(x > 0, log)(w, x),
        "catch": lambda w, x: caught(w, abs(x) if "vectorized" in options else x)[0],
    }[guard]
    second = {"jax": jnp.multiply, "body": lambda w, x: placement.when(x < 0, times)(w, x)}[other]

    def slopes(first, second):
        def pair(w, x):
            return jnp.float32([1, 2]) * lax.cond(x > 0, first, second, w, x)

        return jax.vmap(jax.jacrev(pair, (0, 1)), (None, 0))

    args = jnp.float32(1.5), jnp.float32([2, -3, 4])
    expected = slopes(lambda w, x: w * jnp.log(x), jnp.multiply)(*args)
    assert_same(way(slopes(first, second))(*args), expected)


@pytest.mark.parametrize("size", [100, 5000])
def test_calls_in_two_branches_are_told_apart_by_any_one_value(size):
    f = scaled_sine([], pullbacks=1)

    def slopes(f):
        def total(x, c):
            y = lax.cond(c, lambda x: f(x, 1.0), lambda x: f(2 * x, 1.0), x)
            return y.sum() + f(x, 3.0).sum()  # This call pushes their pullbacks out.

        return jax.vmap(jax.grad(total))

    args = jnp.zeros((2, size)).at[:, 1].set(1), jnp.array([True, False])
    assert_same(placement.jit(slopes(f))(*args), slopes(lambda x, k: jnp.sin(k * x))(*args))


def test_a_rebuilt_pullback_is_used_again():
    calls = []
    f = scaled_sine(calls, pullbacks=1)
    _, pullback = jax.vjp(lambda x: f(x, 2.0), 0.5)
    jax.grad(f)(1.5, 2.0)
    calls.clear()
    for _ in range(3):
        np.testing.assert_allclose(pullback(1.0), [2 * np.cos(1.0)], rtol=1e-5)
    assert calls == [0.5]
