"""Progress bars on a `scan` and a `while_loop`, with no change to either."""

import sys

import jax
import jax.numpy as jnp

import placement


def total(xs):
    return jax.lax.scan(lambda carry, x: (carry + x, None), 0, xs)[0]


def collatz_steps(n):
    def step(state):
        n, steps = state
        return jnp.where(n % 2, 3 * n + 1, n // 2), steps + 1

    return jax.lax.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


def programs():
    return [
        (placement.progress(total), (jnp.arange(5000, 10000),)),
        (placement.progress(collatz_steps), (jnp.int32(27),)),
    ]


def main():
    summed = placement.progress(total, desc="scan", file=sys.stdout)
    assert placement.jit(summed)(jnp.arange(5000, 10000)) == sum(range(5000, 10000))

    # The bar of a `while_loop` learns its total at the end. A batch has one bar.
    counted = placement.progress(collatz_steps, desc="while_loop", file=sys.stdout)
    assert placement.jit(jax.vmap(counted))(jnp.array([6, 27])).tolist() == [8, 111]


if __name__ == "__main__":
    main()
