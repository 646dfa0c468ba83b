"""Primitives that call a jaxpr, and stay themselves under every transformation."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.ref
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.extend.core.primitives import closed_call_p
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from placement._compat import Feature, equations, installing, private, tracing

_ad = private(Feature.MARKS, "interpreters.ad", "fancy_transposes primitive_linearizations")
_linear = private(Feature.PYTHON, "interpreters.ad", "fallback_linearize_rule")
_checks = private(Feature.MARKS, "core", "custom_typechecks")
_checkify = private(Feature.MARKS, "checkify", "error_checks jaxpr_to_checkify_jaxpr")
_pe = private(Feature.MARKS, "interpreters.partial_eval", "new_eqn_recipe EffectHandle")
_effects = private(Feature.MARKS, "effects", "partial_eval_kept_effects")
_HAS_CALL_RULES = hasattr(jax.extend.core, "register_call_primitive_rules")


def call_primitive(name: str, transposed: dict[str, object] | None = None) -> Primitive:
    """A primitive with its body in `call_jaxpr`. Its other parameters survive transformations.

    Args:
        name: The name in printed jaxprs.
        transposed: Parameters that take another value in the backward pass.
    """
    primitive = Primitive(name)
    equations.CALLS[name] = "call_jaxpr"
    with installing(Feature.MARKS, "the rules of call primitives"):
        if _HAS_CALL_RULES:
            jax.extend.core.register_call_primitive_rules(primitive)
        else:
            _register_rules(primitive)
        _checkify.error_checks[primitive] = functools.partial(_checkify_rule, primitive)
        if transposed:
            is_fancy = primitive in _ad.fancy_transposes
            table = _ad.fancy_transposes if is_fancy else ad.primitive_transposes
            rule = table[primitive]
            table[primitive] = lambda *args, **params: rule(*args, **{**params, **transposed})
    return primitive


def hide_effects(primitive: Primitive, hidden: frozenset[Any]) -> None:
    """Keep the equations of a call primitive from showing these effects of their jaxpr."""

    def abstract_eval(rule: Callable[..., Any], *avals: Any, **params: Any) -> Any:
        outs, effects = rule(*avals, **params)
        return outs, frozenset(effects) - hidden

    def without_dead_code(rule: Callable[..., Any], *args: Any) -> Any:
        used, eqn = rule(*args)
        return used, eqn and eqn.replace(effects=frozenset(eqn.effects) - hidden)

    with installing(Feature.MARKS, "the rules of call primitives"):
        primitive.def_effectful_abstract_eval(
            functools.partial(abstract_eval, primitive.abstract_eval)
        )
        pe.dce_rules[primitive] = functools.partial(without_dead_code, pe.dce_rules[primitive])
        if check := _checks.custom_typechecks.get(primitive):  # For `jax_enable_checks`.
            _checks.custom_typechecks[primitive] = functools.partial(abstract_eval, check)


def before_linearizing(primitive: Primitive, rewrite: Callable[..., dict[str, Any]]) -> None:
    """Have `grad` and `linearize` take `rewrite(**params)` for the parameters of `primitive`."""
    with installing(Feature.MARKS, "the rules of linearization"):
        rule = _ad.primitive_linearizations[primitive]
        _ad.primitive_linearizations[primitive] = lambda *args, **kw: rule(*args, **rewrite(**kw))


def tell_jvp_of_reverse_mode(primitive: Primitive) -> None:
    """Have `grad` and `vjp` pass `reverse=True` to the JVP rule that they linearize by."""

    def linearize(is_vjp: bool, nonzero: Sequence[bool], *primals: Any, **params: Any) -> Any:
        rule = _linear.fallback_linearize_rule
        return rule(primitive, is_vjp, nonzero, *primals, reverse=is_vjp, **params)

    with installing(Feature.MARKS, "the rules of linearization"):
        _ad.primitive_linearizations[primitive] = linearize


def stage(
    trace: Any, primitive: Primitive, tracers: Sequence[Any], params: dict[str, Any]
) -> list[pe.JaxprTracer]:
    """Record an equation during partial evaluation, even if all its operands are known."""
    operands = [trace.instantiate_const(tracer) for tracer in tracers]
    avals, effects = primitive.abstract_eval(*(tracer.aval for tracer in operands), **params)
    outs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(aval), None) for aval in avals]
    source = source_info_util.current().replace(name_stack=trace._current_truncated_name_stack())
    recipe = _pe.new_eqn_recipe(trace, operands, outs, primitive, params, effects, source)
    for tracer in outs:
        tracer.recipe = recipe
    if _effects.partial_eval_kept_effects.filter_in(effects):
        trace.effect_handles.append(_pe.EffectHandle(operands, recipe))
    return outs


def _checkify_rule(primitive: Primitive, *args: Any, call_jaxpr: Any, **params: Any) -> Any:
    # From 0.11 on, a rule gets a context before the error and the enabled checks.
    *context, error, enabled = args[: len(args) - len(call_jaxpr.invars)]
    errors, error_tree = jax.tree.flatten(error)
    operands = [*errors, *args[len(context) + 2 :]]
    checked, out_tree, _ = _checkify.jaxpr_to_checkify_jaxpr(
        *context, call_jaxpr, enabled, error_tree, *map(jax.typeof, operands)
    )
    return out_tree.unflatten(primitive.bind(*operands, call_jaxpr=checked, **params))


# The rest of this file is for JAX 0.10, which has no `register_call_primitive_rules`.
_old = types.SimpleNamespace()
if not _HAS_CALL_RULES:
    for _module, _names in {
        "core": "positional_effects",
        "interpreters.ad": "jvp_jaxpr linearize_jaxpr backward_pass",
        "interpreters.batching": "batch_jaxpr2",
        "interpreters.partial_eval": "partial_eval_jaxpr_nounits_fwd lower_jaxpr2",
        "state.discharge": "register_discharge_rule discharge_state",
        "util": "merge_lists subs_list",
    }.items():
        vars(_old).update(vars(private(Feature.MARKS, _module, _names)))


def _register_rules(primitive: Any) -> None:
    def bound(rule: Callable[..., Any]) -> Any:
        return functools.partial(rule, primitive)

    primitive.multiple_results = True
    primitive.def_effectful_abstract_eval(
        lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, _old.positional_effects(call_jaxpr))
    )
    primitive.is_high = lambda *_, call_jaxpr, **__: call_jaxpr.is_high
    primitive.to_lojax = bound(_to_lojax)
    ad.primitive_jvps[primitive] = bound(_jvp)
    _ad.primitive_linearizations[primitive] = bound(_linearize)
    ad.primitive_transposes[primitive] = bound(_transpose)
    batching.fancy_primitive_batchers[primitive] = bound(_batch)
    pe.custom_partial_eval_rules[primitive] = bound(_partial_eval)
    _old.register_discharge_rule(primitive)(bound(_discharge_refs))
    for table in list[Any]([pe.partial_eval_jaxpr_custom_rules, pe.dce_rules]):
        table[primitive] = table[closed_call_p]


def _with_zeros(tangents: Sequence[Any], nonzero: Sequence[bool], jaxpr: Any) -> list[Any]:
    rest = iter(tangents)
    return [
        next(rest) if present else ad.Zero(aval.to_tangent_aval())
        for aval, present in zip(jaxpr.out_avals, nonzero)
    ]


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
    staged = stage(trace, primitive, operands, {**params, "call_jaxpr": later})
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
    outs = iter(primitive.bind(*low, call_jaxpr=_old.lower_jaxpr2(call_jaxpr), **params))
    return [aval.raise_val(*(next(outs) for _ in aval.lo_ty())) for aval in call_jaxpr.out_avals]
