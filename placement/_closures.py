"""Arrays in host memory that a marked function closes over. They become its arguments."""

from typing import Any

import jax
import jax.core
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs, _memory
from placement._compat import arrays, equations, tracing
from placement._compat.tracing import Jaxpr


def is_used_unfetched(jaxpr: Jaxpr) -> bool:
    """Whether a body closes over an array in host memory, and computes on host memory."""
    if not any(_jaxprs.in_host_memory(var.aval) for var in jaxpr.constvars):
        return False
    return any(map(_computes_on_host_memory, _jaxprs.walk(jaxpr.eqns)))


def _computes_on_host_memory(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == equations.DEVICE_PUT:
        return False
    if not any(_jaxprs.in_host_memory(atom.aval) for atom in eqn.invars):
        return False
    # An equation that only hands the array on is judged by the equations inside it.
    inner = [var for body in equations.subjaxprs(eqn) for var in body.invars]
    return not any(_jaxprs.in_host_memory(var.aval) for var in inner)


def as_arguments(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """A body that takes and fetches the constants in host memory that were traced as device arrays.

    Returns those constants too. They are its leading arguments.
    """
    if any(map(_holds_mistyped_constant, _jaxprs.walk(jaxpr.eqns))):
        jaxpr = tracing.with_eqns(jaxpr, list(map(_with_fetched_constants, jaxpr.eqns)))
    constants = tracing.constants(jaxpr).items()
    as_fetched = [value for var, value in constants if not _jaxprs.in_host_memory(var.aval)]
    chosen = {id(value) for value in as_fetched if _is_in_host_memory(value)}
    if not chosen:
        return jaxpr, []
    inner, stored = tracing.lift_consts(jaxpr, lambda value: id(value) in chosen)
    stored = [arrays.truly_typed(value) for value in stored]
    count = len(stored)

    def fetching(*args: Any) -> list[Any]:
        return tracing.evaluate(inner, *_memory.fetched(args[:count]), *args[count:])

    avals = [*map(jax.typeof, stored), *(var.aval for var in jaxpr.invars)]
    return tracing.trace(fetching, avals, inner.debug_info), stored


def _is_mistyped(var: Var, value: Any) -> bool:
    return not _jaxprs.in_host_memory(var.aval) and _jaxprs.in_host_memory(jax.typeof(value))


def _holds_mistyped_constant(eqn: JaxprEqn) -> bool:
    constants = [tracing.constants(body).items() for body in equations.subjaxprs(eqn)]
    return any(_is_mistyped(var, value) for some in constants for var, value in some)


def _with_fetched_constants(eqn: JaxprEqn) -> JaxprEqn:
    """An inner jit keeps its constants, which are compiled into it. So it gets device copies."""
    if not any(map(_holds_mistyped_constant, _jaxprs.walk([eqn]))):
        return eqn
    bodies = []
    for body in equations.subjaxprs(eqn):
        consts = tracing.constants(body)
        mistyped = {var: value for var, value in consts.items() if _is_mistyped(var, value)}
        with jax.core.eval_context():
            consts |= {var: _memory.fetched(value) for var, value in mistyped.items()}
        eqns = list(map(_with_fetched_constants, body.eqns))
        bodies.append(tracing.build(body.invars, body.outvars, eqns, consts=consts, like=body))
    return equations.with_subjaxprs(eqn, bodies)


def _is_in_host_memory(value: Any) -> bool:
    return arrays.is_stored(value) or _jaxprs.in_host_memory(jax.typeof(value))
