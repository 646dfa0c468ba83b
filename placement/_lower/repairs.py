"""Edits of the lowered MLIR, each of which gets around a fault or a gap in JAX or in XLA.

This module asks for all of them. `donations` and `host_code` hold those of their own kinds.
"""

import warnings
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from placement import _jaxprs, _source
from placement._compat import lowering, releases, wrappers
from placement._lower import donations, host_code, operations
from placement._passes.streaming import limits
from placement._targets import platforms


def ask_for_those_needed(ctx: lowering.Context) -> None:
    """Have a module with a mark in it repaired once it is finished."""
    platform = platforms.named(lowering.platform_of(ctx))
    wrappers.finish_with(_repeat_lone_tokens)
    if lowering.uses_host_memory(ctx):
        wrappers.finish_with(donations.pair_within_memories)
        if platform.is_accelerator:
            wrappers.finish_with(_put_barriers_after_fetches_in_branches)
            wrappers.finish_with(_fetch_mistyped_arguments)
        if platform.detours_results and lowering.device_count(ctx) == 1:
            wrappers.finish_with(donations.pair_with_later_regions)
    if platform.fails_on_equal_donations:
        wrappers.finish_with(donations.pair_equal_results_once)


def ask_for_host_code(platform: platforms.Platform) -> None:
    """Have a module with a host region in it repaired once it is finished."""
    if platform.is_accelerator:
        wrappers.finish_with(host_code.unshare)
    if platform.miscompiles_host_code:
        # These come after `host_code.unshare`, so that they change no function which the device
        # calls too.
        wrappers.finish_with(host_code.keep_branches)
        wrappers.finish_with(host_code.split_barriers)
        wrappers.finish_with(host_code.make_extrema_exact)
        if not releases.HOST_MAGNITUDES_KEEP_NAN:
            wrappers.finish_with(host_code.make_magnitudes_exact)


def _repeat_lone_tokens(module: ir.Module) -> None:
    """Pass the token twice to each function with effects that has no other argument.

    XLA inlines a call on one token with control dependencies, which later passes abort on.
    """
    token = stablehlo.TokenType.get()
    changed = set()
    for function in module.body.operations:
        if not isinstance(function, func.FuncOp) or function.name.value == "main":
            continue
        if function.type.inputs == [token] and token in function.type.results:
            arguments = operations.attributes(function, "arg_attrs")
            twice = ir.FunctionType.get([token, token], function.type.results)
            function.attributes["function_type"] = ir.TypeAttr.get(twice)
            function.entry_block.add_argument(token, function.location)
            operations.set_arguments(function, [*(arguments or [{}]), {}])
            changed.add(function.name.value)
    if not changed:
        return
    for call in operations.calls_in(module):
        if operations.callee(call) in changed:
            _repeat_operands(call)


def _repeat_operands(call: Any) -> None:
    """Replace `call` with one that passes its operands twice."""
    new = ir.Operation.create(
        call.operation.name,
        results=[result.type for result in call.results],
        operands=[*call.operands, *call.operands],
        attributes={name: call.attributes[name] for name in call.attributes},
        loc=call.location,
        ip=ir.InsertionPoint(call),
    )
    for old, result in zip(call.results, new.results):
        old.replace_all_uses_with(result)
    call.erase()


def _fetch_mistyped_arguments(module: ir.Module) -> None:
    """Fetch each argument that is in host memory, although its type says that it is on the device.

    JAX gives that type to every PRNG key, and to an array that was built from its shards.
    """
    main: Any = ir.SymbolTable(module.operation)["main"]
    arguments = list(zip(main.entry_block.arguments, operations.attributes(main, "arg_attrs")))
    variables = wrappers.current_module().jaxpr.invars
    for var, (argument, attrs) in zip(reversed(variables), reversed(arguments)):
        if operations.is_in_host_memory(attrs) and not _jaxprs.in_host_memory(var.aval):
            _warn_if_large(var.aval)
            with ir.InsertionPoint.at_block_begin(main.entry_block):
                fetched = lowering.in_memory(argument, "device")
            argument.replace_all_uses_except(fetched, fetched.owner.operation)


def _warn_if_large(aval: Any) -> None:
    if _jaxprs.nbytes(aval) >= limits.LEAST_PART:
        warnings.warn(
            f"The program at {_source.current_line()} fetches the whole of an argument of type "
            f"{aval.str_short()}, which is in host memory but has the type of a device array. Pass "
            "it through `placement.to_host` first, which copies nothing.",
            stacklevel=_source.depth_of_user(),
        )


def _put_barriers_after_fetches_in_branches(module: ir.Module) -> None:
    """Put a barrier after each fetch from host memory that is a result of a `cond`'s branch.

    XLA follows a value from its store to its fetch. If that leads straight out of a branch, it
    fails, since it expects to be leaving a loop.
    """
    for case in operations.found_in(module.operation, stablehlo.CaseOp):
        for region in case.regions:
            end = operations.terminator(region.blocks[0])
            for index, value in enumerate(end.operands):
                if _may_be_a_fetch(value):
                    with ir.InsertionPoint(end):
                        end.operands[index] = operations.behind_barrier([value])[0]


def stop_loop_unless_zero(value: ir.Value) -> None:
    """Make the loop that was just lowered end once its carry that starts as `value` is not 0.

    A loop of one step, or one that is unrolled whole, leaves nothing to stop.
    """
    for use in list(value.uses):
        if use.owner.operation.name == "stablehlo.while":
            test = use.owner.regions[0].blocks[0]
            end = operations.terminator(test)
            with ir.InsertionPoint(end):
                clear = stablehlo.compare(
                    test.arguments[use.operand_number],
                    mlir.ir_constant(np.int32(0)),
                    stablehlo.ComparisonDirectionAttr.get("EQ"),
                )
                end.operands[0] = stablehlo.and_(end.operands[0], clear)


def _may_be_a_fetch(value: ir.Value) -> bool:
    maker = operations.maker_of(value)
    if maker is None:
        return False
    return operations.memory_of(maker) == "device" or maker.name == "func.call"
