"""The lowering rule of every mark: partition it, and lower the segments. Importing registers it.

The rule of a mark outside a `placement.jit` sees only that mark's equation. If the code around the
mark must change too, the rule makes JAX lower the module again, this time with the whole module
inside one equation of ours.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Effects, JaxprEqn, Literal, Primitive, Var
from jax.extend.mlir import ir
from jax.extend.source_info_util import SourceInfo, new_name_stack
from jax.interpreters import mlir

from placement import _jaxprs
from placement._compat import context, equations, lowering, tracing, wrappers
from placement._compat.effects import ORDERED
from placement._compat.lowering import Context, Values
from placement._compat.tracing import Jaxpr
from placement._lower import background, flag, repairs
from placement._lower.cohorts import Cohorts
from placement._lower.shardings import around_copy
from placement._passes.ir import Block, Shardings, Unit, segment_p
from placement._passes.partition import Machine, check_around_marks, donates_host_memory, partition
from placement._passes.streaming.pieces import with_step_p
from placement._primitives.definitions import MARKS, hide_effects_p, inline_p


def _emit(block: Block, machine: Machine) -> Jaxpr:
    """The closed jaxpr of a partitioned block, with one equation for each host segment."""
    done: dict[Block, Jaxpr] = {}
    arguments: Shardings = {}
    results: Shardings = {}
    if machine.devices > 1 and machine.arguments:
        arguments = machine.shardings_of(block.invars)
        results = _shardings_of_results(block)
    return _closed(block, done, Cohorts(block, arguments, results))


def _closed(block: Block, done: dict[Block, Jaxpr], cohorts: Cohorts) -> Jaxpr:
    if block not in done:
        eqns = []
        for unit in block.units:
            eqns += around_copy(_equation(unit, done, cohorts), cohorts)
        eqns, outvars = background.lowerable(eqns, block.outvars)
        done[block] = _jaxprs.with_constants(block.invars, outvars, eqns)
    return done[block]


def _equation(unit: Unit, done: dict[Block, Jaxpr], cohorts: Cohorts) -> JaxprEqn:
    (eqn,) = unit.eqns
    if unit.blocks:
        pairs = zip(unit.blocks, equations.subjaxprs(eqn))
        inside = [_nested(_closed(block, done, cohorts), like, eqn) for block, like in pairs]
        return equations.with_subjaxprs(eqn, inside)
    if eqn.primitive is segment_p or eqn.primitive is with_step_p:
        known = tuple(map(cohorts.sharding_of, eqn.invars))
        return eqn.replace(params={**eqn.params, "known": known})
    return eqn


def _nested(jaxpr: Jaxpr, like: Jaxpr, outer: JaxprEqn) -> Jaxpr:
    consts = tracing.constants(jaxpr)
    takes_consts = outer.primitive is inline_p or tracing.constants(like)
    if takes_consts or (not consts and type(like) is type(jaxpr)):
        return jaxpr
    # Some primitives take no constants in their jaxprs, so each is defined by an equation.
    defined = [equations.copy(Literal(x, var.aval), var, outer) for var, x in consts.items()]
    return tracing.build(jaxpr.invars, jaxpr.outvars, [*defined, *jaxpr.eqns], like=like)


def _machine(ctx: Context, arguments: Sequence[jax.sharding.Sharding | None] = ()) -> Machine:
    module = wrappers.current_module()
    donates = donates_host_memory(module.jaxpr, module.donated)
    devices = lowering.automatic_devices(ctx)
    return Machine(
        lowering.platform_of(ctx), devices, None, arguments, donates, lowering.is_export(ctx)
    )


def _shardings_of_operands() -> list[jax.sharding.Sharding | None]:
    """The shardings of the operands of the module's only equation, where they are known."""
    module = wrappers.current_module()
    known = dict(zip(reversed(module.jaxpr.invars), reversed(module.shardings)))
    shardings: list[jax.sharding.Sharding | None] = []
    for atom in module.jaxpr.eqns[0].invars:
        if isinstance(atom, Var):
            shardings.append(known.get(atom))
        else:
            shardings.append(None)
    return shardings


