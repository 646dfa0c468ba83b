"""`catch=`, and the element that an exception names without it."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import HostTimeout, PlacementError, on_host
from tests.support import assert_same
from tests.support.ways import every_way, like_first, raising_ways, spin, three_ways

X = np.float32([1, -2, 3, -4])
OK = X > 0
FD = "finite_difference"


def cube(x):
    return x**3


def checked(x, result=None):
    if (x < 0).any():
        raise ArithmeticError("diverged")
    return cube(x) if result is None else result


def expected(x):
    return jnp.where(x > 0, cube(x), 0), x > 0


@every_way
@pytest.mark.parametrize("options", [{}, {"workers": 2}, {"background": True}], ids=str)
@pytest.mark.sampled(3)
def test_a_failed_element_is_zeros_and_the_others_are_as_ever(way, options):
    f = like_first(checked, catch=ArithmeticError, **options)
    assert_same(way(jax.vmap(f))(X), expected(X))
    assert_same(way(lambda x: lax.map(f, x))(X), expected(X))
    assert_same(way(f)(X[1]), expected(X[1]))


def test_ok_comes_beside_any_structure():
    def body(x, key):
        return {"y": checked(x), "key": key, "info": object()}, 7

    def returns(x, key):
        return {"y": x, "key": key, "info": None}, int

    f, key = (
        on_host.python(body, returns=returns, catch=(KeyError, ArithmeticError)),
        jax.random.key(3),
    )
    (found, count), ok = placement.jit(jax.vmap(f, (0, None)))(X, key)
    assert_same((found["y"], ok), expected(X))
    assert count.tolist() == [7, 0, 7, 0] and found["info"] is None
    assert jax.random.key_data(found["key"])[:, 1].tolist() == [3, 0, 3, 0]


# The body itself never fails here.
RULES = {
    "jvp": {"jvp": lambda xs, ts: (checked(*xs), 3 * xs[0] ** 2 * ts[0])},
    "vjp": {"vjp": lambda x: (checked(x), lambda g: (3 * x**2 * g,))},
    "jacobian": {"jacobian": lambda x: checked(x, 3 * x**2)},
}


def with_log(f):
    """A failed element's logarithm has an infinite derivative, which must not get through."""

    def g(x):
        y, ok = f(x)
        return jnp.log(y), ok

    return g


def of_sum(f):
    def total(xs):
        ys, ok = f(xs)
        return ys.sum(), ok

    return total


def linearized(f):
    def g(x):
        _, linear, ok = jax.linearize(jax.vmap(f), x, has_aux=True)
        return linear(x), ok

    return g


REVERSE = {
    "vmap of grad": lambda f: jax.vmap(jax.grad(with_log(f), has_aux=True)),
    "grad of vmap": lambda f: jax.grad(of_sum(jax.vmap(with_log(f))), has_aux=True),
    "grad of scan": lambda f: jax.grad(of_sum(lambda x: lax.map(with_log(f), x)), has_aux=True),
    "grad of remat": lambda f: jax.grad(of_sum(jax.vmap(jax.checkpoint(f))), has_aux=True),
    "grad of jit": lambda f: jax.grad(of_sum(placement.jit(jax.vmap(f))), has_aux=True),
    "jacrev": lambda f: jax.jacrev(jax.vmap(f), has_aux=True),
}
FORWARD = {
    "jvp": lambda f: lambda x: jax.jvp(jax.vmap(f), (x,), (x,), has_aux=True),
    "jacfwd": lambda f: jax.jacfwd(jax.vmap(f), has_aux=True),
    "linearize": linearized,
}
CASES = [(name, rule) for name in REVERSE for rule in ("vjp", "jacobian")]
CASES += [(name, rule) for name in FORWARD for rule in ("jvp", "jacobian")]


@three_ways
@pytest.mark.parametrize(("name", "rule"), CASES)
@pytest.mark.sampled(5)
def test_a_rule_that_fails_makes_ok_false_and_the_derivative_zero(way, name, rule):
    transform = (REVERSE | FORWARD)[name]
    f = like_first(cube, catch=ArithmeticError, **RULES[rule])
    assert_same(way(transform(f))(X), transform(expected)(X))


@pytest.mark.parametrize("jit", [jax.jit, placement.jit])
def test_a_jitted_jvp_runs_its_rule_once_on_the_real_tangent(jit):
    seen = []

    def jvp(xs, ts):
        seen.append(float(ts[0]))
        return cube(*xs), checked(*ts)

    f = jax.vmap(like_first(cube, jvp=jvp, catch=ArithmeticError))
    y, tangent, ok = placement.jit(jit(lambda t: jax.jvp(f, (abs(X),), (t,), has_aux=True)))(X)
    assert_same((y, tangent, ok), (expected(X)[0], *expected(X)))
    assert seen == X.tolist()


@three_ways
@pytest.mark.parametrize("first", ["jacobian", "vjp", "jvp"])
@pytest.mark.sampled(1)
def test_a_hessian_that_fails(way, first):
    def second(f):
        inner = jax.jacfwd if first == "jvp" else jax.jacrev
        return jax.vmap(jax.jacfwd(inner(f, has_aux=True), has_aux=True))

    rules = {
        "jacobian": lambda x: 3 * x**2,
        "vjp": lambda x: (cube(x), lambda g: (3 * x**2 * g,)),
        "jvp": lambda xs, ts: (cube(*xs), 3 * xs[0] ** 2 * ts[0]),
    }
    options = {first: rules[first], "hessian": lambda x: checked(x, 6 * x)}
    f = like_first(cube, catch=ArithmeticError, **options)
    assert_same(way(second(f))(X), second(expected)(X))


