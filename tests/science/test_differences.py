"""`placement.finite_difference`: steps, schemes, and the warning about noise."""

import math
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.optimize import rosen

import placement
from placement import PlacementError, finite_difference, on_host
from tests.support import assert_same
from tests.support.ways import like_first, three_ways

V = np.float32([0.5, 1.2, -0.4, 0.9])
SCHEMES = pytest.mark.parametrize("scheme", ["central", "forward"])


def scalar(fun, **options):
    return on_host.python(fun, returns=float, **options)


@three_ways
@SCHEMES
@pytest.mark.parametrize("step", [None, 1e-5])
@pytest.mark.sampled(3)
def test_a_jacobian_takes_as_many_calls_as_its_scheme_says(way, scheme, step):
    calls = []
    rule = finite_difference(step, scheme=scheme)
    f = like_first(lambda x: calls.append(1) or np.sin(x), jacobian=rule)
    assert_same(way(jax.jacrev(f))(V), np.diag(np.cos(V)))
    assert len(calls) == {"central": 9, "forward": 5}[scheme]


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("steps", [0.5, (0.5, 0.25), ({"a": np.float32([1, 2]), "b": 0.5}, 0.25)])
def test_steps_are_absolute_and_a_prefix_of_the_arguments(steps, vectorized):
    """A forward difference of a square is too large by exactly its step."""

    def body(params, _, y):
        return (params["a"] ** 2).sum((-1, -2)) + params["b"] ** 2 + y**2

    rule = finite_difference(steps, scheme="forward")
    f = scalar(body, jacobian=rule, argnums=(0, 2), vectorized=vectorized)
    params, y = {"a": np.full((4, 3, 2), 100, np.float32), "b": V}, 2 * V
    found = placement.jit(jax.vmap(jax.grad(f, (0, 2))))(params, V, y)
    full = jax.tree.broadcast(steps, (params, y))
    assert_same(found, jax.tree.map(lambda x, step: 2 * x + step, (params, y), full))


@SCHEMES
@pytest.mark.parametrize("step", [None, 1e-4])
@pytest.mark.parametrize("first", [{}, {"jacobian": lambda x: np.cos(x.prod()) * x.prod() / x}])
@pytest.mark.sampled(3)
def test_hessians(scheme, step, first):
    f = scalar(lambda x: np.sin(x.prod()), hessian=finite_difference(step, scheme=scheme), **first)
    assert_same(jax.hessian(f)(V), jax.hessian(lambda x: jnp.sin(x.prod()))(V), 1e-3)


def test_a_forward_difference_notices_a_float32_result_in_a_wider_type():
    f = scalar(lambda x: float(np.float32(x).sum()), jacobian=finite_difference(scheme="forward"))
    assert_same(jax.grad(f)(V), np.ones_like(V), 1e-2)


def test_a_float32_result_that_the_small_step_does_not_move_is_noticed():
    f = scalar(lambda x: float(1000 + np.sin(np.float32(x))), jacobian="finite_difference")
    assert jax.grad(f)(1.0) == pytest.approx(np.cos(1), rel=0.02)


def test_a_constant_float32_result_needs_no_point_outside_the_domain():
    def body(p):
        return math.log(1 - p), float(np.float32(np.pi))

    f = on_host.python(body, returns=(float, float), jacobian="finite_difference")
    assert jax.jacrev(f)(0.999) == pytest.approx((-1000, 0), rel=1e-3)


def test_a_result_that_has_lost_digits_by_cancelling_is_not_taken_for_float32():
    f = scalar(lambda x: 1 - np.cos(x), hessian="finite_difference")
    assert jax.hessian(f)(0.0) == pytest.approx(1, rel=1e-6)


@SCHEMES
def test_the_same_infinity_on_both_sides_has_no_slope(scheme):
    mask = np.array([True, False, True, True])

    def both(logits):
        total = lambda x: jax.nn.logsumexp(logits(x))  # noqa: E731
        return jax.grad(total)(V), jax.hessian(logits)(V)

    f = like_first(
        lambda x: np.where(mask, x * x, -np.inf), hessian=finite_difference(scheme=scheme)
    )
    assert_same(both(f), both(lambda x: jnp.where(mask, x * x, -jnp.inf)), 1e-4)


