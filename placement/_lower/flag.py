"""Carrying a failure through a program as a value, where a callback must not simply raise.

| Where | What a raise would do |
| --- | --- |
| several devices | leave the others waiting in a collective, until the process aborts |
| a TPU | perhaps nothing: the program can go on with undefined values |
| a GPU with host regions or host memory | free buffers that a region or a copy still uses |
| beside a background callback | leave that running, with nobody to await it |

There a callback returns the *flag*: 0, or the number of its failure. The flag passes through the
rest of the program. Once it is set, callbacks and other effects are skipped and loops end. The
program's last step raises, unless the program returns the flag to a caller that will. Since a
TPU may ignore that raise too, its floating-point results also become NaN.

Elsewhere a callback raises. If a body and an exact effect are in different segments, the flag is
carried all the same, and stays 0: XLA would otherwise run the two in either order.
"""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn, Literal, Var, new_jaxpr_eqn
from jax.extend.mlir import ir
from jax.extend.source_info_util import new_name_stack
from jax.interpreters import mlir

from placement import _jaxprs
from placement._compat import context, effects, equations, lowering, tracing
from placement._compat.equations import COND, JIT, REMAT, SCAN, SHARD_MAP, WHILE
from placement._compat.lowering import Context, Values
from placement._compat.search import Search
from placement._compat.tracing import Atom, Jaxpr
from placement._host import programs
from placement._host.bodies import Step
from placement._lower import background, devices, repairs
from placement._lower.callback import callback_p
from placement._lower.compute_on import compute_on_p
from placement._lower.devices import FLAG, Arrays, Shards
from placement._passes.ir import HostSegment
from placement._passes.streaming import pieces
from placement._primitives.contents import contents
from placement._primitives.definitions import inline_p, inlined

T = TypeVar("T")

CLEAR = Literal(np.int32(0), FLAG)
# The equations that the flag can pass through. A callback in any other raises by itself.
_CARRIERS = (COND, SCAN, WHILE, JIT, REMAT, SHARD_MAP, inline_p.name)


class _Holds(enum.Flag):
    """What an equation is, or has inside it."""

    NOTHING = 0
    CALLBACK = enum.auto()
    REGION = enum.auto()
    WHILE = enum.auto()
    EFFECT = enum.auto()  # Not one of ours: `jax.debug.print`, for example.
    READ = enum.auto()  # An equation that reads the flag.


@dataclass(frozen=True)
class _Survey:
    """The facts about a module that decide whether it needs the flag, and how the flag ends.

    Attributes:
        segments: Those on the callback route.
        has_regions: Whether a raise could free buffers that a host region still uses.
        has_copies: Whether a raise could free buffers that a copy between memories still uses.
        may_raise: Whether a callback can safely raise by itself.
    """

    segments: Sequence[HostSegment]
    has_regions: bool
    has_copies: bool
    may_raise: bool

    @classmethod
    def of(cls, jaxpr: Jaxpr, device_count: int) -> "_Survey":
        eqns = list(_jaxprs.walk(jaxpr.eqns))
        callbacks = [eqn for eqn in eqns if eqn.primitive is callback_p]
        segments = [eqn.params["segment"] for eqn in callbacks]
        targets = {segment.target for segment in segments}
        raises_unsafely = any(target.either.raises_unsafely for target in targets)
        has_regions = raises_unsafely and any(map(_is_region, eqns))
        has_copies = raises_unsafely and any(map(_is_copy, eqns))
        has_background = any(eqn.params["half"] is not None for eqn in callbacks)
        is_unsafe = device_count > 1 or has_regions or has_copies or has_background
        may_raise = not is_unsafe and not any(t.either.ignores_exceptions for t in targets)
        return cls(segments, has_regions, has_copies, may_raise)

    def needs_flag(self) -> bool:
        if not self.segments:
            return False
        needs_order = has_loose_body(self.segments) and any(map(_has_token, self.segments))
        return needs_order or not self.may_raise


