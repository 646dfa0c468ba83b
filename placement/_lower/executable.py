"""A callback segment's jaxpr as a function from the buffers that arrive to those that leave.

Its traced code is compiled for a private CPU client. Its Python bodies run between those parts.
"""

import collections
import contextvars
import functools
import itertools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from placement import _jaxprs
from placement._compat import context, isolation, tracing
from placement._compat.tracing import Atom, Jaxpr, array_type
from placement._host import clients, invoke, jobs, workers
from placement._host.bodies import Step
from placement._host.crossing import Crossing
from placement._passes.packing import Packing
from placement._primitives.definitions import python_p

Constants = dict[Var, np.ndarray]

_LARGE_BUFFER = 1 << 20
# An executable lives as long as a program that calls it.
_compiled = weakref.WeakValueDictionary[Hashable, jax.stages.Compiled]()


def step_for(
    body: Jaxpr, inward: Packing, outward: Packing, crossing: Crossing, on_cpu: bool
) -> Step:
    consts = {var: tracing.stored(value) for var, value in tracing.constants(body).items()}
    crossing.has_traced_work = any(eqn.primitive is not python_p for eqn in body.eqns)
    if not any(eqn.primitive is python_p for eqn in body.eqns):
        reused = _reusable(inward, outward)
        return _traced(body.eqns, body.invars, body.outvars, consts, inward, outward, reused)
    step = _with_python(body, consts, crossing)
    if not (inward.is_plain and outward.is_plain):
        step = _through_packings(step, inward, outward)
    return _taking_ownership(step, in_place=on_cpu)


def _reusable(inward: Packing, outward: Packing) -> list[int]:
    """The large operands whose memory can hold a result of the same type.

    Reusing it pays, because touching fresh pages takes longer than cheap work on an array does.
    """
    results = outward.avals
    reused = []
    for index, aval in enumerate(inward.avals):
        if _jaxprs.nbytes(aval) >= _LARGE_BUFFER and aval in results:
            results.remove(aval)
            reused.append(index)
    return reused


def _through_packings(step: Step, inward: Packing, outward: Packing) -> Step:
    return lambda *buffers: tuple(outward.pack(np, step(*inward.unpack(np, buffers))))


def _traced(
    eqns: Sequence[JaxprEqn],
    invars: Sequence[Var],
    outvars: Sequence[Atom],
    consts: Constants,
    inward: Packing,
    outward: Packing,
    reused: Sequence[int] = (),
) -> Step:
    """Compile `eqns` now. The memory of the operands in `reused` may then hold a result."""
    # Constants are arguments, so segments that differ only in them share an executable.
    held = [var for var in _jaxprs.free_variables(eqns, outvars) if var in consts]
    jaxpr = tracing.build([*held, *invars], outvars, eqns)

    def segment(*buffers: jax.Array) -> list[jax.Array]:
        values = [*buffers[: len(held)], *inward.unpack(jnp, buffers[len(held) :])]
        outs = tracing.evaluate(jaxpr, *map(_typed, values, jaxpr.invars))
        return outward.pack(jnp, list(map(_untyped, outs, outvars)))

    settings = clients.settings()
    donated = tuple(len(held) + index for index in reused)
    key = _jaxprs.fingerprint(jaxpr), inward, outward, donated, settings
    wide = _jaxprs.needs_x64(eqns)
    sharding = jax.sharding.make_single_device_sharding(clients.device_at(0))

    def prepare() -> Step:
        arrays = [np.array(consts[var]) for var in held]
        with (
            context.overridden(settings.by_state()),
            jax.transfer_guard("allow"),
            jax.enable_x64(wide),
            jax.disable_jit(False),
            context.standard_promotion(),
        ):
            compiled = _compiled.get(key)
            if compiled is None:
                types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*arrays, *inward.avals)]
                jitted = jax.jit(
                    segment, in_shardings=sharding, out_shardings=sharding, donate_argnums=donated
                )
                compiled = _compiled[key] = jitted.lower(*types).compile()
            placed = [_placed(x, sharding) for x in arrays]
        return isolation.on_numpy(compiled, placed, wide)

    # Compiling must not see the mesh, the named axes or the trace that this thread lowers under, so
    # it runs on another thread. Nor must it see the module that is being lowered, so it runs in an
    # empty context.
    return jobs.run(functools.partial(contextvars.Context().run, prepare), "", timeout=None)


def _typed(x: jax.Array, atom: Atom) -> jax.Array:
    aval = array_type(atom)
    if tracing.is_key(aval):
        return jax.random.wrap_key_data(x, dtype=aval.dtype)
    return x


def _untyped(x: Any, atom: Atom) -> jax.Array:
    aval = array_type(atom)
    if tracing.is_key(aval):
        return jax.random.key_data(x)
    if aval.dtype == jax.dtypes.float0:
        return x
    return jnp.asarray(x, aval.dtype)


