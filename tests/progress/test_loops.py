"""Each outermost loop gets a bar that ends at its total, and computes what it did without one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_host, progress
from tests.support import assert_same
from tests.support.ways import every_way, like_first, logger, settled, three_ways


def scan(x, length=20, **options):
    def step(carry, i):
        return jnp.sin(carry) + i / 10, carry * i

    return lax.scan(step, x, jnp.arange(length), **options)


def last(x, length=20):
    return scan(x, length)[0]


def over_pytrees(x):
    xs = {
        "a": jnp.ones((7, 2)),
        "key": jax.random.split(jax.random.key(0), 7),
        "e": jnp.ones((7, 0)),
    }

    def step(carry, row):
        return (carry[0] + row["a"].sum() + jax.random.normal(row["key"]), None), [row, True, 1.0]

    return lax.scan(step, (x, None), xs)


def count_up(x):
    return lax.while_loop(lambda x: x < 30, lambda x: x + 1, x)


def custom(x):
    f = jax.custom_vjp(lambda x: last(x))
    f.defvjp(lambda x: (last(x), x), lambda x, g: (g * x,))
    return f(x)


def loss(x):
    return sum(map(jnp.sum, scan(x)))


LOOPS = {
    "offset range": (
        lambda x: lax.scan(lambda c, i: (c + i, i), 0, jnp.arange(5000, 10000)),
        [5000],
    ),
    "pytrees": (over_pytrees, [7]),
    "no xs": (lambda x: lax.scan(lambda c, _: (2 * c, c), x, length=9), [9]),
    "reversed": (lambda x: scan(x, reverse=True), [20]),
    "unrolled": (lambda x: scan(x, unroll=3), [20]),
    "length 0": (lambda x: scan(x, 0), [0]),
    "length 1": (lambda x: scan(x, 1), [1]),
    "map": (lambda x: lax.map(lambda y: x * y, jnp.arange(4)), [4]),
    "fori_loop": (lambda x: lax.fori_loop(5, 50, lambda i, c: c + i, x), [45]),
    "traced bounds": (
        lambda x: lax.fori_loop(0, (10 * x).astype(int), lambda i, c: c + i, x),
        [10],
    ),
    "while_loop": (count_up, [29]),
    "while_loop that never starts": (lambda x: count_up(x + 99), [0]),
    "nested": (lambda x: lax.fori_loop(0, 3, lambda _, c: count_up(last(c)), x), [3]),
    "in sequence": (lambda x: last(last(x, 4), 6), [4, 6]),
    "inner jit": (jax.jit(last), [20]),
    "inner placement.jit": (placement.jit(last), [20]),
    "branch taken": (lambda x: lax.cond(x > 0, last, count_up, x), [20]),
    "remat": (jax.checkpoint(last), [20]),
    "custom_vjp": (custom, [20]),
    "inner grad": (jax.grad(loss), [20]),
    "body in the loop": (lambda x: lax.fori_loop(0, 5, lambda _, c: like_first(np.cos)(c), x), [5]),
    "no loop": (jnp.sin, []),
}


@three_ways
@pytest.mark.parametrize("case", LOOPS)
@pytest.mark.sampled(7)
def test_each_outermost_loop_has_one_finished_bar(bars, way, case):
    fun, totals = LOOPS[case]
    x = jnp.float32(1)
    assert_same(settled(way(progress(fun)), x), jax.jit(fun)(x))
    assert [bar.finished_at for bar in bars] == totals


@every_way
def test_every_call_has_a_bar_of_its_own(bars, way):
    f = way(progress(scan))
    settled(f, 1.0), settled(f, 2.0)
    assert [bar.finished_at for bar in bars] == [20, 20]


TRANSFORMED = {
    "vmap": (jax.vmap, scan, 20),
    "vmap of while": (jax.vmap, count_up, 29),
    "grad": (lambda f: lambda xs: jax.grad(f)(xs[0]), loss, 20),
    "vmap of grad": (lambda f: jax.vmap(jax.grad(f)), loss, 20),
    "grad of vmap": (lambda f: jax.grad(lambda xs: jax.vmap(f)(xs).sum()), loss, 20),
    "jacfwd": (lambda f: jax.jacfwd(jax.vmap(f)), count_up, 29),
    "hessian": (lambda f: jax.vmap(jax.hessian(f)), loss, 20),
    "grad of custom_vjp": (lambda f: jax.vmap(jax.value_and_grad(f)), custom, 20),
    "grad of remat": (lambda f: jax.vmap(jax.value_and_grad(f)), jax.checkpoint(loss), 20),
    "grad of jit": (lambda f: jax.vmap(jax.grad(placement.jit(f))), loss, 20),
}


@three_ways
@pytest.mark.parametrize("case", TRANSFORMED)
@pytest.mark.sampled(3)
def test_a_transformed_loop_has_one_bar(bars, way, case):
    transform, fun, total = TRANSFORMED[case]
    xs = jnp.array([1.0, 25.0])
    assert_same(settled(way(transform(progress(fun))), xs), jax.jit(transform(fun))(xs), 1e-4)
    assert [bar.finished_at for bar in bars] == [total]


def test_under_grad_the_bar_follows_the_forward_pass(bars):
    open_during = []
    look = on_host.effect(
        lambda phase, _: open_during.append((phase, "closed" not in bars[0].events))
    )
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (look("forward", x) or x, None), lambda _, g: (look("back", g) or g,))
    f = progress(lambda x: lax.fori_loop(0, 3, lambda _, x: tap(jnp.sin(x)), x))
    placement.jit(jax.grad(f))(1.0)
    assert open_during[:3] == [("forward", True)] * 3
    assert [bar.finished_at for bar in bars] == [3]


@three_ways
def test_effects_in_the_loop_and_its_predicate_run_as_without_a_bar(bars, way):
    seen, log = logger()

    def f(start):
        return lax.while_loop(lambda i: log(i) or i < 30, lambda i: log(-i) or i + 1, start)

    settled(way(progress(f)), jnp.int32(1))
    assert seen == [sign * i for i in range(1, 30) for sign in (1, -1)] + [30]
    assert [bar.finished_at for bar in bars] == [29]


def test_a_million_cheap_steps_take_few_updates(bars):
    f = progress(lambda x: lax.fori_loop(0, 1_000_000, lambda _, x: x + 1, x))
    assert placement.jit(f)(0) == bars[0].finished_at == 1_000_000
    assert 1 < len(bars[0].events) < 1000


def test_bars_work_in_64_bit_mode(bars):
    with jax.enable_x64():
        x = jnp.float64(1)
        assert_same(placement.jit(progress(scan))(x), scan(x), 1e-12)
    assert [bar.finished_at for bar in bars] == [20]


def test_a_bar_is_closed_when_its_loop_fails(bars):
    step = like_first(lambda x: x - 1 + 0 / int(x))
    f = placement.jit(progress(lambda x: lax.fori_loop(0, 9, lambda _, x: step(x), x)))
    with pytest.raises(ZeroDivisionError):
        f(4.0)
    assert bars[0].events[-1] == "closed"
    assert f(10.0) == 1
    assert bars[1].finished_at == 9
