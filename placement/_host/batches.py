"""The axes of a batch: handing out the operands of its elements, and collecting their results."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.core
import jax.numpy as jnp
import numpy as np

from placement._compat import tracing
from placement._host.bodies import Call

# A place in a batch. For each axis, it has either one position or a slice of the whole axis.
Index = tuple[int | slice, ...]
_ALL = slice(None)


class Batch:
    """How the host goes through the batch of a call.

    Each axis is of one of three kinds. An axis that only the cotangents have is *inner*: it gets an
    inner loop, because one pullback can serve all of those cotangents. Any other axis is *whole* if
    the body is vectorized and so takes it at once, or else *outer*, with an outer loop.

    Attributes:
        shape: The sizes of the whole axes.
        outer: How many different primals the outer loop goes through.
        inner: How many cotangents each of those has.
        loops: Whether there is an outer loop. Without one, the body is called once.
    """

    def __init__(self, call: Call) -> None:
        self._call = call
        linear = call.kind == "cotangent"
        fixed = len(call.in_types)  # The number of operands before the cotangents.
        if call.handle:
            fixed += 1
        self._inner = [linear and not any(axis.mapped[:fixed]) for axis in call.batch]
        self._whole = [bool(call.body.vectorized) and not inner for inner in self._inner]
        self._outer = [not (inner or whole) for inner, whole in zip(self._inner, self._whole)]
        sizes = call.batch_shape
        self.shape = tuple(itertools.compress(sizes, self._whole))
        self.outer = math.prod(itertools.compress(sizes, self._outer))
        self.inner = math.prod(itertools.compress(sizes, self._inner))
        self.loops = any(self._outer)
        self.outer_shape = tuple(itertools.compress(sizes, self._outer))

    def numbers(self, chosen: np.ndarray | None) -> Sequence[int]:
        """The numbers of the places of the outer loop at which an element is `chosen`."""
        if chosen is None:
            return range(self.outer)
        others = tuple(n for n, is_outer in enumerate(self._outer) if not is_outer)
        return np.flatnonzero(np.broadcast_to(chosen, self._call.batch_shape).any(others)).tolist()

    def place(self, number: int) -> Index:
        """The place of the outer loop that has this number."""
        at: list[int | slice] = []
        for axis, is_outer in zip(self._call.batch[::-1], self._outer[::-1]):
            if is_outer:
                number, position = divmod(number, axis.size)
                at.append(position)
            else:
                at.append(_ALL)
        return tuple(at[::-1])

    def describe(self, number: int) -> str:
        """How messages refer to that place. Nested `vmap`s give one position each."""
        positions = tuple(at for at in self.place(number) if at != _ALL)
        return f"element {positions[0] if len(positions) == 1 else positions}"

    def within(self, place: Index) -> Iterator[Index]:
        """The places of the inner loop, at one place of the outer loop."""
        choices = []
        for axis, is_inner, at in zip(self._call.batch, self._inner, place):
            if is_inner:
                choices.append(range(axis.size))
            else:
                choices.append([at])
        return itertools.product(*choices)

    def pick(
        self, operands: Sequence[np.ndarray], which: Iterable[int], at: Index
    ) -> list[np.ndarray]:
        """The operands `which` at one place, as arrays that the user's code may change and keep."""
        return [self._pick(operands[i], i, at) for i in which]

    def _pick(self, operand: np.ndarray, i: int, at: Index) -> np.ndarray:
        call = self._call
        index = []
        sizes = []  # The sizes that the result has on the whole axes.
        is_shared = False  # Whether other places read the same part of the operand.
        for axis, place, is_whole, is_outer in zip(call.batch, at, self._whole, self._outer):
            if axis.mapped[i]:
                index.append(place)
                if is_whole:
                    sizes.append(axis.size)
            elif is_whole:
                index.append(None)
                if call.stays_shared(i, axis):
                    sizes.append(1)
                else:
                    sizes.append(axis.size)
            elif is_outer or place != _ALL:
                is_shared = True
        piece = operand[*index, ...]
        shape = (*sizes, *piece.shape[len(sizes) :])
        if shape != piece.shape:
            return np.broadcast_to(piece, shape).copy()
        if is_shared:
            return piece.copy()
        return piece

    def rows(
        self, operands: Sequence[np.ndarray], numbers: Sequence[int], may_share: bool
    ) -> Iterable[Sequence[np.ndarray]]:
        """The operands at each of these places of the outer loop.

        With `may_share`, what several places read is one array, and not a copy for each.
        """
        if not self._call.batch:
            return [operands]
        if not self.loops:
            return [self.pick(operands, range(len(operands)), self.place(0))]
        if not operands:
            return [()] * len(numbers)
        return zip(*(self._column(x, i, numbers, may_share) for i, x in enumerate(operands)))

    def _column(
        self, operand: np.ndarray, i: int, numbers: Sequence[int], may_share: bool
    ) -> Iterable[np.ndarray]:
        has = [axis.mapped[i] for axis in itertools.compress(self._call.batch, self._outer)]
        sizes = list(itertools.compress(self.outer_shape, has))
        rows = operand.reshape((math.prod(sizes), *operand.shape[len(sizes) :]))
        if all(has) and len(numbers) == self.outer and rows.ndim > 1:
            return rows
        # Indexing a vector without `...` would give NumPy scalars, which cannot be written to.
        if all(has):
            return (rows[n, ...] for n in numbers)
        shape = [size if is_there else 1 for size, is_there in zip(self.outer_shape, has)]
        sources = np.broadcast_to(np.arange(len(rows)).reshape(shape), self.outer_shape)
        wanted = sources.ravel()[list(numbers)].tolist()
        if may_share:
            return map(functools.cache(lambda n: rows[n, ...]), wanted)
        return (rows[n, ...].copy() for n in wanted)


