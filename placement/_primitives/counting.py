"""Keeping each effect's count: it runs as often as Python would reach it, or is refused."""

import weakref
from collections.abc import Iterable, Sequence
from typing import NoReturn

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from placement import _jaxprs
from placement._compat import effects, equations, tracing, wrappers
from placement._compat.tracing import Jaxpr
from placement._errors import PlacementError, UncountableEffect
from placement._host import pending
from placement._host.bodies import Body
from placement._primitives import refusals
from placement._primitives.contents import contents
from placement._primitives.definitions import inline_p, inlined

# The constructs that are known to run the effects inside them. All others are refused.
_KEEP_EFFECTS = {
    *equations.CALLS,
    *equations.CONTROL_FLOW,
    *equations.DECORATED_CALLS,
} - {equations.LINEAR_CALL}

_checked: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def check(eqns: Iterable[JaxprEqn]) -> None:
    """Refuse an effect that is inside a construct which is not known to keep its count."""
    for eqn in eqns:
        for jaxpr in equations.subjaxprs(eqn):
            if eqn.primitive.name not in _KEEP_EFFECTS and _must_refuse(eqn, jaxpr):
                if equations.is_combining(eqn):
                    raise _held(jaxpr, f"`{eqn.primitive.name}` applies it inside a kernel")
                raise _held(jaxpr, f"`{eqn.primitive.name}` holds it")
            if jaxpr not in _checked and contents(jaxpr).python:
                check(jaxpr.eqns)
                _checked.add(jaxpr)


def _check_reducer(name: str, reducer: Jaxpr) -> None:
    if effects.OURS & reducer.effects:
        raise _held(reducer, f"`{name}` applies it inside a kernel")


def _held(jaxpr: Jaxpr, how: str) -> PlacementError:
    effect = refusals.describe(refusals.sites_in([jaxpr], effects.OURS))
    return UncountableEffect(
        f"{effect} cannot run here: {how}, and JAX may drop or repeat it there. Call the effect "
        "before or after that operation."
    )


def _must_refuse(eqn: JaxprEqn, jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` has an effect that cannot be inside `eqn`.

    An exact effect never can. One with `exact=False` may be repeated, so it is refused only if
    `eqn` hides it from JAX.
    """
    hidden = effects.INEXACT & (jaxpr.effects - eqn.effects)
    return effects.ORDERED in jaxpr.effects or bool(hidden)


def _refuse_split(jaxprs: Sequence[Jaxpr]) -> NoReturn:
    sites = refusals.sites_in(jaxprs, [effects.ORDERED])
    raise refusals.miscounted(sites, "`grad` and `linearize` would run its `while_loop` twice")


def _must_stay_in_scan(body: Jaxpr, length: object) -> bool:
    """Whether JAX must be kept from moving our calls out of a scan.

    An effect must run in each step. And a Python body in a scan of no steps must not run at all,
    since it may raise.
    """
    is_empty = isinstance(length, int) and not length
    return bool(effects.OURS & body.effects) or (is_empty and contents(body).python)


def _pinned(body: Jaxpr) -> Jaxpr:
    def pin(eqn: JaxprEqn) -> JaxprEqn:
        alone = _jaxprs.only(eqn)
        if not (effects.OURS & eqn.effects or contents(alone).python):
            return eqn
        # JAX would evaluate an equation early if it had no operand at all.
        unused = Literal(np.False_, ShapedArray((), np.bool_))
        alone = tracing.with_eqns(alone, alone.eqns, [*alone.invars, *_jaxprs.fresh([unused])])
        return inlined(eqn, alone, [*eqn.invars, unused])

    return tracing.with_eqns(body, list(map(pin, body.eqns)))


def prepare_for(body: Body) -> None:
    """Install the wrappers that keep the count of `body`. Do so before a call of it is traced."""
    wrappers.prepare_for_marks()
    _prepare_for_bodies()
    if body.effect:
        _prepare_for_effects()
    if body.effect == "exact":
        _prepare_for_exact_effects()
        refusals.note_effect(body)


@wrappers.once
def _prepare_for_bodies() -> None:
    wrappers.keep_in_scans(_must_stay_in_scan, _pinned, inline_p)


@wrappers.once
def _prepare_for_effects() -> None:
    wrappers.COUNTS.require()
    wrappers.before_dropping(lambda eqn: check([eqn]))
    wrappers.before_unrolling(_check_reducer)


@wrappers.once
def _prepare_for_exact_effects() -> None:
    wrappers.before_splitting(_refuse_split)
    # JAX waits for the token anyway before it dispatches a program that takes it.
    wrappers.before_ordered_calls(pending.wait_for_ordered_effects)
