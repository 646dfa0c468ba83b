"""A decomposition that a TPU lacks, run on the host from inside a jitted program."""

import jax
import jax.numpy as jnp
import numpy as np

import placement
from placement import on_host


@on_host
def spectrum(a):
    return jnp.linalg.eigvals(a)


def radius(a):
    return jnp.abs(spectrum(a @ a)).max()


def programs():
    return [(radius, (jnp.eye(8),)), (jax.grad(radius), (jnp.eye(8),))]


def main():
    a = jax.random.normal(jax.random.key(0), (8, 8))
    rehearsed = placement.jit(radius, rehearse="tpu")

    expected = np.abs(np.linalg.eigvals(np.asarray(a) @ np.asarray(a))).max()
    np.testing.assert_allclose(rehearsed(a), expected, rtol=1e-2)
    print(f"spectral radius: {rehearsed(a):.4f}\n")
    print(rehearsed.plan(a))


if __name__ == "__main__":
    main()
