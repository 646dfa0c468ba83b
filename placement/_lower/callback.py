"""Lowering one segment to a callback, or a background one to two."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.mlir import ir
from jax.interpreters import mlir

from placement import _jaxprs, _source
from placement._compat import effects, lowering, releases, tracing
from placement._compat.tracing import Atom
from placement._errors import PlacementError
from placement._host import clients, pending, tickets
from placement._host.bodies import Step
from placement._host.crossing import Crossing
from placement._host.tickets import TICKET
from placement._lower import executable
from placement._lower.devices import Arrays, Devices, Shards
from placement._passes import packing
from placement._passes.ir import HostSegment
from placement._passes.packing import Packing
from placement._targets import platforms
from placement._targets.target import Target


class CallbackPair:
    """What the two callbacks of a background segment share.

    Attributes:
        start: The parameter `half` of the first. Its operands are the segment's and the tickets of
            the runs that share its workers, and its result is a ticket.
        wait: That of the second. It takes the ticket, and may take a value that only orders it.
        crossing: Made when the first is lowered.
    """

    crossing: Crossing

    def __init__(self) -> None:
        self.start, self.wait = (self, "start"), (self, "wait")


Half = tuple[CallbackPair, str] | None
Results = Sequence[ShapedArray]

# Parameters `segment`, `half` and `shards`. Unless `shards` is `None`, the first operand and
# the first result are the failure flag.
callback_p = _jaxprs.primitive("callback")


# JAX traces the equations of a `while` again if its predicate has an effect.
@callback_p.def_effectful_abstract_eval
def _abstract_eval(*_: object, segment: HostSegment, half: Half, shards: None) -> Any:
    starts = half is not None and half[1] == "start"
    return [TICKET] if starts else [var.aval for var in segment.outvars], segment.body.effects


def _unconvertible(segment: HostSegment, tile: int) -> ShapedArray | None:
    """The first 2-bit array that crosses and is not made of tiles of that size."""
    if not tile:
        return None
    for var in (*segment.invars, *segment.outvars):
        aval = tracing.physical(var.aval)
        is_two_bits = aval.dtype.name in ("int2", "uint2") and aval.size
        if is_two_bits and (aval.ndim < 2 or any(size % tile for size in aval.shape[-2:])):
            return aval
    return None


def _refuse_if_impossible(ctx: lowering.Context, segment: HostSegment) -> None:
    here, ordered = Devices.of(ctx), effects.ORDERED in segment.body.effects
    tile = platforms.named(lowering.platform_of(ctx)).two_bit_tile
    stuck = _unconvertible(segment, tile)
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
    elif here.manual and here.automatic > 1 and ordered and not releases.TOKENS_CAN_NEST:
        problem = (
            "is an effect in a `shard_map` that leaves some mesh axes to the compiler, which "
            "this JAX cannot compile. Make all axes manual, pass `exact=False`, or use JAX "
            "0.11.2 or later."
        )
    elif stuck is not None:
        problem = (
            f"needs {stuck.str_short()} to cross, but a TPU can convert a 2-bit array only if its "
            f"last two sizes are multiples of {tile}. Use `int4` or `int8`, or pad the array."
        )
    else:
        return
    where = _source.describe(segment.name, segment.line)
    raise PlacementError(f"{where} takes the callback route ({segment.reason}), and {problem}")


def _decoding(step: Step, operands: Sequence[ShapedArray], sent: Sequence[ShapedArray]) -> Step:
    def run(*buffers: np.ndarray) -> tuple[np.ndarray, ...]:
        outs = step(*[packing.decode(np, x, aval) for x, aval in zip(buffers, operands)])
        return tuple([packing.encode(np, x, aval) for x, aval in zip(outs, sent)])

    return run


def _crossing(ctx: lowering.Context, segment: HostSegment, limit: str, is_split: bool) -> Crossing:
    crossing = Crossing(
        segment.name,
        segment.line,
        (_jaxprs.total_bytes(segment.invars), _jaxprs.total_bytes(segment.outvars)),
        segment.units[0].scope.runtime,
        thread="caller"
        if is_split
        else "other"
        if segment.target.either.bars_callback_threads
        else "any",
        collective_limit=limit,
        is_split=is_split,
    )
    if lowering.can_run(backend := lowering.backend_of(ctx)):
        pending.watch(backend)
    return crossing


class _Side:
    """The operands or the results of a segment, and the buffers that they cross in."""

    def __init__(self, atoms: Sequence[Atom], target: Target) -> None:
        self.packing = Packing.of(atoms, target)
        self.avals = self.packing.avals
        self.encoded = [packing.encoded(aval, target) for aval in self.avals]

    def send(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        return [
            packing.encode(jnp, x, a) for x, a in zip(self.packing.pack(jnp, values), self.encoded)
        ]

    def receive(self, buffers: Sequence[jax.Array]) -> list[jax.Array]:
        return self.packing.unpack(
            jnp, [packing.decode(jnp, x, a) for x, a in zip(buffers, self.avals)]
        )


def _work(segment: HostSegment, inward: _Side, outward: _Side, crossing: Crossing) -> Step:
    """The segment's work, from the buffers that arrive to those that leave."""
    body, on_cpu = segment.body, not segment.target.either.is_accelerator
    step = executable.step_for(body, inward.packing, outward.packing, crossing, on_cpu)
    if (inward.encoded, outward.encoded) != (inward.avals, outward.avals):
        step = _decoding(step, inward.avals, outward.encoded)
    if not crossing.is_split:
        return step
    # A body may reuse the buffers that it returns, in a call that comes before the wait.
    keep = np.array if segment.bodies else np.asarray
    return lambda *buffers: tuple(map(keep, crossing.observed(step, buffers)))


