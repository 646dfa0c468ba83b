"""Running work on worker processes or on an executor: chunks, their sizes, and their order."""

import abc
import heapq
import math
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from placement._compat.context import Settings
from placement._host import workers
from placement._host.bodies import Body
from placement._host.work import Item, Work, items_of

_POLL_SECONDS = 0.02
# A chunk lasts this many times as long as it takes to send one, within these bounds.
_USEFUL_RATIO = 20
_LEAST_SECONDS, _MOST_SECONDS = 0.02, 2.0
_MOST_ITEMS = 1000
_MOST_BYTES = 64 << 20


class Outcome(NamedTuple):
    """What a routine has returned, or else its exception."""

    result: Any = None
    error: BaseException | None = None


@dataclass
class Landing:
    """What has become of a chunk.

    Attributes:
        outcomes: By their positions in the chunk. The other items have to be sent again.
        seconds: How long those calls took, if that is known.
        goes_singly: Whether the other items must now be sent one at a time.
    """

    outcomes: dict[int, Outcome] = field(default_factory=dict)
    seconds: float | None = None
    goes_singly: bool = False


@dataclass(frozen=True)
class Chunk:
    """Items that are sent together, and what is needed to run them.

    Attributes:
        seat: Which of the site's places it has taken.
        budget: After this many seconds, no further call of it starts.
        isolated: Wraps a function that runs the user's code in this process.
        wake: To be called, from any thread, when it may have ended.
    """

    body: Body
    settings: Settings
    items: Sequence[Item]
    seat: int
    budget: float
    isolated: Callable[[Callable[..., Any]], Callable[..., Any]]
    wake: Callable[..., None]


class Flight(abc.ABC):
    """A chunk that has been sent."""

    @abc.abstractmethod
    def poll(self) -> Landing | None:
        """`None` until it has ended, died or run out of time."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """Nobody waits for it any more."""


class Site(abc.ABC):
    """Where the calls of one function run. It must not hold the function, which it outlives.

    Attributes:
        width: How many chunks may be in flight, from all threads together.
        keeps_pullbacks: Whether a pullback that `vjp` makes there comes back.
    """

    keeps_pullbacks = False

    def __init__(self, width: int) -> None:
        self.width = width
        self.seats: dict[tuple[int, int], _Run] = {}
        self.waiting: set[_Run] = set()
        # The runs that have work and no seat, longest first, each with its section.
        self.line: dict[_Run, int] = {}
        # By the name of a routine, how long its latest calls took.
        self.seconds: dict[str, float] = {}
        # What it costs to send a chunk and to get its results.
        self.overhead = 0.002

    @abc.abstractmethod
    def launch(self, chunk: Chunk) -> Flight: ...

    def section(self) -> int:
        """Which set of seats this thread takes from."""
        return 0

    def run(
        self, body: Body, settings: Settings, isolated: Callable[..., Any], works: Sequence[Work]
    ) -> None:
        """Do `works`. Of the exceptions that they let through, the first row's is raised."""
        run = _Run(self, body, settings, isolated, works)
        try:
            self.waiting.add(run)
            run.finish()
        finally:
            self.line.pop(run, None)
            self.waiting.discard(run)
            run.abandon()


class _Sent(NamedTuple):
    flight: Flight
    items: Sequence[Item]
    since: float


