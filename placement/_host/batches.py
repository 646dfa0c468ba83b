"""The axes of a batch: handing out the operands of its elements, and collecting their results."""

import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence

import jax.core
import jax.numpy as jnp
import numpy as np

from placement._compat import tracing
from placement._host.bodies import Call

# For each axis of a batch, one place on it, or all of it.
Index = tuple[int | slice, ...]
_ALL = slice(None)


class Batch:
    """How the host goes through the batch of a call.

    One pullback can serve several cotangents, so an axis that only those have gets an inner loop.

    Attributes:
        shape: That of the axes which a vectorized body gets whole.
        outer: How many different primals it loops over.
        inner: How many cotangents each of those has.
    """

    def __init__(self, call: Call) -> None:
        linear = call.kind == "cotangent"
        self._call, fixed = call, len(call.in_types) + call.handle
        self._inner = [linear and not any(axis.mapped[:fixed]) for axis in call.batch]
        self._whole = [bool(call.body.vectorized) and not inner for inner in self._inner]
        self._outer = [not (inner or whole) for inner, whole in zip(self._inner, self._whole)]
        self.shape = tuple(itertools.compress(call.batch_shape, self._whole))
        self.outer, self.inner = (
            math.prod(itertools.compress(call.batch_shape, chosen))
            for chosen in (self._outer, self._inner)
        )

    def places(self) -> Iterator[Index]:
        """The places of the outer loop."""
        pairs = zip(self._call.batch, self._outer)
        return itertools.product(*(range(axis.size) if is_ else [_ALL] for axis, is_ in pairs))

    def within(self, place: Index) -> Iterator[Index]:
        """The places of the inner loop, at one of the outer."""
        rows = zip(self._call.batch, self._inner, place)
        return itertools.product(*(range(axis.size) if is_ else [at] for axis, is_, at in rows))

    def pick(
        self, operands: Sequence[np.ndarray], which: Iterable[int], at: Index
    ) -> list[np.ndarray]:
        """Those operands at one place, as arrays that the user's code may change and keep."""
        return [self._pick(operands[i], i, at) for i in which]

    def _pick(self, operand: np.ndarray, i: int, at: Index) -> np.ndarray:
        call, index, sizes, is_shared = self._call, [], [], False
        for axis, place, is_whole, is_outer in zip(call.batch, at, self._whole, self._outer):
            if axis.mapped[i]:
                index.append(place)
                sizes += [axis.size] * is_whole
            elif is_whole:
                index.append(None)
                sizes.append(1 if call.stays_shared(i, axis) else axis.size)
            else:
                is_shared |= is_outer or place != _ALL
        piece = operand[*index, ...]
        if (shape := (*sizes, *piece.shape[len(sizes) :])) != piece.shape:
            return np.broadcast_to(piece, shape).copy()
        return piece.copy() if is_shared else piece

    def columns(self, operands: Sequence[np.ndarray]) -> list[Iterable[np.ndarray]]:
        """Each operand at every place. No axis may be whole or inner."""
        return [self._column(operand, i) for i, operand in enumerate(operands)]

    def _column(self, operand: np.ndarray, i: int) -> Iterable[np.ndarray]:
        axes = self._call.batch
        if not all(axis.mapped[i] for axis in axes):
            return (self._pick(operand, i, at) for at in self.places())
        rows = operand.reshape(self.outer, *operand.shape[len(axes) :])
        if rows.ndim > 1:
            return rows
        # Iterating a vector would give NumPy scalars, which cannot be written to.
        return (rows[n, ...] for n in range(self.outer))


def stored_types(call: Call) -> list[jax.core.ShapedArray]:
    """The arrays that hold the results of one element."""
    return [tracing.physical(jax.core.ShapedArray(t.shape, t.dtype)) for t in call.result_types]


class Collector:
    """The cotangents of one run of a call. Any thread may `put` those of a place."""

    def __init__(self, call: Call, types: Sequence[jax.core.ShapedArray]) -> None:
        self._call, self._types = call, types
        self._summed = [[call.is_summed(i, axis) for axis in call.batch] for i in range(len(types))]
        self._outs = [
            np.zeros(
                call.result_batch(i) + aval.shape,
                jnp.promote_types(aval.dtype, np.float32) if any(summed) else aval.dtype,
            )
            for i, (aval, summed) in enumerate(zip(types, self._summed))
        ]
        # Terms are added in the order of their places, so that no sum depends on the threads.
        self._lock, self._next, self._early = threading.Lock(), 0, dict[int, list[tuple]]()

    def put(self, number: int, at: Index, values: Sequence[np.ndarray]) -> None:
        terms = []
        for out, summed, value in zip(self._outs, self._summed, values):
            target = out[*(place for place, is_summed in zip(at, summed) if not is_summed), ...]
            whole = [is_summed for place, is_summed in zip(at, summed) if place == _ALL]
            if axes := tuple(n for n, is_summed in enumerate(whole) if is_summed):
                is_done = all(value.shape[n] == 1 for n in axes)
                value = value.squeeze(axes) if is_done else value.sum(axes, out.dtype)
            if value.shape != target.shape:
                raise self._call.error(
                    "gave a cotangent that is summed over the batch, where each element needs its "
                    "own. Return each cotangent in the shape that its argument came in."
                )
            if any(summed):
                terms.append((target, value))
            else:
                target[...] = value
        if terms:
            self._add(number, terms)

    def _add(self, number: int, terms: list[tuple]) -> None:
        with self._lock:
            is_next = number == self._next
            self._early[number] = terms if is_next else [(to, x.copy()) for to, x in terms]
            while self._next in self._early:
                for target, value in self._early.pop(self._next):
                    target += value
                self._next += 1

    def results(self) -> tuple[np.ndarray, ...]:
        return tuple(out.astype(t.dtype, copy=False) for out, t in zip(self._outs, self._types))