def _shardings_of_results(block: Block) -> Shardings:
    """Those that the user has asked for. `block` is that of the module's only equation."""
    module = wrappers.current_module()
    inside = dict(zip(module.jaxpr.eqns[0].outvars, block.outvars))
    shardings = {}
    for atom, sharding in zip(reversed(module.jaxpr.outvars), reversed(module.result_shardings)):
        if isinstance(atom, Var) and isinstance(sharding, jax.NamedSharding):
            result = inside.get(atom)
            if isinstance(result, Var):
                shardings[result] = sharding
    return shardings


def _lower_mark(primitive: Primitive, ctx: Context, *args: ir.Value, **params: Any) -> Values:
    repairs.ask_for_those_needed(ctx)
    effects = primitive.abstract_eval(*ctx.avals_in, **params)[1]
    rule = functools.partial(_lower_for_one_platform, primitive, params, effects)
    with context.standard_promotion():
        return lowering.per_platform(rule, ctx, effects, args)


def _lower_for_one_platform(
    primitive: Primitive, params: dict[str, Any], effects: Effects, ctx: Context, *args: ir.Value
) -> Values:
    invars = [Var(aval) for aval in ctx.avals_in]
    outvars = [Var(aval) for aval in ctx.avals_out]
    source = SourceInfo(ctx.traceback, new_name_stack())
    mark = JaxprEqn([*invars], outvars, primitive, params, effects, source, ctx.jaxpr_eqn_ctx)
    module = wrappers.current_module()
    count = lowering.device_count(ctx)
    outermost = [eqn.primitive for eqn in module.jaxpr.eqns[:2]]
    is_whole = outermost == [primitive] and len(module.jaxpr.eqns[0].invars) == len(args)
    if is_whole:
        machine = _machine(ctx, _shardings_of_operands())
    else:
        machine = _machine(ctx)
    (block,) = partition(_jaxprs.only(mark), machine).units[0].blocks
    jaxpr = _emit(block, machine)

    callbacks = [segment for segment in block.segments() if segment.route == "callback"]
    if is_whole and callbacks:
        jaxpr = flag.carried(jaxpr, count, machine.platform)
    elif not is_whole and outermost != [_module_p]:
        changes_others = not module.examined and check_around_marks(module.jaxpr, machine)
        module.examined = True
        # A failure on several devices or on an accelerator may have to pass through the code
        # around the mark.
        may_need_flag = any(
            count > 1 or s.target.either.is_accelerator or s.background for s in callbacks
        )
        may_need_flag |= ORDERED in module.jaxpr.effects and flag.has_loose_body(callbacks)
        # To slice an array in host memory shard by shard, a mark must know how that is sharded.
        needs_shardings = count > 1 and any(map(_jaxprs.in_host_memory, ctx.avals_in))
        if (changes_others or may_need_flag or needs_shardings) and not lowering.is_export(ctx):
            wrappers.restart(_jaxprs.as_one_equation(module.jaxpr, _module_p))
    return lowering.lower_jaxpr(ctx, jaxpr, args)


def _lower_module(ctx: Context, *args: ir.Value, call_jaxpr: Jaxpr) -> Values:
    repairs.ask_for_those_needed(ctx)
    machine = _machine(ctx, _shardings_of_operands())
    jaxpr = _emit(partition(call_jaxpr, machine), machine)
    with context.standard_promotion():
        jaxpr = flag.carried(jaxpr, lowering.device_count(ctx), machine.platform)
        return lowering.lower_jaxpr(ctx, jaxpr, args)


def _lower_hidden_effects(ctx: Context, *args: ir.Value, call_jaxpr: Jaxpr) -> Values:
    return lowering.with_own_token(
        ctx, lambda ctx: _lower_module(ctx, *args, call_jaxpr=call_jaxpr)
    )


_module_p = _jaxprs.primitive("module", _lower_module)  # Holds the jaxpr of a whole module.
mlir.register_lowering(hide_effects_p, _lower_hidden_effects, cacheable=False)
for _primitive in MARKS:
    mlir.register_lowering(_primitive, functools.partial(_lower_mark, _primitive), cacheable=False)
