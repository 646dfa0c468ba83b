"""A callback segment's jaxpr as a function from the buffers that arrive to those that leave."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from placement import _jaxprs
from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Atom, Jaxpr
from placement._fingerprint import fingerprint
from placement._marks.python import python_p
from placement._partition.wire import Wire
from placement._runtime import bodies, executables, stages
from placement._runtime.rules import Step

_LARGE_BUFFER = 1 << 20


def host_function(body: Jaxpr, inward: Wire, outward: Wire, off_thread: bool, on_cpu: bool) -> Step:
    consts = {var: compat.stored(value) for var, value in zip(body.constvars, body.consts)}
    if not any(eqn.primitive is python_p for eqn in body.eqns):
        reused = _reusable(inward, outward)
        return _executable(body.eqns, body.invars, body.outvars, consts, inward, outward, reused)
    step = _with_python(body, consts, off_thread)
    if not (inward.is_plain and outward.is_plain):
        step = _through_wires(step, inward, outward)
    return stages.taking_ownership(step, in_place=on_cpu)


def _reusable(inward: Wire, outward: Wire) -> list[int]:
    """Large operands with a result of their type. Fresh pages cost more than cheap work on them."""
    results, reused = outward.avals, []
    for index, aval in enumerate(inward.avals):
        if _jaxprs.nbytes(aval) >= _LARGE_BUFFER and aval in results:
            results.remove(aval)
            reused.append(index)
    return reused


def _through_wires(step: Step, inward: Wire, outward: Wire) -> Step:
    return lambda *buffers: tuple(outward.pack(np, step(*inward.unpack(np, buffers))))


def _executable(
    eqns: Sequence[Any],
    invars: Sequence[Atom],
    outvars: Sequence[Atom],
    consts: dict[Atom, Any],
    inward: Wire,
    outward: Wire,
    reused: Sequence[int] = (),
) -> Step:
    # Constants are arguments, so segments that differ only in them share an executable.
    held = [var for var in _jaxprs.free_variables(eqns, outvars) if var in consts]
    jaxpr = compat.build([*held, *invars], outvars, eqns)

    def segment(*buffers: Any) -> list[Any]:
        values = [*buffers[: len(held)], *inward.unpack(jnp, buffers[len(held) :])]
        typed = [
            jax.random.wrap_key_data(x, dtype=var.aval.dtype) if compat.is_key(var.aval) else x
            for x, var in zip(values, jaxpr.invars)
        ]
        outs = [
            jax.random.key_data(x) if compat.is_key(var.aval) else _as_array(x, var)
            for x, var in zip(compat.evaluate(jaxpr, *typed), outvars)
        ]
        return outward.pack(jnp, outs)

    atoms = (atom for eqn in _jaxprs.walk(eqns) for atom in (*eqn.invars, *eqn.outvars))
    wide = any(compat.is_wide(atom.aval) for atom in atoms)
    key = fingerprint(jaxpr), inward, outward
    return executables.traced_step(
        segment, key, [consts[var] for var in held], inward.avals, wide, reused
    )


def _as_array(value: Any, var: Atom) -> Any:
    return value if var.aval.dtype == jax.dtypes.float0 else jnp.asarray(value, var.aval.dtype)


def _with_python(body: Jaxpr, consts: dict[Atom, Any], off_thread: bool) -> Step:
    slots = {var: i for i, var in enumerate(body.invars)}
    fixed: dict[int, Any] = {}
    count = itertools.count(len(slots))

    def slot(atom: Atom) -> int:
        if type(atom) is not Literal and atom in slots:
            return slots[atom]
        number = next(count)
        value = compat.stored(atom.val) if type(atom) is Literal else consts[atom]
        fixed[number] = np.array(value, compat.physical(atom.aval).dtype)
        return number

    def stage(
        step: Step, ins: Sequence[Atom], outs: Sequence[Atom], is_python: bool
    ) -> stages.Stage:
        reads = [slot(atom) for atom in ins]
        slots.update((var, next(count)) for var in outs)
        return stages.Stage(step, reads, [slots[var] for var in outs], is_python)

    runs = [list(run) for _, run in itertools.groupby(body.eqns, lambda e: e.primitive is python_p)]
    shared = {var for run in runs for var in _jaxprs.free_variables(run)}
    shared.update(_jaxprs.variables(body.outvars))
    program = []
    for run in runs:
        if run[0].primitive is python_p:
            for eqn in run:
                step = bodies.python_step(eqn.params["call"], "other" if off_thread else "any")
                program.append(stage(step, eqn.invars, eqn.outvars, True))
            continue
        ins = [var for var in _jaxprs.free_variables(run) if var not in consts]
        outs = [var for eqn in run for var in eqn.outvars if var in shared]
        inward, outward = (Wire.plain([var.aval for var in values]) for values in (ins, outs))
        program.append(
            stage(_executable(run, ins, outs, consts, inward, outward), ins, outs, False)
        )
    results = [slot(atom) for atom in body.outvars]
    return stages.in_sequence(program, len(body.invars), fixed, results)
