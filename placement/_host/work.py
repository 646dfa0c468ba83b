"""`Routine` and `Work`: calls of the user's code, in a form that can run in any process."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Row = Sequence[Any]


class Request(NamedTuple):
    """One call of a body or of a rule, with the arguments as the user's code gets them.

    Attributes:
        rule: The field of `Body` that has the function.
        cotangents: For `vjp`, those that its pullback is then applied to.
    """

    rule: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    cotangents: Sequence[Any] | None = None


@dataclass(frozen=True)
class Routine:
    """A function of one row of arrays, which calls the user's code.

    Attributes:
        name: Routines of one name take about as long as each other.
        here: Makes the call in this process, and checks its result.
        request: From the same row, what another process needs to make the call.
        read: From what the user's code returned there, what `here` would have returned.
        calls: How often it enters the user's code. Each of those times has the whole timeout.
        statics: The leaves of the arguments that are no arrays. Calls share them.
    """

    name: str
    here: Callable[..., Any]
    request: Callable[..., Request]
    read: Callable[[Any], Any]
    calls: int = 1
    statics: Sequence[object] = ()


@dataclass(slots=True)
class Work:
    """The calls of a routine on `count` rows. They are independent, and end in any order.

    Attributes:
        put: Gets the number of a row and its result. It must copy the arrays that it keeps.
        fail: Gets the number of a row and its exception, which it raises or deals with.
        is_over: Set it to skip the rows that have not started.
    """

    routine: Routine
    rows: Iterable[Row]
    count: int
    put: Callable[[int, Any], None]
    fail: Callable[[int, BaseException], None]
    is_over: bool = False

    def run(self, rows: Iterator[tuple[int, Row]]) -> None:
        """Make the calls of some numbered rows, on this thread."""
        here, put = self.routine.here, self.put
        for number, row in rows:
            try:
                result = here(*row)
            except BaseException as error:
                self.fail(number, error)
                if self.is_over:
                    return
            else:
                put(number, result)


class Item(NamedTuple):
    """One row of some work. `order` counts the rows of all the work that runs together."""

    order: int
    work: Work
    number: int
    row: Row


def items_of(works: Sequence[Work]) -> Iterator[Item]:
    first = 0
    for work in works:
        for number, row in enumerate(work.rows):
            if work.is_over:
                break
            yield Item(first + number, work, number, row)
        first += work.count


def copied(value: Any) -> Any:
    """`value` with a copy of each array in its plain tuples and lists.

    The user's code may change its arguments, and reuse the arrays that it returns.
    """
    if isinstance(value, np.ndarray):
        return value.copy()
    if type(value) in (tuple, list):
        return type(value)(map(copied, value))
    return value
