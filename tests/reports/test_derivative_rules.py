"""A host function applied to the tangent in a `custom_jvp` rule (jax#30401)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import PlacementError, on_host
from tests.support import ROUTES, counted


def total_through(linear):
    fun = jax.custom_jvp(lambda x: linear(x))
    fun.defjvp(lambda primals, tangents: (fun(*primals), linear(*tangents)))
    return lambda x: fun(x).sum()


@pytest.mark.parametrize("via", ROUTES)
@pytest.mark.parametrize(
    ("linear", "expected"),
    [(jnp.cumsum, [3, 2, 1]), (jnp.diff, [-1, 0, 1]), (lambda x: jnp.fft.fft(x).real, [3, 0, 0])],
    ids=["cumsum", "diff", "fft"],
)
def test_a_traced_body_on_a_tangent_is_transposed_on_the_host(linear, expected, via):
    gradient = placement.jit(jax.grad(total_through(on_host(linear, via=via))))
    result, callbacks = counted(gradient, jnp.ones(3))
    np.testing.assert_allclose(result, expected, atol=1e-6)
    assert callbacks == (via == "callback")


def test_a_python_body_on_a_tangent_asks_for_a_vjp():
    total = total_through(on_host.python(np.cumsum, returns=lambda x: x))
    assert placement.jit(jax.jacfwd(total))(jnp.ones(3)).tolist() == [3, 2, 1]
    with pytest.raises(PlacementError, match=r"(?s)cumsum.*vjp="):
        placement.jit(jax.grad(total))(jnp.ones(3))


def test_following_that_advice_gives_the_gradient():
    def vjp(x):
        return np.cumsum(x), lambda cotangent: (np.cumsum(cotangent[::-1])[::-1],)

    total = total_through(on_host.python(np.cumsum, returns=lambda x: x, vjp=vjp))
    assert placement.jit(jax.grad(total))(jnp.ones(3)).tolist() == [3, 2, 1]
