"""`Access`: a slice, a gather or an update in one form, which can be applied shard by shard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from placement._compat.equations import is_update
from placement._compat.tracing import array_type

# What an access by shard can do with an index that is out of bounds.
_Mode = jax.lax.GatherScatterMode
_SCATTER_MODES = _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS
_GATHER_MODES = *_SCATTER_MODES, _Mode.CLIP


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
        name, params, shape = eqn.primitive.name, eqn.params, array_type(eqn.invars[0]).shape
        every = tuple(range(len(shape)))
        pieces = array_type(
            eqn.invars[1 + (name != "dynamic_update_slice")] if is_update(eqn) else eqn.outvars[0]
        ).shape
        if "dimension_numbers" not in params:
            dropped = tuple(axis for axis in split if pieces[axis] != shape[axis])
            window = tuple(1 if axis in dropped else size for axis, size in enumerate(pieces))
            positions = {axis: axis for axis in every if axis not in dropped}
            is_plain = len(dropped) < 2 and set(params.get("strides") or [1]) == {1}
            return cls(eqn, window, dropped, positions, every) if is_plain else None
        in_pieces, dropped, indexed, batched, _ = params["dimension_numbers"]
        positions = dict(zip((axis for axis in every if axis not in dropped), in_pieces))
        known_modes = _SCATTER_MODES if is_update(eqn) else _GATHER_MODES
        if batched or params["mode"] not in known_modes:
            return None
        window = tuple(pieces[positions[axis]] if axis in positions else 1 for axis in every)
        if all(window[a] == shape[a] or (window[a] == 1 and a in indexed) for a in split):
            return cls(eqn, window, tuple(dropped), positions, tuple(indexed))
        return None

    def indices_and_update(self, operands: Sequence[Any]) -> tuple[jax.Array, Sequence[jax.Array]]:
        """From the operands of `eqn` after the array. The update is a list of none or one."""
        eqn, updates = self.eqn, int(is_update(self.eqn))
        if "dimension_numbers" in eqn.params:
            return operands[0], operands[1:]
        starts = eqn.params.get("start_indices") or operands[updates:]
        sizes = array_type(eqn.invars[1] if updates else eqn.outvars[0]).shape
        # In a narrow type, the limit below would wrap around.
        starts = [i.astype(jnp.int32) if i.itemsize < 4 else i for i in map(jnp.asarray, starts)]
        limits = zip(starts, array_type(eqn.invars[0]).shape, sizes)
        index = jnp.stack(
            [jnp.clip(i, 0, whole - size).astype(jnp.int32) for i, whole, size in limits]
        )
        for axis in self.dropped:
            steps = np.arange(sizes[axis], dtype=np.int32)[:, None]
            index = index + steps * (np.arange(len(sizes)) == axis)
        return index, operands[:updates]

    def apply(self, array: jax.Array, indices: jax.Array, *update: jax.Array) -> jax.Array:
        """Do it to `array`, which may be one shard. An update drops indices that are outside."""
        eqn, lax = self.eqn, jax.lax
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
                array, indices, *update, lax.ScatterDimensionNumbers(*numbers), mode=mode
            )
        hints = {"mode": mode, "indices_are_sorted": False, "unique_indices": False}
        return eqn.primitive.bind(array, indices, *update, **{**eqn.params, **hints})
