"""Lowering a segment to one callback, or a background segment to a pair of callbacks."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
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
from placement._lower.in_pieces import Sender
from placement._passes import packing
from placement._passes.ir import HostSegment
from placement._passes.packing import Packing
from placement._targets import platforms
from placement._targets.target import Target

Results = Sequence[ShapedArray]


class CallbackPair:
    """What the two callbacks of a background segment share.

    Attributes:
        start: Marks the callback that starts the work. Its operands are those of the segment, and
            then the tickets of the runs that share its workers. Its result is a ticket.
        wait: Marks the callback that waits for the work. It takes the ticket, and may take one more
            value, whose only purpose is to order it after other work.
        crossing: Made when the start is lowered, and used again by the wait.
    """

    crossing: Crossing

    def __init__(self) -> None:
        self.start = Half(self, is_start=True)
        self.wait = Half(self, is_start=False)


@dataclass(frozen=True)
class Half:
    """Says which of the two callbacks of a background segment an equation is."""

    pair: CallbackPair
    is_start: bool


# Its parameters are `segment`, `half` and `shards`. `half` is `None` if one callback runs the whole
# segment. Unless `shards` is `None`, the first operand and the first result are the failure flag.
callback_p = _jaxprs.primitive("callback")


# This rule is needed because JAX traces a `while` again if its predicate has an effect.
@callback_p.def_effectful_abstract_eval
def _abstract_eval(*_: object, segment: HostSegment, half: Half | None, shards: None) -> Any:
    if half is not None and half.is_start:
        return [TICKET], segment.body.effects
    return [var.aval for var in segment.outvars], segment.body.effects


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
    here = Devices.of(ctx)
    ordered = effects.ORDERED in segment.body.effects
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
    if is_split:
        thread = "caller"
    elif segment.target.either.bars_callback_threads:
        thread = "other"
    else:
        thread = "any"
    crossing = Crossing(
        segment.name,
        segment.line,
        (_jaxprs.total_bytes(segment.invars), _jaxprs.total_bytes(segment.outvars)),
        segment.units[0].scope.runtime,
        thread=thread,
        collective_limit=limit,
        is_split=is_split,
    )
    backend = lowering.backend_of(ctx)
    if lowering.can_run(backend):
        pending.watch(backend)
    return crossing


class _Side:
    """The operands or the results of a segment, and the buffers that they cross in."""

    def __init__(self, atoms: Sequence[Atom], target: Target, staged: Collection[int] = ()) -> None:
        self.packing = Packing.of(atoms, target, apart=staged)
        self.avals = self.packing.avals
        self.encoded = [packing.encoded(aval, target) for aval in self.avals]

    def send(self, values: Sequence[jax.Array]) -> list[jax.Array]:
        packed = self.packing.pack(jnp, values)
        return [packing.encode(jnp, x, aval) for x, aval in zip(packed, self.encoded)]

    def receive(self, buffers: Sequence[jax.Array]) -> list[jax.Array]:
        decoded = [packing.decode(jnp, x, aval) for x, aval in zip(buffers, self.avals)]
        return self.packing.unpack(jnp, decoded)


def _work(segment: HostSegment, inward: _Side, outward: _Side, crossing: Crossing) -> Step:
    """The segment's work, from the buffers that arrive to those that leave."""
    on_cpu = not segment.target.either.is_accelerator
    step = executable.step_for(segment.body, inward.packing, outward.packing, crossing, on_cpu)
    if (inward.encoded, outward.encoded) != (inward.avals, outward.avals):
        step = _decoding(step, inward.avals, outward.encoded)
    if not crossing.is_split:
        return step
    # The results of a Python body are copied. Another call of the body may come before the wait,
    # and reuse the buffers that this call returned.
    keep = np.array if segment.bodies else np.asarray
    return lambda *buffers: tuple(map(keep, crossing.observed(step, buffers)))


def _served(
    crossing: Crossing, step: Step, results: Results, shards: Shards | None, polled: bool
) -> Step:
    """`step` as a callback, which raises its failure or reports it in the flag."""
    if shards is None:
        return crossing.raising(step)
    if shards.may_raise:
        return crossing.raising(lambda flag, *buffers: (flag, *step(*buffers)))
    return crossing.reporting(step, results, polled)


