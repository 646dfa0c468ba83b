"""Adam with its state in host memory, updated on the host or on the device.

Adam's state is twice the size of the parameters. `to_host` takes it off the device, and
`outputs=("device", "host")` keeps it off. A large update is streamed one matrix at a time, so the
same step fits 1.6 billion parameters on a TPU v5e, where the unmarked one does not.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import placement
from placement import on_device, on_host, to_host

adam = optax.adam(1e-2)
UPDATES = {
    "on_host": on_host(adam.update, outputs=("device", "host")),
    "on_device": on_device(adam.update, outputs=("device", "host")),
}


def loss(params, x, y):
    for weights in params:
        x = jnp.tanh(x @ weights)
    return jnp.mean((x - y) ** 2)


def make_step(update):
    @functools.partial(placement.jit, donate_argnums=(0, 1))
    def step(params, state, x, y):
        value, grads = jax.value_and_grad(loss)(params, x, y)
        updates, state = update(grads, state)
        return optax.apply_updates(params, updates), state, value

    return step


def problem(width=32, depth=3):
    x, *params = jax.random.normal(jax.random.key(0), (depth + 1, width, width))
    return [weights / width**0.5 for weights in params], x, jnp.sin(x) / 2


def train(update, store, steps=50):
    params, x, y = problem()
    step, state, losses = make_step(update), store(adam.init(params)), []
    for _ in range(steps):
        params, state, value = step(params, state, x, y)
        losses.append(float(value))
    return losses, {leaf.sharding.memory_kind for leaf in jax.tree.leaves(state)}


def programs():
    params, x, y = problem()
    state = to_host(adam.init(params))
    return [(make_step(update), (params, state, x, y)) for update in UPDATES.values()]


def main():
    expected, _ = train(adam.update, store=lambda state: state)
    print(f"unmarked:  loss {expected[0]:.4f} -> {expected[-1]:.4f}")
    assert expected[-1] < expected[0] / 10

    for name, update in UPDATES.items():
        losses, memories = train(update, store=to_host)
        print(f"{name + ':':10} loss {losses[0]:.4f} -> {losses[-1]:.4f}, state in", *memories)
        np.testing.assert_allclose(losses, expected, rtol=1e-3)
        assert memories == {"pinned_host"}

    for step, args in programs():
        print(f"\n{placement.plan(step, target='tpu')(*args)}")


if __name__ == "__main__":
    main()
