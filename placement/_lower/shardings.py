"""Sharding host regions and copies so that no collective is needed on the host.

With several devices a region is elementwise. But the compiler still puts a collective in it if two
operands that meet there are sharded in different ways, and the host then fails when it runs that.
So the operands are made to agree before they enter. An array in host memory has the sharding of its
cohort, which `cohorts.py` finds. Without one, it is taken to be like the arguments of its shape.
"""

import collections
from collections.abc import Sequence

import jax
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn, Var
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from placement import _jaxprs
from placement._compat import equations, lowering, releases, wrappers
from placement._compat.tracing import Atom, Jaxpr, array_type, stored_type
from placement._lower import cohorts, devices
from placement._passes.streaming import pieces
from placement._targets import platforms

# For each operand of an equation, the sharding of its cohort.
Known = Sequence[jax.NamedSharding | None]
# Up to this many bytes, an operand that is broadcast goes to every device whole.
_SMALL = 1 << 20


def may_disagree(ctx: lowering.Context) -> bool:
    """Whether the compiler chooses the shardings. On an explicit mesh, JAX has checked them."""
    is_explicit = any(aval.sharding.mesh.explicit_axes for aval in map(stored_type, ctx.avals_in))
    is_free = not is_explicit and not lowering.manual_axes(ctx) and not lowering.is_export(ctx)
    return is_free and lowering.device_count(ctx) > 1


def agreeing(
    ctx: lowering.Context, body: Jaxpr, args: lowering.Values, known: Known
) -> list[ir.Value]:
    """`args`, such that those which meet in `body` will be sharded alike."""
    values = dict(zip(body.invars, args))
    stored = {v for v, aval in zip(body.invars, ctx.avals_in) if _jaxprs.in_host_memory(aval)}
    sets, stretched = cohorts.meetings(body)
    of_cohort = {var: sharding for var, sharding in zip(body.invars, known) if sharding}
    guessed = _shardings_in_host_memory()
    replicated = jax.NamedSharding(devices.mesh_over(lowering.device_count(ctx)), jax.P())
    for members in sets.split([*body.invars, *stretched]):
        operands = [var for var in dict.fromkeys(members) if var in values]
        shapes = {array_type(var).shape for var in operands}
        if not any(shapes):
            continue
        if not stored.isdisjoint(operands):
            # No collective can read host memory, so all are sharded like the operands there.
            by_shape = {
                array_type(var).shape: of_cohort[var] for var in operands if var in of_cohort
            }
            if len(operands) > 1:
                by_shape = guessed | by_shape
            for var in operands:
                sharding = of_cohort.get(var) or by_shape.get(array_type(var).shape)
                if sharding:
                    values[var] = _constrained(ctx, values[var], var.aval, sharding)
        elif not stretched.isdisjoint(members) and _jaxprs.total_bytes(operands) <= _SMALL:
            for var in operands:
                values[var] = _constrained(ctx, values[var], var.aval, replicated)
        elif len(operands) > 1 and len(shapes) == 1:
            group = wrappers.current_module().new_group()
            for var in operands:
                sdy.ShardingGroupOp(values[var], group)
    return list(values.values())


def of_stack(ctx: lowering.Context, known: Known) -> jax.NamedSharding | None:
    """How to shard the stack in host memory that is the first operand, if we have to choose.

    That is like its cohort, or like the program's results of its shape, or like its arguments of
    that shape. Left to itself, the compiler may replicate the gradient of a sharded stack, so that
    each device stores all of it.
    """
    if not may_disagree(ctx):
        return None
    module = wrappers.current_module()
    guessed = _shardings_in_host_memory() | _by_shape(module.jaxpr.outvars, module.result_shardings)
    sharding = known[0] or guessed.get(stored_type(ctx.avals_in[0]).shape)
    if sharding is None or any(sharding.spec[:1]):
        return None
    return sharding


def _shardings_in_host_memory() -> dict[tuple[int, ...], jax.NamedSharding]:
    module = wrappers.current_module()
    return _by_shape(module.jaxpr.invars, module.shardings)


def _by_shape(
    values: Sequence[Atom], shardings: Sequence[jax.sharding.Sharding | None]
) -> dict[tuple[int, ...], jax.NamedSharding]:
    """For each shape, the sharding of those of `values` that are in host memory, if they agree."""
    found = collections.defaultdict(set)
    for atom, sharding in zip(reversed(values), reversed(shardings)):
        if _jaxprs.in_host_memory(atom.aval) and isinstance(sharding, jax.NamedSharding):
            found[array_type(atom).shape].add(jax.NamedSharding(sharding.mesh, sharding.spec))
    return {shape: some.pop() for shape, some in found.items() if len(some) == 1}


def _constrained(
    ctx: lowering.Context, value: ir.Value, aval: AbstractValue, sharding: jax.NamedSharding
) -> ir.Value:
    def constrain(x: jax.Array) -> list[jax.Array]:
        return [jax.lax.with_sharding_constraint(x, sharding)]

    alone = ctx.replace(avals_in=[aval], avals_out=[aval])
    return lowering.lower_untyped(alone, constrain, [value])[0]


def around_copy(eqn: JaxprEqn, found: cohorts.Cohorts) -> list[JaxprEqn]:
    """`eqn`. If it copies between the memories, both its sides are sharded like that on the host.

    Where the work needs another sharding, the compiler could otherwise change it in host memory.
    """
    if eqn.primitive in (pieces.with_step_p, pieces.with_layer_p):
        piece = eqn.invars[1]
        if _jaxprs.in_host_memory(piece.aval):
            return [eqn]  # An earlier equation has stored it.
        return _holding_operand(eqn, 1, found.sharding_for_copy(piece))
    if not (_jaxprs.is_transfer(eqn) and equations.is_annotation(eqn) and len(eqn.invars) == 1):
        return [eqn]
    (source,), (result,) = eqn.invars, eqn.outvars
    if _jaxprs.in_host_memory(source.aval):
        return _holding_result(eqn, found.sharding_for_copy(source))
    return _holding_operand(eqn, 0, found.sharding_for_copy(result))


def _holding_result(fetch: JaxprEqn, sharding: jax.NamedSharding | None) -> list[JaxprEqn]:
    if sharding is None:
        return [fetch]
    fetched = Var(fetch.outvars[0].aval)
    hold = equations.make(_hold_p, [fetched], fetch.outvars, fetch, sharding=sharding, stores=False)
    return [fetch.replace(outvars=[fetched]), hold]


def _holding_operand(
    store: JaxprEqn, position: int, sharding: jax.NamedSharding | None
) -> list[JaxprEqn]:
    if sharding is None:
        return [store]
    operands = list(store.invars)
    source = operands[position]
    held = operands[position] = Var(source.aval)
    hold = equations.make(_hold_p, [source], [held], store, sharding=sharding, stores=True)
    return [hold, store.replace(invars=operands)]


def _lower_hold(
    ctx: lowering.Context, value: ir.Value, *, sharding: jax.NamedSharding, stores: bool
) -> lowering.Values:
    platform = platforms.named(lowering.platform_of(ctx))
    if not platform.needs_plain_operands or not may_disagree(ctx):
        return [value]
    (aval,) = ctx.avals_in
    value = _constrained(ctx, value, aval, sharding)
    if stores and releases.LAYOUTS_CAN_BE_SHARDED:
        # A collective chooses a layout of its own, which the array in host memory must not get.
        value = lowering.row_major(ctx, value, aval)
    return [value]


_hold_p = _jaxprs.primitive("hold_sharding", _lower_hold, lambda aval, **_: [aval])