def stored_types(call: Call) -> list[jax.core.ShapedArray]:
    """The types of the arrays that hold the results of one element."""
    return [tracing.physical(jax.core.ShapedArray(t.shape, t.dtype)) for t in call.result_types]


class Results:
    """Collects the results of the elements `numbers`. Others, and those that fail, are zeros."""

    def __init__(
        self,
        batch: Batch,
        types: Sequence[jax.core.ShapedArray],
        numbers: Sequence[int],
        may_fail: bool,
    ) -> None:
        self._batch = batch
        self._types = types
        self._numbers = numbers
        self._outs: Sequence[np.ndarray] | None = None
        if batch.loops:
            new = np.zeros if may_fail else np.empty
            self._outs = [new((len(numbers), *aval.shape), aval.dtype) for aval in types]

    def putter(self) -> Callable[[int, Sequence[np.ndarray]], None]:
        """The function that takes the results of the n-th of those elements, on any thread."""
        outs = self._outs
        if outs is None:
            return self._put_whole

        def put(n: int, results: Sequence[np.ndarray]) -> None:
            for out, result in zip(outs, results):
                out[n] = result

        if len(outs) != 1:
            return put
        (only,) = outs  # The usual case, for which an inner loop would be much of the cost.

        def put_one(n: int, results: Sequence[np.ndarray]) -> None:
            (only[n],) = results

        return put_one

    def _put_whole(self, _: int, results: Sequence[np.ndarray]) -> None:
        self._outs = results

    def arrays(self) -> tuple[np.ndarray, ...]:
        batch, outs = self._batch, self._outs
        if outs is None:
            return tuple(np.zeros(batch.shape + aval.shape, aval.dtype) for aval in self._types)
        if not batch.loops:
            return tuple(outs)
        arrays = []
        for out in outs:
            whole = out
            if len(out) < batch.outer:
                whole = np.zeros((batch.outer, *out.shape[1:]), out.dtype)
                whole[self._numbers] = out
            arrays.append(whole.reshape(batch.outer_shape + out.shape[1:]))
        return tuple(arrays)


class Collector:
    """Collects the cotangents of one run of a call. Any thread may `put` those of one place."""

    def __init__(self, call: Call, types: Sequence[jax.core.ShapedArray]) -> None:
        self._call = call
        self._types = types
        self._summed: list[list[bool]] = []  # For each result, which axes it is summed over.
        self._outs: list[np.ndarray] = []
        for i, aval in enumerate(types):
            summed = [call.is_summed(i, axis) for axis in call.batch]
            dtype = aval.dtype
            if any(summed):
                dtype = jnp.promote_types(dtype, np.float32)
            self._summed.append(summed)
            self._outs.append(np.zeros(call.result_batch(i) + aval.shape, dtype))
        # Terms are added in the order of their places, so that no sum depends on the timing of the
        # threads. Terms that arrive before their turn wait in `_early`.
        self._lock = threading.Lock()
        self._next = 0
        self._early: dict[int, list[tuple]] = {}

    def put(self, number: int, at: Index, values: Sequence[np.ndarray]) -> None:
        terms = []
        for out, summed, value in zip(self._outs, self._summed, values):
            kept = [place for place, is_summed in zip(at, summed) if not is_summed]
            target = out[*kept, ...]
            # The leading axes of `value` are the whole axes of the batch.
            whole = [is_summed for place, is_summed in zip(at, summed) if place == _ALL]
            axes = tuple(n for n, is_summed in enumerate(whole) if is_summed)
            if axes:
                if all(value.shape[n] == 1 for n in axes):
                    value = value.squeeze(axes)  # There is nothing left to sum.
                else:
                    value = value.sum(axes, out.dtype)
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
            if number != self._next:
                # These terms have to wait, and the user's code may reuse its arrays meanwhile.
                terms = [(target, value.copy()) for target, value in terms]
            self._early[number] = terms
            while self._next in self._early:
                for target, value in self._early.pop(self._next):
                    target += value
                self._next += 1

    def results(self) -> tuple[np.ndarray, ...]:
        return tuple(out.astype(t.dtype, copy=False) for out, t in zip(self._outs, self._types))
