"""`placement.when`, against `jnp.where` around the same function in JAX."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import PlacementError, on_host, when
from tests.support import assert_same
from tests.support.ways import both_jits, every_way, like_first, logger, settled, three_ways

X = np.float32([0.5, -1, 2, -3, 4])
CHOSEN = X[X > 0].tolist()


def root(seen, rule, **options):
    """The square root as a Python body that raises below 0, and records its arguments."""

    def value(x):
        seen.extend(np.ravel(x).tolist())
        assert (x > 0).all()
        return np.sqrt(x)

    rules = {
        "vjp": {"vjp": lambda x: (value(x), lambda g: (g / (2 * value(x)),))},
        "jvp": {"jvp": lambda xs, ts: (value(*xs), ts[0] / (2 * value(*xs)))},
        "differences": {"jacobian": "finite_difference"},
        "none": {},
    }
    return like_first(value, **rules[rule], **options)


def if_positive(f):
    return lambda x: when(x > 0, f)(x)


def reference(f):
    return lambda x: jnp.where(x > 0, f(jnp.where(x > 0, x, 1)), 0)


@every_way
@pytest.mark.parametrize("vectorized", [False, True, "expand_dims"])
@pytest.mark.sampled(3)
def test_only_the_chosen_elements_call_the_body(way, vectorized):
    seen = []
    f = if_positive(root(seen, "none", vectorized=vectorized))
    assert_same(way(jax.vmap(f))(X), reference(jnp.sqrt)(X))
    assert seen == CHOSEN
    assert_same(way(jax.vmap(f))(-abs(X)), np.zeros_like(X))
    assert_same([way(f)(x) for x in X[1:3]], [np.float32(0), np.sqrt(X[2])])
    assert seen == [*CHOSEN, 2]


DERIVATIVES = {
    "vmap of grad": lambda f: jax.vmap(jax.grad(f)),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()),
    "jacrev": lambda f: jax.jacrev(jax.vmap(f)),
    "jacfwd": lambda f: jax.jacfwd(jax.vmap(f)),
    "jvp": lambda f: lambda x: jax.jvp(jax.vmap(f), (x,), (x,)),
    "grad of scan": lambda f: jax.grad(lambda x: lax.map(f, x).sum()),
    "grad of remat": lambda f: jax.grad(lambda x: jax.vmap(jax.checkpoint(f))(x).sum()),
}


@three_ways
@pytest.mark.parametrize("case", DERIVATIVES)
@pytest.mark.parametrize(("rule", "vectorized"), [("own", False), ("own", True), ("dense", False)])
@pytest.mark.sampled(3)
def test_derivatives_are_zero_where_it_is_skipped(way, case, rule, vectorized):
    """The logarithms have infinite derivatives at the zeros, and are NaN at the arguments."""
    own = "jvp" if case in ("jacfwd", "jvp") else "vjp"
    body = root([], own if rule == "own" else "differences", vectorized=vectorized)
    found = way(DERIVATIVES[case](if_positive(lambda x: jnp.log(body(x)) * jnp.log(x))))(X)
    expected = DERIVATIVES[case](reference(lambda x: jnp.log(jnp.sqrt(x)) * jnp.log(x)))(X)
    assert_same(found, expected)


def with_custom_jvp(f):
    g = jax.custom_jvp(lambda x: jnp.sqrt(x))
    g.defjvp(lambda xs, ts: (f(*xs), ts[0] / (2 * f(*xs))))
    return g


def with_custom_vjp(f):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (f(x), x), lambda x, cotangent: (cotangent / (2 * f(x)),))
    return g


def in_linear_solve(f):
    def solve(x):
        return lax.custom_linear_solve(
            lambda v: x * v, x, lambda _, b: b / f(x) ** 2, symmetric=True
        )

    return solve


def with_ref(f):
    def g(x):
        cell = jax.new_ref(x)
        cell[...] = f(cell[...])
        return cell[...]

    return g


def in_root(f):
    return lambda x: lax.custom_root(
        lambda y: y * y - x, x, lambda *_: f(x), lambda g, y: y / g(jnp.ones_like(y))
    )


CONSTRUCTS = {
    "jit": jax.jit,
    "placement.jit": placement.jit,
    "region": lambda f: on_host(lambda x: jnp.sin(f(x))),
    "remat": jax.checkpoint,
    "scan": lambda f: lambda x: lax.scan(lambda c, i: (f(c) + i, c), x, jnp.arange(3.0))[1].sum(),
    "cond": lambda f: lambda x: lax.cond(x < 1, f, lambda x: 2 * f(x), x),
    "platform": lambda f: lambda x: lax.platform_dependent(x, tpu=jnp.sqrt, default=f),
    "vmap": lambda f: lambda x: jax.vmap(f)(x * jnp.arange(1, 3)).sum(),
    "grad": lambda f: lambda x: jax.grad(f)(lax.stop_gradient(x)) * x,
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "custom_linear_solve": in_linear_solve,
    "custom_root": in_root,
    "ref": with_ref,
    "when": lambda f: lambda x: when(x < 3, f)(x),
    "closure": lambda f: lambda x: when(x < 3, lambda: jnp.log(x) * f(x))(),
    "library": lambda f: lambda x: jax.nn.relu(f(x)) + jnp.logaddexp(x, 1),
}


@three_ways
@pytest.mark.parametrize("name", CONSTRUCTS)
@pytest.mark.sampled(3)
def test_a_body_is_reached_inside_any_construct(way, name):
    def both(f):
        return lambda x: (jax.vmap(f)(x), *(DERIVATIVES[d](f)(x) for d in list(DERIVATIVES)[:2]))

    found = way(both(if_positive(CONSTRUCTS[name](root([], "vjp")))))(X)
    assert_same(found, jax.jit(both(reference(CONSTRUCTS[name](jnp.sqrt))))(X))


@pytest.mark.isolated(timeout=60)
@pytest.mark.parametrize("nested", [False, True])
def test_a_loop_that_zeros_would_never_end_does_not_start(nested):
    double = like_first(lambda x: 2 * x)

    def grow(x):
        return lax.while_loop(lambda y: y < 10, double, x)

    def grow_two(x):
        return jax.vmap(grow)(jnp.stack([x, 2 * x]))[1]

    f = if_positive(grow_two if nested else grow)
    assert_same(placement.jit(jax.vmap(f))(X), np.float32([16, 0, 16, 0, 16]))


@every_way
@pytest.mark.parametrize("options", [{}, {"background": True}, {"exact": False}], ids=str)
@pytest.mark.sampled(3)
def test_effects_run_once_for_each_chosen_element(way, options):
    seen, log = logger(**options)

    def step(x, _):
        jax.vmap(if_positive(log))(x)
        return -x, None

    settled(way(jax.grad(lambda x: lax.scan(step, x, length=2)[0].sum())), X)
    placement.wait()
    assert seen == [*CHOSEN, 1, 3]


@both_jits
def test_effects_keep_their_order_in_loops_and_in_a_backward_pass(way):
    seen, log = logger()

    @jax.custom_vjp
    def spy(x):
        return x

    spy.defvjp(lambda x: (x, x), lambda x, g: log(-x) or (g,))

    def f(x, steps):
        lax.fori_loop(0, steps, lambda i, _: log(i), None)
        return spy(x)

    settled(way(jax.vmap(lambda x, n: when(x > 1, f)(x, n), (0, None))), X, 2)
    settled(way(jax.vmap(jax.grad(if_positive(spy)))), X)
    assert seen == [0, 0, 1, 1, -0.5, -2, -4]


@pytest.mark.parametrize("vectorized", [False, True, "expand_dims"])
@pytest.mark.parametrize("axes", ["rows", "columns", "both"])
@pytest.mark.sampled(2)
def test_nested_batches_with_shared_arguments(vectorized, axes):
    a, b, w, sizes = X[:3], X[1:], np.float32(3), []

    def vjp(a, b, w):
        sizes.append(np.broadcast(a, b, w).size)
        return a * b * w, lambda g: (g * b * w, g * a * w, g * a * b)

    def loss(product, select):
        def one(a, b, w):
            condition = {"rows": a > 0, "columns": b > 0, "both": a * b > 0}[axes]
            return select(condition, product)(a, b, w)

        table = jax.vmap(jax.vmap(one, (None, 0, None)), (0, None, None))
        return jax.value_and_grad(lambda *args: jnp.sin(table(*args)).sum(), (0, 1, 2))

    body = like_first(lambda *args: vjp(*args)[0], vjp=vjp, vectorized=vectorized)
    expected = loss(lambda a, b, w: a * b * w, lambda c, f: lambda *args: c * f(*args))(a, b, w)
    assert_same(placement.jit(loss(body, when))(a, b, w), expected)
    assert sum(sizes) == {"rows": 8, "columns": 6, "both": 6}[axes]


@pytest.mark.parametrize("vectorized", [False, "expand_dims"])
def test_an_argument_that_the_batch_shares_crosses_once(vectorized):
    w = jnp.ones(1000)
    total = on_host.python(lambda w: w.sum(-1), returns=float, vectorized=vectorized)
    f = placement.jit(jax.vmap(lambda w, x: when(x > 0, jax.jit(total))(w), (None, 0)))
    with placement.profile() as seen:
        assert_same(f(w, X), np.float32(1000) * (X > 0))
    assert seen.segments[0].bytes_in < 2 * w.nbytes


@three_ways
def test_any_result_is_zeroed_and_other_leaves_pass(way):
    Pair = collections.namedtuple("Pair", "count key")

    def f(x, label, *, key):
        assert label == "text"
        return {"pair": Pair(3, key), "flag": x < 0, "none": None}

    key = jax.random.key(1)
    found = way(lambda x: when(x > 0, f)(x, "text", key=key))(X[1])
    zero_key = jax.random.wrap_key_data(jnp.zeros(2, jnp.uint32))
    assert_same(found, {"pair": Pair(0, zero_key), "flag": np.False_, "none": None})


def test_numpy_values_are_not_narrowed_on_their_way_to_a_mark():
    excess = on_host(lambda x: (x - 1) * 1e12, x64=True)
    assert when(True, excess)(np.array(1 + 1e-12)) == excess(np.array(1 + 1e-12)) > 0
    with pytest.raises(PlacementError, match="do not fit 32 bits"):
        when(True, like_first(np.sign))(np.array(2**40))
    assert when(np.int64(2**32), jnp.ones)(()) == when(1e-60, jnp.ones)(()) == 1


def test_a_failed_element_is_named_by_its_place_in_the_whole_batch():
    f = like_first(lambda x: 1 / int(x - 4))
    with pytest.raises(ZeroDivisionError) as caught:
        placement.jit(jax.vmap(if_positive(f)))(X)
    assert "element 4 " in " ".join(caught.value.__notes__)


@pytest.mark.parametrize(
    "construct",
    [
        lambda log, x: lax.cond(x > 0, log, lambda _: None, x),
        lambda log, x: lax.while_loop(lambda y: y < 3, lambda y: log(y) or y + 1, x),
    ],
    ids=["cond", "while_loop"],
)
def test_the_refusals_of_effects_point_to_it(construct):
    with pytest.raises(PlacementError, match=r"exactly once.*`placement\.when`"):
        placement.jit(jax.vmap(functools.partial(construct, logger()[1])))(X)


@pytest.mark.parametrize(
    ("use", "text"),
    [
        (lambda: when(X > 0, jnp.sin), r"`sin`.*shape \(5,\).*inside `jax.vmap`"),
        (lambda: when(lambda x: x > 0, jnp.sin), "`sin`.*boolean scalar"),
        (lambda: when(jnp.sin, True), "needs a function"),
        (lambda: when(False, jax.new_ref(0.0).__setitem__)(..., 1.0), "`Ref`"),
    ],
)
def test_bad_input_is_explained(use, text):
    with pytest.raises(PlacementError, match=f"`placement.when`.*{text}"):
        use()


@pytest.mark.isolated(devices=2)
@pytest.mark.parametrize("where", ["sharded", "explicit", "inside shard_map", "around shard_map"])
@pytest.mark.sampled(1)
def test_on_a_mesh(where):
    kind = jax.sharding.AxisType.Explicit if where == "explicit" else jax.sharding.AxisType.Auto
    mesh = jax.make_mesh((2,), ("i",), axis_types=(kind,))
    seen, log = logger()
    per_shard = functools.partial(
        jax.shard_map, in_specs=(jax.P(), jax.P("i")), out_specs=jax.P("i")
    )

    def loss(body, log, select):
        def one(w, x):
            return select(x > 0, lambda x: log(x) or body(w * x))(x)

        def around(w, xs):
            every = per_shard(jax.vmap(lambda w, x: log(x) or body(w * x), (None, 0)))
            return select(w > 0, every)(w, abs(xs)) + select(w < 0, every)(w, -abs(xs))

        batch = jax.vmap(one, (None, 0))
        batch = {"inside shard_map": per_shard(batch), "around shard_map": around}.get(where, batch)
        return jax.value_and_grad(lambda w, xs: batch(w, xs).sum())

    def select(condition, f):
        return lambda *args: jnp.where(condition, f(*map(abs, args)), 0)

    with jax.set_mesh(mesh):
        xs = jax.device_put(X[:4], jax.P("i"))
        found = placement.jit(loss(root([], "vjp"), log, when))(np.float32(2), xs)
        assert_same(found, jax.jit(loss(jnp.sqrt, lambda _: None, select))(np.float32(2), xs))
    assert sorted(seen) == ([0.5, 1, 2, 3] if where == "around shard_map" else [0.5, 2])


@pytest.mark.isolated(timeout=60)
def test_a_loop_in_a_64_bit_region_does_not_go_on_for_skipped_elements():
    double = on_host(lambda x: lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x), x64=True)
    f = placement.jit(jax.vmap(lambda x: when(x > 0, double)(x)))
    assert f(np.float32([4, -1])).tolist() == [16, 0]
