"""`Stencils`: the points of a finite difference, and the derivatives that their samples give."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

from placement._differences import FiniteDifference
from placement._host import noise
from placement._host.bodies import Call
from placement._host.rounds import Put, Rounds, if_possible
from placement._host.signatures import Arrays
from placement._host.work import Row

# A change to the primals: which one, where in its flat form, and the new values.
Move = tuple[int, int | slice, float | np.ndarray]
# A function that is differentiated. It takes that many rows of primals, and puts their results.
Sampled = Callable[[Iterable[Row], int, Put], Rounds[None]]
# Far enough for a result that is rounded to a few digits to change, relative to the argument.
_WIDE_STEP = 2.0**-5


@dataclass(frozen=True)
class _Center:
    """The point at which a function is differentiated.

    Attributes:
        values: The active primals, with a row for each column of the Jacobian, and a column for
            each element of a vectorized batch. Steps have the same form.
        level: The results of `fun` there, which give the shapes and the types of all samples.
    """

    fun: Sampled
    primals: Arrays
    values: np.ndarray
    level: list[np.ndarray]


class Stencils:
    """Finite differences by the active primals of `call`.

    A *column* is one number of an active primal, and so one column of the Jacobian.

    Args:
        may_share: Whether the points may share the primals that they do not move.

    Attributes:
        width: How many columns there are.
    """

    def __init__(self, call: Call, batch: tuple[int, ...], may_share: bool) -> None:
        self._may_share = may_share
        self._call = call
        self._batch = batch
        self._sizes = {i: math.prod(call.in_types[i].shape) for i in call.active_in}
        self._columns = [(i, j) for i, size in self._sizes.items() for j in range(size)]
        self._spans = spans(self._sizes)
        self.width = len(self._columns)

    def by_input(self, array: np.ndarray) -> list[np.ndarray]:
        """Split the last axis, which has all the columns, into the active primals."""
        types = self._call.in_types
        front = array.shape[:-1]
        return [array[..., span].reshape(front + types[i].shape) for i, span in self._spans.items()]

    def slopes(
        self,
        rule: FiniteDifference,
        fun: Sampled,
        primals: Arrays,
        level: list[np.ndarray],
        wanted: Sequence[int],
    ) -> Rounds[Arrays]:
        """The blocks of the derivative of each wanted result of `fun`.

        A result in `level` that turns out to have been computed in float32 is given that type.
        """
        center = self._center(fun, primals, level)
        found: dict[int, np.ndarray] = {}
        for rounding, some in _by_precision(rule, level, wanted).items():
            found |= yield from self._slopes(rule, center, rounding, some)
        return [block for n in wanted for block in self.by_input(np.moveaxis(found[n], 0, -1))]

    def curvatures(
        self, rule: FiniteDifference, fun: Sampled, primals: Arrays, level: Arrays
    ) -> Rounds[Arrays]:
        """The blocks of the Hessian of each active output, from calls for each pair of columns."""
        center = self._center(fun, primals, list(level))
        wanted = self._call.active_out
        found: dict[int, np.ndarray] = {}
        for rounding, some in _by_precision(rule, level, wanted).items():
            found |= yield from self._curvatures(rule, center, rounding, some)
        rows = [row for n in wanted for row in self.by_input(np.moveaxis(found[n], 0, -1))]
        return [block for row in rows for block in self.by_input(np.moveaxis(row, 0, -1))]

    def _center(self, fun: Sampled, primals: Arrays, level: list[np.ndarray]) -> _Center:
        wide = widened(primals)
        count = math.prod(self._batch)
        flat = [wide[i].reshape(count, size) for i, size in self._sizes.items()]
        return _Center(fun, wide, np.concatenate(flat, axis=1).T, level)

    def _steps(self, rule: FiniteDifference, values: np.ndarray, scale: float) -> np.ndarray:
        """Steps that are added to `values` without rounding. Those we choose are powers of 2."""
        values = _without_infinities(values)
        with np.errstate(all="ignore"):
            if rule.step is None:
                return np.exp2(np.round(np.log2(scale * np.maximum(abs(values), 1))))
            given = np.concatenate([step.ravel() for step in self._call.given_steps(rule)])
            steps = (values + given[:, None]) - values
        if not steps.all():
            raise self._call.error(
                f"has a `step` that is lost in rounding at the value {values[steps == 0][0]:g}. "
                "Pass a larger `step=`."
            )
        return steps

    def _moves(self, values: np.ndarray) -> list[Move]:
        """For each column, the move that gives it its row of `values`."""
        if not self._batch:
            return [(i, j, x) for (i, j), x in zip(self._columns, values[:, 0].tolist())]
        sizes = self._sizes
        return [(i, slice(j, None, sizes[i]), x) for (i, j), x in zip(self._columns, values)]

    def _sampled(
        self, center: _Center, points: Sequence[Sequence[Move]], wanted: Sequence[int]
    ) -> Rounds[list[np.ndarray]]:
        """The `wanted` results at each point. A point is the center after some moves."""
        level, wide = center.level, center.primals
        outs = [
            (n, np.empty((len(points), *level[n].shape), _wide(level[n].dtype))) for n in wanted
        ]

        may_share, copy = self._may_share, np.ndarray.copy

        def rows() -> Iterator[Row]:
            for moves in points:
                args = list(wide if may_share else map(copy, wide))
                for i, where, value in moves:
                    if args[i] is wide[i]:
                        args[i] = wide[i].copy()
                    args[i].flat[where] = value
                yield args

        def put(number: int, found: Arrays) -> None:
            for n, out in outs:
                out[number] = found[n]

        yield from center.fun(rows(), len(points), put)
        return [out for _, out in outs]

    def _at_odd_point(self, center: _Center, scale: float, n: int) -> Rounds[np.ndarray]:
        """Result `n` at a point near the center, none of whose numbers are round."""
        shifts = scale / np.sqrt(np.arange(self.width)[:, None] + np.pi)
        odd = center.values + shifts * np.maximum(abs(_without_infinities(center.values)), 1)
        (samples,) = yield from self._sampled(center, [self._moves(odd)], [n])
        return samples[0]

    def _per_row(self, factors: np.ndarray, like: np.ndarray) -> np.ndarray:
        """Reshape `factors`, one for each row and element of the batch, to broadcast to `like`."""
        rest = like.ndim - 1 - len(self._batch)
        return factors.reshape(len(factors), *self._batch, *[1] * rest)

    def _slopes(
        self, rule: FiniteDifference, center: _Center, rounding: float, wanted: Sequence[int]
    ) -> Rounds[dict[int, np.ndarray]]:
        """The derivative of each wanted result, with the columns as its first axis."""
        is_central = rule.scheme == "central"
        steps = self._steps(rule, center.values, rounding ** (1 / 3 if is_central else 1 / 2))
        points = [[move] for move in self._moves(center.values + steps)]
        if is_central:
            points += [[move] for move in self._moves(center.values - steps)]
        is_checked = rule.step is None and noise.is_watched(self._call.body)
        slopes = {}
        for n, samples in zip(wanted, (yield from self._sampled(center, points, wanted))):
            if rule.step is None and (yield from self._is_float32(rule, center, samples, n)):
                center.level[n] = center.level[n].astype(np.float32)
                slopes |= yield from self._slopes(rule, center, _rounding(np.float32), [n])
                continue
            middle = center.level[n].astype(samples.dtype)
            ahead, behind = samples[: self.width], samples[self.width :]
            run = self._per_row(steps, ahead)
            with np.errstate(all="ignore"):
                if is_central:
                    rise = _difference(ahead, behind)
                    slopes[n] = rise / (2 * run)
                else:
                    rise = _difference(ahead, middle)
                    slopes[n] = rise / run
            if is_checked and samples.size and not noise.is_clearly_smooth(middle, samples, rise):
                gauge = noise.Gauge(middle, rise, run, rounding)
                yield from if_possible(self._check_slopes(center, steps, n, samples, gauge))
        return slopes

    def _is_float32(
        self, rule: FiniteDifference, center: _Center, samples: np.ndarray, n: int
    ) -> Rounds[bool]:
        """Whether result `n` is computed in float32, as `float(jnp.sum(x))` is, but is float64."""
        middle = center.level[n]
        if middle.dtype != np.float64 or not _fits_float32(samples):
            return False
        # A float32 computation may not notice so small a step at all. If its result is a round
        # number too, it is more likely a constant, unless the step was the tiny forward one.
        is_flat = (samples == middle).all()
        looks_constant = is_flat and noise.is_rounded(middle).all()
        if looks_constant and rule.scheme == "central":
            return False
        # The samples of a linear function in float64 can fit float32 too, but only at round
        # numbers. So can those that have lost digits by cancelling, but only close to the center.
        near = yield from self._at_odd_point(center, _rounding(np.float64) ** (1 / 3), n)
        if not _fits_float32(near):
            return False
        if looks_constant and (near == middle).all():
            return False
        sampling = self._at_odd_point(center, _rounding(np.float32) ** (1 / 3), n)
        if not is_flat:
            return _fits_float32((yield from sampling))
        # A constant needs no larger step, so the body may fail that far away.
        far = yield from if_possible(sampling)
        return far is not None and _fits_float32(far) and bool((far != middle).any())

    def _check_slopes(
        self, center: _Center, steps: np.ndarray, n: int, samples: np.ndarray, gauge: noise.Gauge
    ) -> Rounds[None]:
        """Warn if the steps are lost in noise. Only samples that look noisy cost further calls."""
        column = gauge.suspect_of_slopes(samples)
        if column is not None:
            reach = 1.0
            if len(samples) > self.width:
                further = yield from self._along(center, steps, n, column, [2])
                near = np.concatenate([samples[[self.width + column, column]], further])
                reach = gauge.reach(near, center.values[column], steps[column])
            yield from self._check_column(center, steps, n, column, gauge, reach)
        elif gauge.may_be_stuck(samples):
            further = yield from self._at_odd_point(center, _WIDE_STEP, n)
            if gauge.is_stuck(samples, further):
                noise.warn(self._call.body, steps)

    def _check_column(
        self,
        center: _Center,
        steps: np.ndarray,
        n: int,
        column: int,
        gauge: noise.Gauge,
        reach: float = 1,
    ) -> Rounds[None]:
        samples = yield from self._along(center, reach * steps, n, column, noise.OFFSETS)
        if gauge.is_noisy(samples, reach):
            noise.warn(self._call.body, steps[column])

    def _along(
        self, center: _Center, steps: np.ndarray, n: int, column: int, offsets: Iterable[float]
    ) -> Rounds[np.ndarray]:
        """Result `n` at these multiples of the step of one column."""
        points = [[self._moves(center.values + k * steps)[column]] for k in offsets]
        (samples,) = yield from self._sampled(center, points, [n])
        return samples

    def _curvatures(
        self, rule: FiniteDifference, center: _Center, rounding: float, wanted: Sequence[int]
    ) -> Rounds[dict[int, np.ndarray]]:
        """The Hessian of each wanted output, with the columns as its first two axes."""
        is_central = rule.scheme == "central"
        steps = self._steps(rule, center.values, rounding ** (1 / 4 if is_central else 1 / 3))
        ends = (1, -1) if is_central else (1, 0)
        first, second = np.triu_indices(self.width)
        points, corners = self._corners(center, steps, ends)
        areas = (ends[0] - ends[1]) ** 2 * steps[first] * steps[second]
        matrices = {}
        for n, samples in zip(wanted, (yield from self._sampled(center, points, wanted))):
            a, b, c, d = (samples[numbers] for numbers in corners)
            matrix = np.empty((self.width, self.width, *samples.shape[1:]), samples.dtype)
            with np.errstate(all="ignore"):
                bend = _difference(a, b) - _difference(c, d)
                matrix[first, second] = matrix[second, first] = bend / self._per_row(areas, bend)
            matrices[n] = matrix
            if rule.step is None and noise.is_watched(self._call.body) and samples.size:
                diagonal = first == second
                runs = self._per_row(areas[diagonal], bend)
                gauge = noise.Gauge(center.level[n].astype(samples.dtype), bend, runs, rounding)
                column = noise.largest_row(bend[diagonal])
                yield from if_possible(self._check_curvature(center, steps, n, column, gauge))
        return matrices

    def _check_curvature(
        self, center: _Center, steps: np.ndarray, n: int, column: int, gauge: noise.Gauge
    ) -> Rounds[None]:
        # A third difference of a smooth function is far below its second.
        near = yield from self._along(center, steps, n, column, noise.THIRD_OFFSETS)
        if gauge.suspects_curvature(near):
            yield from self._check_column(center, steps, n, column, gauge)

    def _corners(
        self, center: _Center, steps: np.ndarray, ends: tuple[int, int]
    ) -> tuple[list[list[Move]], list[list[int]]]:
        """The points of a Hessian, and for each of four corners, its point for each pair."""
        moves = {k: self._moves(center.values + k * steps) for k in range(-2, 3)}
        pairs = list(itertools.combinations_with_replacement(range(self.width), 2))
        numbers: dict[tuple[tuple[int, int], ...], int] = {}
        corners = []
        for a, b in itertools.product(ends, repeat=2):
            corner = []
            for p, q in pairs:
                shifts = [(a + b, p)] if p == q else [(a, p), (b, q)]
                point = tuple(shift for shift in shifts if shift[0])
                corner.append(numbers.setdefault(point, len(numbers)))
            corners.append(corner)
        return [[moves[k][column] for k, column in point] for point in numbers], corners


def _without_infinities(values: np.ndarray) -> np.ndarray:
    """What to choose steps for. No step moves an infinity, so the slope by that is zero."""
    return np.where(np.isinf(values), 0, values)


def _difference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a - b`, which is zero where both are the same infinity, as a masked logit is."""
    return np.where(a == b, 0, a - b)


def _rounding(dtype: np.typing.DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def _by_precision(
    rule: FiniteDifference, level: Arrays, wanted: Sequence[int]
) -> dict[float, Sequence[int]]:
    """Group the wanted results by their types' rounding error, for which a step is chosen."""
    if rule.step is not None:
        return {0.0: wanted}
    groups: dict[float, list[int]] = {}
    for n in wanted:
        groups.setdefault(_rounding(level[n].dtype), []).append(n)
    return dict(groups)


def _fits_float32(x: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(x, x.astype(np.float32))


def spans(sizes: dict[int, int]) -> dict[int, slice]:
    """The slice that each key occupies, when pieces of these sizes are laid end to end."""
    found = {}
    start = 0
    for key, size in sizes.items():
        found[key] = slice(start, start + size)
        start += size
    return found


def _wide(dtype: np.dtype) -> np.dtype:
    if not jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    if dtype.kind == "c":
        return np.dtype(np.complex128)
    return np.dtype(np.float64)


def widened(arrays: Arrays) -> list[np.ndarray]:
    return [x.astype(_wide(x.dtype), order="C") for x in arrays]
