"""Giving every device a value that only one of them has."""

import jax
import jax.numpy as jnp


def from_owners(x: jax.Array, is_owner: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """Take each element of `x` from the one device along `axes` on which `is_owner` is true.

    This is a sum over the devices, to which the others add zeros. Floats are summed as their bits,
    since a sum of floats would lose the sign of -0.0, and since one float type has no zero.
    """
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        real = from_owners(x.real, is_owner, axes)
        imaginary = from_owners(x.imag, is_owner, axes)
        return jax.lax.complex(real, imaginary)
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = jax.lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}")
        return jax.lax.bitcast_convert_type(from_owners(bits, is_owner, axes), x.dtype)
    wide = x
    if x.dtype.itemsize < 4:
        # Collectives do not take the narrowest types on every platform.
        wide = x.astype(jnp.int32)
    own = jnp.where(is_owner, wide, jnp.zeros_like(wide))
    return jax.lax.psum(own, axes).astype(x.dtype)
