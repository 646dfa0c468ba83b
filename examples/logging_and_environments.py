"""Effects in a scan: a log of every step, and a vectorised environment that keeps state."""

import jax
import jax.numpy as jnp
import numpy as np

import placement
from placement import on_host

STEPS = 10_000


def decay(x, log):
    def step(x, i):
        log((i, x))
        return 0.9999 * x, None

    return jax.lax.scan(step, x, jnp.arange(STEPS))[0]


class Walkers:
    """Points on a line. An action moves a point, and the reward is for being near 0."""

    def __init__(self, positions):
        self.positions, self.steps = np.array(positions, np.float32), 0

    @on_host.effect(returns=lambda self, action: (action, action), vectorized=True)
    def step(self, action):
        self.positions += action
        self.steps += 1
        return self.positions, -np.abs(self.positions)


def rollout(walkers, length):
    def episode(position):
        return jax.lax.scan(lambda seen, _: walkers.step(-seen / 2), position, length=length)[1]

    return placement.jit(jax.vmap(episode))


def programs():
    start = jnp.array([8.0, -4.0])
    return [
        (jax.grad(lambda x: decay(x, on_host.effect(print))), (jnp.float32(1),)),
        (rollout(Walkers(start), 5), (start,)),
    ]


def main():
    history = []
    log = on_host.effect(history.append)
    slope = placement.jit(jax.grad(lambda x: decay(x, log)))(1.0)
    steps, values = zip(*history)
    np.testing.assert_array_equal(steps, np.arange(STEPS))
    np.testing.assert_allclose(values, 0.9999 ** np.arange(STEPS), rtol=1e-3)
    print(f"grad gave {slope:.4f} and logged {len(history)} steps, once each and in order")

    start = jnp.array([8.0, -4.0])
    walkers = Walkers(start)
    rewards = rollout(walkers, 5)(start)
    np.testing.assert_array_equal(walkers.positions, start / 32)
    assert walkers.steps == 5
    print(f"{walkers.steps} steps of two walkers earned\n{rewards}")


if __name__ == "__main__":
    main()
