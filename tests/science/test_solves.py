"""Each solve runs once, its pullback is freed, and a shared argument costs its size once."""

import collections
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import PlacementError, on_host
from tests.support import assert_same
from tests.support.derivatives import FORWARD, REVERSE, X, Y, gradient, host_wave, scanned, wave
from tests.support.ways import both_jits, every_way, like_first, settled, three_ways


@three_ways
@pytest.mark.parametrize("order", ["vmap of grad", "grad of vmap"])
def test_a_batch_counts_as_one_call(way, order):
    calls, x = collections.Counter(), np.linspace(0, 1, 300, dtype=np.float32)
    transform = REVERSE[order] if order == "vmap of grad" else lambda f: gradient(jax.vmap(f))
    assert_same(settled(way(transform(host_wave(calls))), x, x), transform(wave)(x, x))
    assert calls == {"vjp": 300}


@three_ways
@pytest.mark.parametrize("vectorized", [False, True, "expand_dims"])
@pytest.mark.sampled(4)
def test_jacrev_solves_once(way, vectorized):
    calls, x = collections.Counter(), np.linspace(0, 1, 40, dtype=np.float32).reshape(2, 20)
    f = host_wave(calls, vectorized=vectorized)
    assert_same(way(jax.jacrev(f))(x[0], x[1]), jax.jacrev(wave)(x[0], x[1]))
    assert calls.pop("vjp") == 1
    assert_same(way(jax.vmap(jax.jacrev(f)))(x, x), jax.vmap(jax.jacrev(wave))(x, x))
    assert calls == {"vjp": 1 if vectorized else 2}


@pytest.mark.parametrize(("pullbacks", "solves"), [(None, 200), (200, 200), (150, 250), (0, 400)])
def test_the_plan_advises_as_many_pullbacks_as_would_be_rebuilt(pullbacks, solves):
    calls = collections.Counter()
    f = placement.jit(gradient(scanned(host_wave(calls, pullbacks=pullbacks), 200)))
    f(X, Y)
    advice = [text for text in f.plan(X, Y).advice if "pullbacks=200" in text]
    assert calls["vjp"] == solves and len(advice) == (solves > 200)
    assert all(f"saves {solves - 200} calls" in text for text in advice)


def test_a_training_loop_gets_no_advice_on_pullbacks():
    step = gradient(scanned(host_wave(), 100))
    train = placement.jit(lambda x: jax.lax.scan(lambda x, _: step(x, Y), x, length=1000))
    assert not any("pullbacks=" in text for text in train.plan(X).advice)


def noisy(noise, **options):
    rng = np.random.default_rng(0)

    def vjp(x, y):
        factor = noise(rng, x.shape)
        return x * factor, lambda g: (g * factor, None)

    return like_first(np.add, vjp=vjp, name="noisy", **options)


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("size", [16, 5000])
@pytest.mark.sampled(1)
def test_a_rebuilt_pullback_must_give_the_same_output(size, vectorized):
    def run(noise, pullbacks):
        f = jax.vmap(noisy(noise, pullbacks=pullbacks, vectorized=vectorized))
        return placement.jit(gradient(scanned(f, 4)))(x, x)

    x, dropout = np.ones((2, size), np.float32), lambda rng, shape: rng.random(shape) < 0.8
    with pytest.raises(PlacementError, match=r"`noisy`.*another output.*`pullbacks=`"):
        run(dropout, 2)
    assert np.isfinite(run(dropout, 4)[0]).all()
    assert_same(run(lambda rng, shape: 1 + 2e-7 * rng.random(shape), 0)[0], 0.0 * x + 2)


@pytest.mark.parametrize("way", [lambda f: f, jax.vmap], ids=["eager", "vmap"])
def test_a_pullback_lives_as_long_as_it_can_be_used(way):
    alive, calls = weakref.WeakSet(), []

    def vjp(x):
        calls.append(alive.add(pullback := lambda g: (2 * g,)))
        return 2 * x, pullback

    f, x = way(like_first(np.copy, vjp=vjp)), jnp.ones(1)
    kept = jax.vjp(f, x)[1]
    for _ in range(20):
        jax.vjp(f, x)
    gc.collect()
    assert len(alive) == 1
    assert kept(x)[0] == 2 and len(calls) == 21
    del kept
    gc.collect()
    assert not alive


def test_the_pullbacks_of_an_eager_vjp_of_a_program_are_bounded_and_can_be_rebuilt():
    alive = weakref.WeakSet()

    def vjp(x):
        alive.add(pullback := lambda g: (2 * g,))
        return 2 * x, pullback

    f, x = placement.jit(like_first(np.copy, vjp=vjp, pullbacks=4)), jnp.ones(1)
    kept = jax.vjp(f, x)[1]
    for _ in range(20):
        jax.vjp(f, x)
    gc.collect()
    assert len(alive) == 4 and kept(x)[0] == 2


def test_a_program_may_return_a_pullback():
    calls = collections.Counter()
    pullback = placement.jit(lambda x: jax.vjp(host_wave(calls), x, Y)[1])(X)
    assert_same(pullback(X), jax.vjp(wave, X, Y)[1](X))
    assert calls == {"vjp": 1}


