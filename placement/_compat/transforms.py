"""Primitives that call a jaxpr, and stay themselves under every transformation."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.extend.core
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from placement._compat import equations, hooks, old_calls, wrappers

# Without a rule of ours, `checkify` would skip the checks inside a mark in silence.
_CHECKS = hooks.Group("A region, or `placement.jit`,")
_checks = _CHECKS.names("checkify", "error_checks")
_checkify = hooks.Group("`checkify` of a marked function").names(
    "checkify", "jaxpr_to_checkify_jaxpr"
)

TRANSPOSES = hooks.Group("`placement.progress`")
_transposes = TRANSPOSES.names("interpreters.ad", "fancy_transposes")

_REVERSE = hooks.Group(
    otherwise="A backward pass runs each `vjp` again, and `on_device` keeps what it has fetched."
)
_ad = _REVERSE.names("interpreters.ad", "primitive_linearizations fallback_linearize_rule")
_linearizations: dict[Primitive, Any] = {}
if not _REVERSE.missing:
    _linearizations = _ad.primitive_linearizations

HIDDEN_EFFECTS = hooks.Group(otherwise="Each call of a program with effects is slower.")
_core = HIDDEN_EFFECTS.names("core", "custom_typechecks")

Guard = Callable[[dict[str, Any]], AbstractContextManager[object]]


class _Call(Primitive):
    """Runs each of its rules inside `guard(params)`."""

    def __init__(self, name: str, guard: Guard) -> None:
        super().__init__(name)
        self._guard = guard

    def bind(self, *args: Any, **params: Any) -> Any:
        _CHECKS.require()
        wrappers.prepare_for_marks()
        with self._guard(params):
            return super().bind(*args, **params)


def call_primitive(
    name: str, guard: Guard, transposed: dict[str, object] | None = None
) -> Primitive:
    """A primitive with its body in `call_jaxpr`. Its other parameters survive transformations.

    Args:
        name: The name in printed jaxprs.
        guard: Given the parameters of an equation, a context manager in which JAX transforms it.
        transposed: Parameters that take another value in the backward pass.
    """
    primitive = _Call(name, guard)
    equations.CALLS[name] = "call_jaxpr"
    if old_calls.ARE_NEEDED:
        old_calls.register(primitive, _linearizations)
    else:
        jax.extend.core.register_call_primitive_rules(primitive)
    if not _CHECKS.missing:
        _checks.error_checks[primitive] = functools.partial(_checkify_rule, primitive)
    if old_calls.ARE_NEEDED:
        _extend_transpose(ad.primitive_transposes, primitive, guard, transposed or {})
    elif not TRANSPOSES.missing:
        _extend_transpose(_transposes.fancy_transposes, primitive, guard, transposed or {})
    return primitive


def _extend_transpose(
    table: dict[Any, Any], primitive: Primitive, guard: Guard, changes: dict[str, object]
) -> None:
    rule = table[primitive]

    def transpose(*args: Any, **params: Any) -> Any:
        with guard(params):
            return rule(*args, **{**params, **changes})

    table[primitive] = transpose


def hide_effects(primitive: Primitive, hidden: frozenset[Any]) -> None:
    """Keep the equations of a call primitive from showing these effects of their jaxpr.

    Bind the primitive only if this JAX has the hooks `HIDDEN_EFFECTS`.
    """

    def abstract_eval(rule: Callable[..., Any], *avals: Any, **params: Any) -> Any:
        outs, effects = rule(*avals, **params)
        return outs, frozenset(effects) - hidden

    def without_dead_code(rule: Callable[..., Any], *args: Any) -> Any:
        used, eqn = rule(*args)
        if eqn is None:
            return used, None
        return used, eqn.replace(effects=frozenset(eqn.effects) - hidden)

    primitive.def_effectful_abstract_eval(functools.partial(abstract_eval, primitive.abstract_eval))
    pe.dce_rules[primitive] = functools.partial(without_dead_code, pe.dce_rules[primitive])
    if not HIDDEN_EFFECTS.missing and primitive in _core.custom_typechecks:
        check = _core.custom_typechecks[primitive]  # For `jax_enable_checks`.
        _core.custom_typechecks[primitive] = functools.partial(abstract_eval, check)


def before_linearizing(primitive: Primitive, rewrite: Callable[..., dict[str, Any]]) -> None:
    """Have `grad` and `linearize` take `rewrite(**params)` for the parameters of `primitive`."""
    if primitive in _linearizations:
        rule = _linearizations[primitive]
        _linearizations[primitive] = lambda *args, **params: rule(*args, **rewrite(**params))


def tell_jvp_of_reverse_mode(primitive: Primitive) -> None:
    """Have `grad` and `vjp` pass `reverse=True` to the JVP rule that they linearize by."""

    def linearize(is_vjp: bool, nonzero: Sequence[bool], *primals: Any, **params: Any) -> Any:
        rule = _ad.fallback_linearize_rule
        return rule(primitive, is_vjp, nonzero, *primals, reverse=is_vjp, **params)

    _linearizations[primitive] = linearize


def _checkify_rule(primitive: Primitive, *args: Any, call_jaxpr: Any, **params: Any) -> Any:
    # From 0.11 on, a rule gets a context before the error and the enabled checks.
    first_operand = len(args) - len(call_jaxpr.invars)
    *context, error, enabled = args[:first_operand]
    errors, error_tree = jax.tree.flatten(error)
    operands = [*errors, *args[first_operand:]]
    checked, out_tree, _ = _checkify.jaxpr_to_checkify_jaxpr(
        *context, call_jaxpr, enabled, error_tree, *map(jax.typeof, operands)
    )
    return out_tree.unflatten(primitive.bind(*operands, call_jaxpr=checked, **params))
