"""Lowering the primitives of `_passes/streaming/pieces.py`. Importing registers their rules."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import AbstractValue, ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from placement import _jaxprs
from placement._compat import lowering, tracing, wrappers
from placement._compat.lowering import Context, Values
from placement._compat.updates import Update
from placement._lower import shardings
from placement._passes.streaming import pieces, staging
from placement._targets import platforms

Operation = Callable[..., jax.Array]


def _lower_move(ctx: Context, value: ir.Value, *, kind: str) -> Values:
    if not platforms.named(lowering.platform_of(ctx)).is_accelerator:
        return [value]
    return [lowering.in_memory(value, kind)]


_move_p = _jaxprs.primitive("move", _lower_move, lambda aval, kind: [aval])


def fetch(value: jax.Array) -> jax.Array:
    """`to_device` for code that is lowered on bare arrays, whose types name no memory."""
    return _move_p.bind(value, kind="device")[0]


def piece_of(
    array: jax.Array, index: jax.Array, rows: int, axis: int
) -> tuple[jax.Array, jax.Array]:
    """The start and the values of one of the pieces that `staging.pieces_of` has counted."""
    start = jnp.minimum(index * rows, array.shape[axis] - rows)
    return start, lax.dynamic_slice_in_dim(array, start, rows, axis, allow_negative_indices=False)


def _lowered_as(primitive: Primitive, overlaps: bool = False) -> Callable[[Operation], Operation]:
    """Lower `primitive` as a function of bare arrays. With `overlaps`, copies run beside work."""

    def register(operation: Operation) -> Operation:
        def rule(ctx: Context, *args: ir.Value, **params: Any) -> Values:
            if overlaps:
                ask_for_overlap(ctx)
            return lowering.lower_untyped(ctx, lambda *xs: [operation(*xs, **params)], args)

        mlir.register_lowering(primitive, rule, cacheable=False)
        return operation

    return register


def ask_for_overlap(ctx: Context) -> None:
    """Have the module compiled so that device work can run beside copies and host regions."""
    platform = platforms.named(lowering.platform_of(ctx))
    if platform.overlap_option:
        wrappers.finish_with(_compiling_for_overlap(platform))


@functools.cache
def _compiling_for_overlap(platform: platforms.Platform) -> Callable[[ir.Module], None]:
    """The edit that sets the options. It is cached, so that a module gets it only once."""

    def edit(module: ir.Module) -> None:
        wrappers.compile_with(platform.overlap_option, module)
        wrappers.compile_without(platform.pass_against_overlap, module)

    return edit


@_lowered_as(pieces.layer_p)
def _layer(stack: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_slice_in_dim(stack, index, 1, allow_negative_indices=False)


@_lowered_as(pieces.with_layer_p)
def _with_layer(stack: jax.Array, layer: jax.Array, index: jax.Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(stack, layer, index, 0, allow_negative_indices=False)


@_lowered_as(pieces.step_p, overlaps=True)
def _step(stack: jax.Array, index: jax.Array, *, aval: AbstractValue) -> jax.Array:
    return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)


def _lower_with_step(ctx: Context, *args: ir.Value, known: shardings.Known) -> Values:
    ask_for_overlap(ctx)
    sharding = shardings.of_stack(ctx, known)

    def with_step(stack: jax.Array, step: jax.Array, index: jax.Array) -> list[jax.Array]:
        if sharding is not None:
            of_step = sharding.update(spec=jax.P(*sharding.spec[1:]))
            stack, step = lax.with_sharding_constraint((stack, step), (sharding, of_step))
        return [
            lax.dynamic_update_index_in_dim(stack, step, index, 0, allow_negative_indices=False)
        ]

    return lowering.lower_untyped(ctx, with_step, args)


mlir.register_lowering(pieces.with_step_p, _lower_with_step, cacheable=False)


@_lowered_as(pieces.index_p)
def _index(count: jax.Array, *, scale: int, offset: int) -> jax.Array:
    return scale * count + offset


@_lowered_as(pieces.blank_p)
def _blank(*, aval: AbstractValue) -> jax.Array:
    stored = tracing.physical(aval)
    return jnp.zeros(stored.shape, stored.dtype)


def _lower_refill(ctx: Context, value: ir.Value, *, axis: int, aval: ShapedArray) -> Values:
    count, rows = staging.pieces_of(aval, axis, least=2)

    def refill(array: jax.Array) -> list[jax.Array]:
        def store_piece(index: jax.Array, stack: jax.Array) -> jax.Array:
            start, piece = piece_of(array, index, rows, axis)
            if _jaxprs.in_host_memory(ctx.avals_in[0]):
                piece = fetch(piece)
            (piece,) = _move_p.bind(piece, kind="pinned_host")
            return lax.dynamic_update_slice_in_dim(
                stack, piece, start, axis, allow_negative_indices=False
            )

        return [lax.fori_loop(np.int32(0), np.int32(count), store_piece, jnp.zeros_like(array))]

    return lowering.lower_untyped(ctx, refill, [value])


mlir.register_lowering(pieces.refill_p, _lower_refill, cacheable=False)


@_lowered_as(pieces.update_p)
def _updated(array: jax.Array, *operands: jax.Array, update: Update) -> jax.Array:
    count = len(update.eqn.invars) - 1
    step = operands[count:]
    window = (1,) * len(step) + update.window

    def write(array: jax.Array, one: Sequence[jax.Array]) -> tuple[jax.Array, None]:
        start, is_inside, values = one
        place = [*step, *_along_partial_axes(start, update)]
        new = values.reshape(window)
        if update.is_scatter:
            old = fetch(lax.dynamic_slice(array, place, window, allow_negative_indices=False))
            new = lax.select(is_inside, update.combined(old, new), old)
        array = lax.dynamic_update_slice(array, new, place, allow_negative_indices=False)
        return array, None

    windows = update.windows(operands[:count])
    if update.count == 1:
        return write(array, [column[0] for column in windows])[0]
    return lax.scan(write, array, windows)[0]


def _along_partial_axes(start: jax.Array, update: Update) -> list[jax.Array]:
    """`start`, with a constant 0 along each axis that the window takes whole.

    Only then can the compiler leave the array split along such an axis.
    """
    place = []
    for axis, size in enumerate(update.window):
        if size == update.shape[axis]:
            place.append(jnp.int32(0))
        else:
            place.append(start[axis])
    return place
