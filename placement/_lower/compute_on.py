"""Lowering one segment to `compute_on`, in the form that the TPU and CUDA compilers accept."""

import jax
from jax.core import AbstractValue
from jax.extend.mlir import ir

from placement import _jaxprs, _source, _targets
from placement._compat import context, lowering, plugins, releases, wrappers
from placement._compat.lowering import Context, Values
from placement._compat.tracing import Jaxpr, array_type, stored_type
from placement._errors import PlacementError
from placement._lower import repairs, shardings
from placement._passes.ir import HostSegment


def _row_major(ctx: Context, value: ir.Value, aval: AbstractValue) -> ir.Value:
    is_sharded, is_export = lowering.automatic_devices(ctx) > 1, lowering.is_export(ctx)
    constrain = _through_a_vector if is_export else lowering.row_major
    would_gather = is_sharded and not releases.LAYOUTS_CAN_BE_SHARDED
    if not _jaxprs.in_host_memory(aval) or not (is_export or would_gather):
        return constrain(ctx, value, aval)
    # The compiler cannot do that work in host memory, so constrain the value before it is stored.
    if (store := repairs.move_that_made(value)) is not None:
        with ir.InsertionPoint(store):
            store.operands[0] = constrain(ctx, store.operands[0], aval)
    return value


def _through_a_vector(ctx: Context, value: ir.Value, aval: AbstractValue) -> ir.Value:
    """JAX exports no constraint on a layout, but a vector has only the one.

    An array that may be sharded stays as it is, since flattening it could gather it.
    """
    if stored_type(aval).ndim < 2 or lowering.automatic_devices(ctx) > 1:
        return value
    return lowering.lower_untyped(
        ctx.replace(avals_in=[aval], avals_out=[aval]),
        lambda x: [jax.lax.optimization_barrier(x.ravel()).reshape(x.shape)],
        [value],
    )[0]


def _overlap_on_cuda(module: ir.Module) -> None:
    """Only this scheduler runs device work beside a host region."""
    wrappers.compile_with("xla_gpu_enable_latency_hiding_scheduler", module)


def _provide_lapack(ctx: Context, segment: HostSegment) -> None:
    if (call := _targets.lapack_call(segment.body.eqns)) is None:
        return
    problem = "an export cannot take them along" if lowering.is_export(ctx) else ""
    if problem := problem or plugins.register_lapack():
        raise PlacementError(
            f'{_source.describe(segment.name, segment.line)} is marked `via="compute_on"`, but '
            f"{call.primitive.name} is not supported under compute_on here: it needs LAPACK's "
            f'kernels, and {problem}. Use `via="auto"` or `via="callback"`.'
        )


def _lower(
    ctx: Context, *args: ir.Value, segment: HostSegment, body: Jaxpr, background: bool
) -> Values:
    context.COMPUTE_ON.require()
    platform, results = lowering.platform_of(ctx), list(map(array_type, segment.outvars))
    if platform == "cuda":
        _provide_lapack(ctx, segment)
        if shardings.may_disagree(ctx):
            args = tuple(shardings.agreeing(ctx, body, args))
        # The compiler fails its own verifier if an operand has another layout, as the result of a
        # convolution can.
        args = tuple(_row_major(ctx, x, aval) for x, aval in zip(args, ctx.avals_in))
        wrappers.finish_with(repairs.keep_branches_with_host_code)
        if background:
            wrappers.finish_with(_overlap_on_cuda)
    if platform != "cpu":
        wrappers.finish_with(repairs.unshare_host_code)
    if platform == "cuda":
        # After that, so that they change no function which the device calls too.
        wrappers.finish_with(repairs.fence_each_host_result)
        wrappers.finish_with(repairs.make_host_extrema_exact)
    # Some lowering rules trace matrix products of their own.
    setting = _targets.default_precision_on_host(jax.config.jax_default_matmul_precision)
    with jax.default_matmul_precision(setting), jax.enable_x64(_jaxprs.needs_x64(body.eqns)):
        outs = lowering.call_on_host(ctx, body, args)
    # Two cases must go without saying which memory each result is in. On a CPU that gives a result
    # in host memory a layout that `device_put` refuses. And when an export with symbolic shapes is
    # called, the shape of a result cannot be refined through the annotation.
    symbolic = not all(isinstance(size, int) for aval in results for size in aval.shape)
    if platform == "cpu" or (symbolic and not any(map(_jaxprs.in_host_memory, results))):
        return outs
    kinds = ["pinned_host" if _jaxprs.in_host_memory(aval) else "device" for aval in results]
    return list(map(lowering.in_memory, outs, kinds))


# Parameters `segment`, the `body` to run for it, and whether it is awaited later (`background`).
compute_on_p = _jaxprs.primitive(
    "compute_on", _lower, lambda *_, segment, **__: [var.aval for var in segment.outvars]
)
