"""Marks in equinox modules, under its filtered transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.ecosystem.comparison import assert_mark_changes_nothing
from tests.support import assert_same, library

eqx = library("equinox")

XS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)


def model_with(mark):
    class Model(eqx.Module):
        first: eqx.nn.Linear
        rest: eqx.nn.MLP  # Its activation functions are leaves that are not arrays.
        power: int

        @mark
        def head(self, x):
            return self.rest(x) ** self.power

        def __call__(self, x):
            return self.head(jnp.tanh(self.first(x)))

    keys = jax.random.split(jax.random.key(0))
    return Model(eqx.nn.Linear(3, 4, key=keys[0]), eqx.nn.MLP(4, 2, 8, 1, key=keys[1]), 2)


def loss(model, xs):
    return jnp.mean(jax.vmap(model)(xs) ** 2)


@pytest.mark.parametrize("jit", [eqx.filter_jit, lambda fun: fun], ids=["filter_jit", "eager"])
@pytest.mark.sampled(1)
def test_a_marked_method_has_the_same_gradient_and_crosses_once_each_way(jit):
    def run(mark):
        return jax.tree.leaves(jit(eqx.filter_value_and_grad(loss))(model_with(mark), XS))

    assert_mark_changes_nothing(run, callbacks=[2])


def test_a_whole_module_is_marked_as_a_callable_object():
    mlp = eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(1))

    def gradient(mark):
        return eqx.filter_jit(eqx.filter_grad(lambda mlp: loss(mark(mlp), XS)))(mlp)

    assert_mark_changes_nothing(gradient, callbacks=[2])


@pytest.mark.insists
def test_a_marked_function_may_be_filter_jitted_and_hold_a_runtime_check():
    @eqx.filter_jit
    def root(x):
        return jnp.sqrt(eqx.error_if(x, x < 0, "negative"))

    assert_mark_changes_nothing(lambda mark: placement.jit(mark(root))(XS**2), callbacks=[1, 2])


def test_a_python_method_gets_its_module_with_numpy_weights():
    class Layer(eqx.Module):
        weight: jax.Array

        @on_host.python(returns=lambda self, x: x)
        def __call__(self, x):
            assert type(self.weight) is np.ndarray
            return np.linalg.solve(self.weight, x)

    assert_same(eqx.filter_jit(eqx.filter_vmap(Layer(2 * jnp.eye(3))))(XS), XS / 2)
