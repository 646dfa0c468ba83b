"""Running marks outside any jit. Traced code is compiled and cached, and Python is just called."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Literal, Primitive, Var

from placement import _jaxprs, _source
from placement._compat import context, tracing
from placement._compat.tracing import Atom, Jaxpr
from placement._host import clients, crossing, invoke, pending, programs, pullbacks
from placement._host.bodies import Call
from placement._keys import Keyed
from placement._lower import flag
from placement._primitives import dense
from placement._primitives.contents import contents
from placement._primitives.definitions import (
    Program,
    inline_p,
    name_in,
    program_p,
    progress_p,
    python_p,
    region_p,
)


def _with_numbers_as_arguments(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Turn constants and literals into arguments, so that a new value needs no new compilation."""
    lifted = tracing.constants(jaxpr)

    def lift(atom: Atom) -> Atom:
        if not isinstance(atom, Literal) or not _jaxprs.nbytes(atom.aval):
            return atom
        if tracing.is_wide(atom.aval) and not jax.enable_x64.value:
            return atom  # As an argument it would be narrowed.
        var = Var(atom.aval)
        lifted[var] = atom.val
        return var

    eqns = [eqn.replace(invars=list(map(lift, eqn.invars))) for eqn in jaxpr.eqns]
    opened = tracing.build([*lifted, *jaxpr.invars], jaxpr.outvars, eqns, like=jaxpr)
    return opened, list(lifted.values())


# Keyed by what a body computes, not by its function, since each call traces the body anew.
@functools.lru_cache(maxsize=512)
def _jit(
    keyed: Keyed[tuple[Primitive, Jaxpr, dict[str, Any]]], keeps_unused: bool
) -> Callable[..., Sequence[jax.Array]]:
    """A function that runs one mark, and waits for it if it holds Python bodies."""
    primitive, jaxpr, params = keyed.value
    blocks = primitive is progress_p or contents(jaxpr).python
    program = Program(name_in(params), auto=False, rehearse=None, block=True)
    mark = functools.partial(primitive.bind, call_jaxpr=jaxpr, **params)

    def fun(*args: jax.Array) -> tuple[Sequence[jax.Array], jax.Array | None]:
        if not context.is_staging():
            # `debug_nans` is running this again, step by step, to find what made a NaN.
            return tracing.evaluate(jaxpr, *args), None
        if not blocks:
            return mark(*args), None
        results = _in_program(mark, args, program)
        if programs.must_return_flag():
            return results, flag.read()
        return results, None

    fun.__name__ = program.name
    jitted = jax.jit(fun, keep_unused=keeps_unused)
    if blocks:
        return lambda *args: program.runtime.call("flag", jitted, args, {})
    return lambda *args: jitted(*args)[0]


context.cleared_with_jax(_jit)


def _in_program(
    fun: Callable[..., Sequence[jax.Array]], args: Sequence[jax.Array], program: Program
) -> Sequence[jax.Array]:
    jaxpr = tracing.trace(fun, [jax.typeof(arg) for arg in args])
    return program_p.bind(*args, call_jaxpr=jaxpr, program=program)


def _stores_on_a_mesh(jaxpr: Jaxpr, args: Sequence[Any]) -> bool:
    """Whether it has a result in host memory, and all its arguments are on one mesh.

    Such a result is committed. It must be on that mesh even if it is made from the shapes of
    the arguments alone, as an optimizer's first state is. So JAX must keep the unused arguments.
    """
    if not args or not any(_jaxprs.in_host_memory(atom.aval) for atom in jaxpr.outvars):
        return False
    shardings = [getattr(arg, "sharding", None) for arg in args]
    meshes = {x.mesh if isinstance(x, jax.NamedSharding) else None for x in shardings}
    mesh = meshes.pop()
    if meshes or mesh is None or mesh.size == 1:
        return False
    return not any(arg.is_deleted() for arg in args)