def oscillator(k, method="LSODA", **tolerances):
    def rates(t, y):
        return y[1], k * (1 - y[0] ** 2) * y[1] - y[0]

    return solve_ivp(rates, (0, 10), [2.0, 0], method=method, **tolerances).y[0, -1]


NOISY = {
    "white noise": lambda x: np.sin(x) + 1e-4 * np.sin(1e9 * x),
    "small units": lambda x: 1e-20 * (np.sin(x) + 1e-4 * np.sin(1e9 * x)),
    "a jump": lambda x: np.sin(x) + 1e-3 * (x > 2 + 1e-8),
    "six digits": lambda x: float(f"{np.sin(x) + 1:.6g}"),
    "three digits": lambda x: float(f"{x * x:.3g}"),
}


@SCHEMES
@pytest.mark.parametrize("name", NOISY)
def test_noise_gives_one_warning(name, scheme):
    rule = finite_difference(scheme=scheme)
    f = placement.jit(jax.vmap(jax.grad(scalar(NOISY[name], jacobian=rule, name="model"))))
    with pytest.warns(UserWarning, match=r"`model`.*step=") as seen:
        f(np.float32([2, 2])), f(np.float32([2, 2]))
    assert len(seen) == 1


@pytest.mark.parametrize("x", [1.0, 1.1, 1.25, 1.4])
def test_a_rounded_line_warns_though_its_stairs_are_even(x):
    f = scalar(lambda x: float(f"{100 * x:.6g}"), jacobian="finite_difference")
    with pytest.warns(UserWarning, match="step="):
        jax.grad(f)(x)


def test_the_hessian_of_a_rounded_result_warns():
    rules = {"jacobian": finite_difference(0.01), "hessian": "finite_difference"}
    with pytest.warns(UserWarning, match="step="):
        jax.hessian(scalar(lambda x: round(math.sin(x), 6), **rules))(1.0)


def test_an_ode_solver_is_right_or_warns_and_is_right_with_a_step():
    tight = {"rtol": 1e-11, "atol": 1e-12}
    for k, method in (1.0, "LSODA"), (2.0, "LSODA"), (2.0, "RK45"):
        slope = (oscillator(k + 1e-4, **tight) - oscillator(k - 1e-4, **tight)) / 2e-4
        with warnings.catch_warnings(record=True, action="always") as seen:
            found = jax.grad(scalar(oscillator, jacobian="finite_difference"))(k, method=method)
        assert seen or found == pytest.approx(slope, rel=0.2)
        f = scalar(lambda k: oscillator(k, rtol=1e-6, atol=1e-9), jacobian=finite_difference(0.01))
        assert jax.grad(f)(k) == pytest.approx(slope, rel=0.02)


def test_noise_that_spoils_only_the_hessian_warns_only_there():
    f = scalar(lambda x: np.sin(x) + 1e-8 * np.sin(1e9 * x), hessian="finite_difference")
    assert jax.grad(f)(2.0) == pytest.approx(np.cos(2), rel=0.01)
    with pytest.warns(UserWarning, match="step="):
        jax.hessian(f)(2.0)


SMOOTH = {
    "Rosenbrock's minimum": (rosen, np.ones(4)),
    "a narrow minimum": (lambda x: 1e12 * (x**2).sum(), np.zeros(2)),
    "a flat minimum": (lambda x: 1e9 * (x**4).sum() + 1.25, np.zeros(2)),
    "a large offset": (lambda x: 1e9 + (x**2).sum(), np.zeros(2)),
    "cancellation": (lambda x: (np.cosh(x) - 1 - x**2 / 2).sum(), np.zeros(2)),
    "a steep root": (lambda x: np.sin(2000 * x).sum(), np.zeros(1)),
    "a fast wave": (lambda x: np.sin(5e3 * x).sum(), np.full(1, 3e-5)),
    "a logarithm": (lambda x: math.log(*x), np.full(1, 1e-3)),
    "float32": (lambda x: rosen(np.float32(x)), np.ones(4)),
    "a limit": (lambda x: np.tanh(x).sum(), np.full(1, 18.0)),
    "a constant": (lambda x: 9.81, np.ones(2)),
    "round numbers": (lambda x: 2.0**20 * x.sum(), np.ones(2)),
    "a kink": (lambda x: abs(x).sum(), np.zeros(2)),
    "a domain's edge": (lambda x: np.where(x < 0, np.nan, x).sum(), np.zeros(2)),
}


