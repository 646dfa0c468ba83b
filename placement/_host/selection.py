"""The chosen elements of a batch, as a smaller batch for a vectorized body."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from placement._host.bodies import Axis, Call


class Selection:
    """The elements at which a gate is true.

    The axes that the gate has are *gated*. The chosen elements lie along the first of those, and
    the other gated axes get size 1, so that the body sees as many axes as it would without a gate.

    Args:
        call: The call on the whole batch, without its gate.
        gated: The positions of the gated axes in the batch.
        gate: An array with just those axes.

    Attributes:
        call: The call on the smaller batch.
    """

    def __init__(self, call: Call, gated: Sequence[int], gate: np.ndarray) -> None:
        self._whole = call
        self._gated = list(gated)
        self._places = np.nonzero(gate)
        axes = [call.batch[n] for n in gated]
        mapped = tuple(map(any, zip(*(axis.mapped for axis in axes))))
        summed = frozenset.intersection(*(axis.summed for axis in axes))
        batch = list(call.batch)
        for n in gated:
            batch[n] = Axis(1, mapped, summed)
        batch[gated[0]] = Axis(len(self._places[0]), mapped, summed)
        self.call = dataclasses.replace(call, batch=tuple(batch))

    def operands(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [self._operand(operand, i) for i, operand in enumerate(operands)]

    def _operand(self, operand: np.ndarray, i: int) -> np.ndarray:
        has = [axis.mapped[i] for axis in self._whole.batch]
        if not any(has[n] for n in self._gated):
            return operand
        chosen = self._gated_in_front(operand, has)[self._index(has)]
        front = range(len(self._gated))
        chosen = np.moveaxis(np.expand_dims(chosen, tuple(front[1:])), front, self._gated)
        lacking = tuple(n for n, axis in enumerate(self.call.batch) if not axis.mapped[i])
        return chosen.squeeze(lacking)

    def scatter(self, results: Sequence[np.ndarray], outs: Sequence[np.ndarray]) -> None:
        """Put the results of the smaller batch into `outs`, which are zeros for the whole one."""
        for i, (result, out) in enumerate(zip(results, outs)):
            has = [not self._whole.is_summed(i, axis) for axis in self._whole.batch]
            if not any(has[n] for n in self._gated):
                out[...] = result
                continue
            kept = [not self.call.is_summed(i, axis) for axis in self.call.batch]
            rows = self._gated_in_front(result, kept).squeeze(tuple(range(1, len(self._gated))))
            target = self._gated_in_front(out, has)
            if all(has[n] for n in self._gated):
                target[self._places] = rows
            else:
                np.add.at(target, self._index(has), rows)

    def _gated_in_front(self, array: np.ndarray, has: Sequence[bool]) -> np.ndarray:
        """A view with all axes of the batch, the gated ones first. Those it lacks have size 1."""
        full = np.expand_dims(array, tuple(n for n, is_there in enumerate(has) if not is_there))
        return np.moveaxis(full, self._gated, range(len(self._gated)))

    def _index(self, has: Sequence[bool]) -> tuple[np.ndarray, ...]:
        return tuple(places * has[n] for n, places in zip(self._gated, self._places))
