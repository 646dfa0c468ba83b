"""Derivatives of a Python body as JAX code around its dense Jacobian and Hessian.

A `dense` call of order *k* returns every derivative up to the *k*-th. Its tangents are those of the
call of order *k* + 1, times the tangents of the primals. JAX can transpose and batch that product,
so any mix of modes takes one crossing.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from placement import _source
from placement._host.bodies import Call
from placement._primitives.definitions import python_p

Arrays = Sequence[jax.Array]


def _over_batch(fun: Callable[..., Any], call: Call, sources: Sequence[int]) -> Callable[..., Any]:
    """`fun` of one element, for arguments that are batched like the operands at `sources`."""
    for axis in reversed(call.batch):
        axes = tuple(0 if axis.mapped[i] else None for i in sources)
        fun = jax.vmap(fun, axes, axis_size=axis.size)
    return fun


def _levels(call: Call, primals: Arrays, order: int, active_in: Sequence[int]) -> dict[Any, Any]:
    """The results of a `dense` call on one element, by their output and the primals they are by."""
    dense = dataclasses.replace(
        call,
        kind="dense",
        order=order,
        handle=False,
        active_in=tuple(active_in),
        active_out=call.inexact_outputs,
        batch=(),
    )
    dense.require_rule(_source.current_line())
    return dict(zip(dense.levels, python_p.bind(*primals, call=dense)))


def _replicated(x: jax.Array) -> jax.Array:
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P())) if mesh.explicit_axes else x


def _total(terms: Arrays, like: jax.Array) -> jax.Array:
    total, aval = sum(terms[1:], terms[0]), jax.typeof(like)
    total = (total if aval.dtype.kind == "c" else total.real).astype(aval.dtype)
    return jax.sharding.reshard(total, aval.sharding) if aval.sharding.mesh.explicit_axes else total


def _times(a: jax.Array, b: jax.Array, axes: int) -> jax.Array:
    dtype = jnp.promote_types(a.dtype, b.dtype)
    a, b = (_replicated(x).astype(dtype) for x in (a, b))
    return jnp.tensordot(a, b, axes, precision=jax.lax.Precision.HIGHEST)


def jvp(
    call: Call, primals: Arrays, active_in: Sequence[int], tangents: Arrays
) -> tuple[Arrays, list[jax.Array | None]]:
    """The results of a `value` or a `dense` call, and their tangents."""

    def one(*args: jax.Array) -> tuple[Arrays, list[jax.Array | None]]:
        primals, given = (
            args[: len(call.in_types)],
            list(zip(active_in, args[len(call.in_types) :])),
        )
        found = _levels(call, primals, call.order + 1, sorted({*call.active_in, *active_in}))
        return [found[key] for key in call.levels], [
            _total([_times(found[*key, i], x, x.ndim) for i, x in given], found[key])
            if key[0] in call.inexact_outputs
            else None
            for key in call.levels
        ]

    return _over_batch(one, call, [*range(len(primals)), *active_in])(*primals, *tangents)


def in_jax(call: Call, *operands: jax.Array) -> Arrays:
    """What a `joint`, `tangent` or `cotangent` call computes, in a form with a derivative."""

    def one(*args: jax.Array) -> Arrays:
        primals, linear = args[: len(call.in_types)], args[len(call.in_types) :]
        found = _levels(call, primals, 1, call.active_in)
        if call.kind == "cotangent":
            given = list(zip(call.active_out, linear))
            terms = {i: [_times(x, found[o, i], x.ndim) for o, x in given] for i in call.active_in}
            return [_total(terms[i], primals[i]) for i in call.active_in]
        given = list(zip(call.active_in, linear))
        outputs = [found[(o,)] for o in range(len(call.out_types))]
        terms = {o: [_times(found[o, i], x, x.ndim) for i, x in given] for o in call.active_out}
        tangents = [_total(terms[o], outputs[o]) for o in call.active_out]
        return [*outputs, *tangents] if call.kind == "joint" else tangents

    first, _handle, rest = call.split(range(len(operands)))
    results = _over_batch(one, call, [*first, *rest])(*(operands[i] for i in (*first, *rest)))
    summed = ([call.is_summed(n, axis) for axis in call.batch] for n in range(len(results)))
    axes = (tuple(i for i, is_summed in enumerate(flags) if is_summed) for flags in summed)
    return [x.sum(some) if some else x for x, some in zip(results, axes)]
