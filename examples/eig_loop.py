"""The eigendecomposition of a 500x500 complex matrix, again and again, with a TPU's routes.

Through `pure_callback` this loop used to hang (jax#24255). Pass the number of rounds, or get 100.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import placement
from placement import on_host

eig = on_host(jnp.linalg.eig)


def matrix(size=500):
    return jax.random.normal(jax.random.key(0), (size, size), jnp.complex64)


def programs():
    return [(eig, (matrix(),))]


def main(rounds):
    a, rehearsed = matrix(), placement.jit(eig, rehearse="tpu")
    print(rehearsed.plan(a), end="\n\n")

    with placement.profile() as seen:
        for _ in range(rounds):
            values, vectors = rehearsed(a)
    print(seen)

    assert [segment.calls for segment in seen.segments] == [rounds]
    a, values, vectors = map(np.asarray, (a, values, vectors))
    np.testing.assert_allclose(a @ vectors, vectors * values, atol=1e-3)
    distances = np.abs(values[:, None] - scipy.linalg.eigvals(a))
    assert max(distances.min(0).max(), distances.min(1).max()) < 1e-2


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
