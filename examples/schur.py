"""`schur` between two matrix products. Only a CPU has it, so it moves there, marked or not."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import placement
from placement import on_host

A = np.array([[0, 2, 2], [0, 1, 2], [1, 0, 1]], np.float32)


def marked(a):
    t, z = on_host(jax.scipy.linalg.schur)(a @ a)
    return t, z @ t @ z.T


def unmarked(a):
    t, z = jax.scipy.linalg.schur(a @ a)
    return t, z @ t @ z.T


def programs():
    return [(marked, (jnp.asarray(A),)), (unmarked, (jnp.asarray(A),))]


def main():
    for target in ("cpu", "gpu", "tpu"):
        for fun in (marked, unmarked):
            rehearsed = placement.jit(fun, rehearse=target)
            with jax.default_matmul_precision("highest"):
                t, rebuilt = rehearsed(A)
            np.testing.assert_allclose(t, scipy.linalg.schur(A @ A)[0], atol=1e-4)
            np.testing.assert_allclose(rebuilt, A @ A, atol=1e-4)
            routes = [f"{s.route}: {s.reason}" for s in rehearsed.plan(A).host_segments]
            print(f"{target} {fun.__name__:9}", *routes or ["stays on the device"])


if __name__ == "__main__":
    main()