class _Run:
    """One thread's work at a site. That thread sends the chunks and takes in their results."""

    def __init__(
        self,
        site: Site,
        body: Body,
        settings: Settings,
        isolated: Callable[..., Any],
        works: Sequence[Work],
    ) -> None:
        self._site = site
        self._body = body
        self._settings = settings
        self._isolated = isolated
        self._total = self._unsent = sum(work.count for work in works)
        self._fresh = items_of(works)
        # A heap of the items that have been taken from `_fresh`, and are still to be sent.
        self._waiting: list[Item] = []
        self._single: set[int] = set()
        self._sent: dict[tuple[int, int], _Sent] = {}
        self._failures: dict[int, BaseException] = {}
        self._first_failure = math.inf
        self._gives_up_at = math.inf
        self._events = events = queue.SimpleQueue[None]()
        # A pool may keep its last task, and with it this function. So that must not hold the body.
        self.wake = lambda *_: events.put(None)

    def finish(self) -> None:
        while True:
            self._send()
            if self._peek() is None and not self._must_wait():
                break
            try:  # noqa: SIM105  (`suppress` would show `Empty` as the context of a Ctrl-C.)
                self._events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                pass
            self._receive()
        if self._failures:
            raise self._failures.pop(min(self._failures))

    def abandon(self) -> None:
        self._failures.clear()
        try:
            for sent in self._sent.values():
                sent.flight.abandon()
        finally:
            for seat, holder in self._site.seats.copy().items():
                if holder is self:
                    self._leave(seat)

    def _must_wait(self) -> bool:
        if time.monotonic() < self._gives_up_at:
            return bool(self._sent)
        return any(sent.items[0].order < self._first_failure for sent in self._sent.values())

    def _peek(self) -> Item | None:
        """The next item to send. After a failure, only those before it are still wanted."""
        while self._waiting and self._waiting[0].work.is_over:
            heapq.heappop(self._waiting)
        if not self._waiting:
            item = next(self._fresh, None)
            if item is None:
                return None
            self._waiting.append(item)
        if self._waiting[0].order > self._first_failure:
            return None
        return self._waiting[0]

    def _send(self) -> None:
        section = self._site.section()
        for number in range(self._site.width):
            seat = section, number
            first = self._peek()
            if first is None:
                return
            if seat in self._sent or not self._takes(seat):
                continue
            budget = min(max(_USEFUL_RATIO * self._site.overhead, _LEAST_SECONDS), _MOST_SECONDS)
            items = self._take(self._size(first, budget))
            chunk = Chunk(
                self._body, self._settings, items, number, budget, self._isolated, self.wake
            )
            since = time.monotonic()
            self._sent[seat] = _Sent(self._site.launch(chunk), items, since)

    def _takes(self, seat: tuple[int, int]) -> bool:
        """Take `seat` if it is free and nobody has waited longer, or a long batch would keep it."""
        site = self._site
        section, _ = seat
        line = [run for run, its_section in site.line.copy().items() if its_section == section]
        is_next = not line or line[0] is self
        if is_next and site.seats.setdefault(seat, self) is self:
            site.line.pop(self, None)
            return True
        if not self._sent:
            site.line.setdefault(self, section)
        return False

    def _leave(self, seat: tuple[int, int]) -> None:
        self._sent.pop(seat, None)
        self._site.seats.pop(seat, None)
        for run in self._site.waiting.copy():
            if run is not self:
                run.wake()

    def _size(self, first: Item, budget: float) -> int:
        """How many items the next chunk gets, so that all seats get about as many."""
        seconds = self._site.seconds.get(first.work.routine.name)
        if seconds is None or first.order in self._single:
            return 1
        width = self._site.width
        most = min(max(budget // max(seconds, 1e-9), 1), _MOST_ITEMS)
        rounds = math.ceil(self._total / (width * most))
        share = math.ceil(self._unsent / (width - len(self._sent)))
        return max(min(math.ceil(self._total / (width * rounds)), share), 1)

    def _take(self, size: int) -> list[Item]:
        items: list[Item] = []
        seen: set[int] = set()
        added = 0  # The bytes beyond those of the first item, which may all be shared.
        while len(items) < size and added < _MOST_BYTES and self._peek() is not None:
            item = heapq.heappop(self._waiting)
            if items:
                added += sum(getattr(x, "nbytes", 0) for x in item.row if id(x) not in seen)
            seen.update(map(id, item.row))
            items.append(item)
        self._unsent -= len(items)
        return items

    def _receive(self) -> None:
        for seat, sent in list(self._sent.items()):
            took = time.monotonic() - sent.since
            landing = sent.flight.poll()
            if landing is None:
                continue
            self._leave(seat)
            self._learn(sent, landing, took)
            for position, item in enumerate(sent.items):
                if position in landing.outcomes:
                    self._deliver(item, landing.outcomes[position])
                    continue
                heapq.heappush(self._waiting, item)
                self._unsent += 1
                if landing.goes_singly:
                    self._single.add(item.order)

    def _learn(self, sent: _Sent, landing: Landing, took: float) -> None:
        if landing.seconds is None or not landing.outcomes:
            return
        site = self._site
        site.seconds[sent.items[0].work.routine.name] = landing.seconds / len(landing.outcomes)
        # One slow trip, such as that for which a worker starts, must not decide.
        site.overhead = min(max(took - landing.seconds, 1e-4), 4 * site.overhead)

    def _deliver(self, item: Item, outcome: Outcome) -> None:
        if item.work.is_over:
            return
        try:
            if outcome.error is None:
                item.work.put(item.number, outcome.result)
            else:
                item.work.fail(item.number, outcome.error)
        except BaseException as error:
            if error is not outcome.error:
                raise
            self._failures[item.order] = error
            self._first_failure = min(self._first_failure, item.order)
            self._gives_up_at = min(self._gives_up_at, time.monotonic() + workers.GRACE_SECONDS)
