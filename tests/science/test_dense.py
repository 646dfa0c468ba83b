"""`jacobian=`, `hessian=` and finite differences."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.test_util import check_grads
from scipy.optimize import rosen, rosen_der, rosen_hess

import placement
from placement import PlacementError, on_host
from tests.support import assert_same
from tests.support.derivatives import FORWARD, REVERSE, X, Y, host_wave, wave
from tests.support.ways import every_way, like_first, settled, three_ways

FD = "finite_difference"
V = np.float32([0.5, 1.2, -0.4, 0.9])


def in_jax(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def rosen_vjp(x):
    return rosen(x), lambda g: (g * rosen_der(x),)


def rosen_jvp(primals, tangents):
    return rosen(*primals), rosen_der(*primals) @ tangents[0]


RULES = {
    "both given": {"jacobian": rosen_der, "hessian": rosen_hess},
    "differences of the jacobian": {"jacobian": rosen_der, "hessian": FD},
    "differences of the body": {"jacobian": FD, "hessian": FD},
    "differences of the vjp": {"vjp": rosen_vjp, "hessian": FD},
    "differences of the jvp": {"jvp": rosen_jvp, "hessian": FD},
    "all": {"jvp": rosen_jvp, "vjp": rosen_vjp, "jacobian": rosen_der, "hessian": rosen_hess},
}


@three_ways
@pytest.mark.parametrize("rules", RULES)
@pytest.mark.sampled(1)
def test_every_mix_of_modes_agrees_with_jax(way, rules):
    def derivatives(f):
        modes = jax.jacfwd, jax.jacrev
        return lambda x: [a(f)(x) for a in modes] + [a(b(f))(x) for a in modes for b in modes]

    f = on_host.python(rosen, returns=float, **RULES[rules])
    expected = jax.jit(derivatives(in_jax))(V)
    np.testing.assert_allclose(np.vstack(way(derivatives(f))(V)), np.vstack(expected), 1e-5, 1e-3)


def nested(xp, params, n, scale, *, shift):
    a, b = params["a"], params["b"]
    return {"m": xp.sin(a)[..., :, None] * (b * scale)[..., None, None] + shift, "n": n}, b**3


def by_jax(transform):
    def inexact(*args, **kwargs):
        first, second = nested(jnp, *args, **kwargs)
        return {"m": first["m"], "n": None}, second

    return jax.jit(transform(inexact, (0, 2)))


@pytest.mark.parametrize("way", [lambda f: f, placement.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("rules", ["given", "differences"])
@pytest.mark.sampled(1)
def test_pytrees_pass_check_grads_to_second_order(way, rules):
    given = {"jacobian": by_jax(jax.jacobian), "hessian": by_jax(jax.hessian)}
    f = on_host.python(
        functools.partial(nested, np),
        returns=lambda *args, **kw: jax.eval_shape(functools.partial(nested, jnp), *args, **kw),
        argnums=(0, 2),
        **(given if rules == "given" else {"jacobian": FD, "hessian": FD}),
    )

    def inexact(params, scale):
        first, second = f(params, jnp.int32(2), scale, shift=jnp.float32(1))
        return first["m"], second

    check_grads(way(inexact), ({"a": X, "b": np.float32(0.7)}, np.float32(1.3)), 2, eps=1e-2)


@pytest.mark.parametrize("case", [*REVERSE, *FORWARD])
@pytest.mark.sampled(2)
def test_differences_agree_with_jax_however_they_are_called(case):
    transform, other = (REVERSE[case], "jvp") if case in REVERSE else (FORWARD[case], "vjp")
    expected, dense = jax.jit(transform(wave))(X, Y), {"jacobian": FD, "argnums": (0, 1)}
    assert_same(jax.jit(transform(host_wave(rules=[], **dense)))(X, Y), expected)
    shared = host_wave(rules=[other], vectorized="expand_dims", **dense)
    assert_same(placement.jit(transform(shared), rehearse="tpu")(X, Y), expected)


@pytest.mark.parametrize("vectorized", [False, True, "expand_dims"])
@pytest.mark.parametrize("rules", [[], ["vjp"], ["jvp"]], ids=str)
@pytest.mark.sampled(1)
def test_a_hessian_through_a_batch_with_a_shared_argument(vectorized, rules):
    def hessian(f):
        return jax.hessian(lambda x, y: (jax.vmap(f, (0, None))(x, y) ** 2).sum(), (0, 1))

    f = host_wave(rules=rules, hessian=FD, argnums=(0, 1), vectorized=vectorized, workers=2)
    xs = np.stack([X, Y])
    assert_same(placement.jit(hessian(f))(xs, Y), jax.jit(hessian(wave))(xs, Y), 1e-4)


@every_way
@pytest.mark.parametrize("transform", [jax.value_and_grad, jax.jacfwd, jax.hessian])
def test_a_derivative_takes_one_crossing(way, transform):
    f = on_host.python(rosen, returns=float, jacobian=rosen_der, hessian=rosen_hess)
    with placement.profile() as seen:
        settled(way(transform(f)), V)
    assert sum(segment.calls for segment in seen.segments) == 1


@three_ways
def test_jvp_and_vjp_win_in_their_own_mode(way):
    calls = collections.Counter()
    for rule, own, other in ("jvp", jax.jacfwd, jax.jacrev), ("vjp", jax.jacrev, jax.jacfwd):
        f = host_wave(calls, [rule], jacobian=FD)
        calls.clear()
        settled(way(own(jax.checkpoint(f))), X, Y)
        assert calls[rule] and calls["value"] <= 1
        calls.clear()
        settled(way(other(f)), X, Y)
        assert not calls[rule] and 7 <= calls["value"] <= 8


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-9), (np.float32, 1e-4)])
def test_the_step_suits_the_precision_that_the_body_returns(dtype, error):
    seen = set()

    def body(x):
        seen.add(x.dtype.name)
        return np.exp(x.astype(dtype))

    with jax.enable_x64(True):
        x = np.linspace(-2, 2, 9)
        slopes = np.diag(jax.jacrev(like_first(body, jacobian=FD))(x))
    np.testing.assert_allclose(slopes, np.exp(x), error)
    jax.jacrev(like_first(body, jacobian=FD))(X)
    assert seen == {"float64"}


def test_a_body_may_change_its_argument_and_reuse_its_result():
    buffer = np.empty(3)

    def body(x):
        x **= 3
        buffer[:] = x
        return buffer

    f = like_first(body, hessian=FD)
    assert_same(jax.hessian(f)(X), jax.hessian(lambda x: x**3)(X), 1e-4)


@pytest.mark.parametrize(
    "rules", [{}, {"vjp": lambda x: (np.exp(1j * x), lambda g: ((1j * g * np.exp(1j * x)).real,))}]
)
def test_a_complex_result(rules):
    f = on_host.python(lambda x: np.exp(1j * x), returns=X + 0j, hessian=FD, **rules)

    def both(f):
        return jax.jacfwd(f)(X), jax.hessian(lambda x: (f(x) * (1 + 2j)).real.sum())(X)

    assert_same(both(f), both(lambda x: jnp.exp(1j * x)), 1e-4)


@three_ways
@pytest.mark.parametrize(
    ("use", "options", "text"),
    [
        (lambda f: jax.jacrev(f, 1), {"jacobian": FD}, "`argnums=0` does not cover"),
        (lambda f: jax.jacfwd(f, 1), {"jacobian": FD}, "`argnums=0` does not cover"),
        (lambda f: jax.jacfwd(jax.jacrev(f), 1), {"hessian": FD}, "`argnums=0` does not cover"),
        (jax.jacrev, {"jacobian": FD, "argnums": 2}, "argnums=2.*2 positional"),
        (jax.jacrev, {}, "`jacobian=`.*finite_difference"),
        (jax.hessian, {"jacobian": FD}, "twice.*`hessian=`"),
        (lambda f: jax.jacfwd(jax.hessian(f)), {"hessian": FD}, "three times"),
        (lambda f: jax.jacrev(lambda x, y: f(x + 1j, y).real), {"jacobian": FD}, "complex"),
    ],
)
def test_a_derivative_that_the_rules_lack_is_refused(way, use, options, text):
    with pytest.raises(PlacementError, match=f"`ripple`.*.py:.*{text}"):
        way(use(host_wave(rules=[], name="ripple", **options)))(X, Y)


@pytest.mark.parametrize("batched", [False, True])
def test_differences_notice_a_float32_result_in_a_wider_type(batched):
    body = lambda x: np.asarray(jnp.sin(x).sum(-1), float)  # noqa: E731
    f = on_host.python(body, returns=float, jacobian=FD, hessian=FD, vectorized=batched)
    xs = np.stack([X, Y])
    assert_same(jax.vmap(jax.grad(f))(xs), np.cos(xs), 1e-4)
    assert_same(jnp.diag(jax.hessian(f)(X)), -np.sin(X), 2e-3)


@pytest.mark.parametrize(("x", "slope"), [(1e-3, 1), (-1e-3, 0)])
def test_a_piecewise_linear_function_in_float64_keeps_the_small_step(x, slope):
    assert jax.grad(like_first(lambda x: np.maximum(x, 0), jacobian=FD))(x) == slope


def test_a_huge_jacobian_is_refused_while_tracing():
    f, x = like_first(np.sin, jacobian=FD), jax.ShapeDtypeStruct((10_000,), jnp.float32)
    with pytest.raises(PlacementError, match=r"100,000,000 values.*33,554,432.*`vjp=`"):
        jax.eval_shape(jax.grad(lambda x: f(x).sum()), x)


def test_a_huge_hessian_is_refused_though_its_jacobian_is_small():
    f = on_host.python(np.sum, returns=float, jacobian=FD, hessian=FD)
    x = jax.ShapeDtypeStruct((10_000,), jnp.float32)
    assert jax.eval_shape(jax.grad(f), x).shape == x.shape
    with pytest.raises(PlacementError, match=r"100,0\d\d,00\d values.*33,554,432.*`vjp=`"):
        jax.eval_shape(lambda x: jax.jvp(jax.grad(f), (x,), (x,)), x)


@pytest.mark.parametrize(
    ("jacobian", "text"),
    [(np.cos, r"\(3,\).*jacobian of result by args\[0\].*\(3, 3\)"), (lambda x: None, "None")],
)
def test_a_rule_that_returns_the_wrong_thing_is_explained(jacobian, text):
    with pytest.raises(PlacementError, match=text):
        placement.jit(jax.jacrev(like_first(np.sin, jacobian=jacobian)))(X)


class Tensor:
    """Like PyTorch's, it has a dtype that is not NumPy's."""

    dtype = "single"

    def __init__(self, value):
        self.value = np.float32(value)

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value, dtype)


def test_each_result_gets_the_step_that_suits_its_own_precision():
    f = on_host.python(
        lambda x: (np.sin(50 * x), Tensor(np.sin(x) + 10)),
        returns=(float, float),
        jacobian="finite_difference",
        hessian="finite_difference",
        argnums=np.int64(0),
    )
    np.testing.assert_allclose(jax.jacfwd(f)(0.5), [50 * np.cos(25), np.cos(0.5)], rtol=1e-3)
    np.testing.assert_allclose(jax.hessian(f)(0.5), [-2500 * np.sin(25), -np.sin(0.5)], rtol=1e-2)


@pytest.mark.parametrize(
    ("jacobian", "advice"),
    [(np.ones((3, 2)), "axes of the result come before"), (scipy.sparse.eye(3), r"\.toarray")],
)
def test_a_jacobian_of_the_wrong_form_says_what_to_return(jacobian, advice):
    with pytest.raises(PlacementError, match=advice):
        jax.jacfwd(like_first(np.copy, jacobian=lambda x: jacobian))(X)


def test_a_pullback_may_change_the_cotangent_of_a_complex_output():
    def vjp(x):
        def pullback(g):
            g *= 1j * np.exp(1j * x)
            return (g.real,)

        return np.exp(1j * x), pullback

    f = on_host.python(lambda x: np.exp(1j * x), returns=complex, vjp=vjp, hessian=FD)
    np.testing.assert_allclose(jax.hessian(lambda x: f(x).imag)(0.5), -np.sin(0.5), rtol=1e-4)


def test_a_tangent_may_be_a_python_number():
    f = on_host.python(np.sin, returns=float, jacobian=np.cos, hessian=FD)
    np.testing.assert_allclose(jax.jvp(f, [0.5], [1.0])[1], np.cos(0.5), rtol=1e-5)
    np.testing.assert_allclose(jax.jvp(jax.grad(f), [0.5], [1.0])[1], -np.sin(0.5), rtol=1e-4)
