"""The primitives of the marks, and their parameters."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.core
from jax.extend.core import DebugInfo, JaxprEqn, Primitive

from placement import _jaxprs, _pytrees
from placement._compat import effects, equations, tracing, transforms
from placement._compat.tracing import Atom, Jaxpr
from placement._host.bodies import Call
from placement._host.programs import ProgramRuntime
from placement._primitives import refusals
from placement._targets.platforms import Name


@dataclass(frozen=True)
class Mark:
    """What `on_host` or `on_device` says about a function. `line` is where it was applied."""

    name: str
    side: Literal["host", "device"]
    via: Literal["auto", "compute_on", "callback"] = "auto"
    line: str = ""
    background: bool = False


@dataclass(frozen=True)
class Program:
    """What `placement.jit` says about a function."""

    name: str
    auto: bool
    rehearse: Name | None
    block: bool
    line: str = ""
    runtime: ProgramRuntime = dataclasses.field(
        default_factory=ProgramRuntime, compare=False, repr=False
    )


_call_primitive = functools.partial(transforms.call_primitive, guard=refusals.Explaining)

# These hold traced code in their parameter `call_jaxpr`.
region_p = _call_primitive("placement_region")  # Parameter `mark`.
program_p = _call_primitive("placement_program")  # Parameter `program`.
# Parameter `add_bars`, from jaxpr to jaxpr. It is applied while lowering, so no transformation
# sees the bars, and it is `None` in the backward pass.
progress_p = _call_primitive("placement_progress", transposed={"add_bars": None})
# It only groups equations, and lowers to them.
inline_p = _call_primitive("placement_inline")
# It holds the whole of a blocking call, and hides our effects from JAX, whose dispatch of a program
# with effects is many times slower. Such a call is over before the next one starts, so it needs no
# token from JAX to keep them in order.
hide_effects_p = _call_primitive("placement_hide_effects")
transforms.hide_effects(hide_effects_p, effects.OF_MARKS)

python_p = _jaxprs.primitive("python")  # Parameter `call`.

MARKS = frozenset({region_p, program_p, progress_p, python_p})


def _fetching_again(*, mark: Mark, call_jaxpr: Jaxpr) -> dict[str, object]:
    """Keep what `on_device` fetches from being saved on the device for the backward pass.

    Only the results of expensive operations are saved. The fetches, and cheap work such as the
    casts of those, are done again.
    """
    avals = [var.aval for var in call_jaxpr.invars]
    fetches = mark.side == "device" and any(map(_jaxprs.in_host_memory, avals))
    if fetches and not call_jaxpr.effects and not _has_complex_values(call_jaxpr):
        body = jax.checkpoint(functools.partial(tracing.evaluate, call_jaxpr), policy=_is_expensive)
        call_jaxpr = tracing.trace(body, avals)
    return {"mark": mark, "call_jaxpr": call_jaxpr}


def _has_complex_values(jaxpr: Jaxpr) -> bool:
    """`jax.checkpoint` fails if it has to save one."""
    avals = (var.aval for eqn in _jaxprs.walk(jaxpr.eqns) for var in eqn.outvars)
    return any(tracing.is_array(aval) and aval.dtype.name.startswith("complex") for aval in avals)


def _is_expensive(primitive: Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in equations.CHEAP and primitive.name != equations.DEVICE_PUT


transforms.before_linearizing(region_p, _fetching_again)


def bind_traced(
    primitive: Primitive,
    fun: Callable[..., Any],
    arrays: Sequence[Any],
    origin: DebugInfo,
    **params: object,
) -> tuple[Any, Jaxpr]:
    """Trace `fun(*arrays)` anew and bind it as one equation. Returns the result and the body.

    Args:
        primitive: One of this module's.
        fun: May return any pytree. Leaves that are not arrays bypass the equation.
        arrays: Its arguments.
        origin: How JAX's errors should describe the function.
        **params: The primitive's own parameter.
    """
    jaxpr, skeleton = trace_body(fun, arrays, origin, params)
    outs, jaxpr = bind_body(primitive, jaxpr, arrays, params)
    return skeleton.fill(outs), jaxpr


def trace_body(
    fun: Callable[..., Any], arrays: Sequence[Any], origin: DebugInfo, params: dict[str, object]
) -> tuple[Jaxpr, _pytrees.Skeleton]:
    """The first half of `bind_traced`. Returns the body, and its result without the arrays."""
    with refusals.Explaining(params):
        return _pytrees.trace(fun, arrays, info=origin)


def bind_body(
    primitive: Primitive, jaxpr: Jaxpr, arrays: Sequence[Any], params: dict[str, object]
) -> tuple[Sequence[Any], Jaxpr]:
    """The second half of `bind_traced`. Returns the arrays of the result, and the body as bound."""
    jaxpr, closed_over = tracing.lift_consts(jaxpr, _must_be_operand)
    return primitive.bind(*closed_over, *arrays, call_jaxpr=jaxpr, **params), jaxpr


def _must_be_operand(value: object) -> bool:
    return isinstance(value, jax.core.Tracer) or not tracing.is_array(jax.typeof(value))


def inlined(eqn: JaxprEqn, jaxpr: Jaxpr, operands: Sequence[Atom]) -> JaxprEqn:
    """An equation that lowers to the equations of `jaxpr`, in place of `eqn`."""
    return eqn.replace(list(operands), primitive=inline_p, params={"call_jaxpr": jaxpr})


def python_call(eqn: JaxprEqn) -> Call | None:
    if eqn.primitive is not python_p:
        return None
    return eqn.params["call"]


def name_in(params: dict[str, Any]) -> str:
    """The user's name for the function in an equation of one of the `MARKS`."""
    if "call" in params:
        return params["call"].body.name
    owner = params.get("program") or params.get("mark")
    if owner is None:
        return "progress"
    return owner.name
