"""What a compiler adds around the results of host regions, so that a plan can count it.

`_passes/streaming/host_results.py` says which results pass through the device, and which wait for a
donated buffer.
"""

import collections
import dataclasses

from jax.extend.core import Var

from placement import _jaxprs
from placement._compat import equations
from placement._passes.ir import Block, HostSegment, Unit
from placement._passes.streaming import host_results


def made_visible(block: Block) -> Block:
    """The block of a whole program, with a store after each result that passes the device."""
    return _with_stores(block, host_results.returned_by(block, [True] * len(block.outvars)))


def _with_stores(block: Block, returned: set[Var]) -> Block:
    units: list[Unit] = []
    for unit in block.units:
        if unit.segment is not None and _has_detours(unit.segment):
            units += _through_the_device(unit, unit.segment, returned)
        elif unit.blocks:
            passed_on = host_results.passed_on(unit, returned)
            blocks = [_with_stores(b, host_results.returned_by(b, passed_on)) for b in unit.blocks]
            units.append(dataclasses.replace(unit, blocks=blocks))
        else:
            units.append(unit)
    return block.with_units(units)


def _has_detours(segment: HostSegment) -> bool:
    is_region = segment.route == "compute_on" and not segment.background
    return is_region and segment.target.asked.detours_results


def _through_the_device(unit: Unit, segment: HostSegment, returned: set[Var]) -> list[Unit]:
    (eqn,) = unit.eqns
    stored = [var for var in eqn.outvars if _jaxprs.in_host_memory(var.aval)]
    copies = {var: _jaxprs.on_device(var) for var in stored if var not in returned}
    outvars = [copies.get(var, var) for var in eqn.outvars]
    params = {"segment": dataclasses.replace(segment, outvars=outvars)}
    units = [dataclasses.replace(unit, eqns=(eqn.replace(outvars=outvars, params=params),))]
    note = f"the results of {segment.name} pass through the device"
    for var, copy in copies.items():
        units.append(Unit((equations.transfer(copy, var, eqn),), unit.scope, notes=(note,)))
    return units


def waiting_for_donations(block: Block) -> list[Var]:
    """The results that wait in buffers of their own, if they take the place of donated arguments.

    `block` comes from `made_visible`. On one device these are the first results of each size.
    """
    by_size: dict[int, list[list[Var]]] = collections.defaultdict(list)
    waiting: list[Var] = []
    for segment in filter(_has_detours, block.segments()):
        stored = [var for var in segment.outvars if _jaxprs.in_host_memory(var.aval)]
        scope = segment.units[0].scope
        if scope.in_loop:
            continue  # The estimate has counted the results of each trip.
        if not host_results.can_pass_buffers_on(scope):
            waiting += stored
            continue
        for size in {_jaxprs.nbytes(var.aval) for var in stored}:
            by_size[size].append([var for var in stored if _jaxprs.nbytes(var.aval) == size])
    return waiting + [var for first, *_ in by_size.values() for var in first]
