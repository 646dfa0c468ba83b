"""Training flax models with optax, with part of the model or the whole update on the host."""

import jax
import jax.numpy as jnp
import numpy as np

import placement
from tests.ecosystem.comparison import assert_mark_changes_nothing
from tests.support import library

linen = library("flax.linen")
nnx = library("flax.nnx")
optax = library("optax")

XS = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
YS = np.sin(XS[:, :2])
STEPS = 5
OPTIMIZER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(0.1, 0, 9))
)


def train(activation, update, jit):
    model = linen.Sequential([linen.Dense(4), activation, linen.Dense(2)])

    @jit
    def step(params, state):
        loss, grads = jax.value_and_grad(lambda p: jnp.mean((model.apply(p, XS) - YS) ** 2))(params)
        updates, state = update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = model.init(jax.random.key(0), XS)
    state, losses = OPTIMIZER.init(params), []
    for _ in range(STEPS):
        params, state, loss = step(params, state)
        losses.append(loss)
    assert losses[-1] < losses[0]
    return params, state, losses


def test_a_linen_model_with_a_marked_layer_trains_alike():
    # One crossing initialises the model, and each step has one forward and one backward.
    assert_mark_changes_nothing(
        lambda mark: train(mark(jax.nn.gelu), OPTIMIZER.update, jax.jit), [1 + 2 * STEPS]
    )


def test_a_whole_optax_update_is_one_crossing():
    assert_mark_changes_nothing(
        lambda mark: train(jax.nn.gelu, mark(OPTIMIZER.update), placement.jit), [STEPS]
    )


def test_an_nnx_model_with_a_marked_method_trains_alike():
    def run(mark):
        class Model(nnx.Module):
            def __init__(self, rngs):
                self.first, self.last = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 2, rngs=rngs)

            @mark
            def head(self, x):
                return self.last(jnp.tanh(x))

        @nnx.jit
        def step(model, optimizer):
            grads = nnx.grad(lambda m: jnp.mean((m.head(m.first(XS)) - YS) ** 2))(model)
            optimizer.update(model, grads)

        model = Model(nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
        for _ in range(STEPS):
            step(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    assert_mark_changes_nothing(run, [2 * STEPS])
