"""Arrays that a program closes over are neither multiplied nor aliased."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_host
from tests.support import assert_same

W = jax.random.normal(jax.random.key(0), (100, 100)) / 10
X = jnp.ones(100)


def loops(mark):
    def f(x):
        for _ in range(5):
            x = lax.fori_loop(0, 3, lambda _, c: mark(jnp.sin)(c @ W), x)
            x = lax.cond(x[0] > 0, lambda c: mark(jnp.cos)(c @ W), jnp.negative, x)
        return x

    return f


@pytest.mark.parametrize("build", [loops, lambda _: lambda x: x @ W], ids=["loops", "no mark"])
def test_the_module_holds_no_more_copies_than_under_jax_jit(build):
    placed, plain = placement.jit(build(on_host)), jax.jit(build(lambda f: f))
    extra = len(placed.lower(X).as_text()) - len(plain.lower(X).as_text())
    assert extra < W.nbytes
    assert_same(placed(X), plain(X))


def test_a_constant_operand_of_a_python_body_is_fixed_when_it_is_compiled():
    w = np.ones(100, np.float32)
    add = on_host.python(np.add, returns=lambda x, _: x)
    f = placement.jit(lambda x: add(x, w))
    f(X)
    w[:] = 100
    assert_same(f(X), X + 1)
