"""Running a jaxpr with a gate on each Python body in it, at any depth.

The gate is an operand of each call, so `vmap` batches it like any other, and the host skips the
elements at which it is false. Everything else is computed for all elements, as under a batched
`cond`. A rule of `custom_jvp` or `custom_vjp` is gated when JAX asks for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn, Literal, Var
from jax.interpreters import ad

from placement import _jaxprs, _pytrees, _source
from placement._compat import constructs, equations, tracing
from placement._compat.tracing import Atom, Jaxpr
from placement._errors import PlacementError
from placement._primitives import definitions, wide
from placement._primitives.contents import contents
from placement._primitives.definitions import MARKS, inline_p, python_p

Values = Sequence[Any]

_REBUILT = {
    equations.SCAN: constructs.scan,
    equations.COND: constructs.cond,
    equations.REMAT: constructs.remat,
    equations.JIT: constructs.jit,
    equations.SHARD_MAP: constructs.shard_map,
}
_WITH_RULES = constructs.CUSTOM_JVP, equations.CUSTOM_VJP, equations.LINEAR_SOLVE


def traced(fun: Callable[..., Any], args: Values) -> tuple[Jaxpr, _pytrees.Skeleton]:
    """The jaxpr of `fun` on arrays, and the structure of its result. Numbers count as arrays."""
    return _pytrees.trace(fun, args, _is_numeric)


def _is_numeric(leaf: object) -> bool:
    return _pytrees.is_array(leaf) or isinstance(leaf, (bool, int, float, complex))


def run(jaxpr: Jaxpr, gate: Any, *args: Any, shields: bool = True) -> list[Any]:
    """Evaluate `jaxpr`, whose Python bodies run only where `gate` is true.

    With `shields`, no derivative reaches its inputs where `gate` is false. Zero times the
    derivative of what is computed there could be NaN. A Python body needs no shield, and so gets an
    input that a batch shares as it is.
    """
    values: dict[Var, Any] = tracing.constants(jaxpr) | dict(zip(jaxpr.invars, args))
    exposed = set(values) if shields else set()

    def read(atom: Atom) -> Any:
        if isinstance(atom, Literal):
            return atom.val
        return values[atom]

    @functools.cache
    def shielded(var: Var) -> Any:
        return _shield_if_needed(gate, values[var])

    def read_shielded(atom: Atom) -> Any:
        if isinstance(atom, Literal) or atom not in exposed:
            return read(atom)
        return shielded(atom)

    inside = functools.partial(run, shields=shields)
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == equations.PVARY and shields:
            outs = _bind(eqn, *map(read, eqn.invars))
            exposed.update(eqn.outvars)  # Only now can it differ between shards, as the gate may.
        elif eqn.primitive is python_p:
            outs = _body(eqn, gate, list(map(read, eqn.invars)))
        elif not _is_affected(eqn):
            outs = _bind(eqn, *map(read_shielded, eqn.invars))
        elif eqn.primitive.name in _WITH_RULES or constructs.is_hijax(eqn):
            outs = _with_rules(eqn, gate, list(map(read_shielded, eqn.invars)))
        else:
            outs = _around(eqn, inside, gate, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, outs))
    return list(map(read_shielded, jaxpr.outvars))


_run_bare = functools.partial(run, shields=False)


def _bind(eqn: JaxprEqn, *args: Any) -> Values:
    if not any(map(equations.is_on_ref, eqn.effects)):
        return tracing.evaluate(_jaxprs.only(eqn), *args)
    # Such an effect names a variable, so the equation has to keep its own.
    given = {atom: arg for atom, arg in zip(eqn.invars, args) if not isinstance(atom, Literal)}
    return tracing.evaluate(tracing.build(list(given), eqn.outvars, [eqn]), *given.values())


def _is_affected(eqn: JaxprEqn) -> bool:
    """Whether `eqn` or a rule in it may run a Python body, or loop for ever on the zeros of one."""
    for inner in _jaxprs.walk([eqn]):
        if inner.primitive is python_p or inner.primitive.name in (equations.WHILE, *_WITH_RULES):
            return True
        if constructs.is_hijax(inner):
            return True
    return False


def _varies_like(gate: Any, value: Any) -> bool:
    return tracing.varying_axes(jax.typeof(gate)) <= tracing.varying_axes(jax.typeof(value))


def _shield_if_needed(gate: Any, value: Any) -> Any:
    aval = jax.typeof(value)
    if not isinstance(value, jax.core.Tracer) or not tracing.is_array(aval):
        return value
    if not jnp.issubdtype(aval.dtype, jnp.inexact) or _jaxprs.in_host_memory(aval):
        return value
    if not _varies_like(gate, value):
        return value
    return _shield(gate, value)


@jax.custom_jvp
def _shield(gate: jax.Array, x: jax.Array) -> jax.Array:
    return jax.lax.select(gate, x, x)  # It is batched like the gate, as its tangent will be.


@_shield.defjvp
def _shield_jvp(primals: Values, tangents: Values) -> tuple[jax.Array, jax.Array]:
    gate, x = primals
    return _shield(gate, x), zero_unless(gate, tangents[1])


def zero_unless(gate: Any, x: Any) -> jax.Array:
    return jax.lax.select(gate, x, jax.lax.full_like(x, 0))


def _body(eqn: JaxprEqn, gate: Any, operands: list[Any]) -> Values:
    call = eqn.params["call"]
    if not call.body.effect and not all(_varies_like(gate, x) for x in operands or [0]):
        raise call.error(
            "is inside a `placement.when` whose condition differs between shards, but its "
            "arguments do not. Pass them as arguments of the function that `when` returns.",
            _source.line_of(eqn.source_info.traceback),
        )
    position = len(call.in_types)
    if call.is_gated:
        operands[position - 1] = jnp.logical_and(operands[position - 1], gate)
    else:
        operands.insert(position, gate)
        call = call.with_gate(is_batched=False)
    operands = list(tracing.vary_alike(operands))
    invars: list[Atom] = [Var(jax.typeof(operand)) for operand in operands]
    return _bind(eqn.replace(invars=invars, params={"call": call}), *operands)


def _around(eqn: JaxprEqn, inside: constructs.Run, gate: Any, args: Values) -> Values:
    """Control flow or a call, whose jaxprs `inside` runs."""
    name = eqn.primitive.name
    if name in _REBUILT:
        return _REBUILT[name](eqn, inside, gate, args)
    if name == equations.WHILE:
        return _while(eqn, inside, gate, args)
    if eqn.primitive is wide.wide_p:
        return wide.bind(functools.partial(inside, eqn.params["source"].jaxpr), [gate, *args])
    holds_bodies = any(contents(jaxpr).python for jaxpr in equations.subjaxprs(eqn))
    if eqn.primitive in MARKS or eqn.primitive is inline_p:
        params = dict(eqn.params)
        jaxpr = params.pop("call_jaxpr")
        fun = functools.partial(inside, jaxpr)
        origin = tracing.opened(jaxpr).debug_info.with_unknown_names()
        return definitions.bind_traced(eqn.primitive, fun, [gate, *args], origin, **params)[0]
    if not holds_bodies:
        return _bind(eqn, *(_shield_if_needed(gate, arg) for arg in args))
    if name in equations.CALLS and name != equations.LINEAR_CALL:
        return inside(constructs.callee(eqn), gate, *args)
    raise PlacementError(
        f"`placement.when` ({_source.current_line()}) cannot reach a Python body inside `{name}`. "
        "Apply `when` to the body, inside that operation."
    )


def _while(eqn: JaxprEqn, inside: constructs.Run, gate: Any, args: Values) -> Values:
    """The loop does not go on for the sake of skipped elements, whose zeros might never end it."""
    loop = equations.Loop(eqn)
    of_test, of_body, start, _ = loop.split(args)

    def call(jaxpr: Jaxpr, *args: Any) -> list[Any]:
        return list(inside(jaxpr, gate, *args))

    def gated(goes: Any) -> Any:
        if not _varies_like(gate, goes):
            return goes
        return _goes_on(goes, gate)

    def test(carry: Values) -> Any:
        return gated(*call(loop.test, *of_test, *carry))

    if not tracing.array_type(loop.test.outvars[0]).shape:
        return jax.lax.while_loop(test, lambda carry: call(loop.body, *of_body, *carry), start)
    # A `vmap` inside the gate has batched its predicate.
    any_going, step, state = _jaxprs.with_test_in_body(eqn, args, call)
    _, carry = jax.lax.while_loop(lambda state: gated(any_going(state)), step, state)
    return carry


@jax.custom_batching.custom_vmap
def _goes_on(goes: jax.Array, gate: jax.Array) -> jax.Array:
    """`goes & gate`, except that the gate never makes it batched.

    JAX refuses an exact effect under a batched predicate, and Equinox's loops rely on having none.
    """
    return goes & gate


@_goes_on.def_vmap
def _goes_on_in_batch(size: int, is_batched: Sequence[bool], goes: Any, gate: Any) -> Any:
    if is_batched[0]:
        return _goes_on(goes, jnp.broadcast_to(gate, goes.shape)), True
    return _goes_on(goes, gate.any(0)), False


def _gated_call(gate: Any, fun: Callable[..., Any], *args: Any) -> Any:
    arrays, arguments = _pytrees.split(args)
    jaxpr, result = traced(lambda *arrays: fun(*arguments.fill(arrays)), arrays)
    return result.fill(_run_bare(jaxpr, gate, *arrays))


def _with_rules(eqn: JaxprEqn, gate: Any, args: Values) -> Values:
    """An equation that has derivative rules of its own, and its value."""
    name = eqn.primitive.name
    if name == equations.LINEAR_SOLVE:
        return constructs.linear_solve(eqn, _run_bare, gate, args)
    original = functools.partial(_bind, eqn)
    if not constructs.is_hijax(eqn):
        value = functools.partial(_run_bare, constructs.callee(eqn))
        if name == equations.CUSTOM_VJP:
            return _with_vjp(value, original)(gate, *args)
        return _with_jvp(value, original)(gate, *args)
    expanded = tracing.without_hijax(tracing.trace(original, [atom.aval for atom in eqn.invars]))
    if not contents(expanded).python:
        return original(*args)
    return _with_jvp(functools.partial(_run_bare, expanded), original)(gate, *args)


def _of_some(original: Callable[..., Values], args: Values) -> Callable[[Values], Values]:
    """`original` as a function of a list with `None` for each argument that stays as in `args`."""

    def fun(some: Values) -> Values:
        return original(*(old if new is None else new for old, new in zip(args, some)))

    return fun


def _with_jvp(value: Callable[..., Values], original: Callable[..., Values]) -> Any:
    """A function of a gate and arguments, which has the gated derivative of `original`."""

    def forward(args: Values, tangents: Values) -> Any:
        some = [None if tangent is None else arg for arg, tangent in zip(args, tangents)]
        return jax.jvp(_of_some(original, args), [some], [tangents])

    def rule(primals: Values, tangents: Values) -> Any:
        gate, *args = primals
        present = [None if isinstance(x, SymbolicZero) else x for x in tangents[1:]]
        return _gated_call(gate, forward, args, present)

    fun = jax.custom_jvp(lambda *args: value(*args))
    fun.defjvp(rule, symbolic_zeros=True)
    return fun


def _with_vjp(value: Callable[..., Values], original: Callable[..., Values]) -> Any:
    """The same in reverse mode."""

    def forward(gate: Any, *primals: Any) -> Any:
        args = [primal.value for primal in primals]
        some = [primal.value if primal.perturbed else None for primal in primals]
        outs, pullback = _gated_call(gate.value, _vjp, original, args, some)
        return outs, (gate.value, pullback)

    def backward(residuals: Any, cotangents: Values) -> Any:
        gate, pullback = residuals
        cotangents = list(map(_instantiated, cotangents))
        (found,) = _gated_call(gate, lambda fun, cotangents: fun(cotangents), pullback, cotangents)
        return None, *found

    fun = jax.custom_vjp(lambda *args: value(*args))
    fun.defvjp(forward, backward, symbolic_zeros=True)
    return fun


def _vjp(original: Callable[..., Values], args: Values, some: Values) -> Any:
    return jax.vjp(_of_some(original, args), some)


def _instantiated(cotangent: Any) -> Any:
    if isinstance(cotangent, SymbolicZero):
        return ad.zeros_like_aval(cotangent.aval)
    return cotangent
