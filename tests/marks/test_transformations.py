"""JAX's transformations give the unmarked program's values, and keep the work on the host."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import placement
from placement import on_host
from tests.support import ROUTES, assert_same, counted, planned_callbacks

X = jnp.array([0.3, -0.7, 1.1])
WEIGHTS = jnp.array([1.0, 2.0, 3.0])


@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda primals, tangents: (steep(*primals), 3 * tangents[0] * primals[0]))


@jax.custom_vjp
def clipped(x):
    return jnp.exp(x)


clipped.defvjp(lambda x: (jnp.exp(x), x), lambda x, g: (jnp.clip(g * x, -0.5, 0.5),))

BODIES = {
    "constant": lambda x: jnp.sin(x) * WEIGHTS,
    "custom_jvp": lambda x: steep(x) * x,
    "scan": lambda x: lax.scan(lambda c, y: (jnp.tanh(c + y), c * y), x[0], x)[1],
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.cos, x) * x,
    "key": lambda x: x**2 * jax.random.normal(jax.random.key(0), x.shape),
    "integers": lambda x: x[jnp.argsort(x)] ** 3,
    "solve": lambda x: jnp.linalg.solve(jnp.diag(x) + 3, x),
    "root": lambda x: lax.custom_root(
        lambda y: y**3 - x, x, lambda *_: jnp.cbrt(x), lambda g, y: y / g(jnp.ones_like(y))
    ),
}


def total(f):
    return lambda x: jnp.sum(f(x) ** 2)


TRANSFORMS = {
    "grad": lambda f: jax.grad(total(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x + 1,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x + 1),
    "vmap": lambda f: lambda x: jax.vmap(f, in_axes=1)(jnp.stack([x, -x], axis=1)),
    "jacfwd": jax.jacfwd,
    "hessian": lambda f: jax.hessian(total(f)),
    "remat": lambda f: jax.grad(total(jax.checkpoint(f))),
}


def around(inner):
    """Device work on both sides of `inner`, which also closes over a tracer."""
    return lambda x: inner(lambda y: y * x[0])(x @ jnp.eye(3)) @ jnp.eye(3)


def check(body, transform, via, inside):
    def unmarked(scale):
        return lambda y: scale(body(y))

    marked = around(lambda scale: on_host(unmarked(scale), via=via))
    placed = (
        placement.jit(transform(marked)) if inside else jax.jit(transform(placement.jit(marked)))
    )
    result, callbacks = counted(placed, X)
    assert_same(result, jax.jit(transform(around(unmarked)))(X), 1e-4)
    plan = placement.plan(placed)(X)
    assert {segment.route for segment in plan.host_segments} == {via}
    assert callbacks == planned_callbacks(plan)


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("via", ROUTES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.sampled(2)
def test_each_transformation_on_each_route(transform, via, inside):
    check(BODIES["constant"], TRANSFORMS[transform], via, inside)


@pytest.mark.parametrize("transform", ["grad", "vmap", "hessian"])
@pytest.mark.parametrize("body", BODIES)
@pytest.mark.sampled(1)
def test_each_kind_of_body(body, transform):
    check(BODIES[body], TRANSFORMS[transform], "callback", inside=True)
    check(BODIES[body], TRANSFORMS[transform], "compute_on", inside=False)


@pytest.mark.parametrize("via", ROUTES)
@pytest.mark.parametrize("transform", ["grad", "vmap", "remat"])
@pytest.mark.sampled(3)
def test_custom_vjp_in_a_body_is_honoured(transform, via):
    check(clipped, TRANSFORMS[transform], via, inside=True)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.sampled(1)
def test_eager_transformations_run_on_the_host(transform):
    result, callbacks = counted(TRANSFORMS[transform](on_host(BODIES["scan"], via="callback")), X)
    assert_same(result, TRANSFORMS[transform](BODIES["scan"])(X), 1e-4)
    assert callbacks


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_no_part_of_a_derivative_leaks_to_the_device(transform):
    plan = placement.plan(TRANSFORMS[transform](on_host(jnp.sin)), target="tpu")(X)
    names = {side: set() for side in ("host", "device")}
    for segment in plan.segments:
        names[segment.side].update(segment.primitives)
    assert not names["device"] & {"sin", "cos"}
    assert ("sin" if transform == "vmap" else "cos") in names["host"]


def test_a_mark_inside_a_derivative_rule_is_found():
    @jax.custom_vjp
    def f(x):
        return x * 2

    f.defvjp(lambda x: (x * 2, None), lambda _, g: (on_host(jnp.cumsum, via="callback")(g),))
    gradient = jax.grad(placement.jit(lambda x: f(x).sum()))
    assert placement.plan(gradient)(X).crossings == 1
    result, callbacks = counted(gradient, X)
    assert (result.tolist(), callbacks) == ([1, 2, 3], 1)


def test_a_named_vmap_axis_is_visible_in_a_body():
    def centre(x):
        return x - lax.pmean(x, "batch")

    marked = jax.vmap(on_host(centre, via="callback"), axis_name="batch")
    assert_same(placement.jit(marked)(X), X - X.mean())
