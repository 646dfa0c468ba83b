"""Background segments: starting each as early as it can, and awaiting it as late.

The equation of such a segment stays where it starts. An equation of `await_p` stands where its
results arrive, and independent work lies between the two.
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from placement import _jaxprs
from placement._host.bodies import Body
from placement._passes.ir import Block, Unit, await_p
from placement._passes.schedule import Before

# A running segment holds its operands and a thread, so a long unrolled loop must not start all of
# its segments at once.
MOST_IN_FLIGHT = 8


def overlapped(block: Block) -> Block:
    """An assembled block, in the order that overlaps its background segments."""
    starts = [unit for unit in block.units if unit.segment and unit.segment.can_overlap]
    if not starts:
        return block
    order = _Order(block, starts)
    for number, start in enumerate(starts):
        order.start(start, starts[number + 1 : number + MOST_IN_FLIGHT])
    return block.with_units(order.finish())


def _dependencies(block: Block, starts: Sequence[Unit]) -> tuple[Before, Mapping[Unit, Unit]]:
    """What each unit must follow, and for some of `starts` the effect that its wait must follow.

    A background body fails only at its wait, so it may start before an earlier effect.
    """
    before = {unit: list(others) for unit, others in block.dependencies.items()}
    effect_before: dict[Unit, Unit] = {}
    python = {unit for unit in starts if unit.segment and unit.segment.bodies}
    for first, second in block.ordered_pairs():
        if second in python:
            effect_before[second] = first
        elif first not in python:
            before[second].append(first)
    for first, second in (
        *_starts_before_effects(block, python),
        *_runs_of_one_body(block, python),
    ):
        before[second].append(first)
    return before, effect_before


def _starts_before_effects(block: Block, starts: set[Unit]) -> Iterator[tuple[Unit, Unit]]:
    """Pairs of a background body's start and the effect that must wait for that body.

    Effects keep their own order, so each start is paired only with the next effect. A loop that
    holds an effect does not wait, since that loop is the work to run beside the body.
    """
    waiting: list[Unit] = []
    for unit in block.units:
        if unit in starts:
            waiting.append(unit)
        elif unit.segment and unit.has_exact_effect:
            for start in waiting:
                yield start, unit
            waiting = []


def _runs_of_one_body(block: Block, starts: set[Unit]) -> Iterator[tuple[Unit, Unit]]:
    """Pairs that keep control flow that calls a body in order with the background runs of it."""
    in_background: set[Body] = set()
    for start in starts:
        if start.segment:
            in_background |= start.segment.bodies
    # For each body, the last control flow that calls it, and the runs of it that started since.
    last_holder: dict[Body, Unit] = {}
    started_since: dict[Body, list[Unit]] = collections.defaultdict(list)
    for unit in block.units:
        if unit in starts and unit.segment:
            for body in unit.segment.bodies:
                started_since[body].append(unit)
                if body in last_holder:
                    yield last_holder[body], unit
            continue
        for body in _bodies_inside(unit) & in_background:
            for start in started_since.pop(body, ()):
                yield start, unit
            if body in last_holder:
                yield last_holder[body], unit
            last_holder[body] = unit


def _bodies_inside(unit: Unit) -> set[Body]:
    bodies: set[Body] = set()
    for block in unit.blocks:
        for segment in block.segments():
            bodies |= segment.bodies
    return bodies


class _Order:
    """Places the units of a block one by one.

    Where a start must wait for an earlier segment, only the work that the user wrote before it goes
    first. So each segment of an unrolled loop overlaps the work of its own step.
    """

    def __init__(self, block: Block, starts: Sequence[Unit]) -> None:
        self._index = {unit: i for i, unit in enumerate(block.units)}
        self._before, self._effect_before = _dependencies(block, starts)
        self._starts = set(starts)
        # The units that have not been placed yet, in their order.
        self._left = dict.fromkeys(block.units)
        # For each segment that has started and not been awaited, its place in `_placed`.
        self._in_flight: dict[Unit, int] = {}
        self._placed: list[Unit] = []

    def start(self, start: Unit, upcoming: Sequence[Unit]) -> None:
        """Place `start`, after all that it needs."""
        if start not in self._left:
            return
        needed = self._needed_by(start)
        reads_one = any(other in self._in_flight for unit in needed for other in self._before[unit])
        if reads_one or len(self._in_flight) >= MOST_IN_FLIGHT:
            for other in upcoming:
                if other in self._left and self._is_ready(other):
                    self._place(other)
            self._place_what_is_ready(self._index[start])
        for unit in needed:
            self._place(unit)

    def _needed_by(self, last: Unit) -> list[Unit]:
        """The unplaced units that `last` needs, in their order, and `last` itself."""
        needed = {last}
        waiting = [last]
        for unit in waiting:
            for other in self._before[unit]:
                if other in self._left and other not in needed:
                    needed.add(other)
                    waiting.append(other)
        return sorted(needed, key=self._index.__getitem__)

    def finish(self) -> list[Unit]:
        while self._left:
            self._place_what_is_ready(len(self._index))
            if self._left:
                self._place(next(iter(self._left)))
        while self._in_flight:
            self._await(next(iter(self._in_flight)))
        return self._placed

    def _is_ready(self, unit: Unit) -> bool:
        return not any(u in self._left or u in self._in_flight for u in self._before[unit])

    def _place_what_is_ready(self, end: int) -> None:
        candidates = []
        for unit in self._left:
            if self._index[unit] >= end:
                break
            candidates.append(unit)
        for unit in candidates:
            if unit not in self._starts and self._is_ready(unit):
                self._place(unit)

    def _place(self, unit: Unit) -> None:
        """Await the segments that `unit` needs, and place it if it has not been placed by then.

        Awaiting a segment can place other units, and `unit` may be one of them.
        """
        for other in self._before[unit]:
            if other in self._in_flight:
                self._await(other)
        is_start = unit in self._starts
        while is_start and unit in self._left and len(self._in_flight) >= MOST_IN_FLIGHT:
            self._await(next(iter(self._in_flight)))
        if unit in self._left:
            if is_start:
                self._in_flight[unit] = len(self._placed)
            del self._left[unit]
            self._placed.append(unit)

    def _await(self, start: Unit) -> None:
        place = self._in_flight.pop(start)
        effect = self._effect_before.get(start)
        if effect is not None and effect in self._left:
            for unit in self._needed_by(effect):
                self._place(unit)
        if place == len(self._placed) - 1 and not self._in_flight:
            return  # Nothing runs beside it, so one plain crossing is cheaper.
        (eqn,) = start.eqns
        early = _jaxprs.fresh(eqn.outvars)
        self._placed[place] = dataclasses.replace(start, eqns=[eqn.replace(outvars=early)])
        self._placed.append(Unit((eqn.replace(list(early), primitive=await_p),), start.scope))