@SCHEMES
@pytest.mark.parametrize("name", SMOOTH)
def test_a_smooth_function_never_warns(name, scheme):
    fun, x = SMOOTH[name]
    f = scalar(fun, hessian=finite_difference(scheme=scheme))
    with warnings.catch_warnings(action="error"):
        for point in x, x + 0.1:
            assert jax.hessian(f)(point).shape == (len(x), len(x))


@pytest.mark.isolated
def test_the_points_of_all_elements_share_the_workers():
    barrier = threading.Barrier(8)

    def body(x):
        if (x != 0.5).any():
            barrier.wait(10)
        return (x**2).sum()

    xs = np.full((4, 3), 0.5, np.float32)
    f = scalar(body, jacobian="finite_difference", workers=8)
    assert_same(placement.jit(jax.vmap(jax.grad(f)))(xs), 2 * xs)


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (lambda: finite_difference(0), "above 0"),
        (lambda: finite_difference(np.array([1, np.nan])), "finite"),
        (lambda: finite_difference("forward"), "no real number"),
        (lambda: finite_difference({"a": None}), "no real number"),
        (lambda: finite_difference(scheme="backward"), '"central" or "forward"'),
        (lambda: finite_difference, r"`sum`.*finite_difference\(\)"),
        (lambda: finite_difference(np.ones(3)), "`sum`.*does not fit.*broadcast"),
        (lambda: finite_difference({"a": 1}), "(?s)`sum`.*does not fit.*prefix"),
        (lambda: finite_difference(1e-30), "`sum`.*lost in rounding.*larger"),
    ],
)
def test_bad_steps_are_explained(rule, text):
    with pytest.raises(PlacementError, match=text):
        jax.grad(scalar(np.sum, jacobian=rule()))(V)


def test_a_step_that_is_lost_in_rounding_is_the_failure_of_its_element():
    options = {"returns": float, "jacobian": placement.finite_difference(0.01)}
    xs = jnp.array([1, 1e20])
    with pytest.raises(PlacementError, match="lost in rounding") as caught:
        jax.vmap(jax.grad(on_host.python(lambda x: x, **options)))(xs)
    assert "element 1" in caught.value.__notes__[0]
    f = on_host.python(lambda x: x, catch=PlacementError, **options)
    slopes, ok = jax.vmap(jax.grad(f, has_aux=True))(xs)
    assert (slopes.tolist(), ok.tolist()) == ([1, 0], [True, False])


@SCHEMES
@pytest.mark.parametrize("step", [None, 1e-4])
def test_an_infinite_input_has_a_slope_of_zero(scheme, step):
    f = scalar(np.logaddexp.reduce, jacobian=finite_difference(step, scheme=scheme))
    logits = np.float32([0.5, 1, -np.inf])
    assert_same(jax.grad(f)(logits), jax.grad(jax.nn.logsumexp)(logits), 1e-4)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_failure_at_a_point_that_only_the_check_for_noise_needs_is_dropped(workers):
    refused = []

    def capped(p):
        if p > 1:
            refused.append(p)
            raise ValueError("p is a probability")
        return min(float(p), 0.5)

    f = scalar(capped, jacobian=finite_difference(), workers=workers)
    assert jax.vmap(jax.grad(f))(np.float32([0.99, 0.25])).tolist() == [0, 1]
    assert refused
    with pytest.raises(ValueError, match="probability"):
        jax.grad(f)(1.0)
