"""Ordering units so that they cross as seldom as their dependencies and effects allow.

The two sides take turns. Putting every unit in the earliest turn of
its side gives as many host turns as the longest chain that alternates, and none can do better.
Background work counts as the device's here, since sharing a crossing would make the device wait.
"""

import collections
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from placement import _jaxprs
from placement._passes.ir import Block, DisjointSets, Route, Unit
from placement._targets.target import Target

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
    before = block.dependencies
    if pairs := list(block.ordered_pairs()):
        before = {unit: list(others) for unit, others in before.items()}
        for first, second in pairs:
            before[second].append(first)
    groups = _groups(earliest_turns(work, before, _on_host), before)
    if glue := _glue(work, before, target) if _crossings(groups) > 1 else None:
        groups = min(groups, _groups(_turns_with_glue(work, before, glue), before), key=_crossings)
    if all(unit.host is None or _on_host(unit) for unit in work):
        return groups
    readers = collections.Counter(other for unit in work for other in set(before[unit]))
    return [part for group in groups for part in _with_background_apart(group, before, readers)]


def _on_host(unit: Unit) -> bool:
    return unit.host is not None and not unit.host.background


def _with_background_apart(
    group: Group, before: Before, readers: Mapping[Unit, int]
) -> list[Group]:
    """Give each background region a group. A chain in which nothing else has a part shares one."""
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
    return [
        part
        for run in runs
        for part in (_by_route(run, before) if run[0].host else [Group(None, run)])
    ]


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
        turn[unit] = earliest if odd is None else earliest + (earliest % 2 != odd)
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
    """The fewest host turns if glue may run anywhere, with glue on the device where it can be."""
    earliest = earliest_turns(work, before, lambda unit: None if unit in glue else _on_host(unit))
    last = max(earliest[unit] for unit in work if _on_host(unit)) + 1
    latest = dict.fromkeys(work, last)
    for unit in reversed(work):
        if unit not in glue:
            latest[unit] -= latest[unit] % 2 != _on_host(unit)
        for other in before[unit]:
            latest[other] = min(latest[other], latest[unit])
    turn: dict[Unit, int] = {}
    for unit in work:
        ready = max([turn[other] for other in before[unit]], default=0)
        on_own_side = ready + (ready % 2 != _on_host(unit))
        turn[unit] = min(on_own_side, latest[unit])
    return turn


def _groups(turn: dict[Unit, int], before: Before) -> list[Group]:
    groups = []
    for number, members in _by_turn(turn):
        groups += _by_route(members, before) if number % 2 else [Group(None, members)]
    return groups


def _by_route(members: list[Unit], before: Before) -> list[Group]:
    """Split a host turn. Work that may take either route joins a callback that it touches."""
    # A callback would fetch values in host memory to the device first.
    free = {
        unit
        for unit in members
        if unit.route == "callback" or not (unit.route or any(map(_jaxprs.is_transfer, unit.eqns)))
    }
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
    orders = [
        _by_turn(earliest_turns(members, before, lambda u, r=r: route[u] == r)) for r in _ROUTES
    ]
    return [
        Group(route[run[0]] if any(u.host for u in run) else None, _traced_together(run, before))
        for _, run in min(orders, key=len)
    ]


def _traced_together(members: list[Unit], before: Before) -> list[Unit]:
    """Order a crossing so that Python bodies cut its traced work into few executables."""
    turn = earliest_turns(members, before, lambda unit: unit.is_python)
    return [unit for _, run in _by_turn(turn) for unit in run]
