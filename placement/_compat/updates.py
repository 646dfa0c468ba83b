"""`Update`: a scatter or a `dynamic_update_slice`, as a list of windows to write in turn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from placement._compat.tracing import Atom, array_type


@dataclass(frozen=True, eq=False)
class Update:
    """A view of one of the equations for which `is_update` holds."""

    eqn: JaxprEqn

    @property
    def is_scatter(self) -> bool:
        return "dimension_numbers" in self.eqn.params

    @property
    def overwrites(self) -> bool:
        """Whether it only copies values, and computes none."""
        name = self.eqn.primitive.name
        return not self.is_scatter or (name == "scatter" and not self.eqn.params["update_jaxpr"])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that it updates."""
        return array_type(self.eqn.invars[0]).shape

    @property
    def values(self) -> Atom:
        """The operand with the values of all its windows."""
        if self.is_scatter:
            return self.eqn.invars[2]
        return self.eqn.invars[1]

    @property
    def count(self) -> int:
        """How many windows it writes."""
        if not self.is_scatter:
            return 1
        return math.prod(array_type(self.eqn.invars[1]).shape[:-1])

    @property
    def window(self) -> tuple[int, ...]:
        """The size of one window along each axis of the array."""
        values = array_type(self.values).shape
        if not self.is_scatter:
            return values
        in_values, inserted, _, batched, _ = self.eqn.params["dimension_numbers"]
        kept = [axis for axis in range(len(self.shape)) if axis not in (*inserted, *batched)]
        window = [1] * len(self.shape)
        for axis, position in zip(kept, in_values):
            window[axis] = values[position]
        return tuple(window)

    def windows(self, operands: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        """For each window its start, whether to write it, and its values.

        `operands` are those of the equation after the array. Every start is in bounds, since the
        CUDA compiler does not clamp one that is a constant.
        """
        if self.is_scatter:
            starts, values = self._of_scatter(*operands)
        else:
            starts = [jnp.reshape(start, 1) for start in operands[1:]]
            values = operands[0][None]
        is_inside = jnp.ones(self.count, bool)
        clamped = []
        for start, whole, size in zip(starts, self.shape, self.window):
            start = as_int32(start, whole)
            clamped.append(jnp.clip(start, 0, whole - size))
            is_inside &= start == clamped[-1]
        if not self.is_scatter or self.eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            is_inside = jnp.ones(self.count, bool)
        return jnp.stack(clamped, axis=1), is_inside, values

    def _of_scatter(
        self, indices: jax.Array, values: jax.Array
    ) -> tuple[list[jax.Array], jax.Array]:
        in_values, _, indexed, batched, batched_indices = self.eqn.params["dimension_numbers"]
        starts = [jnp.zeros(self.count, np.int32) for _ in self.shape]
        for column, axis in enumerate(indexed):
            starts[axis] = indices[..., column].reshape(-1)
        for axis, index_axis in zip(batched, batched_indices):
            numbers = lax.broadcasted_iota(np.int32, indices.shape[:-1], index_axis)
            starts[axis] = numbers.reshape(-1)
        others = [axis for axis in range(values.ndim) if axis not in in_values]
        return starts, values.transpose(*others, *in_values).reshape(self.count, *self.window)

    def combined(self, old: jax.Array, values: jax.Array) -> jax.Array:
        """What a window holds after the update."""
        if self.overwrites:
            return values
        numbers = lax.ScatterDimensionNumbers(tuple(range(old.ndim)), (), ())
        params = {**self.eqn.params, "dimension_numbers": numbers}
        params["mode"] = lax.GatherScatterMode.PROMISE_IN_BOUNDS
        return self.eqn.primitive.bind(old, jnp.zeros(0, np.int32), values, **params)


def as_int32(indices: jax.Array, size: int) -> jax.Array:
    """Narrow `indices` into axes of at most `size`. An index that is out of bounds stays so."""
    bounds = np.iinfo(indices.dtype)
    lowest = np.array(max(bounds.min, -1), indices.dtype)
    highest = np.array(min(bounds.max, size), indices.dtype)
    return lax.clamp(lowest, indices, highest).astype(np.int32)
