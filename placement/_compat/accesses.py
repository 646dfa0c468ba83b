"""`Access`: a slice, a gather or an update in one form, which can be applied shard by shard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from placement._compat.equations import is_update
from placement._compat.tracing import array_type

# What an access by shard can do with an index that is out of bounds.
_Mode = lax.GatherScatterMode
_SCATTER_MODES = _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS
_GATHER_MODES = *_SCATTER_MODES, _Mode.CLIP


def _shape_of_pieces(eqn: JaxprEqn) -> tuple[int, ...]:
    """The shape of all that `eqn` reads from its array, or writes to it."""
    if not is_update(eqn):
        return array_type(eqn.outvars[0]).shape
    if eqn.primitive.name == "dynamic_update_slice":
        return array_type(eqn.invars[1]).shape
    return array_type(eqn.invars[2]).shape


@dataclass(frozen=True)
class Access:
    """A slice, a gather or an update of an array, written as a gather or a scatter.

    Attributes:
        window: The size of one piece along each axis of the array.
        dropped: The axes of size 1 in that window that the pieces do not have.
        positions: Where the other axes stand in the pieces.
        indexed: The axis of the array that each component of an index refers to.
    """

    eqn: JaxprEqn
    window: tuple[int, ...]
    dropped: tuple[int, ...]
    positions: dict[int, int]
    indexed: tuple[int, ...]

    @classmethod
    def of(cls, eqn: JaxprEqn, split: Iterable[int]) -> "Access | None":
        """`eqn` in a form that takes each of the `split` axes whole or by index, if it has one."""
        if "dimension_numbers" in eqn.params:
            return cls._of_gather_or_scatter(eqn, split)
        return cls._of_slice(eqn, split)

    @classmethod
    def _of_slice(cls, eqn: JaxprEqn, split: Iterable[int]) -> "Access | None":
        shape = array_type(eqn.invars[0]).shape
        pieces = _shape_of_pieces(eqn)
        dropped = tuple(axis for axis in split if pieces[axis] != shape[axis])
        strides = eqn.params.get("strides") or [1]
        if len(dropped) > 1 or set(strides) != {1}:
            return None
        axes = tuple(range(len(shape)))
        window = list(pieces)
        for axis in dropped:
            window[axis] = 1
        positions = {axis: axis for axis in axes if axis not in dropped}
        return cls(eqn, tuple(window), dropped, positions, axes)

    @classmethod
    def _of_gather_or_scatter(cls, eqn: JaxprEqn, split: Iterable[int]) -> "Access | None":
        shape = array_type(eqn.invars[0]).shape
        pieces = _shape_of_pieces(eqn)
        in_pieces, dropped, indexed, batched, _ = eqn.params["dimension_numbers"]
        known_modes = _SCATTER_MODES if is_update(eqn) else _GATHER_MODES
        if batched or eqn.params["mode"] not in known_modes:
            return None
        kept = [axis for axis in range(len(shape)) if axis not in dropped]
        positions = dict(zip(kept, in_pieces))
        window = [1] * len(shape)
        for axis, position in positions.items():
            window[axis] = pieces[position]
        for axis in split:
            is_whole = window[axis] == shape[axis]
            is_by_index = window[axis] == 1 and axis in indexed
            if not (is_whole or is_by_index):
                return None
        return cls(eqn, tuple(window), tuple(dropped), positions, tuple(indexed))

    def indices_and_update(self, operands: Sequence[Any]) -> tuple[jax.Array, Sequence[jax.Array]]:
        """The indices and the update for `apply`, given the operands of `eqn` after the array.

        The update is a sequence of one array, or an empty one if `eqn` only reads.
        """
        eqn = self.eqn
        if "dimension_numbers" in eqn.params:
            return operands[0], operands[1:]
        if is_update(eqn):
            return self._indices_of_slice(operands[1:]), operands[:1]
        starts = eqn.params.get("start_indices") or operands
        return self._indices_of_slice(starts), operands[:0]

    def _indices_of_slice(self, starts: Sequence[Any]) -> jax.Array:
        """The indices with which a gather or a scatter reaches the slice at `starts`."""
        shape = array_type(self.eqn.invars[0]).shape
        sizes = _shape_of_pieces(self.eqn)
        widened = []
        for start in map(jnp.asarray, starts):
            if start.itemsize < 4:
                # In a narrow type, the limit below would wrap around.
                start = start.astype(jnp.int32)
            widened.append(start)
        clipped = [
            jnp.clip(start, 0, whole - size).astype(jnp.int32)
            for start, whole, size in zip(widened, shape, sizes)
        ]
        index = jnp.stack(clipped)
        for axis in self.dropped:
            steps = np.arange(sizes[axis], dtype=np.int32)[:, None]
            unit_vector = np.arange(len(sizes)) == axis
            index = index + steps * unit_vector
        return index

    def apply(self, array: jax.Array, indices: jax.Array, *update: jax.Array) -> jax.Array:
        """Read or update `array`, which may be one shard. An update skips indices out of bounds."""
        eqn = self.eqn
        numbers = tuple(self.positions.values()), self.dropped, self.indexed
        params = {"mode": lax.GatherScatterMode.CLIP, "fill_value": None, **eqn.params}
        if not update:
            window = tuple(map(min, self.window, array.shape))
            options = {key: params[key] for key in ("mode", "fill_value")}
            return lax.gather(
                array, indices, lax.GatherDimensionNumbers(*numbers), window, **options
            )
        mode = lax.GatherScatterMode.FILL_OR_DROP
        if "dimension_numbers" not in params:
            return lax.scatter(
                array, indices, update[0], lax.ScatterDimensionNumbers(*numbers), mode=mode
            )
        hints = {"mode": mode, "indices_are_sorted": False, "unique_indices": False}
        return eqn.primitive.bind(array, indices, *update, **{**eqn.params, **hints})
