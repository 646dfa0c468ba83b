"""The sizes from which streaming pays, and the types for which it is known to be safe."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from placement._compat import tracing
from placement._compat.tracing import Atom

# Work on smaller values, such as a step count or a bias, ties no parts together.
LARGE_VALUE = 1 << 20
# A part costs a crossing, so small ones are joined until they hold this much.
LEAST_PART = 32 << 20
# Up to this size on each device, a stack is not worth a loop over its layers.
HUGE_VALUE = 256 << 20
# The same limit for a stack that host work uses. It is higher, since that loop moves more data.
HUGE_FOR_HOST = 1 << 30
# A smaller layer is not worth a transfer of its own.
LEAST_LAYER = 1 << 20
# A scan copies ahead only up to this much for one step on each device, which then holds two more.
LARGEST_STEP = 4 << 30
# Writing one window in place takes about as long as the host needs to copy this many bytes.
COST_OF_WINDOW = 256 << 10
# For a smaller array, moving it whole costs less than having the host pick its rows.
LEAST_TABLE = 1 << 20

# A TPU moves data between the memories in tiles of this many rows and columns.
TILE_ROWS = 8
TILE_COLUMNS = 128

INDEX_TYPES = frozenset(
    np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)
)
_NARROW_FLOATS = jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn, jnp.float8_e5m2
# A reduction in these gives the same result in two steps as in one, up to ordinary rounding.
REDUCIBLE_TYPES = INDEX_TYPES.union(
    map(np.dtype, ("bool", "float32", "float64", "complex64", "complex128"))
)
VALUE_TYPES = REDUCIBLE_TYPES.union(map(np.dtype, _NARROW_FLOATS))


def is_whole_tiles(shape: Sequence[int]) -> bool:
    return len(shape) >= 2 and shape[-2] % TILE_ROWS == 0 and shape[-1] % TILE_COLUMNS == 0


def first_unknown_type(atoms: Sequence[Atom], known: frozenset[np.dtype]) -> str:
    """The name of the first dtype among `atoms` that is not one of the `known`, or `""`."""
    for atom in atoms:
        if not tracing.is_array(atom.aval):
            return str(atom.aval)
        if atom.aval.dtype not in known:
            return str(atom.aval.dtype)
    return ""
