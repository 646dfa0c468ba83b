"""What a lowering rule can ask of JAX: its platform and devices, callbacks and host calls."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.mlir
from jax.core import AbstractValue
from jax.experimental.layout import Layout
from jax.extend.core import Effects, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from placement._compat import context, effects, hooks, tracing
from placement._compat.tracing import Jaxpr

_rules = hooks.Group("Deciding what runs where").names(
    "interpreters.mlir", "_lowerings _platform_specific_lowerings"
)
_exports = hooks.Group("An export for several platforms").names(
    "interpreters.mlir", "lower_per_platform"
)
_calls = context.COMPUTE_ON.names("interpreters.mlir", "call_lowering wrap_with_layout_op")
_annotations = hooks.Group("A callback in a `shard_map` on a TPU").names(
    "interpreters.mlir", "set_sharding"
)
_SHARDINGS = hooks.Group("A callback on several devices, or on a TPU,")
_callback = _SHARDINGS.names("callback", "_callback_op_sharding")
_jaxlib = hooks.Group("A callback under a jit").names("lib._jax", "CompileOnlyPyClient")

Context = mlir.LoweringRuleContext
Values = Sequence[ir.Value]


def has_lowering(primitive: Primitive, platform: str) -> bool:
    specific = _rules._platform_specific_lowerings.get(platform, ())
    return primitive in specific or primitive in _rules._lowerings


def platform_of(ctx: Context) -> str:
    return (ctx.platforms or ctx.module_context.platforms)[0]


def platform_of_client(client: Any) -> str:
    """The name that lowering has for a client's platform. The client calls every GPU "gpu"."""
    if client.platform != "gpu":
        return client.platform
    for name in ("rocm", "oneapi"):
        if name in client.platform_version:
            return name
    return "cuda"


def uses_host_memory(ctx: Context) -> bool:
    return not ctx.module_context.all_default_mem_kind


def is_export(ctx: Context) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def backend_of(ctx: Context) -> Any:
    """The client that will run the module, or `None` if it is lowered for another platform."""
    return ctx.module_context.get_backend(optional=True)


def can_run(backend: object) -> bool:
    return not isinstance(backend, _jaxlib.CompileOnlyPyClient)


def device_count(ctx: Context) -> int:
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return axes.mesh.size
    return axes.num_devices


def manual_axes(ctx: Context) -> dict[str, int]:
    """The axes of the enclosing `shard_map`s and their sizes, in the order of the mesh."""
    axes = ctx.module_context.axis_context
    if not isinstance(axes, mlir.SPMDAxisContext):
        return {}
    return {name: size for name, size in axes.mesh.shape.items() if name in axes.manual_axes}


def automatic_devices(ctx: Context) -> int:
    """How many devices the compiler will partition the equation over."""
    return device_count(ctx) // math.prod(manual_axes(ctx).values())


def lower_jaxpr(ctx: Context, jaxpr: Jaxpr, args: Values) -> Values:
    """Lower the equations of `jaxpr` in place of the one being lowered."""
    module = ctx.module_context
    if ctx.platforms is not None:
        module = module.replace(platforms=ctx.platforms)
    consts = [
        mlir.ir_constant(value, aval=var.aval, const_lowering=ctx.const_lowering)
        for var, value in tracing.constants(jaxpr).items()
    ]
    outs, ctx.tokens_out = mlir.jaxpr_subcomp(
        module,
        tracing.opened(jaxpr),
        ctx.name_stack,
        ctx.tokens_in,
        consts,
        *args,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=None,
    )
    return list[Any](outs)


def with_own_token(ctx: Context, rule: Callable[[Context], Values]) -> Values:
    """Apply `rule` with a new token for our ordered effect, which nothing outside it sees."""
    outer = dict(ctx.tokens_in.items())
    inner = ctx.replace(
        tokens_in=mlir.TokenSet({**outer, effects.ORDERED: stablehlo.create_token()})
    )
    outs = rule(inner)
    assert inner.tokens_out is not None
    ctx.tokens_out = inner.tokens_out.subset(list(outer))
    return outs


def per_platform(rule: Callable[..., Values], ctx: Context, found: Effects, args: Values) -> Values:
    """Apply `rule(ctx, *args)` once for each platform of an export. `found` are its effects."""
    platforms = ctx.platforms or ctx.module_context.platforms
    if len(platforms) == 1:
        return rule(ctx, *args)
    rules = {platform: functools.partial(rule) for platform in platforms}
    inner = ctx.replace(avals_out=list(ctx.avals_out))
    outs = _exports.lower_per_platform(inner, "placement", rules, None, found, *args)
    ctx.tokens_out = inner.tokens_out
    return outs


def _with_result_shardings(ctx: Context, outs: Values) -> Values:
    typed = jax.extend.mlir.lower_with_sharding_in_types
    return [typed(ctx, x, aval) for x, aval in zip(outs, ctx.avals_out)]


