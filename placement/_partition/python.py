"""Making units of calls of Python bodies."""

import dataclasses

from placement import _jaxprs, _source
from placement._compat.jaxprs import Equation
from placement._partition.ir import Kind, Scope, Unit


def add(eqn: Equation, scope: Scope, out: list[Unit]) -> None:
    """Append the call of a Python body."""
    call = eqn.params["call"]
    line = _source.line_of(eqn.source_info.traceback) or _source.line_of(scope.trace)
    call.require_rule(line)
    if call.kind == "tangent":
        eqn = _as_forward_mode(eqn, out)
    role = "effect" if call.body.effect else "body" if call.kind == "value" else "derivative rule"
    unit = Unit(Kind.PYTHON, [eqn], scope, names=(call.body.name,), line=line or call.body.line)
    unit.route, unit.reason = "callback", f"{call.body.name} is a Python {role}"
    out.append(unit)


def _as_forward_mode(eqn: Equation, out: list[Unit]) -> Equation:
    """A `tangent` call that was not transposed needs no pullback, and can yield the value too."""
    call = eqn.params["call"]
    primals, handle, tangents = call.split(eqn.invars)
    sources = [*range(len(primals)), *range(len(primals) + len(handle), len(eqn.invars))]
    call, outvars = call.with_operands(sources, handle=False), eqn.outvars
    if out and out[-1].kind is Kind.PYTHON:
        before = out[-1].eqns[0]
        value = call.with_operands(range(len(primals)), kind="value", active_in=(), active_out=())
        is_its_value = before.params["call"] == value and before.invars == primals
        if is_its_value and set(before.outvars).isdisjoint(_jaxprs.variables(tangents)):
            out.pop()
            call, outvars = dataclasses.replace(call, kind="joint"), [*before.outvars, *outvars]
    return eqn.replace(invars=[*primals, *tangents], outvars=outvars, params={"call": call})