@pytest.mark.parametrize("workers", [1, 3])
def test_one_point_of_a_difference_fails_its_element_and_counts_once(workers):
    f = like_first(checked, jacobian=FD, catch=ArithmeticError, workers=workers)
    with placement.profile() as seen:
        found = placement.jit(jax.vmap(jax.value_and_grad(f, has_aux=True)))(np.float32([0, 2]))
    assert_same(found, ((np.float32([0, 8]), np.array([False, True])), np.float32([0, 12])))
    assert seen.segments[0].failures == 1


@raising_ways
def test_a_pullback_that_fails_is_raised_and_that_of_a_failure_never_runs(way):
    def vjp(x):
        return checked(x + 3, x), lambda g: (checked(x, g),)

    f = way(jax.vmap(jax.grad(like_first(np.copy, vjp=vjp, catch=ArithmeticError), has_aux=True)))
    assert_same(f(X[2:]), (np.float32([1, 0]), OK[2:]))
    with pytest.raises(ArithmeticError) as caught:
        f(X)
    assert "element 1 " in " ".join(caught.value.__notes__)


@pytest.mark.parametrize("rule", ["vjp", "differences"])
def test_a_vectorized_body_fails_as_a_whole(rule):
    options = RULES.get(rule, {"jacobian": FD})
    f = like_first(checked, catch=ArithmeticError, vectorized=True, **options)
    g = placement.jit(jax.vmap(jax.value_and_grad(f, has_aux=True)))
    assert_same(g(X), ((0 * X, np.zeros(4, bool)), 0 * X))
    assert_same(g(abs(X)), (expected(abs(X)), 3 * X**2))


def test_inside_when_a_skipped_element_is_not_ok():
    f = like_first(checked, catch=ArithmeticError, **RULES["vjp"])
    g = jax.vmap(jax.grad(lambda x: placement.when(x < 2, f)(x), has_aux=True))
    assert_same(placement.jit(g)(X), (np.float32([3, 0, 0, 0]), X == 1))


@pytest.mark.isolated
def test_a_timeout_can_be_caught():
    f = like_first(lambda x: spin() if x == -2 else cube(x), timeout=0.5, catch=HostTimeout)
    assert_same(placement.jit(jax.vmap(f))(X[:3]), expected(X[:3]))


@pytest.mark.parametrize(
    ("body", "catch", "error"),
    [
        (checked, KeyError, ArithmeticError),
        (lambda x: np.ones(2), ValueError, PlacementError),
        (lambda x: (_ for _ in ()).throw(KeyboardInterrupt), BaseException, KeyboardInterrupt),
    ],
    ids=["another type", "a wrong shape", "Ctrl-C"],
)
def test_what_is_not_caught(body, catch, error):
    with pytest.raises(error):
        jax.vmap(like_first(body, catch=catch))(X)


def test_each_type_is_logged_once_and_profiles_count_all(caplog):
    def solve(x):
        return {}[0] if x == 3 else checked(x)

    f = placement.jit(jax.vmap(like_first(solve, catch=(KeyError, ArithmeticError))))
    with caplog.at_level(logging.WARNING, "placement"), placement.profile() as seen:
        f(X), f(X)
    assert [record.exc_info[0] for record in caplog.records] == [ArithmeticError, KeyError]
    assert "`solve`" in caplog.text and 'raise ArithmeticError("diverged")' in caplog.text
    assert (seen.segments[0].calls, seen.segments[0].failures) == (2, 6)
    assert "failures" in str(seen)


@raising_ways
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("case", ["value", "nested", "differences"])
@pytest.mark.sampled(3)
def test_without_catch_the_note_names_the_element(way, workers, case):
    f, xs, place = like_first(checked, jacobian=FD, workers=workers), np.float32([1, 2, -3, 4]), "2"
    if case == "nested":
        f, xs, place = jax.vmap(f), xs.reshape(2, 2), "(1, 0)"
    with pytest.raises(ArithmeticError) as caught:
        way(jax.vmap(jax.grad(f) if case == "differences" else f))(xs)
    assert f"element {place} of the batch" in " ".join(caught.value.__notes__)


@pytest.mark.parametrize("catch", [ValueError(), [ValueError], (ValueError, int), "ValueError"])
def test_catch_takes_only_exception_classes(catch):
    with pytest.raises(PlacementError, match=r"`cube`.*`catch=.*exception class"):
        like_first(cube, catch=catch)


@pytest.mark.isolated(devices=2)
@pytest.mark.parametrize("per_shard", [False, True])
@pytest.mark.sampled(1)
def test_on_a_mesh(per_shard):
    f = REVERSE["vmap of grad"](like_first(cube, catch=ArithmeticError, **RULES["vjp"]))
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        if per_shard:
            f = jax.shard_map(f, in_specs=jax.P("i"), out_specs=jax.P("i"))
        found = placement.jit(f)(jax.device_put(X, jax.P("i")))
    assert_same(found, (np.float32(3 / X * OK), OK))
