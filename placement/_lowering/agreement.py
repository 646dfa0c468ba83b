"""Making all devices fail together.

A callback that raises on one device leaves the others waiting in their next collective, until
the process aborts. So with several devices a callback returns a flag instead, every device
learns the flag, and then all of them raise.
"""

import dataclasses
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive, Var
from jax.interpreters import mlir

from placement import _jaxprs
from placement._compat import effects, lowering
from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Equation, Jaxpr
from placement._lowering import devices
from placement._marks.python import python_p
from placement._partition.ir import HostSegment
from placement._runtime import crossing

FLAG = jax.core.ShapedArray((), np.int32)
CLEAR = Literal(np.int32(0), FLAG)


@dataclass(frozen=True)
class Failing:
    """What a failed Python body does at some place in the program.

    Attributes:
        agree: Whether the devices agree on the failure. Otherwise the callback just raises.
        axes: Those of the enclosing `shard_map`s, where agreeing takes a collective.
        tracked: Whether types say which values differ between shards (`check_vma`).
    """

    agree: bool
    axes: frozenset[Any] = frozenset()
    tracked: bool = False

    def inside(self, shard_map: Equation) -> "Failing":
        axes = self.axes | shard_map.params["newly_manual_axes"]
        return dataclasses.replace(self, axes=axes, tracked=shard_map.params["check_vma"])

    def diverges(self, eqn: Equation) -> bool:
        """Whether shards may take different paths through `eqn`, so that none can wait in it."""
        if eqn.primitive.name not in ("cond", "while") or self.axes <= collective_axes(eqn):
            return False
        is_cond = eqn.primitive.name == "cond"
        choice = eqn.invars[0] if is_cond else eqn.params["cond_jaxpr"].outvars[0]
        return not self.tracked or bool(compat.varying_axes(choice.aval))


ALONE = Failing(agree=False)


def collective_axes(eqn: Equation) -> frozenset[Any]:
    return frozenset().union(*map(compat.collective_axes, _jaxprs.walk([eqn])))


def _fallible(eqns: Sequence[Equation]) -> bool:
    calls = (eqn.params["call"] for eqn in _jaxprs.walk(eqns) if eqn.primitive is python_p)
    return any(call.body.can_fail for call in calls)


def can_fail(segment: HostSegment) -> bool:
    return _fallible(segment.body.eqns)


_verdicts: weakref.WeakKeyDictionary[Jaxpr, dict[Failing, bool]] = weakref.WeakKeyDictionary()


def _has_divergent_body(jaxpr: Jaxpr, failing: Failing) -> bool:
    known = _verdicts.setdefault(jaxpr, {})
    if failing not in known:
        known[failing] = any(
            _fallible([eqn])
            if failing.diverges(eqn)
            else any(
                _has_divergent_body(
                    inner, failing.inside(eqn) if eqn.primitive.name == "shard_map" else failing
                )
                for inner in _jaxprs.subjaxprs(eqn)
            )
            for eqn in jaxpr.eqns
        )
    return known[failing]


def at_entry(ctx: lowering.Context) -> Failing:
    """How bodies fail at the top of the program that is being lowered."""
    if lowering.device_count(ctx) == 1:
        return ALONE
    axes = frozenset(lowering.manual_axes(ctx))
    if axes:
        # The `shard_map` is outside the program, so the flag cannot be carried out of control
        # flow in between. JAX reuses lowered code, so any such place in the module counts.
        module = lowering.module_jaxpr(ctx)
        if module is None or _has_divergent_body(module, Failing(agree=True)):
            return ALONE
    return Failing(True, axes, lowering.tracks_varying_axes())


def checked(eqn: Equation, index: int) -> list[Equation]:
    """`eqn`, whose result `index` is a flag, and a check that all its other results wait for."""
    results = [var for i, var in enumerate(eqn.outvars) if i != index]
    early = [var if i == index else Var(var.aval) for i, var in enumerate(eqn.outvars)]
    operands = [early[index], *early[:index], *early[index + 1 :]]
    ordered = effects.ORDERED in eqn.effects
    found = {effects.ORDERED} if ordered else effects.INEXACT
    check = eqn.replace(operands, results, _check_p, {"ordered": ordered}, found)
    return [eqn.replace(outvars=early), check]


def _lower_check(ctx: lowering.Context, *args: Any, ordered: bool) -> Sequence[Any]:
    here = devices.Devices.of(ctx)

    def raise_if_set(_: Any, flag: Any) -> Any:
        flag = jax.lax.pmax(flag, here.manual) if here.manual else flag
        return jax.lax.cond(
            flag != 0,
            lambda: devices.call(crossing.raise_reported, [flag], [FLAG], ordered)[0],
            lambda: flag,
        )

    def check(flag: Any, *values: Any) -> list[Any]:
        flag = here.on_each(raise_if_set, flag)
        # A barrier would not do: XLA removes barriers before its runtime orders the work.
        return [
            jax.lax.select(flag == 0, x, jnp.zeros_like(x)) if _jaxprs.nbytes(x.aval) else x
            for x in values
        ]

    return lowering.lower_untyped(ctx, check, args)


_check_p = Primitive("placement_check")
_check_p.multiple_results = True
mlir.register_lowering(_check_p, _lower_check, cacheable=False)
