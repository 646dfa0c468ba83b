"""Making units of host work, and deciding which routes each may take."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from placement import _jaxprs, _source
from placement._compat.jaxprs import Atom, Equation
from placement._errors import PlacementError
from placement._partition.ir import Block, Kind, Scope, Unit
from placement._targets import operations
from placement._targets.target import Target

# Glue may handle values up to this size, or a few times the size of the host's own.
_SMALL_GLUE = 64 * 1024
_GLUE_GROWTH = 4


def is_transfer(eqn: Equation) -> bool:
    """Whether `eqn` moves a value between host and device memory."""
    return eqn.primitive.name == "device_put" and any(
        _jaxprs.in_host_memory(source.aval) != _jaxprs.in_host_memory(result.aval)
        for source, result in zip(eqn.invars, eqn.outvars)
    )


def inputs(unit: Unit) -> list[Atom]:
    if len(unit.eqns) == 1:
        return _jaxprs.variables(unit.eqns[0].invars)
    return _jaxprs.free_variables(unit.eqns)


def outputs(unit: Unit) -> list[Atom]:
    return [var for eqn in unit.eqns for var in eqn.outvars]


def reading_operands(block: Block, operands: dict[int, Atom]) -> Block:
    """`block` with its device work reading variables in place of the literals with these ids.

    Host work holds its constants. On the device, each block's own copy would be compiled in.
    """

    def read(atom: Atom) -> Atom:
        return operands.get(id(atom.val), atom) if type(atom) is Literal else atom

    for unit in block.steps if operands else ():
        if unit.kind is Kind.DEVICE:
            unit.eqns = [eqn.replace(invars=list(map(read, eqn.invars))) for eqn in unit.eqns]
    return Block(block.invars, list(map(read, block.outvars)), block.steps)


def largest_value(eqns: Sequence[Equation]) -> int:
    atoms = (atom for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))
    return max((_jaxprs.nbytes(atom.aval) for atom in atoms), default=0)


def is_glue(unit: Unit, scale: int) -> bool:
    """Whether a device unit is unmarked and cheap beside host work on values of `scale` bytes."""
    if unit.scope.mark is not None or unit.blocks:
        return False
    eqns = list(_jaxprs.walk(unit.eqns, "cpu"))
    for eqn in eqns:
        name = eqn.primitive.name
        if not (
            name in operations.CHEAP or name in ("cond", "pvary") or _jaxprs.callee(eqn, "cpu")
        ):
            return False
        if operations.is_bound_to_device(eqn):
            return False
    return largest_value(eqns) <= max(_SMALL_GLUE, _GLUE_GROWTH * scale)


def traced(eqns: list[Equation], scope: Scope, target: Target) -> Unit:
    """The unit for a run of equations of the host region `scope.mark`."""
    mark = scope.mark
    assert mark is not None
    unit = Unit(Kind.TRACED, eqns, scope, names=(mark.name,), line=mark.line)
    found = None if mark.via == "callback" else target.obstacle(eqns, scope.devices > 1)
    if found and mark.via == "compute_on":
        raise PlacementError(
            f'{_source.describe(mark.name, mark.line)} is marked `via="compute_on"`, but '
            f'{found[1]} ({scope.line_of(found[0])}). Use `via="auto"` or `via="callback"`.'
        )
    if found:
        unit.route, (unit.obstacle, unit.reason) = "callback", found
    elif mark.via != "auto":
        unit.route = "callback" if mark.via == "callback" else "compute_on"
        unit.reason = f'marked via="{mark.via}"'
    return unit


def join_runs(units: Sequence[Unit], target: Target) -> list[Unit]:
    """Join each run of a region's host equations into one unit, which is never split."""
    joined: list[Unit] = []

    def region(unit: Unit) -> Any:
        # The flattener leaves such equations without names.
        return (unit.scope.mark, unit.part) if unit.kind is Kind.TRACED and not unit.names else None

    for key, group in itertools.groupby(units, region):
        run = list(group)
        if key is None:
            joined += run
        elif all(operations.is_annotation(unit.eqns[0]) for unit in run):
            joined += [dataclasses.replace(unit, kind=Kind.DEVICE) for unit in run]
        else:
            joined.append(traced([unit.eqns[0] for unit in run], run[0].scope, target))
            joined[-1].part = run[0].part
    return joined
