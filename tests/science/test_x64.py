"""`on_host(f, x64=True)`: 64 bits inside a 32-bit program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import placement
from placement import PlacementError, on_device, on_host, to_host
from tests.support import assert_same
from tests.support.ways import WAYS, every_way, like_first

HILBERT, B = scipy.linalg.hilbert(8), np.linspace(1, 2, 8, dtype=np.float32)
INVERSE = scipy.linalg.invhilbert(8)
wide = functools.partial(on_host, x64=True)


@every_way
@pytest.mark.parametrize("matrix", ["closed over", "argument"])
def test_a_hilbert_solve_and_its_gradient(way, matrix):
    solve = wide(lambda b: jnp.linalg.solve(HILBERT, b))
    if matrix == "argument":
        solve = functools.partial(wide(jnp.linalg.solve), HILBERT)
    x, gradient = way(lambda b: (solve(b), jax.grad(lambda b: solve(b) @ B)(b)))(B)
    assert x.dtype == gradient.dtype == np.float32
    np.testing.assert_allclose([x, gradient], [INVERSE @ B] * 2, rtol=1e-5)


@jax.custom_jvp
def tilted(x):
    return x * HILBERT[2, :3]


tilted.defjvps(lambda t, _, x: t * HILBERT[2, :3])


@jax.custom_vjp
def cubed(x):
    return x**3


cubed.defvjp(lambda x: (x**3, x), lambda x, g: (3 * x**2 * g,))


def busy(x, n, c):
    """Only rounding noise of this would be left in float32."""
    y = (x + 1e9) - 1e9
    y = lax.scan(lambda y, i: (jnp.sin(y) * c + i / 3, None), y, jnp.arange(3))[0]
    y = lax.cond(n > 1, lambda: tilted(y), lambda: jnp.cumsum(y))
    steps = lax.fori_loop(0, n, lambda i, total: total + i, 0)
    return jnp.linalg.solve(HILBERT[:3, :3] + jnp.diag(y**2), y)[jnp.argsort(x)] * steps


def total(f):
    return lambda x, n, c: f(x, n, c).sum()


TRANSFORMS = {
    "value": lambda f: f,
    "grad": lambda f: jax.grad(total(f), (0, 2)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 2)),
    "hessian": lambda f: jax.hessian(total(f)),
    "reverse twice": lambda f: jax.jacrev(jax.grad(total(f))),
    "vmap": lambda f: (
        lambda x, n, c: jax.vmap(f, (1, 0, None))(jnp.outer(x, x), n + jnp.arange(3), c)
    ),
    "remat in scan": lambda f: jax.grad(
        total(
            lambda x, n, c: lax.scan(lambda x, _: (jax.checkpoint(f)(x, n, c), None), x, length=2)[
                0
            ]
        )
    ),
    "custom_vjp": lambda f: jax.grad(total(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.sampled(1)
def test_it_agrees_with_a_64_bit_program(name):
    def program(mark):
        last = cubed if name == "custom_vjp" else lambda y: y
        return TRANSFORMS[name](lambda x, n, c: mark(lambda x, n: last(busy(x, n, c)))(x, n))

    x, c = np.float32([0.5, -0.25, 1.5]), np.float32(0.75)
    with jax.enable_x64(True):
        expected = jax.jit(program(lambda f: f))(x.astype(float), 3, float(c))
        expected = jax.tree.map(lambda x: np.asarray(x, np.float32), expected)
    for way in WAYS if name in ("value", "grad") else ("jax", "tpu"):
        assert_same(WAYS[way](program(wide))(x, 3, c), expected, 1e-4)


@every_way
@pytest.mark.parametrize("first", ["inside", "outside"])
def test_a_constant_has_its_own_width_on_each_side(way, first):
    third = np.full(2, 1 / 3)
    uses = {
        "inside": wide(lambda x: (jnp.asarray(third) * 3 * x - 1) * 1e8),
        "outside": lambda x: x * third,
    }

    def f(x):
        return {name: uses[name](x) for name in sorted(uses, key=first.__ne__)}

    assert_same(way(f)(np.float32(1)), {"inside": np.zeros(2, "f"), "outside": third.astype("f")})


@every_way
def test_which_types_are_widened_and_narrowed(way):
    seen = []

    @wide
    def f(tree, z, key):
        seen.extend([*(x.dtype.name for x in tree.values()), z.dtype.name])
        return tree, z.imag - 1 / 3, jnp.arange(2), jax.random.key_data(key), "text"

    tree = {name: jnp.ones(2, name) for name in ("float32", "complex64", "int32", "bfloat16")}
    found = way(lambda tree, key: f(tree, np.complex128(1j / 3), key)[:4])(tree, jax.random.key(0))
    assert_same(found, (tree, np.float32(0), np.int32([0, 1]), np.uint32([0, 0])))
    assert sorted(seen) == ["bfloat16", "complex128", "complex128", "float64", "int32"]


def test_nothing_is_narrowed_where_64_bits_are_on():
    with jax.enable_x64(True):
        assert placement.jit(wide(jnp.sin))(B).dtype == np.float64
    assert_same(wide(lambda x: wide(lambda y: y + 1e9)(x) - 1e9)(B), B)


def test_no_64_bit_value_crosses_or_reaches_the_device():
    f = wide(lambda b: jnp.sin(jnp.linalg.solve(HILBERT, b)), outputs="host")
    gradient = jax.grad(lambda b: (placement.to_device(f(b)) ** 2).sum())
    assert "f64" not in placement.jit(gradient, rehearse="tpu").lower(to_host(B)).as_text()


def test_it_can_be_stepped_through():
    with jax.disable_jit():
        assert_same(wide(lambda x: (x + 1e9) - 1e9 if x[0] > 0 else x)(B), B)


@pytest.mark.parametrize(
    "inner", [on_device(jnp.sin), like_first(np.sin), on_host.effect(np.sin, returns=lambda x: x)]
)
def test_what_would_cut_it_is_refused(inner):
    with pytest.raises(PlacementError, match=r"test_x64.py.*one piece.*`sin`.*outside"):
        jax.eval_shape(wide(lambda x: lax.map(inner, x)), B)


def square_root_by_bisection(a):
    def bisect(f, guess):
        def halve(_, ends):
            middle = sum(ends) / 2
            return [jnp.where((f(middle) > 0) == i, middle, end) for i, end in enumerate(ends)]

        return lax.fori_loop(0, 40, halve, [guess * 0, guess * 4])[0]

    return lax.custom_root(lambda y: y * y - a, jnp.ones_like(a), bisect, lambda g, y: y / g(1.0))


OWN_RULES = {
    "custom_root": lambda x: square_root_by_bisection(x.sum() / 4),
    "ldexp": lambda x: jnp.ldexp(x, 2) * x,
    "cg": lambda x: jax.scipy.sparse.linalg.cg(lambda v: v * x + 0.1 * v.sum(), x)[0],
    "custom_vjp": cubed,
}


@pytest.mark.parametrize("name", OWN_RULES)
@pytest.mark.sampled(1)
def test_functions_with_rules_of_their_own_keep_them(name):
    def derivatives(f):
        def summed(x):
            return f(x).sum()

        return lambda x: (jax.value_and_grad(summed)(x), jax.hessian(summed)(x))

    f, x = OWN_RULES[name], B[:3]
    assert_same(placement.jit(derivatives(wide(f)))(x), jax.jit(derivatives(f))(x), 1e-3)


@pytest.mark.isolated(devices=4)
def test_in_shard_map_with_replicated_operands():
    def gradients(mark):
        def shard(w, c, x):
            y, z = mark(
                lambda w, x: (lax.scan(lambda x, _: (w * x * c, None), x, length=2)[0], w**2)
            )(w, x)
            return y, z

        mesh, split = jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")
        specs = {"in_specs": (jax.P(), jax.P(), split), "out_specs": (split, jax.P())}
        f = jax.shard_map(shard, mesh=mesh, **specs)
        return jax.value_and_grad(lambda *args: sum(x.sum() for x in f(*args)), (0, 1, 2))

    for jit in (jax.jit, placement.jit):
        assert_same(jit(gradients(wide))(2.0, 0.5, B), jax.jit(gradients(lambda f: f))(2.0, 0.5, B))


def test_a_clash_with_a_fixed_float32_is_explained():
    def reset(x):
        return jax.lax.cond(x > 0, lambda: x, lambda: jnp.float32(0))

    with pytest.raises(TypeError, match=r"(?s)cond branches.*`reset`.*`x64=True`"):
        placement.jit(on_host(reset, x64=True))(1.0)