def carried(jaxpr: Jaxpr, device_count: int, platform: str) -> Jaxpr:
    """The jaxpr of a whole module, with the flag carried through it if it needs one."""
    survey = _Survey.of(jaxpr, device_count)
    if not survey.needs_flag():
        return jaxpr
    eqns: list[JaxprEqn] = []
    shards = Shards(may_raise=survey.may_raise)
    flag = _Carrier(platform, survey.has_regions).through(jaxpr.eqns, CLEAR, shards, eqns)
    returns_flag = any(eqn.primitive is read_p for eqn in jaxpr.eqns)
    if survey.may_raise or returns_flag:
        return tracing.with_eqns(jaxpr, eqns)
    outvars = _raising_at_end(jaxpr, survey, flag, eqns)
    return tracing.with_eqns(jaxpr, eqns, outvars=outvars)


def _raising_at_end(jaxpr: Jaxpr, survey: _Survey, flag: Atom, out: list[JaxprEqn]) -> list[Atom]:
    """Append the last step, which raises if `flag` is set. Returns the program's new results."""
    segments = survey.segments
    may_be_ignored = any(segment.target.real.ignores_exceptions for segment in segments)
    runtimes = list({segment.units[0].scope.runtime for segment in segments})
    raiser = programs.raiser(runtimes, logs=may_be_ignored)
    outvars = list(jaxpr.outvars)
    if survey.has_copies:
        flag, outvars = _after_results(jaxpr, flag, out)
    out.append(new_jaxpr_eqn([flag], [], _raise_p, {"raiser": raiser}, set()))
    if may_be_ignored and any(contents(segment.body).python for segment in segments):
        return _spoiled(outvars, set(jaxpr.invars), flag, out)
    return outvars


def _spoiled(
    results: Sequence[Atom], inputs: set[Var], flag: Atom, out: list[JaxprEqn]
) -> list[Atom]:
    """`results`, with NaN in each computed floating-point one if `flag` is set."""
    spoiled = list(results)
    for i, atom in enumerate(results):
        if type(atom) is Var and atom not in inputs and _can_be_nan(atom.aval):
            var = Var(atom.aval)
            out.append(new_jaxpr_eqn([flag, atom], [var], _spoil_p, {}, set()))
            spoiled[i] = var
    return spoiled


def _after_results(jaxpr: Jaxpr, flag: Atom, out: list[JaxprEqn]) -> tuple[Atom, list[Atom]]:
    """The flag and the results behind one barrier, so that no copy is in flight at the raise."""
    inputs = set(jaxpr.invars)
    computed = dict.fromkeys(var for var in _jaxprs.variables(jaxpr.outvars) if var not in inputs)
    results = [var for var in computed if _jaxprs.nbytes(var.aval)]
    after, *arrived = _jaxprs.fresh([flag, *results])
    out.append(equations.make(background.barrier_p, [flag, *results], [after, *arrived], out[-1]))
    names: _jaxprs.Names = dict(zip(results, arrived))
    return after, [_jaxprs.read(atom, names) for atom in jaxpr.outvars]


def has_loose_body(segments: Sequence[HostSegment]) -> bool:
    """Whether some segment can fail, and has no token to keep its place among exact effects."""
    return any(contents(s.body).may_fail and not _has_token(s) for s in segments)


def _has_token(segment: HostSegment) -> bool:
    return effects.ORDERED in segment.body.effects


def _can_be_nan(aval: AbstractValue) -> bool:
    if not tracing.is_array(aval) or _jaxprs.in_host_memory(aval):
        return False
    return jnp.issubdtype(aval.dtype, jnp.inexact) and aval.dtype.itemsize > 1


def read() -> jax.Array | None:
    """The flag after all that has been traced so far, or `None` if nothing is being traced."""
    if not context.is_staging():
        return None
    return read_p.bind()[0]


def _is_copy(eqn: JaxprEqn) -> bool:
    """Whether `eqn` copies data between the memories."""
    if eqn.primitive is callback_p:
        return bool(eqn.params["segment"].staged)
    return _jaxprs.is_transfer(eqn) or eqn.primitive in (pieces.update_p, pieces.refill_p)


