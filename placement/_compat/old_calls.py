"""The rules of a call primitive, for a JAX without `register_call_primitive_rules`."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.ref
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from placement._compat import effects, equations, hooks, tracing

ARE_NEEDED = not hasattr(jax.extend.core, "register_call_primitive_rules")

_REFS = hooks.Group("A `Ref` in a marked function")
_LINEARIZE = hooks.Group(otherwise="Marks are differentiated by their JVP, which is slower.")
_old = types.SimpleNamespace()
if ARE_NEEDED:
    _derivatives = hooks.Group("The derivative of a marked function")
    for _group, _module, _names in (
        (hooks.Group("An effect of JAX's in a marked function"), "core", "positional_effects"),
        (_derivatives, "interpreters.ad", "jvp_jaxpr backward_pass"),
        (_derivatives, "interpreters.partial_eval", "partial_eval_jaxpr_nounits_fwd"),
        (_derivatives, "util", "merge_lists subs_list"),
        (_LINEARIZE, "interpreters.ad", "linearize_jaxpr"),
        (hooks.Group("`vmap` of a marked function"), "interpreters.batching", "batch_jaxpr2"),
        (_REFS, "state.discharge", "register_discharge_rule discharge_state"),
    ):
        vars(_old).update(vars(_group.names(_module, _names)))


def register(primitive: Any, linearizations: dict[Any, Any]) -> None:
    """Give `primitive` the rules of a call. `linearizations` is JAX's table of those rules."""

    def bound(rule: Callable[..., Any]) -> Any:
        return functools.partial(rule, primitive)

    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(_abstract_eval)
    primitive.is_high = lambda *_, call_jaxpr, **__: call_jaxpr.is_high
    primitive.to_lojax = bound(_to_lojax)
    ad.primitive_jvps[primitive] = bound(_jvp)
    ad.primitive_transposes[primitive] = bound(_transpose)
    batching.fancy_primitive_batchers[primitive] = bound(_batch)
    pe.custom_partial_eval_rules[primitive] = bound(_partial_eval)
    for table in list[Any]([pe.partial_eval_jaxpr_custom_rules, pe.dce_rules]):
        table[primitive] = table[jax.extend.core.primitives.closed_call_p]
    if not _LINEARIZE.missing:
        linearizations[primitive] = bound(_linearize)
    if not _REFS.missing:
        _old.register_discharge_rule(primitive)(bound(_discharge_refs))


def _abstract_eval(*_: object, call_jaxpr: Any, **__: object) -> Any:
    if call_jaxpr.effects <= effects.OF_MARKS:
        return call_jaxpr.out_avals, call_jaxpr.effects
    if _REFS.missing and any(map(equations.is_on_ref, call_jaxpr.effects)):
        raise _REFS.refusal()
    return call_jaxpr.out_avals, _old.positional_effects(call_jaxpr)


def _with_zeros(tangents: Sequence[Any], nonzero: Sequence[bool], jaxpr: Any) -> list[Any]:
    rest = iter(tangents)
    filled = []
    for aval, is_present in zip(jaxpr.out_avals, nonzero):
        if is_present:
            filled.append(next(rest))
        else:
            filled.append(ad.Zero(aval.to_tangent_aval()))
    return filled


def _jvp(primitive: Any, primals: Any, tangents: Any, *, call_jaxpr: Any, **params: Any) -> Any:
    nonzero = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    jaxpr, nonzero_out = _old.jvp_jaxpr(call_jaxpr, nonzero, False)
    present = [tangent for tangent, keep in zip(tangents, nonzero) if keep]
    outs = primitive.bind(*primals, *present, call_jaxpr=jaxpr, **params)
    count = len(nonzero_out)
    return outs[:count], _with_zeros(outs[count:], nonzero_out, call_jaxpr)


