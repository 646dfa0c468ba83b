"""An effect runs in program order, once each time that the program reaches it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_host
from tests.support import assert_same, quoted_errors
from tests.support.ways import (
    WAYS,
    both_jits,
    every_way,
    in_custom_jvp,
    in_custom_vjp,
    logger,
    settled,
    three_ways,
)


def in_scan(f):
    return lambda x: lax.scan(lambda x, _: (f(x), None), x, length=3)[0]


def in_cond(f):
    return lambda x: lax.cond(x > 0, f, lambda x: f(f(x)), x)


def in_while(f):
    def run(x):
        bound = lax.stop_gradient(x)
        return x + lax.while_loop(lambda y: y < bound + 1.5, lambda y: f(y) * 0 + y + 1, bound)

    return run


def unused(f):
    return lambda x: (f(x), x + 1)[1]


def invariant(f):
    return lambda x: x + f(jnp.float32(1))


NESTS = {
    "scan": [in_scan],
    "scan, jit": [in_scan, jax.jit],
    "scan, placement.jit": [in_scan, placement.jit],
    "scan, region": [in_scan, on_host],
    "region, scan": [on_host, in_scan],
    "scan, cond": [in_scan, in_cond],
    "scan, while": [in_scan, in_while],
    "scan, custom_vjp": [in_scan, in_custom_vjp],
    "scan, custom_jvp": [in_scan, in_custom_jvp],
    "scan, scan, unused": [in_scan, in_scan, unused, jax.jit],
    "scan, invariant jit": [in_scan, invariant, jax.jit],
    "scan, invariant scan": [in_scan, invariant, in_scan],
    "custom_vjp, scan": [in_custom_vjp, in_scan],
    "cond, scan, jit, cond": [in_cond, in_scan, jax.jit, in_cond],
    "unused scan": [unused, in_scan],
}


def nested(nest, log):
    def leaf(x):
        log(x)
        log(-7)
        return x + 1

    return functools.reduce(lambda f, wrap: wrap(f), reversed(nest), leaf)


@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.sampled(1)
def test_nesting_and_derivatives_keep_the_count_and_the_order(nest):
    expected = []
    with jax.disable_jit():
        plain = [wrap for wrap in NESTS[nest] if wrap is not on_host]
        nested(plain, lambda x: expected.append(float(x)))(jnp.float32(-1))
    seen, log = logger()
    f = nested(NESTS[nest], log)
    variants = {
        "value": placement.jit(f),
        "eager grad": jax.grad(f),
        "jax.jit of grad": jax.jit(jax.grad(f)),
        "placement.jit of grad": placement.jit(jax.grad(f)),
        "grad of placement.jit": jax.grad(placement.jit(f)),
        "hessian": placement.jit(jax.grad(jax.grad(f))),
    }
    if in_custom_vjp not in NESTS[nest]:
        variants["jvp"] = placement.jit(lambda x: jax.jvp(f, (x,), (x,)))
    logs = {}
    for name, variant in variants.items():
        settled(variant, jnp.float32(-1))
        logs[name], seen[:] = list(seen), []
    assert logs == dict.fromkeys(variants, expected)


@every_way
def test_identical_calls_are_not_merged_and_unused_results_not_dropped(way):
    tickets = iter(range(100))
    take = on_host.effect(lambda: next(tickets), returns=np.int32(0))
    f = way(lambda: (take(), take(), take())[::2])
    assert np.array([f(), f()]).tolist() == [[0, 2], [3, 5]]


@every_way
def test_independent_effects_keep_program_order_round_device_work(way):
    seen, log = logger()

    def f(a):
        log((a @ a @ a)[0, 0])
        log(1)
        log(on_host(jnp.sum)(a))
        jax.jit(log)(a[0, 0] + 1)
        log(5)

    settled(way(f), jnp.ones((100, 100)))
    assert seen == [10_000, 1, 10_000, 2, 5]


def test_order_holds_across_jitted_asynchronous_and_eager_calls():
    seen, log = logger()
    slow = jax.jit(lambda a, i: i + 0 * (a @ a @ a).sum())
    calls = [jax.jit(log), placement.jit(log, block=False), log, placement.jit(log)]
    a = jnp.ones((300, 300))
    for i in range(24):
        calls[i % 4](slow(a, i) if i % 4 < 2 else np.float32(i))
    assert seen == list(range(24))


@three_ways
def test_an_effect_in_a_predicate_or_a_branch_runs_only_when_reached(way):
    seen, log = logger()

    def going(i):
        log(i)
        return i < 3

    def step(i):
        lax.switch(i, [lambda: log(10), lambda: None, lambda: log(12)])
        return i + 1

    def f(i):
        lax.scan(lambda *_: (log(99), None), None, length=0)
        return lax.while_loop(going, step, i)

    settled(way(f), 0)
    assert seen == [0, 10, 1, 2, 12, 3]


@three_ways
def test_an_effect_in_a_backward_function_sees_cotangents_in_reverse(way):
    seen, log = logger()
    tap = jax.custom_vjp(lambda x: x)
    tap.defvjp(lambda x: (x, None), lambda _, g: (log(g), (g,))[1])
    settled(way(jax.grad(in_scan(lambda x: 2 * tap(x)))), 1.0)
    assert seen == [2, 4, 8]


def test_a_pullback_does_not_repeat_the_effect():
    seen, log = logger()
    _, pullback = jax.vjp(placement.jit(nested([in_scan], log)), 0.0)
    settled(lambda: (pullback(1.0), pullback(2.0)))
    assert seen == [0, -7, 1, -7, 2, -7]


@three_ways
def test_results_carry_no_derivative(way):
    echo = on_host.effect(lambda x: x, returns=lambda x: x)
    assert way(jax.grad(lambda x: x * echo(x)))(3.0) == 3
    assert way(jax.jacfwd(lambda x: x * echo(x)))(3.0) == 3


@three_ways
def test_without_returns_the_bodys_result_is_ignored(way):
    assert settled(way(on_host.effect(lambda x: object())), 1.0) is None


@three_ways
@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0, 1, 2, 3, -7]), ({"vectorized": True}, [[[0, 1], [2, 3]], -7])],
    ids=["looped", "vectorized"],
)
def test_under_vmap_it_runs_for_each_element_only_if_an_argument_is_batched(way, options, expected):
    seen, log = logger(**options)
    settled(way(jax.vmap(jax.vmap(nested([], log)))), jnp.arange(4).reshape(2, 2))
    assert seen == expected


@three_ways
def test_an_empty_argument_still_runs_it_and_an_empty_batch_does_not(way):
    seen, log = logger()
    settled(way(lambda x: (log(x), jax.vmap(log)(x))), jnp.zeros(0))
    assert seen == [[]]


@three_ways
def test_vmap_allows_loops_that_all_elements_share(way):
    seen, log = logger()

    def f(x, n):
        lax.fori_loop(0, n, lambda i, _: log(x + i), None)

    settled(way(jax.vmap(f, (0, None))), jnp.array([10, 20]), jnp.int32(2))
    assert seen == [10, 20, 11, 21]


UNCOUNTABLE = {
    "vmap of cond": lambda f: jax.vmap(in_cond(f)),
    "vmap of cond of jit": lambda f: jax.vmap(in_cond(placement.jit(f))),
    "vmap of cond of region": lambda f: jax.vmap(in_cond(on_host(f))),
    "vmap of while": lambda f: jax.vmap(in_while(f)),
    "grad of remat": lambda f: jax.vmap(jax.grad(jax.checkpoint(f))),
    "grad of scan of remat": lambda f: jax.vmap(jax.grad(in_scan(jax.checkpoint(f)))),
}


NAMES_THE_EFFECT = r"`log` \(test_effects.py:\d+\).*exact=False"


@pytest.mark.parametrize("case", UNCOUNTABLE)
def test_where_the_count_cannot_be_promised_tracing_fails(case):
    seen, log = logger()
    with pytest.raises(placement.PlacementError, match=NAMES_THE_EFFECT):
        placement.jit(UNCOUNTABLE[case](nested([], log)))(jnp.array([-1.0, 2.0]))
    assert not seen


@pytest.mark.parametrize(
    ("transform", "construct"),
    [(jax.vmap, in_cond), (jax.vmap, in_while), (lambda f: jax.vmap(jax.grad(f)), jax.checkpoint)],
)
def test_a_transformation_of_a_placement_jit_names_the_effect_too(transform, construct):
    seen, log = logger()
    with pytest.raises(placement.PlacementError, match=NAMES_THE_EFFECT):
        transform(placement.jit(construct(nested([], log))))(jnp.array([-1.0, 2.0]))
    assert not seen


def test_an_effect_in_a_jit_that_was_traced_earlier_is_refused_without_its_name():
    seen, log = logger()
    helper, x = jax.jit(nested([], log)), jnp.array([-1.0, 2.0])
    helper.trace(x[0])
    with pytest.raises(placement.PlacementError, match=r"^An effect .* `cond` .*exact=False"):
        placement.jit(jax.vmap(in_cond(helper)))(x)
    assert not seen


def test_among_several_effects_the_refusal_names_the_last_ones_first():
    first, second = (on_host.effect(print, name=name) for name in ("first", "second"))
    with pytest.raises(placement.PlacementError, match=r"One of the effects `second`.*`first`"):
        placement.jit(lambda x: (first(x), jax.vmap(in_cond(nested([], second)))(x)))(jnp.ones(2))


@pytest.mark.parametrize("way", [WAYS["eager"], jax.jit], ids=["eager", "jax"])
@pytest.mark.parametrize("case", UNCOUNTABLE)
def test_outside_every_mark_jax_refuses_in_words_that_the_manual_quotes(way, case):
    seen, log = logger()
    with pytest.raises(Exception, match="not supported in") as caught:
        way(UNCOUNTABLE[case](nested([], log)))(jnp.array([-1.0, 2.0]))
    assert any(words in str(caught.value) for words in quoted_errors())
    assert not seen


@three_ways
@pytest.mark.parametrize("inner", [in_while, in_cond, in_custom_vjp])
def test_an_effect_in_a_loop_invariant_construct_runs_in_every_step_under_grad(way, inner):
    (seen, log), expected = logger(), []
    with jax.disable_jit():
        nested([in_scan, invariant, inner], lambda x: expected.append(float(x)))(-1.0)
    settled(way(jax.grad(nested([in_scan, invariant, inner], log))), -1.0)
    assert seen == expected != []


@pytest.mark.parametrize("case", UNCOUNTABLE)
def test_an_inexact_effect_works_there(case):
    x = jnp.array([-1.0, 2.0])
    expected = UNCOUNTABLE[case](nested([], lambda _: None))(x)
    for name in ("eager", "jax", "placement"):
        seen, log = logger(exact=False)
        assert_same(settled(WAYS[name](UNCOUNTABLE[case](nested([], log))), x), expected)
        assert {-1, 2, -7} <= set(seen), name


@both_jits
def test_an_inexact_effect_is_neither_dropped_nor_hoisted(way):
    seen, log = logger(exact=False)
    settled(way(jax.grad(nested([unused, in_scan], log))), 0.0)
    assert sorted(seen) == [-7, -7, -7, 0, 1, 2]


def test_tracing_planning_and_compiling_run_no_effect():
    seen, log = logger()
    f = placement.jit(lambda x: (log(1), log(x)))
    f.eval_shape(2), f.plan(2)
    compiled = f.lower(2).compile()
    assert not seen
    settled(compiled, 2)
    assert seen == [1, 2]


@pytest.mark.parametrize("construct", [in_cond, in_while, in_custom_vjp])
def test_a_cached_jit_does_not_hide_an_effect_from_a_scan(construct):
    seen, log = logger()
    helper = jax.jit(lambda x: log(x) or x + 1)
    placement.jit(jax.grad(in_scan(invariant(helper))))(1.0)
    assert len(seen) == 3
    seen.clear()
    placement.jit(in_scan(invariant(construct(helper))))(1.0)
    expected, seen[:] = list(seen), []
    placement.jit(jax.grad(in_scan(invariant(construct(helper)))))(1.0)
    assert seen == expected != []
