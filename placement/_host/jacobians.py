"""Dense derivatives on the host: from the user's rules, or by central differences."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from placement._host.bodies import Call
from placement._host.runner import BodyRunner
from placement._host.signatures import Adapter, Arrays

# A change to the primals: which one, where in its flat form, and the new values.
Move = tuple[int, int | slice, float | np.ndarray]


class Dense:
    """The derivatives of the active outputs of `call` by its active primals.

    A *level* is the list of arrays of one order: the outputs, or the blocks of `Call.blocks`.
    Levels keep the precision that the user's code gave them, until they are returned. A
    *column* is one number of an active primal, and so one column of the Jacobian.

    Args:
        batch: The leading axes of every array, if the body is vectorized.
    """

    def __init__(self, call: Call, batch: tuple[int, ...], runner: BodyRunner) -> None:
        self._call = call
        self._batch = batch
        self._runner = runner
        self._body = call.body
        self._adapter = Adapter(call, batch, casts=False)
        self._value = runner.each(self._adapter.value_step())
        self._rule = runner.each(self._adapter.dense)
        self._vjp = runner.each(self._adapter.vjp)
        self._pull = runner.each(self._adapter.pull)
        forward = dataclasses.replace(call, kind="tangent", handle=False)
        self._jvp = runner.each(Adapter(forward, batch, casts=False).jvp)
        self._is_exact = callable(call.body.jacobian) or call.body.vjp or call.body.jvp
        sizes = {i: math.prod(call.in_types[i].shape) for i in call.active_in}
        self._columns = [(i, j) for i, size in sizes.items() for j in range(size)]
        self._spans = _spans(sizes)

    def levels(self, primals: Arrays) -> Arrays:
        """The results of a `dense` call."""
        outputs, jacobian = self._first(primals)
        if outputs is None:
            outputs = _copied(self._value(*_copied(primals)))
        found = [*outputs, *jacobian]
        if self._call.order == 2:
            found += self._second(primals, outputs, jacobian)
        results = []
        with np.errstate(over="ignore"):
            for array, declared in zip(found, self._call.result_types):
                if jnp.issubdtype(declared.dtype, jnp.inexact):
                    array = array.astype(declared.dtype, copy=False)
                results.append(array)
        return results

    def _first(self, primals: Arrays) -> tuple[Arrays | None, Arrays]:
        """The outputs, or `None` if the Jacobian was found without them, and the Jacobian."""
        if self._is_exact and self._body.jacobian != "finite_difference":
            return None, self._exact(*primals)
        outputs = _copied(self._value(*_widened(primals)))
        slopes = self._slopes(self._value, primals, outputs, self._call.active_out)
        return outputs, [block for slope in slopes for block in self._by_input(slope)]

    def _second(self, primals: Arrays, outputs: Arrays, jacobian: Arrays) -> Arrays:
        if callable(self._body.hessian):
            return self._rule(2, *_copied(primals))
        if not self._is_exact:
            wanted = self._call.active_out
            found: dict[int, Arrays] = {}
            for noise, some in _by_precision(outputs, wanted).items():
                found |= self._curvatures(primals, outputs, noise, some)
            return [block for n in wanted for block in found[n]]
        # The step depends on the precision of the rule's results, which can depend on the types of
        # its arguments. So the rule runs again on widened primals, like those of the samples.
        jacobian = list(self._exact(*_widened(primals)))
        slopes = self._slopes(self._exact, primals, jacobian, range(len(jacobian)))
        return [block for slope in slopes for block in self._by_input(slope)]

    def _exact(self, *primals: np.ndarray) -> Arrays:
        """The Jacobian from `jacobian=`, or else row by row from `vjp=`, or else from `jvp=`."""
        if callable(self._body.jacobian):
            return _copied(self._rule(1, *_copied(primals)))
        if self._body.vjp is None:
            return self._from_jvp(primals)
        return self._from_vjp(primals)

    def _from_jvp(self, primals: Sequence[np.ndarray]) -> Arrays:
        call = self._call
        like = [primals[i] for i in call.active_in]
        columns = [_copied(self._jvp(*_copied(primals), *unit)) for unit in self._basis(like)]
        blocks = []
        for n, out in enumerate(call.active_out):
            shape = self._batch + call.out_types[out].shape
            matrix = _stacked([column[n] for column in columns], shape, -1)
            blocks += self._by_input(matrix)
        return blocks

    def _from_vjp(self, primals: Sequence[np.ndarray]) -> Arrays:
        call, batch = self._call, self._batch
        outputs, pullback = self._vjp(*_copied(primals))
        like = [outputs[out] for out in call.active_out]
        rows = []
        for unit in self._basis(like):
            # The row of a complex output takes a second pull, for its imaginary part.
            turned = [1j * x if x.dtype.kind == "c" else x * 0 for x in unit]
            row = _copied(self._pull(pullback, *unit))
            if any(x.any() for x in turned):
                row = [a - 1j * b for a, b in zip(row, self._pull(pullback, *turned))]
            rows.append(row)
        sizes = {out: math.prod(call.out_types[out].shape) for out in call.active_out}
        blocks = []
        for out, span in _spans(sizes).items():
            for n, i in enumerate(call.active_in):
                shape = batch + call.in_types[i].shape
                block = _stacked([row[n] for row in rows[span]], shape, len(batch))
                blocks.append(block.reshape(batch + call.block_type(out, i).shape))
        return blocks

    def _basis(self, like: Arrays) -> Iterator[Arrays]:
        """Arrays like these, with a 1 at each position in turn, in every element of the batch."""
        for n, array in enumerate(like):
            size = math.prod(array.shape[len(self._batch) :])
            for j in range(size):
                unit = [np.zeros_like(x) for x in like]
                unit[n].flat[j::size] = 1
                yield unit

    def _by_input(self, array: np.ndarray) -> list[np.ndarray]:
        """Split the last axis, which has all the columns, into the active primals."""
        types = self._call.in_types
        front = array.shape[:-1]
        return [array[..., span].reshape(front + types[i].shape) for i, span in self._spans.items()]

    def _steps(self, primals: Arrays, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The values of the active primals and their steps, each with one row for each column.

        The steps are powers of two, so that they are added without rounding.
        """
        count = math.prod(self._batch)
        flat = [
            primals[i].reshape(count, span.stop - span.start) for i, span in self._spans.items()
        ]
        values = np.concatenate([x.astype(np.float64) for x in flat], axis=1).T
        with np.errstate(all="ignore"):
            return values, np.exp2(np.round(np.log2(scale * np.maximum(abs(values), 1))))

    def _moves(self, values: np.ndarray) -> list[Move]:
        """For each column, the move that gives it its row of `values`."""
        if not self._batch:
            return [(i, j, x) for (i, j), x in zip(self._columns, values[:, 0].tolist())]
        sizes = {i: span.stop - span.start for i, span in self._spans.items()}
        return [(i, slice(j, None, sizes[i]), x) for (i, j), x in zip(self._columns, values)]

    def _sampled(
        self,
        fun: Callable[..., Arrays],
        primals: Arrays,
        points: Sequence[Sequence[Move]],
        level: Arrays,
        wanted: Sequence[int],
    ) -> list[np.ndarray]:
        """The `wanted` results of `fun` at each point. A point is `primals` after some moves.

        `level` has the results of `fun` at `primals`, which give the shapes and the types.
        """
        wide = _widened(primals)
        outs = {n: np.empty((len(points), *level[n].shape), _wide(level[n].dtype)) for n in wanted}
        pairs = list(outs.items())
        copy = np.ndarray.copy

        def run(some: Iterator[tuple[int, Sequence[Move]]]) -> None:
            for number, moves in some:
                args = list(map(copy, wide))
                for i, where, value in moves:
                    args[i].flat[where] = value
                found = fun(*args)
                for n, out in pairs:
                    out[number] = found[n]

        self._runner.spread(run, points, len(points))
        return list(outs.values())

    def _per_row(self, factors: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Reshape `factors`, one for each row and element of the batch, to broadcast to `like`."""
        rest = like.ndim - 1 - len(self._batch)
        return factors.reshape(len(factors), *self._batch, *[1] * rest)

    def _slopes(
        self,
        fun: Callable[..., Arrays],
        primals: Arrays,
        level: list[np.ndarray],
        wanted: Sequence[int],
    ) -> list[np.ndarray]:
        """The derivative of each wanted result of `fun`, with the columns as its last axis.

        A result in `level` that turns out to have been computed in float32 is given that type.
        """
        slopes = {}
        for noise, some in _by_precision(level, wanted).items():
            values, steps = self._steps(primals, noise ** (1 / 3))
            points = []
            for side in (steps, -steps):
                points += [[move] for move in self._moves(values + side)]
            for n, samples in zip(some, self._sampled(fun, primals, points, level, some)):
                if (
                    level[n].dtype == np.float64
                    and _fits_float32(samples)
                    and (samples != level[n]).any()
                ):
                    # The result may have been computed in float32, as `float(jnp.sum(x))` is. The
                    # samples of a linear function in float64 can fit float32 too, but only at round
                    # numbers. So one more sample, at a point that is not round, decides.
                    odd = values + steps / np.sqrt(np.arange(len(steps))[:, None] + np.pi)
                    if _fits_float32(*self._sampled(fun, primals, [self._moves(odd)], level, [n])):
                        level[n] = level[n].astype(np.float32)
                        (slopes[n],) = self._slopes(fun, primals, level, [n])
                        continue
                with np.errstate(all="ignore"):
                    rise = samples[: len(steps)] - samples[len(steps) :]
                    slopes[n] = np.moveaxis(rise / self._per_row(2 * steps, rise), 0, -1)
        return [slopes[n] for n in wanted]

    def _curvatures(
        self, primals: Arrays, outputs: Arrays, noise: float, wanted: Sequence[int]
    ) -> dict[int, Arrays]:
        """The Hessian of each wanted output, from four calls of the body per pair of columns."""
        count = len(self._columns)
        values, steps = self._steps(primals, noise ** (1 / 4))
        moves = {k: self._moves(values + k * steps) for k in range(-2, 3)}
        first, second = np.triu_indices(count)
        points = []
        for a, b in itertools.product((1, -1), repeat=2):
            for p, q in zip(first.tolist(), second.tolist()):
                if p == q:
                    points.append([moves[a + b][p]])
                else:
                    points.append([moves[a][p], moves[b][q]])
        blocks = {}
        for n, samples in zip(wanted, self._sampled(self._value, primals, points, outputs, wanted)):
            corners = np.split(samples, 4)
            matrix = np.empty((count, count, *samples.shape[1:]), samples.dtype)
            with np.errstate(all="ignore"):
                bend = (corners[0] - corners[1]) - (corners[2] - corners[3])
                bend /= self._per_row(4 * steps[first] * steps[second], bend)
            matrix[first, second] = matrix[second, first] = bend
            rows = self._by_input(np.moveaxis(matrix, 0, -1))
            blocks[n] = [block for row in rows for block in self._by_input(np.moveaxis(row, 0, -1))]
        return blocks


def _by_precision(level: Arrays, wanted: Sequence[int]) -> dict[float, list[int]]:
    """Group the wanted results by their types' rounding error. Each group needs its own step."""
    groups: dict[float, list[int]] = {}
    for n in wanted:
        groups.setdefault(float(jnp.finfo(level[n].dtype).eps), []).append(n)
    return groups


def _fits_float32(x: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(x, x.astype(np.float32))


def _spans(sizes: dict[int, int]) -> dict[int, slice]:
    """The slice that each key occupies, when pieces of these sizes are laid end to end."""
    spans = {}
    start = 0
    for key, size in sizes.items():
        spans[key] = slice(start, start + size)
        start += size
    return spans


def _stacked(arrays: Arrays, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """Like `np.stack` for arrays of this `shape`, except that there may be none."""
    if arrays:
        return np.stack(arrays, axis)
    return np.moveaxis(np.zeros((0, *shape)), 0, axis)


def _copied(arrays: Arrays) -> list[np.ndarray]:
    """Copies, because the user's code may change its arguments and reuse the arrays it returns."""
    return [x.copy() for x in arrays]


def _wide(dtype: np.dtype) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128)
    return np.dtype(np.float64)


def _widened(arrays: Arrays) -> list[np.ndarray]:
    return [x.astype(_wide(x.dtype), order="C") for x in arrays]
