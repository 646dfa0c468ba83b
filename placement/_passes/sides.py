"""Giving each unit a side: the host, the device, or control flow that has work for both."""

import dataclasses
from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from placement import _jaxprs, _source
from placement._compat import equations, lowering
from placement._errors import PlacementError
from placement._passes import routes
from placement._passes.inline import WorkFinder, absorbs
from placement._passes.ir import HostWork, Scope, Unit
from placement._primitives import trials
from placement._primitives.definitions import Mark, python_call, python_p, region_p
from placement._targets.target import Target

# If one of these in a host region holds work that has to stay on the device, the passes open it and
# cut the region inside it.
_CUT_INSIDE = (*equations.LOOPS, equations.COND, equations.REMAT, equations.SHARD_MAP)


def assign(units: Sequence[Unit], finder: WorkFinder) -> list[Unit]:
    """`units`, with `host` or `is_unopened` set where that applies. A region stays as it is."""
    out: list[Unit] = []
    for unit in units:
        eqn = unit.eqns[0]
        scope = unit.scope
        if scope.mark is None and eqn.primitive in finder.ordinary:
            out.append(unit)
        elif eqn.primitive is region_p:
            out.append(unit)
        elif eqn.primitive is python_p:
            _add_python(eqn, scope, out)
        elif scope.on_host:
            out.append(_in_host_region(unit, finder))
        else:
            out.append(_outside_host_regions(unit, finder))
    return out


def _in_host_region(unit: Unit, finder: WorkFinder) -> Unit:
    eqn = unit.eqns[0]
    if not _must_cut(eqn, unit.scope):
        return Unit(unit.eqns, unit.scope, routes.UNDECIDED, notes=unit.notes)
    if eqn.primitive.name in _CUT_INSIDE or _holds_work(eqn, finder):
        return dataclasses.replace(unit, is_unopened=True)
    return unit


def _outside_host_regions(unit: Unit, finder: WorkFinder) -> Unit:
    eqn = unit.eqns[0]
    if not finder.needs_work(eqn):
        return unit
    if _holds_work(eqn, finder):
        return dataclasses.replace(unit, is_unopened=True)
    if finder.target.needs_host(eqn):
        return _moved(eqn, unit.scope, finder.target)
    return unit


def _holds_work(eqn: JaxprEqn, finder: WorkFinder) -> bool:
    return any(map(finder.holds_work, equations.subjaxprs(eqn)))


def _moved(eqn: JaxprEqn, scope: Scope, target: Target) -> Unit:
    """An operation that the device lacks, as a host region of its own."""
    problem = require_movable(eqn, scope, target)
    mark = Mark(eqn.primitive.name, "host", line=scope.line_of(eqn))
    host = routes.decide([eqn], mark, scope, target)
    host = dataclasses.replace(host, reason=f"moved automatically: {mark.name} {problem}")
    return Unit((eqn,), dataclasses.replace(scope, mark=mark), host)


def require_movable(eqn: JaxprEqn, scope: Scope, target: Target) -> str:
    """Raise unless an operation that the device lacks may move to the host.

    Returns a phrase for messages, which says that the operation cannot run on the device.
    """
    where = _source.describe(eqn.primitive.name, scope.line_of(eqn))
    problem = f"cannot run on a {target.asked.name}{target.lacking_for(eqn)}"
    if scope.mark is not None:
        raise PlacementError(
            f"{where} {problem}, but it is inside the `on_device` function `{scope.mark.name}`. "
            "Mark that step `on_host`, or drop `on_device`."
        )
    if not scope.auto:
        raise PlacementError(
            f"{where} {problem}, and nothing in `{scope.function}` moves unless it is marked. Mark "
            "that step `on_host`, or use `placement.jit` with `auto=True`."
        )
    return problem


def _must_cut(eqn: JaxprEqn, scope: Scope) -> bool:
    """Whether something in an equation of a host region cannot run in that region."""
    for inner in _jaxprs.walk([eqn], "cpu"):
        if inner.primitive is region_p and not absorbs(scope.mark, inner.params["mark"]):
            return True
        if inner.params.get("add_bars") or equations.is_bound_to_device(inner):
            return True
        if not lowering.has_lowering(inner.primitive, "cpu") and not equations.subjaxprs(inner):
            return True
    return False


def _add_python(eqn: JaxprEqn, scope: Scope, out: list[Unit]) -> None:
    call = eqn.params["call"]
    body = call.body
    line = scope.line_of(eqn, body.line)
    call.require_rule(line)
    if call.kind == "tangent":
        eqn = _as_forward_mode(eqn, out)
    if body.is_queued:
        role = "background effect"
    elif body.effect:
        role = "Python effect"
    elif call.kind == "value":
        role = "Python body"
    else:
        role = "Python derivative rule"
    host = HostWork(
        is_python=True,
        names=(body.name,),
        line=line,
        route="callback",
        reason=f"{body.name} is a {role}",
        background=not body.effect and (body.background or scope.in_background),
    )
    out.append(Unit((eqn,), scope, host))


def _as_forward_mode(eqn: JaxprEqn, out: list[Unit]) -> JaxprEqn:
    """A `tangent` call that was not transposed, without the pullback that it does not need.

    If the last unit of `out` computes the value of the same call, that unit is removed, and the
    equation that is returned yields both the value and the tangents.
    """
    if out and out[-1].is_python:
        joint = trials.with_real_tangents(out[-1].eqns[0], eqn)
        if joint is not None:
            out.pop()
            return joint
    call = eqn.params["call"]
    primals, handle, tangents = call.split(eqn.invars)
    sources = [*range(len(primals)), *range(len(primals) + len(handle), len(eqn.invars))]
    call = call.with_operands(sources, handle=False)
    outvars = eqn.outvars
    if out and out[-1].is_python:
        before = out[-1].eqns[0]
        value = call.with_operands(range(len(primals)), kind="value", active_in=(), active_out=())
        is_its_value = python_call(before) == value and before.invars == primals
        if is_its_value and set(before.outvars).isdisjoint(_jaxprs.variables(tangents)):
            out.pop()
            call = dataclasses.replace(call, kind="joint")
            outvars = [*before.outvars, *outvars]
    return eqn.replace(invars=[*primals, *tangents], outvars=outvars, params={"call": call})
