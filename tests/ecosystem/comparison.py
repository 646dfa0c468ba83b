"""Comparing a program that holds a mark with the same program without it."""

from placement import on_host
from tests.support import ROUTES, assert_same, counted


def assert_mark_changes_nothing(run, callbacks, tolerance=1e-5):
    """`run(mark)` gives one result with no mark and on each route.

    Args:
        run: Builds a program, with `mark` applied to some function in it, and runs it.
        callbacks: A container of the numbers of callbacks that the callback route may run.
        tolerance: For floating-point results.
    """
    expected = run(lambda fun: fun)
    for via in ROUTES:
        result, ran = counted(run, on_host(via=via))
        assert_same(result, expected, tolerance)
        assert ran in (callbacks if via == "callback" else [0]), via


def at_least(count):
    return range(count, 10**9)
