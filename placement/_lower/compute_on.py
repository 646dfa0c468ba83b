"""Lowering one segment to `compute_on`, in the form that the TPU and CUDA compilers accept."""

import contextlib

import jax
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir

from placement import _jaxprs, _source
from placement._compat import context, equations, lowering, plugins, releases
from placement._compat.lowering import Context, Values
from placement._compat.tracing import Jaxpr, array_type, stored_type
from placement._errors import PlacementError
from placement._lower import copies, operations, repairs, shardings
from placement._passes.ir import HostSegment
from placement._targets import capabilities, platforms
from placement._targets.platforms import Platform
from placement._targets.precision import default_precision_on_host


def _row_major(ctx: Context, value: ir.Value, aval: AbstractValue) -> ir.Value:
    is_sharded = lowering.automatic_devices(ctx) > 1
    is_export = lowering.is_export(ctx)
    if is_export:
        constrain = _through_a_vector
    else:
        constrain = lowering.row_major
    would_gather = is_sharded and not releases.LAYOUTS_CAN_BE_SHARDED
    if not _jaxprs.in_host_memory(aval) or not (is_export or would_gather):
        return constrain(ctx, value, aval)
    # The compiler cannot flatten or gather a value in host memory, so the constraint goes on the
    # value before it is stored there.
    store = operations.move_that_made(value)
    if store is not None:
        with ir.InsertionPoint(store):
            store.operands[0] = constrain(ctx, store.operands[0], aval)
    return value


def _through_a_vector(ctx: Context, value: ir.Value, aval: AbstractValue) -> ir.Value:
    """Make `value` row-major in an export, by flattening it and shaping it again.

    JAX cannot export a constraint on a layout, but a vector has only one possible layout. An array
    that may be sharded stays as it is, since flattening it could gather it.
    """
    if stored_type(aval).ndim < 2 or lowering.automatic_devices(ctx) > 1:
        return value
    return lowering.lower_untyped(
        ctx.replace(avals_in=[aval], avals_out=[aval]),
        lambda x: [jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)],
        [value],
    )[0]


def _provide_lapack(ctx: Context, platform: Platform, segment: HostSegment) -> None:
    call = capabilities.lapack_call(platform, segment.body.eqns)
    if call is None:
        return
    if lowering.is_export(ctx):
        problem = "an export cannot take them along"
    else:
        problem = plugins.register_lapack()
    if problem:
        raise PlacementError(
            f'{_source.describe(segment.name, segment.line)} is marked `via="compute_on"`, but '
            f"{call.primitive.name} is not supported under compute_on here: it needs LAPACK's "
            f'kernels, and {problem}. Use `via="auto"` or `via="callback"`.'
        )


def _plain_operands(ctx: Context, body: Jaxpr, args: Values, known: shardings.Known) -> Values:
    if shardings.may_disagree(ctx):
        args = shardings.agreeing(ctx, body, args, known)
    # The compiler fails its own verifier if an operand has another layout, as the result of a
    # convolution can.
    return [_row_major(ctx, x, aval) for x, aval in zip(args, ctx.avals_in)]


def _lower(
    ctx: Context,
    *args: ir.Value,
    segment: HostSegment,
    body: Jaxpr,
    background: bool,
    known: shardings.Known,
) -> Values:
    context.COMPUTE_ON.require()
    platform = platforms.named(lowering.platform_of(ctx))
    _provide_lapack(ctx, platform, segment)
    operands: Values = args
    if platform.needs_plain_operands:
        operands = _plain_operands(ctx, body, args, known)
    if background:
        copies.ask_for_overlap(ctx)
    repairs.ask_for_host_code(platform)
    # Some lowering rules trace matrix products of their own.
    setting = default_precision_on_host(jax.config.jax_default_matmul_precision)
    if _jaxprs.needs_x64(body.eqns):
        width = lowering.in_64_bits(ctx)
    else:
        width = contextlib.nullcontext()
    with jax.default_matmul_precision(setting), width:
        outs = lowering.call_on_host(ctx, body, operands)
    if platform.miscompiles_host_code and len(outs) > 1 and any(map(_has_tuple, body.eqns[:-1])):
        # The compiler inlines regions and groups their operations again. If it puts the end of this
        # one into the next, a loop's tuple becomes a result, which the host's executor refuses.
        outs = operations.behind_barrier(outs)
    return _in_their_memories(outs, segment, platform)


def _has_tuple(eqn: JaxprEqn) -> bool:
    return len(eqn.outvars) > 1 or eqn.primitive.name in equations.CONTROL_FLOW


def _in_their_memories(outs: Values, segment: HostSegment, platform: Platform) -> Values:
    """The results of a region, each annotated with its memory, where that can be done."""
    if not platform.is_accelerator:
        # A result in host memory would get a layout that `device_put` refuses.
        return outs
    results = list(map(array_type, segment.outvars))
    sizes = [size for aval in results for size in aval.shape]
    is_symbolic = not all(isinstance(size, int) for size in sizes)
    if is_symbolic and not any(map(_jaxprs.in_host_memory, results)):
        # When the export is called, a shape cannot be refined through the annotation.
        return outs
    kinds = ["pinned_host" if _jaxprs.in_host_memory(aval) else "device" for aval in results]
    return list(map(lowering.in_memory, outs, kinds))


# Parameters `segment`, the `body` to run for it, whether it is awaited later (`background`), and
# the `known` shardings of its operands.
compute_on_p = _jaxprs.primitive(
    "compute_on", _lower, lambda *_, segment, **__: [var.aval for var in segment.outvars]
)