class _Callback:
    """The JAX code of one callback equation, in its three forms: `whole`, `start` and `wait`.

    Each form takes `flags`, which holds the failure flag if the equation carries it and is empty
    otherwise, and the other operands. It returns the results of the equation.

    The functions that run on the host must not refer to this object. It holds the segment, whose
    jaxpr would then live as long as the compiled program.

    Attributes:
        unpolled_limit: The XLA flag to name in a warning if the other devices wait too long for
            this call. It is empty if they cannot time out.
    """

    def __init__(self, ctx: lowering.Context, segment: HostSegment, shards: Shards | None) -> None:
        self._segment = segment
        self._shards = shards
        self._devices = Devices.of(ctx)
        self._ordered = effects.ORDERED in segment.body.effects
        self.inward = _Side(segment.invars, segment.target, segment.staged)
        self.outward = _Side(segment.outvars, segment.target)
        self._sender = Sender(segment, self.inward.packing, self._devices)

        # The other devices wait for this call in a collective. If they all get here together, the
        # call returns to them every few seconds. Otherwise all that can be done is to warn.
        limit = ""
        if lowering.device_count(ctx) > 1:
            limit = platforms.named(lowering.platform_of(ctx)).collective_timeout_flag
        self._polled = bool(limit) and shards is not None and shards.together == shards.manual
        self.unpolled_limit = "" if self._polled else limit

    def whole(self, crossing: Crossing, work: Step, flags: Arrays, values: Arrays) -> Arrays:
        """Run `work`, and return its results."""
        results = self.outward.encoded
        fun = _served(crossing, self._sender.checked(work), results, self._shards, self._polled)
        fun, buffers = self._sender.send(fun, flags, self.inward.send(values))
        flags, outs = self._call(fun, flags, buffers, results, self._polled)
        return [*flags, *self.outward.receive(outs)]

    def start(self, crossing: Crossing, work: Step, flags: Arrays, values: Arrays) -> Arrays:
        """Start `work` on a thread, and return its ticket."""
        step = tickets.starting(crossing, self._sender.checked(work), len(self.inward.avals))
        count = len(self._segment.invars)
        operands, rival_tickets = values[:count], values[count:]
        buffers = [*self.inward.send(operands), *rival_tickets]
        fun = _served(crossing, step, [TICKET], self._shards, polled=False)
        fun, buffers = self._sender.send(fun, flags, buffers)
        flags, outs = self._call(fun, flags, buffers, [TICKET], polled=False)
        return [*flags, *outs]

    def wait(self, crossing: Crossing, flags: Arrays, values: Arrays) -> Arrays:
        """Wait for the work that has the given ticket, and return its results."""
        # A callback is skipped once the flag is set, but the wait must run even then, to end the
        # work. So it gets a clear flag, and the real one as a plain operand.
        clear = jnp.zeros((), jnp.int32)
        earlier = flags[0] if flags else clear
        results = self.outward.encoded
        fun = _served(crossing, tickets.awaiting(results), results, self._shards, self._polled)
        flags, outs = self._call(fun, [clear], [earlier, *values], results, self._polled)
        flags = [jnp.where(earlier, earlier, flag) for flag in flags]
        return [*flags, *self.outward.receive(outs)]

    def _call(
        self, fun: Step, flags: Arrays, buffers: Arrays, results: Results, polled: bool
    ) -> tuple[Arrays, Arrays]:
        """Call `fun` on the host. Returns the new `flags`, and the buffers of the results."""
        if self._shards is None:
            return (), self._devices.call_once(fun, buffers, results, self._ordered)
        flag, outs = self._devices.report_once(
            fun, flags[0], buffers, results, self._ordered, self._shards, polled
        )
        return (flag,), outs


def _lower(
    ctx: lowering.Context,
    *args: ir.Value,
    segment: HostSegment,
    half: Half | None,
    shards: Shards | None,
) -> lowering.Values:
    clients.require_hooks()
    _refuse_if_impossible(ctx, segment)
    callback = _Callback(ctx, segment, shards)

    if half is not None and not half.is_start:
        cross = functools.partial(callback.wait, half.pair.crossing)
    else:
        crossing = _crossing(ctx, segment, callback.unpolled_limit, is_split=half is not None)
        work = _work(segment, callback.inward, callback.outward, crossing)
        if half is None:
            cross = functools.partial(callback.whole, crossing, work)
        else:
            half.pair.crossing = crossing
            cross = functools.partial(callback.start, crossing, work)

    if shards is None:
        return lowering.lower_untyped(ctx, lambda *values: cross((), values), args)
    return lowering.lower_untyped(ctx, lambda flag, *values: cross((flag,), values), args)


mlir.register_lowering(callback_p, _lower, cacheable=False)
