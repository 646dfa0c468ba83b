"""Calling the host from a program that may run on several devices."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir

from placement import _jaxprs
from placement._compat import context, effects, equations, lowering, tracing
from placement._host import interrupts
from placement._host.bodies import Step
from placement._lower import operations
from placement._passes.sharing import from_owners
from placement._targets import platforms

Arrays = Sequence[jax.Array]
Axes = tuple[str, ...]

FLAG = ShapedArray((), np.int32)


@tracing.weakly_cached
@dataclass(frozen=True, eq=False)
class _HostCall:
    fun: Step
    results: Sequence[ShapedArray]
    ordered: bool


def _lower_call(ctx: lowering.Context, *args: ir.Value, host: _HostCall) -> lowering.Values:
    direct = fun = host.fun
    if host.ordered:
        direct = interrupts.shielded(lambda token, *operands: (token, *fun(*operands)))
    if not platforms.named(lowering.platform_of(ctx)).fuses_callbacks:
        return lowering.emit_callback(ctx, host.fun, direct, args, host.ordered)
    # A GPU's compiler fuses a custom call with a slice that it reads, or an update that it writes,
    # and then aborts on the call's token. Barriers prevent that. Each result gets its own, because
    # the compiler warns about one barrier over all the results.
    outs = lowering.emit_callback(
        ctx, host.fun, direct, operations.behind_barrier(args), host.ordered
    )
    return [operations.behind_barrier([out])[0] for out in outs]


_call_p = _jaxprs.primitive("call", _lower_call)


@_call_p.def_effectful_abstract_eval
def _abstract_eval(*_: object, host: _HostCall) -> Any:
    if host.ordered:
        return host.results, {effects.ORDERED}
    return host.results, effects.INEXACT


def call(fun: Step, args: Arrays, results: Sequence[ShapedArray], ordered: bool) -> Arrays:
    """Call `fun` on the host from each device that gets here."""
    return _call_p.bind(*args, host=_HostCall(fun, tuple(results), ordered))


@dataclass(frozen=True)
class Shards:
    """Which shards can wait for each other at some place in a program.

    Attributes:
        manual: The axes of the enclosing `shard_map`s.
        together: Those along which all shards take the same path to this place.
        tracked: Whether types say which values differ between shards (`check_vma`).
        may_raise: Whether a callback can safely raise, so that the flag only keeps it in order.
    """

    manual: frozenset[str] = frozenset()
    together: frozenset[str] = frozenset()
    tracked: bool = False
    may_raise: bool = False

    def inside(self, eqn: JaxprEqn) -> "Shards":
        """The same facts for the jaxprs that `eqn` holds."""
        name = eqn.primitive.name
        if name == equations.SHARD_MAP:
            view = equations.ShardMap(eqn)
            manual = self.manual | view.axes
            together = self.together | view.axes
            return Shards(manual, together, view.tracks_variation, self.may_raise)
        if name not in (equations.COND, equations.WHILE) or not self.together:
            return self
        if name == equations.COND:
            choice = eqn.invars[0]
        else:
            choice = equations.Loop(eqn).test.outvars[0]
        if self.tracked:
            varying = tracing.varying_axes(choice.aval)
        else:
            varying = self.manual
        # Shards that meet in a collective inside must have made the same choice.
        apart = varying.difference(*map(equations.collective_axes, _jaxprs.walk([eqn])))
        return Shards(self.manual, self.together - apart, self.tracked, self.may_raise)


@dataclass(frozen=True)
class Devices:
    """The devices that an equation is being lowered for.

    Attributes:
        manual: The axes of the enclosing `shard_map`s.
        automatic: How many devices the compiler will partition the equation over.
    """

    manual: Axes
    automatic: int

    @classmethod
    def of(cls, ctx: lowering.Context) -> "Devices":
        return cls(tuple(lowering.manual_axes(ctx)), lowering.automatic_devices(ctx))

    def among(self, axes: frozenset[str]) -> Axes:
        """Some of the manual axes, in an order that is the same in every process."""
        return tuple(name for name in self.manual if name in axes)

    def on_each(self, fun: Callable[..., Any], *args: Any) -> Any:
        """Run `fun(axes, *args)` on every device with whole arrays, after making `axes` manual."""
        mesh = jax.sharding.get_abstract_mesh()
        if self.manual and len(self.manual) == len(mesh.axis_names):
            return fun((), *args)
        if not self.manual and self.automatic == 1:
            return fun((), *args)
        if self.manual:
            in_mesh = contextlib.nullcontext()
        else:
            mesh = mesh_over(self.automatic)
            in_mesh = jax.sharding.use_abstract_mesh(mesh)
        axes = tuple(name for name in mesh.axis_names if name not in self.manual)
        specs: dict[str, Any] = {"in_specs": jax.P(), "out_specs": jax.P(), "check_vma": False}
        with in_mesh:
            mapped = jax.shard_map(lambda *xs: fun(axes, *xs), axis_names=set(axes), **specs)
            return mapped(*args)

    def call_once(
        self, fun: Step, args: Arrays, results: Sequence[ShapedArray], ordered: bool
    ) -> Arrays:
        """Call `fun` once on whole arrays, or once per shard inside `shard_map`.

        JAX would pin the call to one device. Its results would then stay there, unfit for use
        with sharded arrays, and the compiler would warn about each operand.
        """

        def on_each(axes: Axes, *args: jax.Array) -> Arrays:
            return _from_first(_on_first(axes, fun, args, results, ordered), axes)

        return self.on_each(on_each, *args)

    def report_once(
        self,
        fun: Step,
        flag: jax.Array,
        args: Arrays,
        results: Sequence[ShapedArray],
        ordered: bool,
        shards: Shards,
        polled: bool,
    ) -> tuple[jax.Array, Arrays]:
        """`call_once` for a function from `Crossing.reporting`. The devices share its flag."""

        def on_each(axes: Axes, flag: jax.Array, *args: jax.Array) -> Any:
            sharing = (*self.among(shards.together), *axes)
            if polled:
                flag, outs = _polling(axes, sharing, fun, flag, args, results, ordered)
            else:
                flag, *outs = _on_first(axes, fun, [flag, *args], [FLAG, *results], ordered)
                if sharing:
                    flag = jax.lax.pmax(flag, sharing)
            return flag, _from_first(outs, axes)

        return self.on_each(on_each, flag, *args)


def mesh_over(size: int) -> jax.sharding.AbstractMesh:
    """A mesh over all `size` devices of the program: the user's, if one is set."""
    current = context.current_mesh()
    if current.empty or current.size != size:
        return jax.sharding.AbstractMesh((size,), ("placement",))
    return jax.sharding.AbstractMesh(current.axis_sizes, current.axis_names)


