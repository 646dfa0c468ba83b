"""`catch=` under differentiation.

The `ok` of a value must tell whether its derivative fails too, but a `tangent` call comes later,
and may be transposed or batched by itself. So the value comes from a *trial*, which runs the rule
already. The `tangent` call then has that `ok` as its gate, and raises any failure of its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from placement._host.bodies import Call
from placement._primitives.definitions import python_call


def gated_by(call: Call, operands: Sequence[Any], ok: Any) -> tuple[Call, list[Any]]:
    """`call` and its operands with the gate `ok`, which is false wherever their own gate is."""
    plain = call.without_gate()
    before, after = operands[: len(plain.in_types)], operands[len(call.in_types) :]
    return plain.with_gate(), [*before, ok, *after]


def with_real_tangents(trial: JaxprEqn, tangent: JaxprEqn) -> JaxprEqn | None:
    """One `joint` call in place of a trial of `jvp` and the `tangent` call that is gated by it.

    It is `None` if the two equations are not such a pair.
    """
    first, second = python_call(trial), python_call(tangent)
    if not (first and second and first.is_trial and first.kind == "joint" and second.is_late):
        return None
    primals, _, _ = first.split(trial.invars)
    (*arguments, gate), handle, tangents = second.split(tangent.invars)
    outputs = trial.outvars[: len(first.out_types)]
    is_pair = gate is outputs[-1] and arguments == primals[: len(arguments)]
    is_alike = first.batch_shape == second.batch_shape and first.active_out == second.active_out
    if (
        not (is_pair and is_alike)
        or handle
        or any(atom is out for atom in tangents for out in outputs)
    ):
        return None
    batch = []
    for own, other in zip(first.batch, second.batch):
        mapped = own.mapped[: len(primals)] + other.mapped[len(second.in_types) :]
        batch.append(dataclasses.replace(own, mapped=mapped))
    call = dataclasses.replace(
        first, batch=tuple(batch), active_in=second.active_in, is_trial=False
    )
    invars, outvars = [*primals, *tangents], [*outputs, *tangent.outvars]
    return tangent.replace(invars=invars, outvars=outvars, params={"call": call})
