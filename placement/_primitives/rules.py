"""The primitive that calls a Python body: its types, its batching and its derivatives.

A JVP rule cannot always know whether its tangents will be transposed. So it emits a `value` call
and a separate `tangent` call, which runs the user's `jvp` if it is ever evaluated and transposes
to the user's pullback otherwise. A missing rule is an error only then, so dead derivatives need
none. Where reverse mode is certain, the `value` call runs `vjp` and keeps the pullback for later.
Where it is certain that neither `jvp` nor `vjp` will run, the module `dense` makes the derivative
from the body's Jacobian.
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
from placement._primitives import counting, dense, trials
from placement._primitives.definitions import python_p

Shape = tuple[int, ...]
_EFFECTS = {None: frozenset(), "exact": effects.EXACT, "inexact": effects.INEXACT}


def bind_python(call: Call, arrays: Sequence[Any]) -> Sequence[jax.Array]:
    """Make a `value` call on its arrays."""
    if not context.is_untransformed():
        counting.prepare_for(call.body)
    return python_p.bind(*tracing.vary_alike(arrays), call=call)


def _shardings(operands: Sequence[ShapedArray]) -> Callable[[Shape], jax.NamedSharding | None]:
    """A function from the shape of a result to its sharding, which is `None` outside a mesh.

    In an explicit mesh, a result is sharded like the first operand of the same shape. If there is
    no such operand, it is replicated.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in operands)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None:
        return lambda _: None
    alike = {a.shape: a.sharding for a in reversed(operands) if a.sharding.mesh == mesh}

    def sharding_for(shape: Shape) -> jax.NamedSharding:
        if shape in alike:
            return alike[shape]
        return jax.NamedSharding(mesh, jax.P(*[None] * len(shape)))

    return sharding_for


@python_p.def_effectful_abstract_eval
def _abstract_eval(*avals: ShapedArray, call: Call) -> tuple[list[ShapedArray], frozenset[Effect]]:
    varying = frozenset().union(*map(tracing.varying_axes, avals))
    if call.body.effect:
        # Each shard makes its own call, and a body with state answers each differently.
        varying |= tracing.manual_axes_if_tracked()
    primals, _, _ = call.split(avals)
    kind = jax.sharding.ManualAxisType(varying=varying)
    like_a_primal = _shardings(primals)
    outs = []
    for i, declared in enumerate(call.result_types):
        shape = call.result_batch(i) + declared.shape
        if call.kind == "cotangent":
            like_its_primal = _shardings([primals[call.active_in[i]]])
            sharding = like_its_primal(shape)
        else:
            sharding = like_a_primal(shape)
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
    active_in = tracing.nonzero(tangents)
    active_out = call.inexact_outputs
    if call.body.effect or not active_in or not active_out:
        outs = python_p.bind(*operands, call=call)
        return outs, [tracing.zero_tangent(out) for out in outs]

    present = [tangents[i] for i in active_in]
    if call.is_trial and call.body.dense_order == 2 and call.covers(active_in):
        # This is the second derivative, and `ok` must tell whether that fails too.
        ok = dense.has_hessian(call, operands, active_in)
        call, operands = trials.gated_by(call, operands, ok)
    may_transpose = any(isinstance(tangent, jax.core.Tracer) for tangent in present)
    if _takes_dense_rule(call, active_in, reverse, may_transpose):
        outs, results = dense.jvp(call, operands, active_in, present)
        found = {i: tangent for i, tangent in enumerate(results) if tangent is not None}
        return outs, _tangents_of(outs, found)
    if call.handle or may_transpose or not call.body.jvp:
        outs, results = _value_and_tangent_calls(call, operands, active_in, present, reverse)
    else:
        outs, results = _joint_call(call, operands, active_in, present)
    return outs, _tangents_of(outs, dict(zip(active_out, results)))


def _takes_dense_rule(
    call: Call, active_in: Sequence[int], reverse: bool, may_transpose: bool
) -> bool:
    """Whether the derivative comes from the body's Jacobian, and not from its `jvp` or `vjp`."""
    if call.kind == "dense":
        return True
    if reverse:
        has_own_rule = bool(call.body.vjp)
    elif call.catches:
        has_own_rule = bool(call.body.jvp)  # `ok` has to come from the rule that will run.
    else:
        has_own_rule = bool(call.body.jvp) or (may_transpose and bool(call.body.vjp))
    return not has_own_rule and not call.handle and call.covers(active_in)


