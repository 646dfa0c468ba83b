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
    Levels keep the precision that the user's code gave them, until they are returned.

    Args:
        batch: The leading axes of every array, if the body is vectorized.
    """

    def __init__(self, call: Call, batch: tuple[int, ...], runner: BodyRunner) -> None:
        self._call, self._batch, self._runner = call, batch, runner
        self._body, self._adapter = call.body, Adapter(call, batch, casts=False)
        self._value = runner.each(self._adapter.value_step())
        self._rule, self._vjp = runner.each(self._adapter.dense), runner.each(self._adapter.vjp)
        self._pull = runner.each(self._adapter.pull)
        forward = dataclasses.replace(call, kind="tangent", handle=False)
        self._jvp = runner.each(Adapter(forward, batch, casts=False).jvp)
        self._is_exact = callable(call.body.jacobian) or call.body.vjp or call.body.jvp
        sizes = {i: math.prod(call.in_types[i].shape) for i in call.active_in}
        self._columns = [(i, j) for i, size in sizes.items() for j in range(size)]
        self._spans = {i: slice(n - size, n) for (i, size), n in _with_totals(sizes)}

    def levels(self, primals: Arrays) -> Arrays:
        """The results of a `dense` call."""
        outputs, jacobian = self._first(primals)
        if outputs is None:
            outputs = _copied(self._value(*_copied(primals)))
        found = [*outputs, *jacobian]
        if self._call.order == 2:
            found += self._second(primals, outputs, jacobian)
        with np.errstate(over="ignore"):
            return [
                x.astype(t.dtype, copy=False) if jnp.issubdtype(t.dtype, jnp.inexact) else x
                for x, t in zip(found, self._call.result_types)
            ]

    def _first(self, primals: Arrays) -> tuple[Arrays | None, Arrays]:
        """The outputs, if they were needed, and the Jacobian."""
        if self._is_exact and self._body.jacobian != "finite_difference":
            return None, self._exact(*primals)
        outputs = _copied(self._value(*_widened(primals)))
        slopes = self._slopes(self._value, primals, outputs, self._call.active_out)
        return outputs, [block for slope in slopes for block in self._by_input(slope)]

    def _second(self, primals: Arrays, outputs: Arrays, jacobian: Arrays) -> Arrays:
        if callable(self._body.hessian):
            return self._rule(2, *_copied(primals))
        if not self._is_exact:
            found, wanted = dict[int, Arrays](), self._call.active_out
            for noise, some in _by_precision(outputs, wanted).items():
                found |= self._curvatures(primals, outputs, noise, some)
            return [block for n in wanted for block in found[n]]
        # The precision of the rule shows only on the arguments that it will get.
        jacobian = list(self._exact(*_widened(primals)))
        slopes = self._slopes(self._exact, primals, jacobian, range(len(jacobian)))
        return [block for slope in slopes for block in self._by_input(slope)]

    def _exact(self, *primals: np.ndarray) -> Arrays:
        """The Jacobian from `jacobian=`, or else row by row from `vjp=`, or else from `jvp=`."""
        call, batch = self._call, self._batch
        if callable(self._body.jacobian):
            return _copied(self._rule(1, *_copied(primals)))
        if self._body.vjp is None:
            like = [primals[i] for i in call.active_in]
            shapes = [batch + call.out_types[out].shape for out in call.active_out]
            found = [_copied(self._jvp(*_copied(primals), *x)) for x in self._basis(like)]
            return [
                block
                for n, shape in enumerate(shapes)
                for block in self._by_input(_stacked([x[n] for x in found], shape, -1))
            ]
        outputs, pullback = self._vjp(*_copied(primals))
        like, rows = [outputs[out] for out in call.active_out], []
        for unit in self._basis(like):
            turned = [1j * x if x.dtype.kind == "c" else x * 0 for x in unit]
            rows.append(_copied(self._pull(pullback, *unit)))
            if any(x.any() for x in turned):
                rows[-1] = [a - 1j * b for a, b in zip(rows[-1], self._pull(pullback, *turned))]
        sizes = {out: math.prod(call.out_types[out].shape) for out in call.active_out}
        blocks = []
        for (out, size), end in _with_totals(sizes):
            for n, i in enumerate(call.active_in):
                shape, declared = batch + call.in_types[i].shape, call.block_type(out, i)
                block = _stacked([row[n] for row in rows[end - size : end]], shape, len(batch))
                blocks.append(block.reshape(batch + declared.shape))
        return blocks

    def _basis(self, like: Arrays) -> Iterator[Arrays]:
        """Arrays like these, with a 1 at each position in turn, in every element of the batch."""
        for n, array in enumerate(like):
            for j in range(size := math.prod(array.shape[len(self._batch) :])):
                unit = [np.zeros_like(x) for x in like]
                unit[n].flat[j::size] = 1
                yield unit

    def _by_input(self, array: np.ndarray) -> list[np.ndarray]:
        """Split the last axis, which has all the columns, into the active primals."""
        types, front = self._call.in_types, array.shape[:-1]
        return [array[..., span].reshape(front + types[i].shape) for i, span in self._spans.items()]

    def _steps(self, primals: Arrays, scale: float) -> tuple[np.ndarray, np.ndarray]:
        """The active values and their steps, by column. A power of two adds without rounding."""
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
        """The `wanted` results of `fun`, which are like those in `level`, at each point."""
        wide = _widened(primals)
        outs = {n: np.empty((len(points), *level[n].shape), _wide(level[n].dtype)) for n in wanted}
        pairs, copy = list(outs.items()), np.ndarray.copy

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
        """`factors`, which has one for each row and element, in a shape to scale `like` by."""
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
            points = [[move] for side in (steps, -steps) for move in self._moves(values + side)]
            for n, samples in zip(some, self._sampled(fun, primals, points, level, some)):
                if (
                    level[n].dtype == np.float64
                    and _fits_float32(samples)
                    and (samples != level[n]).any()
                ):
                    # Such as `float(jnp.sum(x))`. A linear function in float64 can fit too, but
                    # not at a point that is no round number.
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
        """The Hessian of each wanted output from the body alone: four points for two columns."""
        count = len(self._columns)
        values, steps = self._steps(primals, noise ** (1 / 4))
        moves = {k: self._moves(values + k * steps) for k in range(-2, 3)}
        first, second = np.triu_indices(count)
        points = [
            [moves[a + b][p]] if p == q else [moves[a][p], moves[b][q]]
            for a, b in itertools.product((1, -1), repeat=2)
            for p, q in zip(first.tolist(), second.tolist())
        ]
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
    """The wanted results by the rounding error of their types. Each needs a step of its own."""
    groups: dict[float, list[int]] = {}
    for n in wanted:
        groups.setdefault(float(jnp.finfo(level[n].dtype).eps), []).append(n)
    return groups


def _fits_float32(x: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(x, x.astype(np.float32))


def _with_totals(sizes: dict[int, int]) -> Iterator[tuple[tuple[int, int], int]]:
    return zip(sizes.items(), itertools.accumulate(sizes.values()))


def _stacked(arrays: Arrays, shape: tuple[int, ...], axis: int) -> np.ndarray:
    return np.stack(arrays, axis) if arrays else np.moveaxis(np.zeros((0, *shape)), 0, axis)


def _copied(arrays: Arrays) -> list[np.ndarray]:
    """The user's code may change what it gets, and reuse what it returns."""
    return [x.copy() for x in arrays]


def _wide(dtype: np.dtype) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.complex128 if dtype.kind == "c" else np.float64)


def _widened(arrays: Arrays) -> list[np.ndarray]:
    return [x.astype(_wide(x.dtype), order="C") for x in arrays]