def _zeros(avals: Sequence[ShapedArray]) -> list[jax.Array]:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def _from_first(values: Arrays, axes: Axes) -> Arrays:
    """`values` as the first device along `axes` has them."""
    if not axes:
        return values
    is_first = jax.lax.axis_index(axes) == 0
    return [from_owners(x, is_first, axes) for x in values]


def _on_first(
    axes: Axes, fun: Step, args: Arrays, results: Sequence[ShapedArray], ordered: bool
) -> Arrays:
    """Call `fun` on the first device along `axes`. The others get zeros."""
    if not axes:
        return call(fun, args, results, ordered)
    return jax.lax.cond(
        jax.lax.axis_index(axes) == 0,
        lambda: list(call(fun, args, results, ordered)),
        lambda: _zeros(results),
    )


def _polling(
    axes: Axes,
    sharing: Axes,
    fun: Step,
    flag: jax.Array,
    args: Arrays,
    results: Sequence[ShapedArray],
    ordered: bool,
) -> tuple[jax.Array, Arrays]:
    """Call `fun` on the first device along `axes`, and again for as long as it gives a ticket.

    A ticket is a negative flag. The devices along `sharing` meet after each round, so none waits
    in a collective for longer than one round takes.
    """

    # The state has three parts: the largest flag and the largest ticket among the devices, whether
    # this device must call `fun`, and this device's own flag and results.
    def has_ticket(state: Any) -> jax.Array:
        shared, _, _ = state
        return shared[1] > 0

    def one_round(state: Any) -> Any:
        _, asks, (own, *outs) = state
        own, *outs = jax.lax.cond(
            asks,
            lambda: list(call(fun, [own, *args], [FLAG, *results], ordered)),
            lambda: [own, *outs],
        )
        shared = jax.lax.pmax(jnp.stack([own, -own]), sharing)
        return shared, own < 0, [own, *outs]

    is_first = True
    if axes:
        is_first = jax.lax.axis_index(axes) == 0
    shared = jnp.stack([flag, jnp.ones_like(flag)])  # The 1 makes the loop run its first round.
    asks = is_first & (flag == 0)
    start = shared, asks, [flag, *_zeros(results)]
    shared, _, (_, *outs) = jax.lax.while_loop(has_ticket, one_round, start)
    return shared[0], outs