def _is_region(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is where a host region ends: the region, or the wait for a background one."""
    if eqn.primitive is compute_on_p:
        return not eqn.params["background"]
    return eqn.primitive is background.arrived_p or eqn.primitive.name == equations.COMPUTE_ON


class _Carrier:
    """Rewrites equations to take the flag. With `awaits_regions`, it waits for host regions."""

    def __init__(self, platform: str, awaits_regions: bool) -> None:
        self._platform = platform
        self._awaits_regions = awaits_regions
        self._search = Search(_Holds.NOTHING, self._kind_of)

    def _kind_of(self, eqn: JaxprEqn) -> _Holds:
        if eqn.primitive is callback_p:
            return _Holds.CALLBACK
        if eqn.primitive is read_p:
            return _Holds.READ
        found = _Holds.NOTHING
        if eqn.primitive.name == WHILE:
            found |= _Holds.WHILE
        if _is_region(eqn) and self._awaits_regions:
            found |= _Holds.REGION
        if _is_foreign_call(eqn):
            found |= _Holds.EFFECT
        return found

    def through(
        self, eqns: Sequence[JaxprEqn], flag: Atom, shards: Shards, out: list[JaxprEqn]
    ) -> Atom:
        """Append `eqns` to `out`. Returns the flag after them."""
        for eqn in eqns:
            holds = self._search.in_equation(eqn)
            if (flag is CLEAR or shards.may_raise) and not holds & _Holds.REGION:
                # The flag cannot be set here, so no loop must stop and no effect must be skipped.
                holds &= ~(_Holds.WHILE | _Holds.EFFECT)
            if holds:
                flag = self._equation(eqn, holds, flag, shards, out)
            else:
                out.append(eqn)
        return flag

    def _equation(
        self, eqn: JaxprEqn, holds: _Holds, flag: Atom, shards: Shards, out: list[JaxprEqn]
    ) -> Atom:
        """Append one equation that concerns the flag to `out`. Returns the flag after it."""
        if eqn.primitive is callback_p:
            return _relaying(eqn, flag, shards, out)
        if eqn.primitive is read_p:
            out.append(equations.copy(flag, eqn.outvars[0], eqn))
            return flag
        if holds != _Holds.REGION:
            if eqn.primitive.name in _CARRIERS and not equations.depends_on_platform(eqn):
                return self._entering(eqn, holds, flag, shards, out)
            call = equations.callee(eqn, self._platform)
            if holds & _Holds.CALLBACK and not call and equations.is_decorated_call(eqn):
                # Inlining the call loses its hints to the compiler.
                call = equations.subjaxprs(eqn)[0], eqn.invars
            if call:
                return self._entering(inlined(eqn, *call), holds, flag, shards, out)
            if flag is not CLEAR:
                eqn = self._guarded(eqn, flag)
        if not holds & _Holds.REGION:
            out.append(eqn)
            return flag
        # The flag and the region's results share a barrier, so the raise waits for the region.
        early = _jaxprs.fresh(eqn.outvars)
        after = Var(FLAG)
        barrier = equations.barrier([flag, *early], [after, *eqn.outvars], eqn)
        out += [eqn.replace(outvars=early), barrier]
        return after

    def _guarded(self, eqn: JaxprEqn, flag: Atom) -> JaxprEqn:
        """`eqn` in a form that heeds the flag.

        The loops of a host region stop once the flag is set. Any other equation is then skipped,
        provided that all its results are arrays.
        """
        if eqn.primitive is compute_on_p:
            body = eqn.params["body"]
            inner = Var(FLAG)
            eqns: list[JaxprEqn] = []
            self.through(body.eqns, inner, Shards(), eqns)
            body = tracing.with_eqns(body, eqns, invars=[*body.invars, inner])
            return eqn.replace([*eqn.invars, flag], params={**eqn.params, "body": body})
        if not all(tracing.is_array(var.aval) for var in eqn.outvars):
            return eqn
        params = {"call_jaxpr": _jaxprs.only(eqn)}
        return eqn.replace([flag, *eqn.invars], primitive=_unless_failed_p, params=params)

    def _entering(
        self, eqn: JaxprEqn, holds: _Holds, flag: Atom, shards: Shards, out: list[JaxprEqn]
    ) -> Atom:
        """Append `eqn` to `out` with the flag passed through its jaxprs. Returns the new flag."""
        name = eqn.primitive.name
        if name == WHILE:
            test = equations.Loop(eqn).test
            is_batched = tracing.array_type(test.outvars[0]).shape
            if is_batched or self._search.in_jaxpr(test) & (_Holds.CALLBACK | _Holds.EFFECT):
                return self._entering(_testing_in_body(eqn), holds, flag, shards, out)
        inside = shards.inside(eqn)
        params, at, index = equations.with_one_more_value(eqn)
        bodies = []
        with equations.inside(eqn):
            for body in equations.subjaxprs(eqn):
                if name == SCAN:
                    bodies.append(self._jaxpr(body, inside, at, index))
                elif name == WHILE and body is equations.Loop(eqn).test:
                    bodies.append(self._jaxpr(body, inside, len(body.invars), None))
                else:
                    bodies.append(self._jaxpr(body, inside, len(body.invars), index))
        after = Var(FLAG)
        invars = _inserted(eqn.invars, at, flag)
        outvars = _inserted(eqn.outvars, index, after)
        eqn = equations.with_subjaxprs(eqn.replace(invars, outvars, params=params), bodies)
        # A scan without callbacks ends anyway, and compiles better with a fixed length.
        must_stop = name == WHILE or (name == SCAN and holds & _Holds.CALLBACK)
        if must_stop and not shards.may_raise:
            eqn = _stopping(eqn, at)
        out.append(eqn)
        if holds & _Holds.CALLBACK and shards.together - inside.together:
            # The shards may have taken different paths inside, so they now share their flags.
            agreed = Var(FLAG)
            out.append(equations.make(_agree_p, [after], [agreed], eqn, shards=shards))
            return agreed
        return after

    def _jaxpr(self, jaxpr: Jaxpr, shards: Shards, at: int, index: int | None) -> Jaxpr:
        """`jaxpr` with the flag as input `at`, and as result `index` unless that is `None`."""
        before = Var(FLAG)
        eqns: list[JaxprEqn] = []
        after = self.through(jaxpr.eqns, before, shards, eqns)
        outvars = jaxpr.outvars
        if index is not None:
            outvars = _inserted(outvars, index, after)
        return tracing.with_eqns(jaxpr, eqns, _inserted(jaxpr.invars, at, before), outvars)


def _stopping(loop: JaxprEqn, at: int) -> JaxprEqn:
    """`loop`, such that it also ends once the flag, which is its operand `at`, is set."""
    info = loop.source_info.replace(name_stack=new_name_stack())
    params = {"call_jaxpr": _jaxprs.only(loop.replace(source_info=info)), "flag": at}
    return loop.replace(primitive=_stopping_p, params=params)


def _is_foreign_call(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == equations.PURE_CALLBACK:
        return True
    return equations.has_outside_effect(eqn) and not equations.subjaxprs(eqn)


def _relaying(eqn: JaxprEqn, flag: Atom, shards: Shards, out: list[JaxprEqn]) -> Atom:
    """Append a callback to `out`, with the flag as its first operand and its first result."""
    if shards.manual and eqn.params["segment"].is_progress_bar:
        # Each shard updates its bar at its own pace, so they cannot wait for each other here.
        out.append(eqn)
        return flag
    after = Var(FLAG)
    params = {**eqn.params, "shards": shards}
    out.append(eqn.replace([flag, *eqn.invars], [after, *eqn.outvars], params=params))
    return after


def _testing_in_body(loop: JaxprEqn) -> JaxprEqn:
    """A `while` that computes its predicate in its body, since only the body can set the flag."""

    def call(jaxpr: Jaxpr, *args: jax.Array) -> Arrays:
        return inline_p.bind(*args, call_jaxpr=jaxpr)

    def run(*operands: jax.Array) -> Arrays:
        parts = _jaxprs.with_test_in_body(loop, operands, call)
        return jax.lax.while_loop(*parts)[1]

    with loop.ctx.manager:
        return inlined(loop, tracing.trace(run, [atom.aval for atom in loop.invars]), loop.invars)


def _inserted(items: Sequence[T], index: int, item: T) -> list[T]:
    return [*items[:index], item, *items[index:]]


def _lower_inline(ctx: Context, *args: ir.Value, call_jaxpr: Jaxpr) -> Values:
    return lowering.lower_jaxpr(ctx, call_jaxpr, args)


def _lower_stopping(ctx: Context, *args: ir.Value, call_jaxpr: Jaxpr, flag: int) -> Values:
    outs = lowering.lower_jaxpr(ctx, call_jaxpr, args)
    repairs.stop_loop_unless_zero(args[flag])
    return outs


def _lower_unless_failed(
    ctx: Context, flag: ir.Value, *args: ir.Value, call_jaxpr: Jaxpr
) -> Values:
    def guarded(flag: jax.Array, *operands: jax.Array) -> Arrays:
        # Without this barrier, the TPU compiler fails if an operand is also a result of a sharded
        # program.
        flag, operands = jax.lax.optimization_barrier((flag, operands))
        return jax.lax.cond(
            flag == 0,
            lambda: _opaque_p.bind(*operands, call_jaxpr=call_jaxpr),
            lambda: [jnp.zeros(a.shape, a.dtype) for a in map(tracing.physical, ctx.avals_out)],
        )

    return lowering.lower_untyped(ctx, guarded, (flag, *args))


def _lower_agree(ctx: Context, flag: ir.Value, *, shards: Shards) -> Values:
    def agree(flag: jax.Array) -> Arrays:
        here = devices.Devices.of(ctx)
        return [here.on_each(lambda _, x: jax.lax.pmax(x, here.among(shards.together)), flag)]

    return lowering.lower_untyped(ctx, agree, [flag])


def _lower_raise(ctx: Context, flag: ir.Value, *, raiser: Step) -> Values:
    def raise_if_set(axes: devices.Axes, flag: jax.Array) -> jax.Array:
        def fail() -> jax.Array:
            # The collective puts the raise in one order with all others, on every device. Without
            # it, a device could raise while another has entered a collective that needs both.
            shared = flag
            if axes:
                shared = jax.lax.pmax(flag, axes)
            return devices.call(raiser, [shared], [FLAG], ordered=False)[0]

        return jax.lax.cond(flag != 0, fail, lambda: flag)

    def last_step(flag: jax.Array) -> Arrays:
        devices.Devices.of(ctx).on_each(raise_if_set, flag)
        return []

    return lowering.lower_untyped(ctx, last_step, [flag])


def _lower_spoil(ctx: Context, *args: ir.Value) -> Values:
    def spoil(flag: jax.Array, x: jax.Array) -> Arrays:
        return [jnp.where(flag == 0, x, np.array(np.nan, x.dtype))]

    return lowering.lower_untyped(ctx, spoil, args)


mlir.register_lowering(inline_p, _lower_inline, cacheable=False)
# The same as `inline_p`, except that its results have the types of the bare arrays that store them.
_opaque_p = _jaxprs.primitive("opaque", _lower_inline)
_opaque_p.def_effectful_abstract_eval(
    lambda *_, call_jaxpr: (list(map(tracing.physical, call_jaxpr.out_avals)), call_jaxpr.effects)
)
# A loop that also ends once its operand number `flag` is set.
_stopping_p = _jaxprs.primitive("stopping", _lower_stopping)
_unless_failed_p = _jaxprs.primitive("unless_failed", _lower_unless_failed)
_agree_p = _jaxprs.primitive("agree", _lower_agree)
_spoil_p = _jaxprs.primitive("spoil", _lower_spoil)
_raise_p = _jaxprs.primitive("raise", _lower_raise)
# The flag so far. In a program that carries none, a failure has raised instead.
read_p = _jaxprs.primitive(
    "read_flag", mlir.lower_fun(lambda: [np.int32(0)], multiple_results=True)
)
read_p.def_abstract_eval(lambda: [FLAG])
