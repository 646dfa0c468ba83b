"""Computations that call the user's code in rounds, where each needs the results of the last.

Such a computation is a generator that yields the calls of each round. Those of many elements of a
batch then run together, so that no worker is idle while any of them has a call to make.
"""

import functools
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeVar

from placement._errors import PlacementError
from placement._host.runner import BodyRunner
from placement._host.work import Routine, Row, Work

T = TypeVar("T")
Put = Callable[[int, Any], None]


class Round(NamedTuple):
    """The first fields of a `Work`. With `excuse`, a failure calls that and is dropped."""

    routine: Routine
    rows: Iterable[Row]
    size: int
    put: Put
    excuse: Callable[[], None] | None = None


Rounds = Generator[Round, None, T]


def if_possible(rounds: Rounds[T]) -> Rounds[T | None]:
    """Calls that the result does not need. Their first failure is dropped, and gives `None`."""
    failures: list[None] = []
    while not failures:
        try:
            one = next(rounds)
        except StopIteration as finished:
            return finished.value
        yield one._replace(excuse=lambda: failures.append(None))
    return None


def run_together(
    runner: BodyRunner,
    elements: dict[int, Rounds[Any]],
    put: Put,
    fail: Callable[[int, BaseException], None],
) -> None:
    """Run `elements` to their ends. `put` gets the result of each, or `fail` its first failure."""
    works: dict[int, Work] = {}

    def end(number: int, excuse: Callable[[], None] | None, _: int, error: BaseException) -> None:
        if excuse is not None and isinstance(error, Exception):
            excuse()
            works[number].is_over = True
        elif elements.pop(number, None) is not None:
            fail(number, error)
            works[number].is_over = True

    while elements:
        works.clear()
        for number, rounds in list(elements.items()):
            try:
                routine, rows, size, keep, excuse = next(rounds)
                failed = functools.partial(end, number, excuse)
                works[number] = Work(routine, rows, size, keep, failed)
            except StopIteration as finished:
                del elements[number]
                put(number, finished.value)
            except PlacementError as error:
                del elements[number]
                fail(number, error)
        if works:
            runner.run(list(works.values()))
