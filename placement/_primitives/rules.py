"""The primitive that calls a Python body: its types, its batching and its derivatives.

A JVP rule cannot always know whether its tangents will be transposed. So it emits a `value` call
and a separate `tangent` call, which runs the user's `jvp` if it is ever evaluated and transposes
to the user's pullback otherwise. A missing rule is an error only then, so dead derivatives need
none. Where reverse mode is certain, the `value` call runs `vjp` and keeps the pullback for later.
Where it is certain that neither rule will run, `dense` takes over.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Effect
from jax.interpreters import ad, batching

from placement import _source
from placement._compat import context, effects, tracing, transforms
from placement._host.bodies import NO_SECOND_DERIVATIVE, Axis, Call
from placement._primitives import counting, dense
from placement._primitives.definitions import python_p

Shape = tuple[int, ...]
_EFFECTS = {None: frozenset(), "exact": effects.EXACT, "inexact": effects.INEXACT}


def bind_python(call: Call, arrays: Sequence[Any]) -> Sequence[jax.Array]:
    """Make a `value` call on its arrays."""
    if not context.is_untransformed():
        counting.prepare_for(call.body)
    return python_p.bind(*tracing.vary_alike(arrays), call=call)


def _shardings(operands: Sequence[ShapedArray]) -> Callable[[Shape], jax.NamedSharding | None]:
    """For a shape in an explicit mesh, that of the first operand with it; otherwise replicated."""
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in operands)]
    if (mesh := next((mesh for mesh in meshes if not mesh.empty), None)) is None:
        return lambda _: None
    alike = {a.shape: a.sharding for a in reversed(operands) if a.sharding.mesh == mesh}
    return lambda shape: alike.get(shape) or jax.NamedSharding(mesh, jax.P(*[None] * len(shape)))


@python_p.def_effectful_abstract_eval
def _abstract_eval(*avals: ShapedArray, call: Call) -> tuple[list[ShapedArray], frozenset[Effect]]:
    varying = frozenset().union(*map(tracing.varying_axes, avals))
    if call.body.effect:
        # Each shard makes its own call, and a body with state answers each differently.
        varying |= tracing.manual_axes_if_tracked()
    primals, kind = call.split(avals)[0], jax.sharding.ManualAxisType(varying=varying)
    outs, like_a_primal = [], _shardings(primals)
    for i, declared in enumerate(call.result_types):
        shape = call.result_batch(i) + declared.shape
        is_cotangent = call.kind == "cotangent"
        sharding = (_shardings([primals[call.active_in[i]]]) if is_cotangent else like_a_primal)(
            shape
        )
        outs.append(ShapedArray(shape, declared.dtype, sharding=sharding, manual_axis_type=kind))
    return outs, _EFFECTS[call.body.effect]


def _split_in_front(x: jax.Array, mesh_axis: object) -> jax.NamedSharding:
    sharding = jax.typeof(x).sharding
    return jax.NamedSharding(sharding.mesh, jax.P(mesh_axis, *sharding.spec[1:]))


def _batch(axis: Any, args: Sequence[Any], dims: Sequence[int | None], *, call: Call) -> Any:
    if all(dim is None for dim in dims):
        outs = python_p.bind(*args, call=call)
        return outs, [None] * len(outs)
    args = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(args, dims)]
    outer = Axis(axis.size, tuple(dim is not None for dim in dims))
    outs = python_p.bind(*args, call=dataclasses.replace(call, batch=(outer, *call.batch)))
    if axis.explicit_mesh_axis is not None:
        outs = [jax.sharding.reshard(x, _split_in_front(x, axis.explicit_mesh_axis)) for x in outs]
    return outs, [0] * len(outs)


def _jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, call: Call, reverse: bool = False
) -> Any:
    if call.kind not in ("value", "dense"):
        return _jvp_of_derivative(operands, tangents, call)
    body, active_in, active_out = call.body, tracing.nonzero(tangents), call.inexact_outputs
    if body.effect or not active_in or not active_out:
        outs = python_p.bind(*operands, call=call)
        return outs, [tracing.zero_tangent(out) for out in outs]
    present = [tangents[i] for i in active_in]
    may_transpose = any(isinstance(tangent, jax.core.Tracer) for tangent in present)
    own_rule = body.vjp if reverse else body.jvp or (may_transpose and body.vjp)
    if call.kind == "dense" or (not own_rule and not call.handle and call.covers(active_in)):
        outs, found = dense.jvp(call, operands, active_in, present)
        return outs, [tracing.zero_tangent(x) if t is None else t for x, t in zip(outs, found)]
    primals, count = range(len(operands)), len(call.out_types)
    active = {"active_in": active_in, "active_out": active_out}
    if call.handle or may_transpose or not body.jvp:
        saves, value = call.handle or (reverse and body.vjp is not None), call
        if saves and not call.handle:
            value = dataclasses.replace(call, handle=True, active_in=active_in)
            value = value.summing(active_in, call, active_in)
        outs = python_p.bind(*operands, call=value)
        sources = [*primals, *[None] * saves, *active_in]
        linear = call.with_operands(sources, kind="tangent", handle=saves, **active)
        results = python_p.bind(*operands, *outs[count:], *present, call=linear)
        outs = outs[: count + call.handle]
    else:
        joint = call.with_operands([*primals, *active_in], kind="joint", **active)
        results = python_p.bind(*operands, *present, call=joint)
        outs, results = results[:count], results[count:]
    found = dict(zip(active_out, results))
    return outs, [
        found[i] if i in found else tracing.zero_tangent(out) for i, out in enumerate(outs)
    ]


def _jvp_of_derivative(operands: Sequence[Any], tangents: Sequence[Any], call: Call) -> Any:
    primals, handle, _ = call.split(operands)
    of_primals, _, of_linear = call.split(tangents)
    if not tracing.nonzero(of_primals) and call.kind != "joint":
        outs, linear = python_p.bind(*operands, call=call), map(ad.instantiate_zeros, of_linear)
        return outs, python_p.bind(*primals, *handle, *linear, call=call)
    if call.body.dense_order < 2:
        raise call.error(NO_SECOND_DERIVATIVE, _source.current_line())
    outs, active = python_p.bind(*operands, call=call), tracing.nonzero(tangents)

    def in_jax(*some: jax.Array) -> Sequence[jax.Array]:
        given = dict(zip(active, some))
        return dense.in_jax(call, *{**dict(enumerate(operands)), **given}.values())

    return outs, jax.jvp(in_jax, [operands[i] for i in active], [tangents[i] for i in active])[1]


def _sum_unmapped(cotangent: jax.Array, call: Call, operand: int) -> jax.Array:
    axes = tuple(i for i, axis in enumerate(call.batch) if not axis.mapped[operand])
    return cotangent.sum(axes) if axes else cotangent


def _transposed(call: Call, wanted: Sequence[int], present: Sequence[int], **changes: Any) -> Call:
    """The call from the cotangents of the `present` results to those of the `wanted` operands."""
    fixed = len(call.in_types) + (call.handle and call.kind != "value")
    batch = tuple(
        Axis(axis.size, (*axis.mapped[:fixed], *(not call.is_summed(i, axis) for i in present)))
        for axis in call.batch
    )
    new = dataclasses.replace(call, batch=batch, **changes)
    return new.summing(new.active_in, call, wanted) if new.kind == "cotangent" else new


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[Any]:
    if call.body.effect:
        raise call.error(
            "is an effect on a tangent, which reverse mode never computes. Give it primal values, "
            "or call it from the backward function of a `jax.custom_vjp`."
        )
    primals, handle, _ = call.split(operands)
    fixed = len(primals) + len(handle)
    present = tracing.nonzero(cotangents)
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
        transposed = _transposed(call, wanted, present, **changes)
        transposed.require_rule(_source.current_line())
        outs = python_p.bind(*primals, *handle, *(cotangents[i] for i in present), call=transposed)
        for i, out in zip(wanted, outs):
            if ad.is_undefined_primal(operands[i]):
                is_summed = transposed.kind == "cotangent"
                results[i] = out if is_summed else _sum_unmapped(out, call, i)
    return results


batching.fancy_primitive_batchers[python_p] = _batch
ad.primitive_jvps[python_p] = _jvp
ad.primitive_transposes[python_p] = _transpose
transforms.tell_jvp_of_reverse_mode(python_p)