def _placed(constant: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array | np.ndarray:
    """`constant` on the private client, unless its type is narrower than a byte.

    JAX 0.10 gives such a type a layout that executables refuse, unless the call itself copies it.
    """
    if constant.dtype.kind == "V" and jax.dtypes.itemsize_bits(constant.dtype) < 8:
        return constant
    return jax.device_put(constant, sharding)


@dataclass(frozen=True)
class _Stage:
    """An executable or a Python body, and the numbered slots that it reads and writes."""

    step: Step
    reads: Sequence[int]
    writes: Sequence[int]
    is_python: bool


def _with_python(body: Jaxpr, consts: Constants, crossing: Crossing) -> Step:
    slots = {var: i for i, var in enumerate(body.invars)}
    fixed: dict[int, np.ndarray] = {}
    count = itertools.count(len(slots))

    def slot(atom: Atom) -> int:
        if not isinstance(atom, Literal) and atom in slots:
            return slots[atom]
        number = next(count)
        if isinstance(atom, Literal):
            value = tracing.stored(atom.val)
        else:
            value = consts[atom]
        fixed[number] = np.array(value, tracing.physical(atom.aval).dtype)
        return number

    def stage(step: Step, ins: Sequence[Atom], outs: Sequence[Var], is_python: bool) -> _Stage:
        reads = [slot(atom) for atom in ins]
        slots.update((var, next(count)) for var in outs)
        return _Stage(step, reads, [slots[var] for var in outs], is_python)

    runs = [list(run) for _, run in itertools.groupby(body.eqns, lambda e: e.primitive is python_p)]
    shared = {var for run in runs for var in _jaxprs.free_variables(run)}
    shared.update(_jaxprs.variables(body.outvars))
    program = []
    for run in runs:
        if run[0].primitive is python_p:
            for group in _concurrent(run):
                ins = [atom for eqn in group for atom in eqn.invars]
                outs = [var for eqn in group for var in eqn.outvars]
                program.append(stage(_all_at_once(group, crossing), ins, outs, True))
            continue
        ins = [var for var in _jaxprs.free_variables(run) if var not in consts]
        outs = [var for eqn in run for var in eqn.outvars if var in shared]
        step = _traced(run, ins, outs, consts, Packing.plain(ins), Packing.plain(outs))
        program.append(stage(step, ins, outs, False))
    results = [slot(atom) for atom in body.outvars]
    return _in_sequence(program, len(body.invars), fixed, results)


def _concurrent(eqns: Sequence[JaxprEqn]) -> Iterator[list[JaxprEqn]]:
    """Python calls in an order in which they can run, in groups that may run at once."""
    for is_effect, run in itertools.groupby(eqns, lambda eqn: bool(eqn.effects)):
        calls = list(run)
        if is_effect or not any(_has_workers(eqn, calls) for eqn in calls):
            yield from ([eqn] for eqn in calls)
            continue
        depth: dict[Var, int] = {}
        groups: dict[tuple[int, object], list[JaxprEqn]] = {}
        for eqn in calls:
            level = max((depth.get(var, 0) for var in _jaxprs.variables(eqn.invars)), default=0)
            depth.update(dict.fromkeys(eqn.outvars, level + 1))
            # The calls of a body with workers share a group. Any other call has one of its own.
            owner: object = eqn
            if _has_workers(eqn, calls):
                owner = eqn.params["call"].body
            groups.setdefault((level, owner), []).append(eqn)
        yield from (groups[key] for key in sorted(groups, key=lambda key: key[0]))


def _has_workers(eqn: JaxprEqn, among: Sequence[JaxprEqn]) -> bool:
    return workers.are_several(eqn.params["call"].body, len(among))


def _all_at_once(eqns: Sequence[JaxprEqn], crossing: Crossing) -> Step:
    """One step for independent calls of one body, which share its workers."""
    calls = [eqn.params["call"] for eqn in eqns]
    steps = [invoke.step_for(call, crossing) for call in calls]
    if len(steps) == 1:
        return steps[0]
    ends = list(itertools.accumulate((len(eqn.invars) for eqn in eqns), initial=0))

    def step(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
        found: dict[int, list[np.ndarray]] = {}

        def run(some: Iterator[tuple[int, Step]]) -> None:
            for i, one in some:
                found[i] = [out.copy() for out in one(*operands[ends[i] : ends[i + 1]])]

        workers.spread(calls[0].body, run, steps, len(steps))
        return tuple(out for i in range(len(steps)) for out in found[i])

    return step


def _in_sequence(
    stages: Sequence[_Stage], operands: int, fixed: dict[int, np.ndarray], results: Sequence[int]
) -> Step:
    """Run `stages`. The first `operands` slots are writable arrays that the crossing owns.

    A Python body may change and keep what it is given, so it gets a copy of anything that is
    shared. It may also reuse the buffers that it returns, so those are copied if another follows.
    """
    first = stages[0]
    direct = list(first.reads) == list(range(operands)) and list(first.writes) == list(results)
    if len(stages) == 1 and direct:
        return first.step
    python = [stage for stage in stages if stage.is_python]
    uses = collections.Counter(results)
    for stage in stages:
        uses.update(stage.reads)
    own = set(range(operands))
    for stage in python:
        own.update(stage.writes)
    program = []
    for stage in stages:
        reads = [(i, stage.is_python and (i not in own or uses[i] > 1)) for i in stage.reads]
        copies_results = stage.is_python and stage is not python[-1]
        program.append((stage.step, reads, stage.writes, copies_results))
    size = operands + len(fixed) + sum(len(stage.writes) for stage in stages)
    rest = [fixed.get(slot) for slot in range(operands, size)]

    def run(*values: np.ndarray) -> tuple[np.ndarray, ...]:
        slots: list[Any] = [*values, *rest]
        for step, reads, writes, copies_results in program:
            outs = step(*[slots[i].copy() if shared else slots[i] for i, shared in reads])
            for i, out in zip(writes, outs):
                if copies_results:
                    slots[i] = out.copy()
                else:
                    slots[i] = out
        return tuple([slots[i] for i in results])

    return run


def _taking_ownership(step: Step, in_place: bool) -> Step:
    """Make a callback's read-only operands writable. On a CPU they already are copies."""
    if not in_place:
        return lambda *operands: step(*[operand.copy() for operand in operands])

    def run(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
        for operand in operands:
            # This sets `write`. Passing it by keyword would be slower.
            operand.setflags(True)  # pyright: ignore[reportCallIssue]
        return step(*operands)

    return run
