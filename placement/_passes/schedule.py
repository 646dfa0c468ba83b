"""Ordering units so that they cross as seldom as their dependencies and effects allow.

The two sides take turns: the device has the even turns, and the host the odd ones. Each unit goes
in the earliest turn of its side. That gives as many host turns as the longest chain of dependencies
that alternates between the sides, and no order can have fewer.

Background work is scheduled in the device's turns. If it shared a crossing with other host work,
the device would have to wait for it.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from placement import _jaxprs
from placement._passes.ir import Block, DisjointSets, Route, Unit
from placement._targets.target import Target

# For each unit, the units that must run before it.
Before = Mapping[Unit, Sequence[Unit]]
_ROUTES: tuple[Route, ...] = ("callback", "compute_on")


@dataclass(frozen=True)
class Group:
    """Units that run together: on the host by `route`, or on the device if that is `None`."""

    route: Route | None
    units: list[Unit]


def schedule(block: Block, target: Target) -> list[Group]:
    work = block.units
    if not any(unit.host for unit in work):
        return [Group(None, list(work))]
    before = _dependencies(block)
    groups = _groups(earliest_turns(work, before, _on_host), before)
    if _crossings(groups) > 1:
        glue = _glue(work, before, target)
        if glue:
            with_glue = _groups(_turns_with_glue(work, before, glue), before)
            groups = min(groups, with_glue, key=_crossings)
    if not any(unit.host and unit.host.background for unit in work):
        return groups
    readers = collections.Counter(other for unit in work for other in set(before[unit]))
    separated: list[Group] = []
    for group in groups:
        separated += _with_background_apart(group, before, readers)
    return separated


def _dependencies(block: Block) -> Before:
    """The dependencies of `block`, together with its ordered pairs of bodies and effects."""
    pairs = list(block.ordered_pairs())
    if not pairs:
        return block.dependencies
    before = {unit: list(others) for unit, others in block.dependencies.items()}
    for first, second in pairs:
        before[second].append(first)
    return before


def _on_host(unit: Unit) -> bool:
    return unit.host is not None and not unit.host.background


def _with_background_apart(
    group: Group, before: Before, readers: Mapping[Unit, int]
) -> list[Group]:
    """Take the background regions out of a device group, and give each a group of its own.

    Two neighbouring regions share a group if the second depends on the first, and no other unit
    does. Units in different parts of a streamed region never share one.
    """
    if group.route is not None:
        return [group]

    def continues(last: Unit, unit: Unit) -> bool:
        if last.host is None or unit.host is None:
            return last.host is unit.host
        is_one_region = unit.scope.in_background and last.scope.mark is unit.scope.mark
        is_chain = last in before[unit] and readers[last] == 1
        return last.part == unit.part and (is_one_region or is_chain)

    runs: list[list[Unit]] = []
    for unit in group.units:
        if runs and continues(runs[-1][-1], unit):
            runs[-1].append(unit)
        else:
            runs.append([unit])
    groups: list[Group] = []
    for run in runs:
        if run[0].host:
            groups += _by_route(run, before)
        else:
            groups.append(Group(None, run))
    return groups


def _crossings(groups: Sequence[Group]) -> int:
    return sum(group.route is not None for group in groups)


def earliest_turns(
    work: Sequence[Unit], before: Before, is_odd: Callable[[Unit], bool | None]
) -> dict[Unit, int]:
    """The earliest turn of each unit: odd or even as `is_odd` says, either if it says `None`."""
    turn: dict[Unit, int] = {}
    for unit in work:
        earliest = 0
        for other in before[unit]:
            if turn.get(other, 0) > earliest:
                earliest = turn[other]
        odd = is_odd(unit)
        if odd is not None and earliest % 2 != odd:
            earliest += 1
        turn[unit] = earliest
    return turn


def _by_turn(turn: dict[Unit, int]) -> list[tuple[int, list[Unit]]]:
    members: dict[int, list[Unit]] = {}
    for unit, number in turn.items():
        members.setdefault(number, []).append(unit)
    return sorted(members.items())


def _glue(work: Sequence[Unit], before: Before, target: Target) -> set[Unit]:
    """The cheap device units that follow host work, directly or through each other.

    They may run on either side, and move to the host where that saves a crossing.
    """
    only_callbacks = all(unit.route == "callback" for unit in work if _on_host(unit))
    scale: dict[Unit, int] = {}
    glue = set()
    for unit in work:
        if _on_host(unit):
            scale[unit] = unit.largest_value
        elif not scale.keys().isdisjoint(before[unit]):
            scales = [scale[other] for other in before[unit] if other in scale]
            if not unit.is_glue(max(scales)):
                continue
            if only_callbacks or not target.obstacle(unit.eqns, unit.scope.devices > 1):
                scale[unit] = max(scales)
                glue.add(unit)
    return glue


def _turns_with_glue(work: Sequence[Unit], before: Before, glue: set[Unit]) -> dict[Unit, int]:
    """The turn of each unit, if glue may run on either side.

    This has the fewest host turns. Glue stays on the device wherever that adds no turn.
    """

    def is_odd(unit: Unit) -> bool | None:
        if unit in glue:
            return None
        return _on_host(unit)

    earliest = earliest_turns(work, before, is_odd)
    last = max(earliest[unit] for unit in work if _on_host(unit)) + 1
    latest = dict.fromkeys(work, last)
    for unit in reversed(work):
        if unit not in glue and not _is_turn_of(unit, latest[unit]):
            latest[unit] -= 1
        for other in before[unit]:
            latest[other] = min(latest[other], latest[unit])
    turn: dict[Unit, int] = {}
    for unit in work:
        ready = max([turn[other] for other in before[unit]], default=0)
        if not _is_turn_of(unit, ready):
            ready += 1
        turn[unit] = min(ready, latest[unit])
    return turn


def _is_turn_of(unit: Unit, turn: int) -> bool:
    """Whether `turn` belongs to the side that `unit` is on."""
    return turn % 2 == _on_host(unit)


def _groups(turn: dict[Unit, int], before: Before) -> list[Group]:
    groups = []
    for number, members in _by_turn(turn):
        if number % 2 == 1:
            groups += _by_route(members, before)
        else:
            groups.append(Group(None, members))
    return groups


def _by_route(members: list[Unit], before: Before) -> list[Group]:
    """Split a host turn into as few groups as its routes allow."""
    route = _routes(members, before)

    def order_with_second(second: Route) -> list[tuple[int, list[Unit]]]:
        return _by_turn(earliest_turns(members, before, lambda unit: route[unit] == second))

    # The two routes take turns as well, and either may go first.
    order = min(map(order_with_second, _ROUTES), key=len)
    groups = []
    for _, run in order:
        units = _traced_together(run, before)
        if any(unit.host for unit in run):
            groups.append(Group(route[run[0]], units))
        else:
            groups.append(Group(None, units))
    return groups


def _routes(members: list[Unit], before: Before) -> dict[Unit, Route]:
    """The route of each unit. Work that may take either route joins a callback that it touches."""
    free = {unit for unit in members if _suits_a_callback(unit)}
    touching: DisjointSets[Unit] = DisjointSets()
    for unit in members:
        for other in before[unit]:
            if unit in free and other in free:
                touching.join(unit, other)
    route: dict[Unit, Route] = {}
    for group in touching.split(members):
        if any(unit.route == "callback" for unit in group):
            route.update(dict.fromkeys(group, "callback"))
        else:
            route.update(dict.fromkeys(group, "compute_on"))
    return route


def _suits_a_callback(unit: Unit) -> bool:
    if unit.route is not None:
        return unit.route == "callback"
    # A callback would fetch values in host memory to the device first.
    return not any(map(_jaxprs.is_transfer, unit.eqns))


def _traced_together(members: list[Unit], before: Before) -> list[Unit]:
    """Order a crossing so that Python bodies cut its traced work into few executables."""
    turn = earliest_turns(members, before, lambda unit: unit.is_python)
    return [unit for _, run in _by_turn(turn) for unit in run]
