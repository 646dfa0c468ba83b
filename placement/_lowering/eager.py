"""Running a mark outside any jit."""

import collections
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Var

from placement import _jaxprs, _source
from placement._compat import jaxprs as compat
from placement._compat import runtime
from placement._compat.jaxprs import Atom, Jaxpr
from placement._fingerprint import fingerprint
from placement._marks import regions
from placement._marks.bodies import Call
from placement._marks.python import python_p
from placement._runtime import bodies, clients, crossing, failures, waiting
from placement._runtime.activity import Label

_CAPACITY = 512
_lock = threading.Lock()
# Keyed by what a body computes, not by its function, since each call traces the body anew.
_jitted: collections.OrderedDict[Hashable, tuple[Any, bool]] = collections.OrderedDict()


def _with_numbers_as_arguments(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Lift constants and literals, so that a new value of one compiles nothing."""
    lifted = dict(zip(jaxpr.constvars, jaxpr.consts))

    def lift(atom: Atom) -> Atom:
        if type(atom) is not Literal or not _jaxprs.nbytes(atom.aval):
            return atom
        if compat.is_wide(atom.aval) and not runtime.Settings.current().x64:
            return atom  # As an argument it would be narrowed.
        lifted[var := Var(atom.aval)] = atom.val
        return var

    eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in jaxpr.eqns]
    return compat.build([*lifted, *jaxpr.invars], jaxpr.outvars, eqns, like=jaxpr), list(
        lifted.values()
    )


def _jit(primitive: Any, jaxpr: Jaxpr, params: dict[str, Any], name: str) -> tuple[Any, bool]:
    def fun(*args: Any) -> Any:
        if runtime.is_staging():
            return primitive.bind(*args, call_jaxpr=jaxpr, **params)
        return compat.evaluate(jaxpr, *args)  # `debug_nans` is looking for the operation.

    fun.__name__ = name
    return jax.jit(fun), primitive is regions.progress_p or regions.holds_python(jaxpr)


def _run_traced(primitive: Any, *args: Any, call_jaxpr: Jaxpr, **params: Any) -> Any:
    jaxpr, numbers = _with_numbers_as_arguments(call_jaxpr)
    name = regions.name_in(params)
    key = primitive, tuple(params.items()), fingerprint(jaxpr)
    with _lock:
        entry = _jitted[key] = _jitted.pop(key, None) or _jit(primitive, jaxpr, params, name)
        if len(_jitted) > _CAPACITY:
            _jitted.popitem(last=False)
    jitted, blocks = entry
    with jax.disable_jit(False), jax.transfer_guard_host_to_device("allow"):
        if blocks:
            return waiting.run(name, lambda: jitted(*numbers, *args))
        return jitted(*numbers, *args)


def _place(result: np.ndarray, declared: Any, operands: Sequence[Any]) -> Any:
    """Put a result where the operands are, sharded like one that has its shape."""
    placed = [x for x in operands if isinstance(x, jax.Array) and x.committed]
    sharding = None
    if placed:
        alike = [x.sharding for x in placed if x.shape == result.shape]
        sharding = alike[0] if alike else placed[0].sharding
        if not alike and isinstance(sharding, jax.NamedSharding):
            sharding = jax.NamedSharding(sharding.mesh, jax.P())
        sharding = sharding.with_memory_kind("device")
    # A copy, since the body may reuse its buffer and the CPU client may adopt it.
    array = jax.device_put(np.array(result), sharding)
    return (
        jax.random.wrap_key_data(array, dtype=declared.dtype) if compat.is_key(declared) else array
    )


def _run_python(*args: Any, call: Call) -> Any:
    line = _source.current_line()
    call.require_rule(line)
    avals = [jax.typeof(arg) for arg in args]
    if not all(getattr(arg, "is_fully_addressable", True) for arg in args):
        jaxpr = compat.trace(functools.partial(python_p.bind, call=call), avals)
        program = regions.Program(call.body.name, auto=False, rehearse=None, block=True)
        return regions.program_p.bind(*args, call_jaxpr=jaxpr, program=program)
    if call.body.effect and not clients.current_depth():
        waiting.run(call.body.name, list)  # Effects that are still queued come first.
    out_avals = python_p.abstract_eval(*avals, call=call)[0]
    sizes = (sum(map(_jaxprs.nbytes, values)) for values in (avals, out_avals))
    label = Label(call.body.name, line, "", *sizes, timed=call.body.timeout is not None)
    with jax.transfer_guard("allow"):
        operands = [
            np.array(compat.stored(x), compat.physical(a).dtype) for x, a in zip(args, avals)
        ]
        try:
            results = crossing.tracked(bodies.python_step(call, "caller"), label)(*operands)
        except BaseException as error:
            failures.annotate(error, label)
            raise
        runtime.check_results(call.body.name, results)
        return [_place(result, aval, args) for result, aval in zip(results, out_avals)]


python_p.def_impl(_run_python)
for _primitive in (regions.region_p, regions.program_p, regions.progress_p):
    _primitive.def_impl(functools.partial(_run_traced, _primitive))
