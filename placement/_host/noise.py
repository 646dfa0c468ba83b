"""Telling whether the step that we chose for a finite difference is lost in the body's noise.

The samples of the difference itself say whether there is reason to doubt. Only then is the body
sampled at more points along one column, and noise is what no smooth curve through those explains.

An adaptive solver is smooth between the jumps at which it changes its steps, but its slope there is
not that of the solution. Such a piece bends sharply, so the samples then reach far enough to find
the next jump, though never beyond the distance over which a smooth function would change its form.
"""

import functools
import warnings
import weakref

import numpy as np

from placement._host.bodies import Body

# Where a doubtful column is sampled, in steps. They are uneven, so that no staircase lines up.
OFFSETS = -1.0, -0.87, -0.71, -0.53, -0.32, -0.13, 0.17, 0.36, 0.59, 0.73, 0.91, 1.0
# With the center, these give a third difference on each side.
THIRD_OFFSETS = -2.0, -1.0, 1.0, 2.0

# Noise matters from this share of a result's largest difference.
_SHARE = 0.01
# It never matters below this many roundings, or if it moves a derivative by less than this.
_ROUNDINGS = 1000
_LEAST_ERROR = 1e-3
# A central difference is doubted if its two halves differ by this share of it.
_BENT = 1e-3
# The furthest that a doubtful column is sampled, as a share of its value.
_MOST_REACH = 2.0**-10
# A forward difference is doubted if its result would change this many times over in one unit.
_STEEP = 1000
# A result with no more digits than this has been rounded, as in a file of text.
_DIGITS = 9

_warned = weakref.WeakKeyDictionary[Body, object]()


def is_watched(body: Body) -> bool:
    return body not in _warned


def warn(body: Body, steps: np.ndarray) -> None:
    mine = object()
    if _warned.setdefault(body, mine) is not mine:
        return
    try:
        warnings.warn(
            f"The finite differences of {body.label} cannot be trusted: its result is not smooth "
            f"around the step of {steps.max():.1e} that was chosen for it, as happens with a "
            "solver's tolerance or with rounded output. Pass a step that suits it, as in "
            "`placement.finite_difference(step=0.01)`. docs/science.md says how to choose one.",
            stacklevel=1,
        )
    except Warning:
        _warned.pop(body, None)  # Warnings are errors, so the next call must fail too.
        raise


def is_clearly_smooth(middle: np.ndarray, samples: np.ndarray, rise: np.ndarray) -> bool:
    """A quick test for the usual central difference, which `Gauge` would not doubt either."""
    if len(samples) == len(rise):
        return False
    with np.errstate(all="ignore"):
        bend = abs(2 * (samples[: len(rise)] - middle) - rise).max(0)
        is_straight = (bend < _BENT * abs(rise).max(0)).all()
    return bool(is_straight and not is_rounded(samples[0]).any())


