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
    """The results of a `dense` call on one element.

    The key `(o,)` gives output `o`. The key `(o, i)` gives its derivative with respect to primal
    `i`, and `(o, i, j)` its second derivative with respect to primals `i` and `j`.
    """
    dense = dataclasses.replace(
        call,
        kind="dense",
        order=order,
        handle=False,
        is_trial=False,
        active_in=tuple(active_in),
        active_out=call.inexact_outputs,
        batch=(),
    )
    dense.require_rule(_source.current_line())
    return dict(zip(dense.levels, python_p.bind(*primals, call=dense)))


def _where_it_ran(call: Call, primals: Arrays, found: dict[Any, Any], linear: Arrays) -> Arrays:
    """Tangents or cotangents, with zeros if the element has failed or was skipped.

    Its Jacobian is zero already, but they may be infinite, as after a logarithm of its result.
    """
    if call.body.catch is not None:
        has_run = found[(len(call.out_types) - 1,)]
    elif call.is_gated:
        has_run = primals[-1]
    else:
        return list(map(jnp.asarray, linear))  # `jax.jvp` passes on Python numbers as they are.
    return [jnp.where(has_run, x, jnp.zeros_like(x)) for x in linear]


def has_hessian(call: Call, primals: Arrays, active_in: Sequence[int]) -> jax.Array:
    """The `ok` of the second derivative, for each element."""

    def one(*args: jax.Array) -> jax.Array:
        found = _levels(call, args, 2, sorted({*call.active_in, *active_in}))
        return found[(len(call.out_types) - 1,)]

    return _over_batch(one, call, range(len(primals)))(*primals)


def _replicated(x: jax.Array) -> jax.Array:
    mesh = jax.typeof(x).sharding.mesh
    if not mesh.explicit_axes:
        return x
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P()))


def _total(terms: Arrays, like: jax.Array) -> jax.Array:
    """The sum of `terms`, with the dtype and the sharding of `like`."""
    total = sum(terms[1:], terms[0])
    aval = jax.typeof(like)
    if aval.dtype.kind != "c":
        total = total.real
    total = total.astype(aval.dtype)
    if not aval.sharding.mesh.explicit_axes:
        return total
    return jax.sharding.reshard(total, aval.sharding)


def _times(a: jax.Array, b: jax.Array, axes: int) -> jax.Array:
    dtype = jnp.promote_types(a.dtype, b.dtype)
    a = _replicated(a).astype(dtype)
    b = _replicated(b).astype(dtype)
    return jnp.tensordot(a, b, axes, precision=jax.lax.Precision.HIGHEST)


def jvp(
    call: Call, primals: Arrays, active_in: Sequence[int], tangents: Arrays
) -> tuple[Arrays, list[jax.Array | None]]:
    """The results of a `value` or a `dense` call, and their tangents."""

    def one(*args: jax.Array) -> tuple[Arrays, list[jax.Array | None]]:
        count = len(call.in_types)
        found = _levels(call, args[:count], call.order + 1, sorted({*call.active_in, *active_in}))
        given = list(zip(active_in, _where_it_ran(call, args[:count], found, args[count:])))
        out_tangents: list[jax.Array | None] = []
        for key in call.levels:
            if key[0] in call.inexact_outputs:
                terms = [_times(found[*key, i], x, x.ndim) for i, x in given]
                out_tangents.append(_total(terms, found[key]))
            else:
                out_tangents.append(None)
        return [found[key] for key in call.levels], out_tangents

    return _over_batch(one, call, [*range(len(primals)), *active_in])(*primals, *tangents)


def in_jax(call: Call, *operands: jax.Array) -> Arrays:
    """What a `joint`, `tangent` or `cotangent` call computes, in a form with a derivative."""

    def one(*args: jax.Array) -> Arrays:
        count = len(call.in_types)
        primals, linear = args[:count], args[count:]
        found = _levels(call, primals, 1, call.active_in)
        linear = _where_it_ran(call, primals, found, linear)
        if call.kind == "cotangent":
            return _cotangents(call, found, primals, linear)
        outputs = [found[(o,)] for o in range(len(call.out_types))]
        tangents = _tangents(call, found, outputs, linear)
        if call.kind == "joint":
            return [*outputs, *tangents]
        return tangents

    primal_places, _handle, linear_places = call.split(range(len(operands)))
    places = [*primal_places, *linear_places]
    results = _over_batch(one, call, places)(*(operands[i] for i in places))
    return [_summed(call, index, result) for index, result in enumerate(results)]


def _cotangents(call: Call, found: dict[Any, Any], primals: Arrays, cotangents: Arrays) -> Arrays:
    """The cotangents of the active primals, given the blocks of the Jacobian in `found`."""
    given = list(zip(call.active_out, cotangents))
    terms = {}
    for i in call.active_in:
        terms[i] = [_times(x, found[o, i], x.ndim) for o, x in given]
    return [_total(terms[i], primals[i]) for i in call.active_in]


def _tangents(call: Call, found: dict[Any, Any], outputs: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of the active outputs, given the blocks of the Jacobian in `found`."""
    given = list(zip(call.active_in, tangents))
    terms = {}
    for o in call.active_out:
        terms[o] = [_times(found[o, i], x, x.ndim) for i, x in given]
    return [_total(terms[o], outputs[o]) for o in call.active_out]


def _summed(call: Call, index: int, result: jax.Array) -> jax.Array:
    """`result`, summed over the axes of the batch that result `index` of `call` does not have."""
    axes = tuple(i for i, axis in enumerate(call.batch) if call.is_summed(index, axis))
    if not axes:
        return result
    return result.sum(axes)
