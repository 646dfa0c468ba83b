"""Dense derivatives, shared arguments, workers and 64 bits together, on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import placement
from placement import on_host
from tests.support import assert_same
from tests.support.science import loss_of


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("jit", ["placement", "jax"])
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
@pytest.mark.sampled(1)
def test_values_and_derivatives_are_those_of_the_unmarked_program(kind, jit):
    axes = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto)
    mesh = jax.make_mesh((4,), ("i",), axis_types=(axes,))
    w, xs = jnp.linspace(0.5, 1, 4), jnp.linspace(-1, 1, 32).reshape(8, 4)
    expected = jax.jit(jax.value_and_grad(loss_of(marked=False), (0, 1)))(w, xs)
    loss = each = loss_of(marked=True)
    if kind == "shard_map":
        specs = {"mesh": mesh, "in_specs": (P(), P("i")), "out_specs": P()}
        loss = jax.shard_map(lambda w, xs: jax.lax.psum(each(w, xs), "i"), **specs)
    step = {"placement": placement.jit, "jax": jax.jit}[jit](jax.value_and_grad(loss, (0, 1)))
    with jax.set_mesh(mesh):
        for spec in P("i"), P(None, "i"):
            found = step(jax.device_put(w, P(*spec[1:])), jax.device_put(xs, spec))
            assert_same(jax.tree.map(np.asarray, found), expected, 1e-4)


@pytest.mark.isolated(devices=4)
def test_the_hessian_of_a_batch_on_an_explicit_axis():
    def hessian(f):
        return jax.jit(jax.hessian(lambda w, x: (jax.vmap(f, (None, 0))(w, x) ** 2).sum()))

    def vjp(w, x):
        return np.sin(w * x), lambda g: (g * x * np.cos(w * x), g * w * np.cos(w * x))

    f = on_host.python(
        lambda w, x: vjp(w, x)[0], returns=float, vjp=vjp, hessian="finite_difference"
    )
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(np.float32([0.1, 0.2, 0.3, 0.4]), jax.P("d"))
        assert_same(hessian(f)(2.0, x), hessian(lambda w, x: jax.numpy.sin(w * x))(2.0, x), 1e-3)
