"""Differentiating calls of Python bodies.

A JVP rule cannot always know whether its tangents will be transposed. So it emits a `value` call
and a separate `tangent` call, which runs the user's `jvp` if it is ever evaluated and transposes
to the user's pullback otherwise. A missing rule is an error only then, so dead derivatives need
none. Where reverse mode is certain, the `value` call runs `vjp` and keeps the pullback for later.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.interpreters import ad

from placement import _source
from placement._compat import calls
from placement._marks.bodies import Call
from placement._marks.python import python_p


def _zero(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _present(tangents: Sequence[Any]) -> tuple[int, ...]:
    return tuple(
        i
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jax.typeof(tangent).dtype != jax.dtypes.float0
    )


def _inexact_outputs(call: Call) -> tuple[int, ...]:
    return tuple(
        i for i, out in enumerate(call.out_types) if jnp.issubdtype(out.dtype, jnp.inexact)
    )


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, call: Call, reverse: bool = False
) -> Any:
    if call.kind != "value":
        return _jvp_of_derivative(operands, tangents, call)
    active_in, active_out = _present(tangents), _inexact_outputs(call)
    if call.body.effect or not active_in or not active_out:
        outs = python_p.bind(*operands, call=call)
        return outs, [_zero(out) for out in outs]
    present = [tangents[i] for i in active_in]
    primals, count = range(len(operands)), len(call.out_types)
    active = {"active_in": active_in, "active_out": active_out}
    if call.handle or any(isinstance(tangent, jax.core.Tracer) for tangent in present):
        saves = call.handle or (reverse and call.body.vjp is not None)
        outs = python_p.bind(*operands, call=dataclasses.replace(call, handle=saves))
        sources = [*primals, *[None] * saves, *active_in]
        linear = call.with_operands(sources, kind="tangent", handle=saves, **active)
        results = python_p.bind(*operands, *outs[count:], *present, call=linear)
        outs = outs[: count + call.handle]
    else:
        joint = call.with_operands([*primals, *active_in], kind="joint", **active)
        results = python_p.bind(*operands, *present, call=joint)
        outs, results = results[:count], results[count:]
    found = dict(zip(active_out, results))
    return outs, [found[i] if i in found else _zero(out) for i, out in enumerate(outs)]


def _jvp_of_derivative(operands: Sequence[Any], tangents: Sequence[Any], call: Call) -> Any:
    primals, handle, _ = call.split(operands)
    of_primals, _, of_linear = call.split(tangents)
    if _present(of_primals) or call.kind == "joint":
        raise call.error(
            "is differentiated twice, but `jvp=` and `vjp=` give only first derivatives. Write the "
            "rule in JAX round the body, with `jax.custom_jvp` or `jax.lax.custom_linear_solve`.",
            _source.current_line(),
        )
    outs = python_p.bind(*operands, call=call)
    return outs, python_p.bind(*primals, *handle, *map(ad.instantiate_zeros, of_linear), call=call)


def _sum_unmapped(cotangent: Any, call: Call, operand: int) -> Any:
    axes = tuple(i for i, axis in enumerate(call.batch) if not axis.mapped[operand])
    return cotangent.sum(axes) if axes else cotangent


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    if call.body.effect:
        raise call.error(
            "is an effect on a tangent, which reverse mode never computes. Give it primal values, "
            "or call it from the backward function of a `jax.custom_vjp`."
        )
    primals, handle, _ = call.split(operands)
    fixed = len(primals) + len(handle)
    present = _present(cotangents)
    if call.kind == "value":
        # A `custom_jvp` rule applied the body to a tangent, so the body is linear in it and has
        # the same pullback everywhere.
        wanted = tuple(i for i, x in enumerate(primals) if ad.is_undefined_primal(x))
        primals = [ad.zeros_like_aval(x.aval) if i in wanted else x for i, x in enumerate(primals)]
        changes = {"kind": "cotangent", "handle": False, "active_in": wanted, "active_out": present}
    else:
        wanted = tuple(range(fixed, len(operands)))
        if call.kind == "tangent":
            changes = {
                "kind": "cotangent",
                "active_out": tuple(call.active_out[i] for i in present),
            }
        else:
            changes = {"kind": "tangent", "active_in": tuple(call.active_in[i] for i in present)}
    results: list[Any] = [None] * len(operands)
    if present:
        transposed = call.with_operands([*range(fixed), *[None] * len(present)], **changes)
        transposed.require_rule(_source.current_line())
        outs = python_p.bind(*primals, *handle, *(cotangents[i] for i in present), call=transposed)
        for i, out in zip(wanted, outs):
            if ad.is_undefined_primal(operands[i]):
                results[i] = _sum_unmapped(out, call, i)
    return results


ad.primitive_jvps[python_p] = _jvp
ad.primitive_transposes[python_p] = _transpose
calls.tell_jvp_of_reverse_mode(python_p)