def product(seen, shares, **options):
    def vjp(w, x):
        seen.append((w.shape, x.shape))

        def pullback(g):
            outer = g[..., :, None] * x[..., None, :]
            return outer.sum(0, keepdims=True) if shares(w) else outer, None

        return (w @ x[..., None])[..., 0], pullback

    return on_host.python(np.matmul, returns=lambda w, x: x, vjp=vjp, **options)


W, XS = np.eye(16, dtype=np.float32) + 1, np.arange(128, dtype=np.float32).reshape(8, 16) / 99


@every_way
@pytest.mark.parametrize(
    ("vectorized", "shares", "shape"),
    [
        (False, False, (16, 16)),
        (True, False, (8, 16, 16)),
        ("expand_dims", False, (1, 16, 16)),
        ("expand_dims", True, (1, 16, 16)),
    ],
)
def test_the_cotangent_of_a_shared_argument_is_summed_on_the_host(way, vectorized, shares, shape):
    def total(f):
        return jax.grad(lambda w: (jax.vmap(f, (None, 0))(w, XS) ** 2).sum())

    f = product(seen := [], lambda _: shares, vectorized=vectorized)
    assert_same(settled(way(total(f)), W), total(jnp.matmul)(W))
    assert {w for w, _ in seen} == {shape}
    assert placement.plan(total(f))(W).bytes_to_device < 2 * W.nbytes


@both_jits
def test_gradients_for_each_element_are_not_summed(way):
    def each(f):
        return jax.vmap(jax.grad(lambda w, x: (f(w, x) ** 2).sum()), (None, 0))

    f = product([], lambda w: len(w) == 1, vectorized="expand_dims")
    assert_same(way(each(f))(W, XS), each(jnp.matmul)(W, XS))
    with pytest.raises(PlacementError, match=r"summed over the batch.*its own"):
        placement.jit(each(product([], lambda _: True, vectorized="expand_dims")))(W, XS)


@pytest.mark.parametrize("case", [*REVERSE, *FORWARD])
@pytest.mark.sampled(4)
def test_expand_dims_agrees_with_jax_however_it_is_called(case):
    transform, f = {**REVERSE, **FORWARD}[case], host_wave(vectorized="expand_dims")
    assert_same(placement.jit(transform(f))(X, Y), jax.jit(transform(wave))(X, Y))


def test_a_summed_cotangent_can_be_transposed_again():
    def twice(f):
        pullback = jax.vjp(lambda y: jax.vmap(f, (0, None))(XS[:, :3], y), Y)[1]
        return jax.grad(lambda g: (pullback(g)[0] ** 2).sum())(XS[:, 3:6])

    assert_same(twice(host_wave()), twice(wave))


def test_an_effect_takes_axes_of_size_one():
    seen = []
    log = on_host.effect(lambda *xs: seen.append([x.shape for x in xs]), vectorized="expand_dims")
    placement.jit(jax.vmap(jax.vmap(log, (0, None)), (None, 0)))(X, XS)
    assert seen == [[(1, 3), (8, 1, 16)]]


@three_ways
def test_returns_takes_dtypes_and_drops_at_none(way):
    def body(x):
        return {"mean": x.mean(), "info": {"text": "done"}}, (object(), len(x), np.bool_(True), 1)

    returns = {"mean": float, "info": None}, (None, int, np.dtype(bool), jnp.bfloat16)
    found = way(on_host.python(body, returns=returns))(X)
    assert_same(
        found, ({"mean": X.mean(), "info": None}, (None, np.int32(3), np.True_, jnp.bfloat16(1)))
    )


def test_rules_may_give_anything_for_a_dropped_result():
    f = on_host.python(
        lambda x: (x**2, "note"), returns=(float, None), jacobian=lambda x: (2 * x, "note")
    )
    assert jax.grad(lambda x: f(x)[0])(3.0) == 6


def test_a_result_of_another_length_points_to_padding():
    with pytest.raises(PlacementError, match=r"pad it.*Results of varying length"):
        like_first(lambda x: x[x > 0])(X)


def test_a_pullback_of_several_calls_can_be_used_again():
    def pullback(**options):
        f = host_wave(calls, **options)
        return jax.vjp(lambda x: f(f(x, Y), Y), X)[1]

    calls = collections.Counter()
    eager = pullback()
    for _ in range(3):
        assert_same(eager(X), jax.vjp(lambda x: wave(wave(x, Y), Y), X)[1](X))
    assert calls.pop("vjp") == 2
    placement.jit(lambda: jax.lax.map(pullback(pullbacks=None), XS[:, :3]))()
    assert calls.pop("vjp") == 2
    placement.jit(lambda: jax.lax.map(pullback(), XS[:, :3]))()
    assert calls.pop("vjp") == 3


def test_an_infinite_value_hides_no_change_in_a_rebuilt_pullback():
    f = noisy(lambda rng, shape: np.r_[-np.inf, rng.random(15) < 0.5], pullbacks=0)
    with pytest.raises(PlacementError, match="another output"):
        placement.jit(gradient(f))(XS[1], XS[1])
