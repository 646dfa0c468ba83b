"""Lowering one segment to a callback."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from placement import _jaxprs, _source
from placement._compat import effects, lowering
from placement._compat import jaxprs as compat
from placement._errors import PlacementError
from placement._lowering import steps
from placement._lowering.agreement import FLAG
from placement._lowering.devices import Devices
from placement._marks.python import python_p
from placement._partition.ir import HostSegment
from placement._partition.wire import Wire
from placement._runtime import crossing, pending
from placement._runtime.activity import Label
from placement._runtime.rules import Step
from placement._targets.target import Target


@dataclass(frozen=True)
class Setting:
    """What all segments of one program share."""

    program: str
    target: Target


# With `reports`, the first result is a failure flag. With `relays`, so is the first operand.
callback_p = Primitive("placement_callback")
callback_p.multiple_results = True
callback_p.def_effectful_abstract_eval(
    lambda *_, segment, reports, **__: (
        [*[FLAG] * reports, *(var.aval for var in segment.outvars)],
        segment.body.effects,
    )
)


def _refuse_if_impossible(ctx: lowering.Context, segment: HostSegment) -> None:
    here, ordered = Devices.of(ctx), effects.ORDERED in segment.body.effects
    if lowering.is_export(ctx):
        problem = (
            "cannot be exported: a callback lives in this process. Export the parts before and "
            "after it, or use only operations that the target runs under `compute_on`."
        )
    elif lowering.backend_of(ctx) is None:
        problem = (
            f"cannot be lowered for {ctx.module_context.platforms[0]} without that platform's "
            "client. Lower with arguments on its devices, or use `placement.plan(f, target=...)`."
        )
    elif here.manual and here.automatic > 1 and ordered and not lowering.TOKENS_CAN_NEST:
        problem = (
            "is an effect in a `shard_map` that leaves some mesh axes to the compiler, which "
            "this JAX cannot compile. Make all axes manual, pass `exact=False`, or use JAX 0.11 "
            "or later."
        )
    else:
        return
    where = _source.describe(segment.name, segment.line)
    raise PlacementError(f"{where} takes the callback route ({segment.reason}), and {problem}")


def _label(segment: HostSegment, setting: Setting) -> Label:
    sizes = (sum(_jaxprs.nbytes(v.aval) for v in vs) for vs in (segment.invars, segment.outvars))
    timed = all(
        e.primitive is python_p and e.params["call"].body.timeout for e in segment.body.eqns
    )
    return Label(segment.name, segment.line, setting.program, *sizes, timed=timed)


def _returning_words(step: Step, wide: Sequence[bool]) -> Step:
    """On a TPU, JAX narrows 64-bit results by the setting of a thread that is not the caller's."""

    def words(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(x).reshape(-1).view(np.uint32).reshape(*x.shape, 2)

    return lambda *xs: tuple(words(x) if split else x for x, split in zip(step(*xs), wide))


def _lower(
    ctx: lowering.Context,
    *args: Any,
    segment: HostSegment,
    setting: Setting,
    reports: bool,
    relays: bool,
) -> Sequence[Any]:
    _refuse_if_impossible(ctx, segment)
    inward, outward = (Wire.of([v.aval for v in vs]) for vs in (segment.invars, segment.outvars))
    backend = lowering.backend_of(ctx)
    on_cpu = backend.platform == "cpu"
    step = steps.host_function(segment.body, inward, outward, setting.target.like_tpu, on_cpu)
    wide = [
        setting.target.like_tpu and compat.is_wide(aval) and aval.dtype.kind != "c"
        for aval in outward.avals
    ]
    sent = [
        a.update(shape=(*a.shape, 2), dtype=np.uint32) if w else a
        for a, w in zip(outward.avals, wide)
    ]
    if any(wide):
        step = _returning_words(step, wide)
    label = _label(segment, setting)
    fun = (
        crossing.reporting(step, label, sent, relays) if reports else crossing.raising(step, label)
    )
    if lowering.can_run(backend):
        pending.watch(backend)

    def cross(*operands: Any) -> list[Any]:
        buffers = [*operands[:relays], *inward.pack(jnp, operands[relays:])]
        ordered = effects.ORDERED in segment.body.effects
        outs = Devices.of(ctx).call_once(fun, buffers, [*[FLAG] * reports, *sent], ordered)
        whole = [
            jax.lax.bitcast_convert_type(x, aval.dtype) if split else x
            for x, aval, split in zip(outs[reports:], outward.avals, wide)
        ]
        return [*outs[:reports], *outward.unpack(jnp, whole)]

    return lowering.lower_untyped(ctx, cross, args)


mlir.register_lowering(callback_p, _lower, cacheable=False)
