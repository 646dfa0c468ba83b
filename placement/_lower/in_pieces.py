"""Sending a callback the arrays in host memory that `_passes/streaming/staging.py` has chosen.

One callback opens a *delivery*, and returns its number. A loop then fetches each piece, and
hands it to a callback that copies it into a NumPy array. The segment's own callback gets the number
in place of each array. None of the earlier callbacks raises, since a copy may be in flight.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from placement._host import interrupts
from placement._host.bodies import Step
from placement._lower import copies
from placement._lower.devices import Arrays, Devices
from placement._passes.ir import HostSegment
from placement._passes.packing import Packing
from placement._passes.streaming import staging

_NUMBER = ShapedArray((), np.int32)
_NO_DELIVERY = 0


class _Deliveries:
    """The host's side. A delivery is a buffer's array by its index, or else what went wrong.

    Args:
        avals: The type of each buffer that comes in pieces, by its index.
    """

    def __init__(self, avals: dict[int, ShapedArray]) -> None:
        self._avals = avals
        self._numbers = itertools.count()
        self._open: dict[int, dict[int, Any]] = {}

    @interrupts.shielded
    def open(self, flag: np.ndarray) -> tuple[np.ndarray]:
        number = _NO_DELIVERY
        if not flag:
            number = 1 + next(self._numbers) % (1 << 30)
            self._open[number] = {}
        return (np.array(number, np.int32),)

    def adding(self, index: int, axis: int) -> Step:
        """The callback for the pieces of one buffer."""
        aval = self._avals[index]

        @interrupts.shielded
        def add(number: np.ndarray, start: np.ndarray, piece: np.ndarray) -> tuple[np.ndarray]:
            arrays = self._open.get(int(number))
            if arrays is None or isinstance(arrays.get(index), BaseException):
                return (number,)
            try:
                if index not in arrays:
                    arrays[index] = np.empty(aval.shape, aval.dtype)
                rows = slice(int(start), int(start) + piece.shape[axis])
                arrays[index][(slice(None),) * axis + (rows,)] = piece
            except BaseException as error:
                arrays[index] = error
            return (number,)

        return add

    def delivering(self, callback: Step, first_buffer: int) -> Step:
        """`callback`, with the arrays in place of the numbers among its operands.

        The delivery ends even if `callback` runs nothing. One that is polled gets its arrays in the
        first round, and reads no operand after that.
        """

        @interrupts.shielded
        def deliver(*given: np.ndarray) -> tuple[np.ndarray, ...]:
            operands = list(given)
            number = int(operands[first_buffer + min(self._avals)])
            for index, array in self._open.pop(number, {}).items():
                operands[first_buffer + index] = array
            return callback(*operands)

        return deliver


class Sender:
    """The JAX code that sends the staged operands of one segment, which may have none."""

    def __init__(self, segment: HostSegment, packing: Packing, devices: Devices) -> None:
        self._devices = devices
        self._axes = {packing.buffers.index((i,)): axis for i, axis in segment.staged.items()}
        self._deliveries = _Deliveries({index: packing.avals[index] for index in self._axes})

    def checked(self, work: Step) -> Step:
        """`work`, which first raises what went wrong in a delivery, such as a `MemoryError`."""
        if not self._axes:
            return work
        return functools.partial(_unless_failed, work)

    def send(self, callback: Step, flags: Arrays, buffers: Arrays) -> tuple[Step, Arrays]:
        """Send the pieces. Returns the callback to call next, and its buffers."""
        if not self._axes:
            return callback, buffers
        flag = flags[0] if flags else jnp.int32(0)
        number = self._call(self._deliveries.open, [flag])
        for index, axis in self._axes.items():
            # Without the barrier, the compiler could fetch all the small arrays at once.
            number, array = jax.lax.optimization_barrier((number, buffers[index]))
            number = self._send_one(number, array, self._deliveries.adding(index, axis), axis)
        rest = [number if index in self._axes else x for index, x in enumerate(buffers)]
        return self._deliveries.delivering(callback, len(flags)), rest

    def _send_one(self, number: jax.Array, array: jax.Array, add: Step, axis: int) -> jax.Array:
        count, rows = staging.pieces_of(jax.typeof(array), axis)

        def send_piece(index: jax.Array, number: jax.Array) -> jax.Array:
            start, piece = copies.piece_of(array, index, rows, axis)
            return self._call(add, [number, start, copies.fetch(piece)])

        if count == 1:
            return self._call(add, [number, jnp.int32(0), copies.fetch(array)])
        return jax.lax.fori_loop(np.int32(0), np.int32(count), send_piece, number)

    def _call(self, fun: Step, operands: Sequence[jax.Array]) -> jax.Array:
        return self._devices.call_once(fun, operands, [_NUMBER], ordered=False)[0]


def _unless_failed(work: Step, *buffers: np.ndarray) -> tuple[np.ndarray, ...]:
    for buffer in buffers:
        if isinstance(buffer, BaseException):
            raise buffer
    return work(*buffers)
