"""Streaming a segment that works on host memory alone, if its results would not stay there.

On CUDA a result of a host region goes straight to host memory only if the program returns it,
perhaps as the carry of a loop, and nothing else reads it. Any other passes through the device,
whole. And a result cannot be written over an operand, so one that takes the place of a donated
argument or of a carry needs a buffer of its own first.

So such a segment runs in parts. Each part writes into the donated buffers of the one before it that
has results of the same size, so only the first of each size needs such a buffer. A part runs by
layer if its results pass through the device anyway, or if those buffers would be too large.
"""

import collections
import dataclasses
import math
from collections.abc import Collection, Sequence

import jax
from jax.extend.core import Var

from placement import _jaxprs
from placement._compat import equations
from placement._passes import assemble, routes
from placement._passes.ir import Block, Part, Scope, Unit, await_p, inputs_of
from placement._passes.schedule import Group
from placement._passes.streaming import limits, parts, stacks
from placement._targets.target import Target

# The buffers for results that wait may have this share of all results.
_LARGEST_SHARE = 1 / 3


def returned_by(block: Block, is_returned: Sequence[bool]) -> set[Var]:
    """The values that the program returns, perhaps through barriers, and that nothing reads.

    `is_returned` says that of each result of `block`, as far as the code around it goes.
    """
    returned = set(_jaxprs.variables(x for x, it_is in zip(block.outvars, is_returned) if it_is))
    read: set[Var] = set()
    for unit in reversed(block.units):
        eqn = unit.eqns[0]
        if eqn.primitive not in (jax.lax.optimization_barrier_p, await_p):
            read.update(unit.inputs)
            continue
        for source, result in zip(eqn.invars, eqn.outvars):
            if isinstance(source, Var) and result in read:
                read.add(source)
            elif isinstance(source, Var) and result in returned:
                returned.add(source)
    return returned - read


def passed_on(unit: Unit, returned: Collection[Var]) -> list[bool]:
    """`is_returned` for the blocks of `unit`: the results of a call, or the carry of a loop."""
    eqn = unit.eqns[0]
    outvars = []
    if eqn.primitive.name in (*equations.CALLS, equations.SHARD_MAP):
        outvars = eqn.outvars
    elif eqn.primitive.name in equations.LOOPS:
        outvars = eqn.outvars[: len(equations.Loop(eqn).split(eqn.invars)[2])]
    return [var in returned for var in outvars]


def in_parts(
    block: Block, groups: Sequence[Group], target: Target, returned: set[Var], donates: bool
) -> Block | None:
    """`block` with such groups split into parts, or `None` if it has no such group.

    Args:
        returned: As `returned_by` gives them.
        donates: Whether the program is given arguments in host memory to write over.
    """
    if not any(group.route == "compute_on" for group in groups):
        return None
    read = {var for group in groups for var in inputs_of(group.units)}
    results = set(_jaxprs.variables(block.outvars))

    units: list[Unit] = []
    is_changed = False
    for group in filter(lambda group: group.units, groups):
        made = [var for unit in group.units for var in unit.outputs]
        outputs = [var for var in made if var in read or var in results]
        stored = _large_in_host_memory(outputs)
        overwrites = donates or group.units[0].scope.in_loop
        is_wasteful = stored and (overwrites or not returned.issuperset(stored))
        if is_wasteful and _is_large_work_on_host_memory(group, outputs):
            units += _streamed(group.units, outputs, returned, target)
            is_changed = True
        else:
            units += group.units
    if not is_changed:
        return None
    return block.with_units(units)


def _large_in_host_memory(values: Sequence[Var]) -> list[Var]:
    large = [var for var in values if _jaxprs.nbytes(var.aval) >= limits.LARGE_VALUE]
    return [var for var in large if _jaxprs.in_host_memory(var.aval)]


def _is_large_work_on_host_memory(group: Group, outputs: Sequence[Var]) -> bool:
    """Whether `parts` has left it whole, since none of its large values is on the device."""
    if group.route != "compute_on" or any(u.host and u.host.background for u in group.units):
        return False
    edges = [*inputs_of(group.units), *outputs]
    large = [var for var in edges if _jaxprs.nbytes(var.aval) >= limits.LARGE_VALUE]
    is_big = _jaxprs.total_bytes(edges) >= 2 * limits.LEAST_PART
    return is_big and large == _large_in_host_memory(large)


def _streamed(
    work: Sequence[Unit], outputs: Sequence[Var], returned: set[Var], target: Target
) -> Sequence[Unit]:
    region = Block((), outputs, _one_unit_each(work, outputs))
    units = parts.in_phases(region, limits.LARGE_VALUE, leaving=set())
    stored = _large_in_host_memory([var for unit in units for var in unit.outputs])
    read = {var for unit in units for var in unit.inputs}
    if returned.issuperset(_large_in_host_memory(outputs)) and not read.isdisjoint(stored):
        # Nothing need cross, but a value that waits between two phases would.
        units = parts.in_one_phase(region, limits.LARGE_VALUE)

    loop_from = _sizes_for_loops(units, returned)
    labelled = []
    for unit in units:
        if unit.part is not None:
            part = dataclasses.replace(unit.part, loop_from=loop_from[unit.part])
            unit = dataclasses.replace(unit, part=part)
        labelled.append(unit)
    return routes.join(labelled, target)


def can_pass_buffers_on(scope: Scope) -> bool:
    """Whether we choose the buffers of results. In a loop or on a mesh, the compiler does."""
    return scope.devices == 1 and not scope.in_loop


def _sizes_for_loops(units: Sequence[Unit], returned: Collection[Var]) -> dict[Part, float]:
    """For each part, the size of a stack from which it runs by layer."""
    stored: dict[Part, list[Var]] = collections.defaultdict(list)
    for unit in units:
        if unit.part is not None:
            stored[unit.part] += _large_in_host_memory(unit.outputs)
    read = {var for unit in units for var in unit.inputs}
    loop_from: dict[Part, float] = {}
    by_size: dict[tuple[int, ...], list[Part]] = collections.defaultdict(list)
    for part, values in stored.items():
        if not values:
            loop_from[part] = math.inf
        elif all(var in returned and var not in read for var in values):
            loop_from[part] = limits.HUGE_FOR_HOST
            by_size[tuple(_jaxprs.nbytes(var.aval) for var in values)].append(part)
        elif any(var in returned and var not in read for var in values):
            loop_from[part] = limits.HUGE_FOR_HOST
        else:
            loop_from[part] = 2 * limits.LEAST_PART  # The loop moves nothing more.
    if not can_pass_buffers_on(units[0].scope):
        return loop_from

    room = _LARGEST_SHARE * sum(map(_jaxprs.total_bytes, stored.values()))
    # A buffer that more parts share saves more.
    for sizes in sorted(by_size, key=lambda sizes: len(by_size[sizes]), reverse=True):
        if sum(sizes) <= room:
            room -= sum(sizes)
            loop_from.update(dict.fromkeys(by_size[sizes], math.inf))
    return loop_from


def _one_unit_each(work: Sequence[Unit], outputs: Sequence[Var]) -> Sequence[Unit]:
    """The equations of `work` as one region, in which none fetches what another has stored."""
    scope = next(unit.scope for unit in work if unit.host)
    units = []
    for unit in work:
        if unit.host:
            scope = unit.scope
        units += [Unit((eqn,), scope, routes.UNDECIDED, notes=unit.notes) for eqn in unit.eqns]
    direct = stacks.without_round_trips(Block((), (), units), everywhere=True)
    return assemble.without_dead_work(Block((), outputs, direct.units)).units