def _value_and_tangent_calls(
    call: Call,
    operands: Sequence[Any],
    active_in: tuple[int, ...],
    tangents: Sequence[Any],
    reverse: bool,
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The results of `call`, and their tangents from a separate call that JAX can transpose."""
    adds_handle = not call.handle and reverse and call.body.vjp is not None
    has_handle = call.handle or adds_handle
    value = call
    if adds_handle:
        value = dataclasses.replace(call, handle=True, active_in=active_in)
        value = value.summing(active_in, call, active_in)
    count = len(call.out_types)
    if not call.catches:
        outs = python_p.bind(*operands, call=value)
    elif call.body.jvp and not has_handle:
        ones = [jnp.ones_like(operands[i]) for i in active_in]
        outs, _ = _joint_call(dataclasses.replace(call, is_trial=True), operands, active_in, ones)
    else:
        value = dataclasses.replace(value, is_trial=call.body.vjp is not None)
        outs = python_p.bind(*operands, call=value)
    outputs, handle = outs[:count], outs[count:]

    sources: list[int | None] = list(range(len(operands)))
    if has_handle:
        sources.append(None)  # The handle has every axis of the batch.
    sources.extend(active_in)
    linear = call.with_operands(
        sources,
        kind="tangent",
        handle=has_handle,
        active_in=active_in,
        active_out=call.inexact_outputs,
        is_trial=False,
    )
    linear_operands = [*operands, *handle, *tangents]
    if call.catches:
        linear = dataclasses.replace(linear, is_late=True)
        linear, linear_operands = trials.gated_by(linear, linear_operands, outputs[-1])
    out_tangents = python_p.bind(*linear_operands, call=linear)
    if call.handle:
        return outs, out_tangents
    return outputs, out_tangents


def _joint_call(
    call: Call, operands: Sequence[Any], active_in: tuple[int, ...], tangents: Sequence[Any]
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The results of `call` and their tangents, from one call of the body's `jvp`."""
    sources = [*range(len(operands)), *active_in]
    joint = call.with_operands(
        sources, kind="joint", active_in=active_in, active_out=call.inexact_outputs
    )
    results = python_p.bind(*operands, *tangents, call=joint)
    count = len(call.out_types)
    return results[:count], results[count:]


def _tangents_of(outs: Sequence[Any], found: dict[int, Any]) -> list[Any]:
    """A tangent for each of `outs`: the one that `found` has at its position, or else zero."""
    return [found[i] if i in found else tracing.zero_tangent(out) for i, out in enumerate(outs)]


def _jvp_of_derivative(operands: Sequence[Any], tangents: Sequence[Any], call: Call) -> Any:
    primals, handle, _ = call.split(operands)
    of_primals, _, of_linear = call.split(tangents)
    if not tracing.nonzero(of_primals) and call.kind != "joint":
        # The call is linear in the operands that have tangents, so it is its own derivative.
        outs = python_p.bind(*operands, call=call)
        linear = map(ad.instantiate_zeros, of_linear)
        return outs, python_p.bind(*primals, *handle, *linear, call=call)
    if call.body.dense_order < 2:
        raise call.error(NO_SECOND_DERIVATIVE, _source.current_line())
    if call.catches:
        # `ok` must tell whether the second derivative fails too.
        ok = dense.has_hessian(call, primals, tracing.nonzero(of_primals))
        _, tangents = trials.gated_by(call, tangents, tracing.zero_tangent(ok))
        call, operands = trials.gated_by(call, operands, ok)
    outs = python_p.bind(*operands, call=call)
    active = tracing.nonzero(tangents)

    def in_jax(*some: jax.Array) -> Sequence[jax.Array]:
        args = list(operands)
        for i, x in zip(active, some):
            args[i] = x
        return dense.in_jax(call, *args)

    _, out_tangents = jax.jvp(in_jax, [operands[i] for i in active], [tangents[i] for i in active])
    return outs, out_tangents


def _sum_unmapped(cotangent: jax.Array, call: Call, operand: int) -> jax.Array:
    axes = tuple(i for i, axis in enumerate(call.batch) if not axis.mapped[operand])
    if not axes:
        return cotangent
    return cotangent.sum(axes)


def _transposed(call: Call, wanted: Sequence[int], present: Sequence[int], **changes: Any) -> Call:
    """The call from the cotangents of the `present` results to those of the `wanted` operands."""
    fixed = len(call.in_types)
    if call.handle and call.kind != "value":
        fixed += 1  # The handle is an operand too.
    batch = []
    for axis in call.batch:
        of_cotangents = [not call.is_summed(i, axis) for i in present]
        batch.append(Axis(axis.size, (*axis.mapped[:fixed], *of_cotangents)))
    new = dataclasses.replace(call, batch=tuple(batch), **changes)
    if new.kind == "cotangent":
        return new.summing(new.active_in, call, wanted)
    return new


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
        primals = list(primals)
        for i in wanted:
            primals[i] = ad.zeros_like_aval(primals[i].aval)
        changes = {"kind": "cotangent", "handle": False, "active_in": wanted, "active_out": present}
        changes["is_late"] = call.body.catch is not None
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
    if not present:
        return results
    transposed = _transposed(call, wanted, present, **changes)
    transposed.require_rule(_source.current_line())
    outs = python_p.bind(*primals, *handle, *(cotangents[i] for i in present), call=transposed)
    for i, out in zip(wanted, outs):
        if not ad.is_undefined_primal(operands[i]):
            continue
        if transposed.kind == "cotangent":
            results[i] = out  # Such a call sums over the batch by itself.
        else:
            results[i] = _sum_unmapped(out, call, i)
    return results


batching.fancy_primitive_batchers[python_p] = _batch
ad.primitive_jvps[python_p] = _jvp
ad.primitive_transposes[python_p] = _transpose
transforms.tell_jvp_of_reverse_mode(python_p)
