"""Sharding the operands of a host region so that the region needs no collective.

With several devices a region is elementwise. But the compiler still puts a collective in it if two
operands that meet there are sharded in different ways, and the host then fails when it runs that.
So the operands are made to agree before they enter.
"""

import collections
from collections.abc import Sequence

import jax
from jax.extend.core import Var
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from placement import _jaxprs
from placement._compat import lowering, wrappers
from placement._compat.tracing import Atom, Jaxpr, array_type, stored_type
from placement._lower import devices
from placement._passes.ir import DisjointSets
from placement._passes.streaming import pieces

# Up to this many bytes, an operand that is broadcast goes to every device whole.
_SMALL = 1 << 20


def may_disagree(ctx: lowering.Context) -> bool:
    """Whether the compiler chooses the shardings. On an explicit mesh, JAX has checked them."""
    is_explicit = any(aval.sharding.mesh.explicit_axes for aval in map(stored_type, ctx.avals_in))
    is_free = not is_explicit and not lowering.manual_axes(ctx) and not lowering.is_export(ctx)
    return is_free and lowering.device_count(ctx) > 1


def agreeing(ctx: lowering.Context, body: Jaxpr, args: lowering.Values) -> list[ir.Value]:
    """`args`, such that those which meet in `body` will be sharded alike."""
    values = dict(zip(body.invars, args))
    stored = {v for v, aval in zip(body.invars, ctx.avals_in) if _jaxprs.in_host_memory(aval)}
    sets, stretched = _meetings(body)
    known = _shardings_in_host_memory()
    replicated = jax.NamedSharding(devices.mesh_over(lowering.device_count(ctx)), jax.P())
    for members in sets.split([*body.invars, *stretched]):
        operands = [var for var in dict.fromkeys(members) if var in values]
        shapes = {array_type(var).shape for var in operands}
        if not any(shapes):
            continue
        if not stored.isdisjoint(operands):
            # No collective can read host memory, so all are sharded like the operands there.
            for var in operands:
                sharding = known.get(array_type(var).shape)
                if sharding:
                    values[var] = _constrained(ctx, values[var], var, sharding)
        elif not stretched.isdisjoint(members) and _jaxprs.total_bytes(operands) <= _SMALL:
            for var in operands:
                values[var] = _constrained(ctx, values[var], var, replicated)
        elif len(operands) > 1 and len(shapes) == 1:
            group = wrappers.current_module().new_group()
            for var in operands:
                sdy.ShardingGroupOp(values[var], group)
    return list(values.values())


def of_stack(ctx: lowering.Context) -> jax.NamedSharding | None:
    """How to shard the stack in host memory that is the first operand, if we have to choose.

    That is like the program's results of its shape, or else like its arguments. Left to itself, the
    compiler may replicate the gradient of a sharded stack, so that each device stores all of it.
    """
    if not may_disagree(ctx):
        return None
    module = wrappers.current_module()
    known = _shardings_in_host_memory() | _by_shape(module.jaxpr.outvars, module.result_shardings)
    sharding = known.get(stored_type(ctx.avals_in[0]).shape)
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


def _meetings(body: Jaxpr) -> tuple[DisjointSets[Var], set[Var]]:
    """The sets of values that are combined element by element, and those that are broadcast."""
    sets: DisjointSets[Var] = DisjointSets()
    stretched: set[Var] = set()
    for eqn in body.eqns:
        if eqn.primitive is jax.lax.optimization_barrier_p:
            continue
        result = eqn.outvars[0]
        is_slice = eqn.primitive in (pieces.layer_p, pieces.step_p)
        for var in _jaxprs.variables(eqn.invars):
            if not array_type(var).shape:
                continue
            if is_slice or array_type(var).shape == array_type(result).shape:
                sets.join(var, result)
            else:
                stretched.add(var)
    return sets, stretched


def _constrained(
    ctx: lowering.Context, value: ir.Value, var: Var, sharding: jax.NamedSharding
) -> ir.Value:
    def constrain(x: jax.Array) -> list[jax.Array]:
        return [jax.lax.with_sharding_constraint(x, sharding)]

    alone = ctx.replace(avals_in=[var.aval], avals_out=[var.aval])
    return lowering.lower_untyped(alone, constrain, [value])[0]
