"""SciPy's `schur` under jit: with declared shapes, with probed shapes, and under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import placement
from placement import on_host

A = np.array([[0, 2, 2], [0, 1, 2], [1, 0, 1]], np.float32)

declared = on_host.python(scipy.linalg.schur, returns=lambda a: (a, a))
probed = on_host.python(scipy.linalg.schur, returns="probe")


def programs():
    return [(declared, (jnp.asarray(A),)), (jax.vmap(probed), (jnp.stack([A, A.T]),))]


def main():
    for schur in (declared, probed):
        t, z = placement.jit(schur)(A)
        np.testing.assert_array_equal([t, z], scipy.linalg.schur(A))
    print(f"T =\n{t}\nZ =\n{z}")

    batch = np.stack([A, A.T, 2 * A])
    batched = placement.jit(jax.vmap(declared))
    for a, t, z in zip(batch, *batched(batch)):
        np.testing.assert_array_equal([t, z], scipy.linalg.schur(a))
    print(f"{len(batch)} matrices take {batched.plan(batch).crossings} crossing")


if __name__ == "__main__":
    main()
