"""The types that carry buffers which a callback cannot pass as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Aval
from placement._runtime.rules import Step


@dataclass(frozen=True)
class Carrier:
    """A buffer of type `aval` that crosses as `sent`."""

    aval: Aval
    sent: Aval

    @classmethod
    def of(cls, aval: Aval, as_words: bool = False) -> "Carrier":
        """With `as_words`, a 64-bit buffer crosses as 32-bit words.

        On a TPU, JAX narrows such results by the setting of a thread that is not the caller's.
        """
        if as_words and compat.is_wide(aval) and aval.dtype.kind != "c":
            return cls(aval, aval.update(shape=(*aval.shape, 2), dtype=np.uint32))
        # JAX 0.10 has no callbacks for types narrower than a byte.
        if aval.dtype != bool and jax.dtypes.itemsize_bits(aval.dtype) < 8:
            wider = np.int8 if jnp.issubdtype(aval.dtype, jnp.integer) else np.float32
            return cls(aval, aval.update(dtype=wider))
        return cls(aval, aval)

    def load(self, x: Any) -> Any:
        """On either side, though words are only ever sent by the host."""
        if self.sent.shape != self.aval.shape:
            return np.ascontiguousarray(x).reshape(-1).view(np.uint32).reshape(self.sent.shape)
        return x if self.sent is self.aval else x.astype(self.sent.dtype)

    def unload(self, x: Any) -> Any:
        if self.sent.shape != self.aval.shape:
            return jax.lax.bitcast_convert_type(x, self.aval.dtype)
        return x if self.sent is self.aval else x.astype(self.aval.dtype)


def carried(step: Step, inward: Sequence[Carrier], outward: Sequence[Carrier]) -> Step:
    """`step` as a function of what is sent."""
    if all(carrier.sent is carrier.aval for carrier in (*inward, *outward)):
        return step

    def run(*buffers: Any) -> tuple[Any, ...]:
        results = step(*(carrier.unload(x) for carrier, x in zip(inward, buffers)))
        return tuple(carrier.load(x) for carrier, x in zip(outward, results))

    return run
