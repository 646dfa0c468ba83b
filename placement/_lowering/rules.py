"""The lowering rule of every mark: partition it as a program, and lower the segments."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Var
from jax.interpreters import mlir

from placement import _partition
from placement._compat import donation, lowering
from placement._compat import jaxprs as compat
from placement._lowering import agreement
from placement._lowering.callback import Setting
from placement._lowering.emit import Emitter
from placement._marks.regions import MARKS, name_in
from placement._partition.ir import Scope
from placement._targets.target import Target


def _lower(primitive: Any, ctx: lowering.Context, *args: Any, **params: Any) -> Sequence[Any]:
    donation.donate_within_memories(ctx)
    effects = primitive.abstract_eval(*ctx.avals_in, **params)[1]
    rule = functools.partial(_lower_for_one_platform, primitive, params, effects)
    return lowering.per_platform(rule, ctx, effects, args)


def _lower_for_one_platform(
    primitive: Any, params: dict[str, Any], effects: Any, ctx: lowering.Context, *args: Any
) -> Sequence[Any]:
    invars, outvars = [Var(a) for a in ctx.avals_in], [Var(a) for a in ctx.avals_out]
    source = compat.SourceInfo(ctx.traceback, source_info_util.new_name_stack())
    eqn = JaxprEqn(invars, outvars, primitive, params, effects, source, ctx.jaxpr_eqn_ctx)
    jaxpr = compat.build(invars, outvars, [eqn])

    name = name_in(params)
    platform = (ctx.platforms or ctx.module_context.platforms)[0]
    target = Target.resolve(platform, _partition.rehearsal(jaxpr))
    scope = Scope(function=name, devices=lowering.automatic_devices(ctx), auto=False)
    block = _partition.partition(jaxpr, target, scope)

    emitter = Emitter(Setting(name, target), eqn)
    return lowering.lower_jaxpr(ctx, emitter.program(block, agreement.at_entry(ctx)), args)


for _primitive in MARKS:
    mlir.register_lowering(_primitive, functools.partial(_lower, _primitive), cacheable=False)