class Gauge:
    """Judges the samples of one result, each of whose numbers has a scale of its own.

    Args:
        middle: The result at the center.
        differences: Those that the derivative is made of, along the first axis.
        runs: What they are divided by, for each column.
        rounding: The rounding error of the result's type.
    """

    def __init__(
        self, middle: np.ndarray, differences: np.ndarray, runs: np.ndarray, rounding: float
    ) -> None:
        self._middle = middle
        self._runs = runs
        # The share of a smooth change that the fitted curve may leave unexplained.
        self._misfit = max(1e-6, _ROUNDINGS * rounding)
        with np.errstate(all="ignore"):
            size = abs(middle)
            self._signal = abs(differences).max(0)
            # A small result that hardly varies is in small units. One that does is near a zero.
            unit = np.where(self._signal < size / 100, np.minimum(size, 1), 1)
            self._size = np.maximum(size, unit)
            floor = np.maximum(
                _ROUNDINGS * rounding * self._size, _LEAST_ERROR * unit * runs.min(0)
            )
            self._limit = np.maximum(floor, _SHARE * self._signal)
            # The step of a narrower type is too large for the samples to reach any further.
            share = _BENT if rounding < 1e-10 else _SHARE
            self._doubted_from = np.maximum(floor, share * self._signal)
        self._is_rounded = is_rounded(middle)

    def suspect_of_slopes(self, samples: np.ndarray) -> int | None:
        """The column that looks noisiest, if any looks noisy."""
        width = len(self._runs)
        with np.errstate(all="ignore"):
            ahead = samples[:width] - self._middle
            if len(samples) > width:
                doubt = abs(ahead + (samples[width:] - self._middle)) / self._doubted_from
            else:
                doubt = abs(ahead) / (_STEEP * self._size * self._runs)
            if self._is_rounded.any():
                moves = self._moves_in_stairs(samples)
                doubt = np.where(moves[:width] | moves[-width:], 2 + doubt, doubt)
            if (doubt > 1).any():
                return largest_row(doubt)
        return None

    def _moves_in_stairs(self, samples: np.ndarray) -> np.ndarray:
        """Where a rounded result has moved. Its stairs can be even, and so look like a line."""
        return is_rounded(samples).all(0) & self._is_rounded & (samples != self._middle)

    def suspects_curvature(self, samples: np.ndarray) -> bool:
        """`samples` are at `THIRD_OFFSETS`."""
        with np.errstate(all="ignore"):
            a, b, c, d = samples - self._middle
            thirds = np.maximum(abs(a - 3 * b - c), abs(d - 3 * c - b))
            return bool((thirds > self._limit).any() or self._moves_in_stairs(samples).any())

    def reach(self, samples: np.ndarray, values: np.ndarray, steps: np.ndarray) -> float:
        """Over how many steps to sample a column, given its `samples` at -1, 1 and 2 steps."""
        if self._moves_in_stairs(samples).any():
            return 1  # Over more steps, the stairs would be small beside the slope.
        with np.errstate(all="ignore"):
            behind, ahead, further = samples - self._middle
            second, third = abs(ahead + behind), abs(further - 3 * ahead - behind)
            smooth = np.minimum(self._signal / second / 4, np.sqrt(self._signal / third))
            most = _MOST_REACH * np.maximum(abs(values), 1)
            # The body may be defined on one side of zero only.
            most = np.where(values == 0, most, np.minimum(most, abs(values) / 2))
            reach = min(np.nan_to_num(smooth, nan=np.inf).min(), (most / steps).min())
        return max(float(reach), 1)

    def is_noisy(self, samples: np.ndarray, reach: float) -> bool:
        """`samples` are at `reach` times the `OFFSETS`."""
        with np.errstate(all="ignore"):
            changes = samples - self._middle
            unexplained = abs(np.tensordot(_residuals(), changes, 1)).max(0)
            limit = np.maximum(reach * self._limit, _SHARE * abs(changes[0] + changes[-1]))
            limit = np.maximum(limit, self._misfit * abs(changes).max(0))
            return bool((unexplained > limit).any())

    def may_be_stuck(self, samples: np.ndarray) -> bool:
        return bool(self._is_rounded.any() and self._flat(samples).any())

    def is_stuck(self, samples: np.ndarray, further: np.ndarray) -> bool:
        """Whether a rounded result has not moved at all, though it does `further` away."""
        with np.errstate(all="ignore"):
            # Less than half of the last digit is the last bits of a smooth function near its limit.
            has_moved = abs(further - self._middle) > abs(self._middle) * 10.0**-_DIGITS / 2
        return bool((self._flat(samples) & has_moved & is_rounded(further)).any())

    def _flat(self, samples: np.ndarray) -> np.ndarray:
        return self._is_rounded & (self._middle != 0) & (samples == self._middle).all(0)


def largest_row(values: np.ndarray) -> int:
    sizes = np.nan_to_num(abs(values), posinf=0).reshape(len(values), -1)
    return int(sizes.max(1).argmax())


def is_rounded(values: np.ndarray) -> np.ndarray:
    """Which of them have only a few decimal digits."""
    with np.errstate(all="ignore"):
        size = abs(values)
        digits = size * 10.0 ** (_DIGITS - 1 - np.floor(np.log10(size)))
        return (abs(digits - np.round(digits)) < 1e-6) | (size == 0)


@functools.cache
def _residuals() -> np.ndarray:
    """The matrix from changes at `OFFSETS` to what a polynomial and a kink at 0 leave of them."""
    offsets = np.array([0, *OFFSETS])
    curves = np.column_stack([np.vander(offsets, 7), abs(offsets)])
    return (np.eye(len(offsets)) - curves @ np.linalg.pinv(curves))[:, 1:]
