"""JAX's higher-order equations, applied again with other functions in place of their jaxprs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from placement._compat import equations, tracing
from placement._compat.tracing import Jaxpr

# Runs a jaxpr of the equation on its arguments. It gets one more value before those.
Run = Callable[..., Sequence[Any]]

CUSTOM_JVP = "custom_jvp_call"


def is_hijax(eqn: JaxprEqn) -> bool:
    """Whether `eqn` hides what it computes until it is expanded, as `lax.custom_root` may."""
    return eqn.primitive.name.startswith("call_hi_primitive")


def is_write_to_input(effect: object) -> bool:
    """Whether an effect of a jaxpr changes a `Ref` that comes from outside it."""
    return equations.is_on_ref(effect) and type(effect).__name__ in ("WriteEffect", "AccumEffect")


def scan(eqn: JaxprEqn, run: Run, extra: Any, args: Sequence[Any]) -> Sequence[Any]:
    loop = equations.Loop(eqn)
    _, consts, carry, stacks = loop.split(args)

    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        outs = list(run(loop.body, extra, *consts, *carry, *slices))
        return outs[: len(carry)], outs[len(carry) :]

    unroll = eqn.params["unroll"]
    carry, stacked = jax.lax.scan(step, carry, stacks, loop.length, loop.reverse, unroll)
    return [*carry, *stacked]


def cond(eqn: JaxprEqn, run: Run, extra: Any, args: Sequence[Any]) -> Sequence[Any]:
    index, *operands = args
    branches = [functools.partial(run, branch, extra) for branch in eqn.params["branches"]]
    if not equations.depends_on_platform(eqn):
        return jax.lax.switch(index, branches, *operands)
    by_platform = {}
    for branch, platforms in zip(branches, eqn.params["branches_platforms"]):
        by_platform |= dict.fromkeys(platforms or ["default"], branch)
    return jax.lax.platform_dependent(*operands, **by_platform)


def remat(eqn: JaxprEqn, run: Run, extra: Any, args: Sequence[Any]) -> Sequence[Any]:
    params = eqn.params
    prevent_cse = any(jax.tree.leaves(params["prevent_cse"]))
    fun = functools.partial(run, params["jaxpr"])
    return jax.checkpoint(fun, prevent_cse=prevent_cse, policy=params["policy"])(extra, *args)


def jit(eqn: JaxprEqn, run: Run, extra: Any, args: Sequence[Any]) -> Sequence[Any]:
    """It is inlined, but keeps the shardings that it pins."""

    def pinned(values: Sequence[Any], shardings: Sequence[object]) -> list[Any]:
        results = list(values)
        for i, sharding in enumerate(shardings):
            if isinstance(sharding, jax.sharding.Sharding):
                results[i] = jax.jit(lambda x: x, out_shardings=sharding)(values[i])
        return results

    outs = run(eqn.params["jaxpr"], extra, *pinned(args, eqn.params["in_shardings"]))
    return pinned(outs, eqn.params["out_shardings"])


def shard_map(eqn: JaxprEqn, run: Run, extra: Any, args: Sequence[Any]) -> Sequence[Any]:
    view, params = equations.ShardMap(eqn), eqn.params
    mapped = jax.shard_map(
        lambda *args: tuple(run(params["jaxpr"], *args)),
        mesh=params["mesh"],
        in_specs=(jax.P(), *params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=view.axes,
        check_vma=view.tracks_variation,
    )
    return mapped(extra, *args)


def linear_solve(eqn: JaxprEqn, run: Run, extra: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Each of its four jaxprs has constants of its own, and `extra` becomes the first of those."""
    lengths, jaxprs = eqn.params["const_lengths"], eqn.params["jaxprs"]
    rest = list(args)
    operands: list[Any] = []
    new_lengths: list[int] = []
    new_jaxprs: list[Jaxpr | None] = []
    for length, jaxpr in zip(lengths, jaxprs):
        consts, rest = rest[:length], rest[length:]
        if jaxpr is not None:
            avals = [jax.typeof(extra), *(var.aval for var in jaxpr.invars)]
            jaxpr = tracing.trace(functools.partial(run, jaxpr), avals)
            consts = [extra, *consts]
        operands += consts
        new_lengths.append(len(consts))
        new_jaxprs.append(jaxpr)
    params = {"const_lengths": lengths._make(new_lengths), "jaxprs": jaxprs._make(new_jaxprs)}
    return eqn.primitive.bind(*operands, *rest, **params)


def callee(eqn: JaxprEqn) -> Jaxpr:
    """The jaxpr of one of `equations.CALLS`."""
    return eqn.params[equations.CALLS[eqn.primitive.name]]
