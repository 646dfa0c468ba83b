"""Joining the equations of a host region, and deciding which routes they may take."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from placement import _source
from placement._compat import context, equations
from placement._errors import PlacementError
from placement._passes.ir import HostWork, Part, Scope, Unit, eqns_of
from placement._primitives.definitions import Mark
from placement._targets.target import Target

# The `host` of an equation in a host region, until `join` has seen it.
UNDECIDED = HostWork()
_UNTRIED = "by LAPACK without Python, which has never run on GPU hardware"


def join(units: Sequence[Unit], target: Target) -> list[Unit]:
    """Join each run of a region's host equations into one unit, which is never split."""
    out: list[Unit] = []
    for (mark, part), group in itertools.groupby(units, _region_of):
        run = list(group)
        if mark is None:
            out += run
        elif all(equations.is_annotation(unit.eqns[0]) for unit in run):
            out += [dataclasses.replace(unit, host=None) for unit in run]
        else:
            eqns = eqns_of(run)
            scope = run[0].scope
            notes = tuple(dict.fromkeys(note for unit in run for note in unit.notes))
            host = decide(eqns, mark, scope, target)
            out.append(Unit(eqns, scope, host, notes=notes, part=part))
    return out


def _region_of(unit: Unit) -> tuple[Mark | None, Part | None]:
    if unit.host is UNDECIDED:
        return unit.scope.mark, unit.part
    return None, None


def decide(eqns: Sequence[JaxprEqn], mark: Mark, scope: Scope, target: Target) -> HostWork:
    """Decide which routes a run of equations of the host region `mark` may take."""
    work = HostWork(names=(mark.name,), line=mark.line, background=mark.background)
    if mark.via == "callback":
        return dataclasses.replace(work, route="callback", reason='marked via="callback"')
    if mark.via == "compute_on":
        reason = _reason_to_insist(eqns, mark, scope, target)
        return dataclasses.replace(work, route="compute_on", reason=reason)

    sharded = scope.devices > 1
    found = target.obstacle(eqns, sharded)
    if found:
        culprit, reason = found
        if target.lapack_call(eqns) and not target.obstacle(eqns, sharded, insists=True):
            reason += f' (via="compute_on" takes it there, {_UNTRIED})'
        return dataclasses.replace(work, route="callback", obstacle=culprit, reason=reason)
    if context.COMPUTE_ON.missing:
        reason = f"JAX {jax.__version__} lacks {context.COMPUTE_ON.missing[0]} for compute_on"
        return dataclasses.replace(work, route="callback", reason=reason)
    if mark.background and not target.either.is_accelerator:
        reason = "on a cpu, only a callback can run in the background"
        return dataclasses.replace(work, route="callback", reason=reason)
    return work


def _reason_to_insist(eqns: Sequence[JaxprEqn], mark: Mark, scope: Scope, target: Target) -> str:
    """The reason for `via="compute_on"` in a plan. It raises if that route cannot be taken."""
    found = target.obstacle(eqns, sharded=scope.devices > 1, insists=True)
    if found:
        culprit, problem = found
        raise PlacementError(
            f'{_source.describe(mark.name, mark.line)} is marked `via="compute_on"`, but '
            f'{problem} ({scope.line_of(culprit)}). Use `via="auto"` or `via="callback"`.'
        )
    reason = 'marked via="compute_on"'
    call = target.lapack_call(eqns)
    if call is not None:
        reason += f"; {call.primitive.name} runs {_UNTRIED}"
    return reason
