"""Making equations of JAX's own primitives. `near` lends its source line and its context."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax._src import compute_on, core, dispatch
from jax._src.lax import lax

from placement._compat.jaxprs import Atom, Equation, Jaxpr


def _like(
    eqn: Equation, primitive: Any, ins: Sequence[Atom], outs: Sequence[Atom], **params: Any
) -> Equation:
    return core.JaxprEqn(
        list(ins), list(outs), primitive, params, core.no_effects, eqn.source_info, eqn.ctx
    )


def and_eqns(result: Atom, predicate: Atom, flag: Atom, near: Equation) -> list[Equation]:
    """`result = predicate & (flag == 0)`, for scalars."""
    clear = core.Var(result.aval)
    zero = core.Literal(np.zeros((), flag.aval.dtype), flag.aval)
    return [
        _like(near, lax.eq_p, [flag, zero], [clear]),
        _like(near, lax.and_p, [predicate, clear], [result]),
    ]


def copy_eqn(source: Atom, result: Atom, near: Equation) -> Equation:
    return _like(near, lax.copy_p, [source], [result])


def barrier_eqn(ins: Sequence[Atom], outs: Sequence[Atom], near: Equation) -> Equation:
    return _like(near, lax.optimization_barrier_p, ins, outs)


def transfer_eqn(source: Atom, result: Atom, near: Equation) -> Equation:
    """A `device_put` into the memory space of `result`."""
    return _like(
        near,
        dispatch.device_put_p,
        [source],
        [result],
        devices=(result.aval.memory_space,),
        srcs=(None,),
        copy_semantics=(dispatch.ArrayCopySemantics.REUSE_INPUT,),
    )


def compute_on_eqn(
    body: Jaxpr, ins: Sequence[Atom], outs: Sequence[Atom], near: Equation
) -> Equation:
    """What `compute_on("device_host")` would trace to, without tracing the body again."""
    return _like(
        near,
        compute_on.compute_on_p,
        ins,
        outs,
        jaxpr=body,
        compute_type="device_host",
        out_memory_spaces=tuple(var.aval.memory_space for var in outs),
        compiler_options_json=None,
    )
