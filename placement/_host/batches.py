"""The axes of a batch: handing out the operands of its elements, and collecting their results."""

import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator, Sequence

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
        self._choices: list[Sequence[int | slice]] = []
        for axis, is_outer in zip(call.batch, self._outer):
            self._choices.append(range(axis.size) if is_outer else [_ALL])
        # For each operand, which of the outer axes it has.
        outer_axes = itertools.compress(call.batch, self._outer)
        self._has = list(zip(*(axis.mapped for axis in outer_axes)))
        self._only_place = (_ALL,) * len(sizes)

    def numbers(self, chosen: np.ndarray | None) -> Sequence[int]:
        """The numbers of the places of the outer loop at which an element is `chosen`."""
        if chosen is None:
            return range(self.outer)
        others = tuple(n for n, is_outer in enumerate(self._outer) if not is_outer)
        return np.flatnonzero(np.broadcast_to(chosen, self._call.batch_shape).any(others)).tolist()

    def places(self) -> Iterator[Index]:
        """The places of the outer loop."""
        return itertools.product(*self._choices)

    def describe(self, number: int) -> str:
        """How messages refer to a place of the outer loop, with a position for each `vmap`."""
        positions = tuple(map(int, np.unravel_index(number, self.outer_shape)))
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

    def with_every_axis(self, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Views of the operands, with size 1 on each axis of the batch that they do not have."""
        views = []
        for i, operand in enumerate(operands):
            index = [_ALL if axis.mapped[i] else None for axis in self._call.batch]
            views.append(operand[*index, ...])
        return views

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

    def only_row(self, operands: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """The operands of the one call, if there is no outer loop."""
        if not self._call.batch:
            return operands
        return self.pick(operands, range(len(operands)), self._only_place)

    def rows(
        self, operands: Sequence[np.ndarray], numbers: Sequence[int], may_share: bool
    ) -> Iterable[Sequence[np.ndarray]]:
        """The operands at each of these places of the outer loop.

        With `may_share`, what several places read is one array, and not a copy for each.
        """
        if not self.loops:
            return [self.only_row(operands)]
        if not operands:
            return [()] * len(numbers)
        return zip(*[self._column(x, i, numbers, may_share) for i, x in enumerate(operands)])

    def _column(
        self, operand: np.ndarray, i: int, numbers: Sequence[int], may_share: bool
    ) -> Iterable[np.ndarray]:
        has = self._has[i]
        if all(has):
            rows = operand.reshape(self.outer, *operand.shape[len(has) :])
            if len(numbers) == self.outer and rows.ndim > 1:
                return rows
            # Indexing a vector without `...` would give NumPy scalars, which cannot be written to.
            return (rows[n, ...] for n in numbers)
        if not any(has):
            shared = itertools.repeat(operand, len(numbers))
            return shared if may_share else map(np.ndarray.copy, shared)
        shape = [size if is_there else 1 for size, is_there in zip(self.outer_shape, has)]
        rows = operand.reshape(math.prod(shape), *operand.shape[sum(has) :])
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
        # The usual one result, for which an inner loop would be much of the cost.
        self._only: np.ndarray | None = None
        if batch.loops:
            new = np.zeros if may_fail else np.empty
            self._outs = [new((len(numbers), *aval.shape), aval.dtype) for aval in types]
            if len(types) == 1:
                self._only = self._outs[0]

    def put(self, n: int, results: Sequence[np.ndarray]) -> None:
        """Take the results of the `n`-th of those elements, on any thread."""
        if self._only is not None:
            (self._only[n],) = results
        elif self._batch.loops:
            for out, result in zip(self._outs or (), results):
                out[n] = result
        else:
            self._outs = results

    def arrays(self) -> tuple[np.ndarray, ...]:
        batch, outs = self._batch, self._outs
        if outs is None:
            return tuple(np.zeros(batch.shape + aval.shape, aval.dtype) for aval in self._types)
        if not batch.loops:
            return tuple(outs)
        if len(self._numbers) < batch.outer:
            outs = list(map(self._among_zeros, outs))
        return tuple([out.reshape(batch.outer_shape + out.shape[1:]) for out in outs])

    def _among_zeros(self, out: np.ndarray) -> np.ndarray:
        whole = np.zeros((self._batch.outer, *out.shape[1:]), out.dtype)
        whole[self._numbers] = out
        return whole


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
