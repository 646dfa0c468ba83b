"""Calling the host from a program that may run on several devices."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from placement._compat import effects, lowering, meshes
from placement._compat.jaxprs import Aval, weakly_cached


@weakly_cached
@dataclass(frozen=True, eq=False)
class _HostCall:
    fun: Callable[..., tuple[Any, ...]]
    results: Sequence[Aval]
    ordered: bool


_call_p = Primitive("placement_call")
_call_p.multiple_results = True
_call_p.def_effectful_abstract_eval(
    lambda *_, host: (host.results, {effects.ORDERED} if host.ordered else effects.INEXACT)
)
mlir.register_lowering(
    _call_p,
    lambda ctx, *args, host: lowering.emit_callback(ctx, host.fun, args, host.ordered),
    cacheable=False,
)


def call(fun: Any, args: Sequence[Any], results: Sequence[Aval], ordered: bool) -> Sequence[Any]:
    """Call `fun` on the host from each device that gets here."""
    return _call_p.bind(*args, host=_HostCall(fun, tuple(results), ordered))


@dataclass(frozen=True)
class Devices:
    """The devices that an equation is being lowered for.

    Attributes:
        manual: The axes of the enclosing `shard_map`s.
        automatic: How many devices the compiler will partition the equation over.
    """

    manual: tuple[Any, ...]
    automatic: int

    @classmethod
    def of(cls, ctx: lowering.Context) -> "Devices":
        return cls(lowering.manual_axes(ctx), lowering.automatic_devices(ctx))

    def on_each(self, fun: Callable[..., Any], *args: Any) -> Any:
        """Run `fun(axes, *args)` on every device, with whole arrays. It made `axes` manual."""
        mesh = jax.sharding.get_abstract_mesh()
        if self.manual and len(self.manual) == len(mesh.axis_names):
            return fun((), *args)
        if not self.manual and self.automatic == 1:
            return fun((), *args)
        if not self.manual:
            mesh = meshes.automatic(self.automatic)
        axes = tuple(name for name in mesh.axis_names if name not in self.manual)
        specs: dict[str, Any] = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": False}
        with contextlib.nullcontext() if self.manual else jax.sharding.use_abstract_mesh(mesh):
            mapped = jax.shard_map(lambda *xs: fun(axes, *xs), axis_names=set(axes), **specs)
            return mapped(*args)

    def call_once(
        self, fun: Any, args: Sequence[Any], results: Sequence[Aval], ordered: bool
    ) -> Sequence[Any]:
        """Call `fun` once on whole arrays, or once per shard inside `shard_map`.

        JAX would pin the call to one device. Its results would then stay there, unfit for use
        with sharded arrays, and the compiler would warn about each operand.
        """

        def on_first(axes: tuple[Any, ...], *args: Any) -> Sequence[Any]:
            if not axes:
                return call(fun, args, results, ordered)
            outs = jax.lax.cond(
                jax.lax.axis_index(axes) == 0,
                lambda: list(call(fun, args, results, ordered)),
                lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in results],
            )
            return [_broadcast(out, axes) for out in outs]

        return self.on_each(on_first, *args)


def _broadcast(x: Any, axes: tuple[Any, ...]) -> Any:
    """Share `x`, which is zero on all devices but one. Floats go as bits, to keep -0.0."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return jax.lax.complex(_broadcast(x.real, axes), _broadcast(x.imag, axes))
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = jax.lax.bitcast_convert_type(x, f"uint{jnp.finfo(x.dtype).bits}")
        return jax.lax.bitcast_convert_type(_broadcast(bits, axes), x.dtype)
    # Collectives do not take the narrowest types on every platform.
    wide = x if x.dtype.itemsize >= 4 else x.astype(jnp.int32)
    return jax.lax.psum(wide, axes).astype(x.dtype)
