"""A sampler whose settings change between calls of a program that is compiled once.

Its method branches on an attribute, calls JAX and may raise, as it would outside jit.
"""

import jax
import jax.numpy as jnp

import placement
from placement import on_host

VOCABULARY = 32_000


class Sampler:
    def __init__(self, topk, key):
        self.topk, self.key = topk, key

    @on_host.python(returns=lambda self, logits: jax.ShapeDtypeStruct(logits.shape[:1], jnp.int32))
    def sample(self, logits):
        if self.topk < 0:
            raise ValueError(f"topk must be 0 or more, not {self.topk}")
        if self.topk == 0:
            return jax.random.categorical(self.key, logits)
        best, tokens = jax.lax.top_k(logits, self.topk)
        choice = jax.random.categorical(self.key, best)
        return jnp.take_along_axis(tokens, choice[:, None], axis=1)[:, 0]


def decoder(sampler):
    return placement.jit(lambda scores: sampler.sample(jax.nn.log_softmax(scores)))


def programs():
    return [(decoder(Sampler(50, jax.random.key(0))), (jnp.zeros((1, VOCABULARY)),))]


def main():
    scores = jnp.linspace(0, 1, VOCABULARY)[None]
    sampler = Sampler(0, jax.random.key(0))
    decode = decoder(sampler)

    (token,) = decode(scores)
    assert token < VOCABULARY - 50
    print(f"topk=0 draws token {token}")

    sampler.topk = -1
    try:
        decode(scores)
    except ValueError as error:
        print(f"topk=-1 raises {error!r}")
    else:
        raise AssertionError("a negative topk was accepted")

    sampler.topk = 50
    (token,) = decode(scores)
    assert token >= VOCABULARY - 50
    print(f"topk=50 draws token {token}")


if __name__ == "__main__":
    main()
