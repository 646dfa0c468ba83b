"""An effect runs the right number of times, or tracing fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import PlacementError, on_host
from tests.support import assert_same


def recorder(**options):
    calls = []

    def record(*args):
        calls.append([x.tolist() for x in args])

    return on_host.effect(record, **options), calls


DERIVATIVES = {
    "grad": jax.grad,
    "value_and_grad": jax.value_and_grad,
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": jax.hessian,
}
each_derivative = pytest.mark.parametrize("derive", DERIVATIVES.values(), ids=DERIVATIVES)


@each_derivative
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        pytest.param(lambda i: (), [[]] * 6, id="no arguments"),
        pytest.param(lambda i: (jnp.int32(7),), [[7]] * 6, id="a constant"),
        pytest.param(lambda i: (i,), [[i] for i in range(6)], id="the index"),
    ],
)
@pytest.mark.sampled(4)
def test_a_derivative_does_not_hoist_an_effect_out_of_a_scan(derive, arguments, expected):
    """jax#16637"""

    def program(log):
        def step(x, i):
            log(*arguments(i))
            return jnp.sin(x), None

        return derive(lambda x: lax.scan(step, x, jnp.arange(6))[0])

    log, calls = recorder()
    assert_same(placement.jit(program(log))(1.0), jax.jit(program(lambda *_: None))(1.0))
    assert calls == expected


@each_derivative
def test_a_derivative_in_seven_directions_logs_once(derive):
    log, calls = recorder()

    def energy(x):
        log(total := (x**2).sum())
        return total

    placement.jit(derive(energy))(jnp.ones(7))
    assert calls == [[7.0]]


def logging_sine(log):
    return lambda x: (log(x), jnp.sin(x))[1]


def grad_of_remat(log):
    return jax.vmap(jax.grad(jax.checkpoint(logging_sine(log))))


def grad_of_remat_in_scan(log):
    return jax.grad(lambda xs: lax.map(jax.checkpoint(logging_sine(log)), xs).sum())


def vmap_of_cond(log):
    return jax.vmap(lambda x: lax.cond(x < 2, logging_sine(log), jnp.cos, x))


def vmap_of_switch(log):
    return jax.vmap(lambda x: lax.switch(x.astype(int), [jnp.cos, logging_sine(log), jnp.exp], x))


def vmap_of_while(log):
    return jax.vmap(lambda x: lax.while_loop(lambda x: x < 2, lambda x: (log(x), x + 1)[1], x))


UNCOUNTABLE = [grad_of_remat, grad_of_remat_in_scan, vmap_of_cond, vmap_of_switch, vmap_of_while]
XS = np.float32([1, 3])


@pytest.mark.parametrize("program", UNCOUNTABLE)
def test_an_effect_that_jax_would_repeat_is_refused_while_tracing(program):
    """jax#28738, jax#19314, jax#20628"""
    log, calls = recorder()
    with pytest.raises(PlacementError, match=r"(?s)record.*exactly once.*exact=False"):
        placement.jit(program(log)).trace(XS)
    assert calls == []


@pytest.mark.parametrize("program", UNCOUNTABLE)
def test_an_inexact_effect_runs_in_those_places(program):
    log, calls = recorder(exact=False)
    assert_same(placement.jit(program(log))(XS), program(lambda _: None)(XS))
    assert [1.0] in calls


@pytest.mark.parametrize("taken", [True, False])
def test_a_vmapped_cond_with_one_predicate_is_refused(taken):
    log, calls = recorder()
    branch = jax.vmap(lambda p, x: lax.cond(p, logging_sine(log), jnp.cos, x), (None, 0))
    with pytest.raises(PlacementError, match="exact=False"):
        placement.jit(branch)(taken, XS)
    assert calls == []


def test_a_python_body_in_a_vmapped_cond_runs_for_both_branches():
    seen = []
    sine = on_host.python(lambda x: (seen.append(x.item()), np.sin(x))[1], returns=lambda x: x)
    result = placement.jit(jax.vmap(lambda x: lax.cond(x < 2, sine, jnp.cos, x)))(XS)
    assert_same(result, np.where(XS < 2, np.sin(XS), np.cos(XS)))
    assert seen == [1, 3]