def _run_traced(
    primitive: Primitive, *args: jax.Array, call_jaxpr: Jaxpr, **params: Any
) -> Sequence[jax.Array]:
    jaxpr, numbers = _with_numbers_as_arguments(call_jaxpr)
    key = primitive, tuple(params.items()), _jaxprs.fingerprint(jaxpr)
    run = _jit(Keyed(key, (primitive, jaxpr, params)), _stores_on_a_mesh(jaxpr, args))
    with jax.disable_jit(False), jax.transfer_guard_host_to_device("allow"):
        return run(*numbers, *args)


class Prepared:
    """What an eager call of a Python body needs besides its operands, to be used again."""

    def __init__(self, call: Call, line: str, avals: Sequence[ShapedArray]) -> None:
        self.results: Sequence[ShapedArray] = python_p.abstract_eval(*avals, call=call)[0]
        self.dtypes = [tracing.physical(aval).dtype for aval in avals]
        self.stored = list(map(tracing.physical, self.results))
        bytes_in = sum(map(_jaxprs.nbytes, avals))
        bytes_out = sum(map(_jaxprs.nbytes, self.results))
        trip = crossing.Crossing(call.body.name, line, (bytes_in, bytes_out))
        self.step = trip.eager(invoke.step_for(call, trip))


def run_python(call: Call, args: Sequence[Any], known: dict[str, Prepared]) -> Sequence[jax.Array]:
    """Run `call` now. `known` holds what earlier runs prepared, by the line that called them."""
    line = _source.current_line()
    if call.kind != "value":
        call.require_rule(line)
        if call.multiplies_by_jacobian:
            return dense.in_jax(call, *args)
    if not all(getattr(arg, "is_fully_addressable", True) for arg in args):
        program = Program(call.body.name, auto=False, rehearse=None, block=True)
        return _in_program(functools.partial(python_p.bind, call=call), args, program)
    if line not in known:
        known[line] = Prepared(call, line, [jax.typeof(arg) for arg in args])
    prepared = known[line]
    if call.body.effect and not clients.current_depth():
        pending.wait_for_ordered_effects()
    with context.allowing_transfers():
        operands = [np.array(tracing.stored(x), dtype) for x, dtype in zip(args, prepared.dtypes)]
        results = prepared.step(*operands)
        if jax.debug_nans.value or jax.debug_infs.value:
            _check_values(results, call.body.name)
        placed = [x for x in args if getattr(x, "committed", False)]
        outs = [_place(*each, placed) for each in zip(results, prepared.results, prepared.stored)]
    if call.kind == "value" and call.handle:
        pullbacks.free_with(outs[-1], call.body, results[-1])
    return outs


def _check_values(results: Sequence[np.ndarray], name: str) -> None:
    """JAX does not apply `debug_nans` or `debug_infs` to what it has not computed."""
    if jax.debug_nans.value and any(np.isnan(x).any() for x in results):
        raise FloatingPointError(f"invalid value (nan) encountered in {name}")
    if jax.debug_infs.value and any(np.isinf(x).any() for x in results):
        raise FloatingPointError(f"invalid value (inf) encountered in {name}")


def _place(
    result: np.ndarray, declared: ShapedArray, stored: ShapedArray, placed: Sequence[jax.Array]
) -> jax.Array:
    """Put a result where the committed operands are, sharded like one that has its shape."""
    sharding = None
    if placed:
        alike = [x.sharding for x in placed if x.shape == result.shape]
        if alike:
            sharding = alike[0]
        else:
            sharding = placed[0].sharding
            if isinstance(sharding, jax.NamedSharding):
                sharding = jax.NamedSharding(sharding.mesh, jax.P())
        sharding = sharding.with_memory_kind("device")
    # A copy, since the body may reuse its buffer and the CPU client may adopt it.
    array = context.put(np.array(result), stored, sharding)
    if tracing.is_key(declared):
        return jax.random.wrap_key_data(array, dtype=declared.dtype)
    return array


python_p.def_impl(lambda *args, call: run_python(call, args, {}))
inline_p.def_impl(lambda *args, call_jaxpr: tracing.evaluate(call_jaxpr, *args))
for _primitive in (region_p, program_p, progress_p):
    _primitive.def_impl(functools.partial(_run_traced, _primitive))