def _lower(
    ctx: lowering.Context, *args: ir.Value, segment: HostSegment, half: Half, shards: Shards | None
) -> lowering.Values:
    clients.require_hooks()
    _refuse_if_impossible(ctx, segment)
    here, ordered = Devices.of(ctx), effects.ORDERED in segment.body.effects
    inward, outward = _Side(segment.invars, segment.target), _Side(segment.outvars, segment.target)

    # The other devices wait for this call in a collective. If they all get here together, the call
    # returns to them every few seconds. Otherwise all that can be done is to warn.
    several = lowering.device_count(ctx) > 1
    limit = platforms.named(lowering.platform_of(ctx)).collective_timeout_flag if several else ""
    polled = bool(limit) and shards is not None and shards.together == shards.manual

    def call(fun: Step, flags: Arrays, buffers: Arrays, results: Results, polled: bool) -> Any:
        if shards is None:
            return (), here.call_once(fun, buffers, results, ordered)
        flag, outs = here.report_once(fun, flags[0], buffers, results, ordered, shards, polled)
        return (flag,), outs

    def served(crossing: Crossing, step: Step, results: Results, polled: bool) -> Step:
        if shards and shards.may_raise:
            return crossing.raising(lambda flag, *buffers: (flag, *step(*buffers)))
        return crossing.reporting(step, results, polled) if shards else crossing.raising(step)

    def whole(flags: Arrays, values: Arrays) -> Arrays:
        fun = served(crossing, work, outward.encoded, polled)
        flags, outs = call(fun, flags, inward.send(values), outward.encoded, polled)
        return [*flags, *outward.receive(outs)]

    def start(flags: Arrays, values: Arrays) -> Arrays:
        step = tickets.starting(crossing, work, len(inward.avals))
        count = len(segment.invars)
        buffers = [*inward.send(values[:count]), *values[count:]]
        flags, outs = call(served(crossing, step, [TICKET], False), flags, buffers, [TICKET], False)
        return [*flags, *outs]

    def wait(flags: Arrays, values: Arrays) -> Arrays:
        # It runs even after a failure, to end the run. So it gets that flag as a plain operand.
        clear = jnp.zeros((), jnp.int32)
        earlier, results = flags[0] if flags else clear, outward.encoded
        fun = served(crossing, tickets.awaiting(results), results, polled)
        flags, outs = call(fun, [clear], [earlier, *values], results, polled)
        return [*(jnp.where(earlier, earlier, flag) for flag in flags), *outward.receive(outs)]

    if half and half[1] == "wait":
        crossing, cross = half[0].crossing, wait
    else:
        crossing = _crossing(ctx, segment, "" if polled else limit, is_split=bool(half))
        work, cross = _work(segment, inward, outward, crossing), whole
        if half:
            half[0].crossing, cross = crossing, start
    flags = int(shards is not None)
    return lowering.lower_untyped(ctx, lambda *xs: cross(xs[:flags], xs[flags:]), args)


mlir.register_lowering(callback_p, _lower, cacheable=False)