def _linearize(
    primitive: Any, is_vjp: bool, nonzero: Any, *primals: Any, call_jaxpr: Any, **params: Any
) -> Any:
    forward, _, nonzero_out, sources, linear = _old.linearize_jaxpr(
        call_jaxpr, nonzero, is_vjp=is_vjp
    )
    outs = primitive.bind(*primals, call_jaxpr=forward, **params)
    count = len(nonzero_out)
    residuals = _old.subs_list(sources, [*call_jaxpr.consts, *primals], outs[count:])

    def apply(residuals: Any, *tangents: Any) -> list[Any]:
        present = [ad.instantiate_zeros(t) for t, keep in zip(tangents, nonzero) if keep]
        results = primitive.bind(*residuals, *present, call_jaxpr=linear, **params)
        return _with_zeros(results, nonzero_out, call_jaxpr)

    return outs[:count], nonzero_out, residuals, apply


def _transpose(primitive: Any, cotangents: Any, *args: Any, call_jaxpr: Any, **params: Any) -> Any:
    # Undefined primals and symbolic zeros are pytrees without leaves.
    operands, in_tree = jax.tree.flatten((args, cotangents))
    out_trees = []

    def backward(*flat: Any) -> list[Any]:
        primals, incoming = in_tree.unflatten(flat)
        outs = _old.backward_pass(call_jaxpr.jaxpr, False, call_jaxpr.consts, primals, incoming)
        leaves, tree = jax.tree.flatten([None if type(o) is ad.Zero else o for o in outs])
        out_trees.append(tree)
        return leaves

    jaxpr = tracing.trace(backward, [jax.typeof(x) for x in operands])
    return out_trees[0].unflatten(primitive.bind(*operands, call_jaxpr=jaxpr, **params))


def _batch(
    primitive: Any, axis: Any, args: Any, dims: Any, *, call_jaxpr: Any, **params: Any
) -> Any:
    jaxpr, out_dims = _old.batch_jaxpr2(call_jaxpr, axis, tuple(dims))
    return primitive.bind(*args, call_jaxpr=jaxpr, **params), out_dims


def _partial_eval(primitive: Any, trace: Any, *tracers: Any, call_jaxpr: Any, **params: Any) -> Any:
    unknown = [not tracer.pval.is_known() for tracer in tracers]
    now, later, unknown_out, residual_avals, sources = _old.partial_eval_jaxpr_nounits_fwd(
        call_jaxpr, unknown, instantiate=False
    )
    known = [tracer.pval.get_known() for tracer in tracers if tracer.pval.is_known()]
    outs = primitive.bind(*known, call_jaxpr=now, **params)
    count = len(outs) - len(residual_avals)
    residuals = _old.subs_list(sources, [*call_jaxpr.consts, *known], outs[count:])
    operands = [trace.new_instantiated_const(residual) for residual in residuals]
    operands += [tracer for tracer in tracers if not tracer.pval.is_known()]
    staged = trace.default_process_primitive(primitive, operands, {**params, "call_jaxpr": later})
    return _old.merge_lists(unknown_out, outs[:count], staged)


def _discharge_refs(
    primitive: Any, avals: Any, _: Any, *args: Any, call_jaxpr: Any, **params: Any
) -> Any:
    outs = primitive.bind(*args, call_jaxpr=_old.discharge_state(call_jaxpr), **params)
    count = len(call_jaxpr.outvars)
    updated = iter(outs[count:])
    refs = [next(updated) if isinstance(a, jax.ref.AbstractRef) else None for a in avals]
    return refs, outs[:count]


def _to_lojax(primitive: Any, *args: Any, call_jaxpr: Any, **params: Any) -> list[Any]:
    low = [part for aval, x in zip(call_jaxpr.in_avals, args) for part in aval.lower_val(x)]
    outs = iter(primitive.bind(*low, call_jaxpr=tracing.without_hijax(call_jaxpr), **params))
    results = []
    for aval in call_jaxpr.out_avals:
        parts = [next(outs) for _ in aval.lo_ty()]
        results.append(aval.raise_val(*parts))
    return results