def lower_untyped(ctx: Context, fun: Callable[..., Sequence[Any]], args: Values) -> Values:
    """Lower `fun` on the bare arrays that store the operands, and give its results their types."""
    if manual_axes(ctx):
        mesh = contextlib.nullcontext()
    else:
        mesh = context.without_mesh()
    wide = jax.enable_x64.value or any(map(tracing.is_wide, (*ctx.avals_in, *ctx.avals_out)))
    with mesh, tracing.untracked(), jax.disable_jit(False), jax.enable_x64(wide):
        jaxpr = tracing.trace(fun, [tracing.physical(aval) for aval in ctx.avals_in])
        outs = lower_jaxpr(ctx, jaxpr, args)
    return _with_result_shardings(ctx, outs)


def _sharding_of_callback(ctx: Context, results: Sequence[AbstractValue]) -> Any:
    is_alone = device_count(ctx) == 1 and not manual_axes(ctx) and platform_of(ctx) != "tpu"
    if _SHARDINGS.missing and is_alone:
        return None
    return _callback._callback_op_sharding(ctx.module_context.axis_context, None, results)


def emit_callback(
    ctx: Context, fun: context.Function, direct: context.Function, args: Values, ordered: bool
) -> Values:
    """Call `fun` on the host: from the one device, or from each in a `shard_map` over all axes.

    `fun` must return a tuple of NumPy arrays with exactly the shapes and dtypes of the results.
    A CPU or GPU calls `direct` in its place. If the call is `ordered`, `direct` must also pass a
    token through.
    """
    module = ctx.module_context
    token_in = None
    if ordered:
        token_in = ctx.tokens_in.get(effects.ORDERED)
    outs, token, wrapper = mlir.emit_python_callback(
        ctx,
        fun,
        token_in,
        list(args),
        list[Any](ctx.avals_in),
        ctx.avals_out,
        has_side_effect=True,  # So XLA neither drops nor merges calls, and plans count them.
        returns_token=True,  # On a TPU, this makes the program wait for a call without results.
        sharding=_sharding_of_callback(ctx, ctx.avals_out),
    )
    outs = list[Any](outs)
    if wrapper is None and manual_axes(ctx):
        # On a TPU, JAX annotates every result as if it had the rank of the first.
        for out, aval in zip(outs, ctx.avals_out):
            pair = _sharding_of_callback(ctx, [aval, aval.update(shape=())])
            _annotations.set_sharding(module, out.owner, pair)
    if wrapper is not None:
        # On CPU and GPU, JAX registers `fun` inside a wrapper that checks its results again and
        # narrows 64-bit ones by the running thread's setting. The wrapper takes half the time of a
        # small crossing, so `direct` replaces it.
        module.host_callbacks[module.host_callbacks.index(wrapper)] = direct
    if ordered:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effects.ORDERED: token})))
    return outs


@contextlib.contextmanager
def in_64_bits(ctx: Context) -> Iterator[None]:
    """Lower with 64-bit types on, and have JAX's own callbacks in that code run with them on.

    Such a callback, as in a sparse solve, narrows its results by the running thread's setting.
    """
    callbacks = ctx.module_context.host_callbacks
    earlier = len(callbacks)
    with jax.enable_x64(True):
        yield
    callbacks[earlier:] = map(_with_64_bits, callbacks[earlier:])


def _with_64_bits(callback: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: object) -> Any:
        with jax.enable_x64(True):
            return callback(*args)

    return call


def call_on_host(ctx: Context, body: Jaxpr, args: Values) -> Values:
    """Call `body` as a host computation, as `compute_on` does."""
    outs, _ = _calls.call_lowering(
        "compute_on",
        body,
        None,
        ctx.module_context,
        ctx.avals_in,
        ctx.avals_out,
        mlir.TokenSet(),
        *args,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        attributes={"_xla_compute_type": ir.StringAttr.get("host")},
    )
    return _with_result_shardings(ctx, outs)


def row_major(ctx: Context, value: ir.Value, aval: AbstractValue) -> ir.Value:
    """`value`, which the compiler must now lay out in row-major order."""
    stored = tracing.stored_type(aval)
    if stored.ndim < 2:
        return value
    return _calls.wrap_with_layout_op(ctx, value, stored, Layout(tuple(range(stored.ndim))), stored)


def in_memory(value: ir.Value, kind: str) -> Any:
    """`value`, annotated with a kind of memory, as `device_put` does."""
    call = stablehlo.CustomCallOp(
        [value.type], [value], "annotate_device_placement", has_side_effect=ir.BoolAttr.get(True)
    )
    placement: dict[str, ir.Attribute] = {"_xla_buffer_placement": ir.StringAttr.get(kind)}
    call.attributes["mhlo.frontend_attributes"] = ir.DictAttr.get(placement)
    return call.result
