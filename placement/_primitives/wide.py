"""`x64=True`: code that computes in 64 bits, in one equation whose operands and results have 32.

Each rule traces a new function with 64-bit types on, and binds it again. So no 64-bit value, not
even a residual, appears in the program around it, and a derivative repeats the forward pass.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import DebugInfo
from jax.interpreters import ad, batching

from placement import _jaxprs
from placement._compat import equations, tracing, wrappers
from placement._compat.tracing import Jaxpr


@tracing.weakly_cached
@dataclass(frozen=True, eq=False, repr=False)
class _Source:
    """The code as it was traced. Its hijax calls still have their own derivative rules."""

    jaxpr: Jaxpr

    def __repr__(self) -> str:
        return "..."


wide_p = _jaxprs.primitive("x64")  # Parameters `source`, and `call_jaxpr`, which is what runs.
equations.CALLS[wide_p.name] = "call_jaxpr"
equations.RULES[wide_p.name] = {"source"}


@wide_p.def_abstract_eval
def _abstract_eval(*avals: ShapedArray, call_jaxpr: Jaxpr, **_: _Source) -> list[Any]:
    varying = frozenset().union(*map(tracing.varying_axes, avals))
    return [tracing.varying_along(tracing.array_type(x), varying) for x in call_jaxpr.outvars]


_WIDER = {"float32": "float64", "complex64": "complex128"}
_NARROWER = {"float64": "float32", "complex128": "complex64", "int64": "int32", "uint64": "uint32"}


def widened(x: jax.Array) -> jax.Array:
    # A Python integer that a jit has traced stands for one of the default width.
    if x.dtype == jnp.int32 and jax.typeof(x).weak_type:
        return x.astype("int64")
    if x.dtype.name in _WIDER:
        return x.astype(_WIDER[x.dtype.name])
    return x


def narrowed(x: Any) -> jax.Array:
    x = jnp.asarray(x)
    if x.dtype.name in _NARROWER:
        return x.astype(_NARROWER[x.dtype.name])
    return x


def bind(
    fun: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    *origin: DebugInfo,
    check: Callable[[Jaxpr], None] | None = None,
) -> Sequence[jax.Array]:
    """`fun(*args)` as an equation. `check` sees its code first."""

    def is_operand(x: object) -> bool:
        return isinstance(x, jax.Array) and not tracing.is_wide(jax.typeof(x))

    # Inside the equation, no type says that it varies between shards. Otherwise a derivative would
    # put a `psum` there.
    avals = [tracing.varying_along(jax.typeof(x), frozenset()) for x in args]
    with wrappers.in_64_bits(), tracing.untracked():
        source, closed_over = tracing.lift_consts(tracing.trace(fun, avals, *origin), is_operand)
        jaxpr = tracing.without_hijax(source)
    if check:
        check(jaxpr)
    operands = [*closed_over, *args]
    if len({tracing.varying_axes(jax.typeof(x)) for x in operands}) > 1:
        return _by_variation(source, jaxpr, operands)
    return wide_p.bind(*operands, call_jaxpr=jaxpr, source=_Source(source))


def _by_variation(source: Jaxpr, jaxpr: Jaxpr, operands: Sequence[Any]) -> list[jax.Array]:
    """Bind `source` in parts, since its operands vary between shards along different mesh axes.

    The results are grouped by the axes that they vary along. Each group gets one equation, whose
    operands are all made to vary along those axes.
    """
    groups: dict[frozenset[str], dict[int, list[int]]] = {}
    for result in range(len(jaxpr.outvars)):
        used = tracing.inputs_of_result(jaxpr, result)
        axes = frozenset().union(*(tracing.varying_axes(jax.typeof(operands[i])) for i in used))
        groups.setdefault(axes, {})[result] = used

    def compute(group: dict[int, list[int]]) -> Sequence[jax.Array]:
        used = {i for inputs in group.values() for i in inputs}

        def some(*args: jax.Array) -> list[jax.Array]:
            unused = {i: var.aval for i, var in enumerate(source.invars) if i not in used}
            zeros = {i: ad.zeros_like_aval(aval) for i, aval in unused.items()}
            return [x for i, x in enumerate(_with(source, zeros, args)) if i in group]

        return bind(some, tracing.vary_alike([operands[i] for i in sorted(used)]))

    found: dict[int, jax.Array] = {}
    for group in groups.values():
        found.update(zip(group, compute(group)))
    return [found[i] for i in sorted(found)]


def _with(jaxpr: Jaxpr, fixed: dict[int, Any], others: Sequence[Any]) -> list[Any]:
    """Run `jaxpr` on the `fixed` operands, by position, and on `others` in the gaps."""
    rest = iter(others)
    args = [fixed[i] if i in fixed else next(rest) for i in range(len(jaxpr.invars))]
    return tracing.evaluate(jaxpr, *args)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, call_jaxpr: Jaxpr, source: _Source
) -> Any:
    active = tracing.nonzero(tangents)
    moving: list[int] = []  # The results that have a tangent. Tracing `linear` fills this in.

    def of_active(primals: Sequence[jax.Array]) -> tuple[Callable[..., Any], tuple[jax.Array, ...]]:
        """The code as a function of the active primals alone, and those primals."""
        fixed = {i: x for i, x in enumerate(primals) if i not in active}

        def fun(*some: jax.Array) -> list[Any]:
            return _with(source.jaxpr, fixed, some)

        return fun, tuple(primals[i] for i in active)

    def forward(*primals: jax.Array) -> list[jax.Array]:
        fun, some = of_active(primals)
        return jax.linearize(fun, *some)[0]

    def linear(*args: jax.Array) -> list[jax.Array]:
        count = len(tangents)
        fun, some = of_active(args[:count])
        results, found = jax.jvp(fun, some, args[count:])
        moving[:] = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.inexact)]
        return [found[i] for i in moving]

    # The value must come from the forward rule of a `custom_vjp`, as only that has a tangent.
    names = (eqn.primitive.name for eqn in _jaxprs.walk(source.jaxpr.eqns))
    if active and equations.CUSTOM_VJP in names:
        outs = bind(forward, primals)
    else:
        outs = wide_p.bind(*primals, call_jaxpr=call_jaxpr, source=source)
    found = {}
    if active:
        results = bind(linear, [*primals, *(tangents[i] for i in active)])
        found = dict(zip(moving, results))
    return outs, [found[i] if i in found else tracing.zero_tangent(x) for i, x in enumerate(outs)]


def _transpose(cotangents: Sequence[Any], *operands: Any, source: _Source, **_: Jaxpr) -> list[Any]:
    known = [i for i, x in enumerate(operands) if not ad.is_undefined_primal(x)]
    present = tracing.nonzero(cotangents)

    def backward(*args: jax.Array) -> Sequence[jax.Array]:
        def linear(*unknown: jax.Array) -> list[jax.Array]:
            results = _with(source.jaxpr, dict(zip(known, args)), unknown)
            return [results[i] for i in present]

        unknown = (x.aval for x in operands if ad.is_undefined_primal(x))
        like = [ad.zeros_like_aval(tracing.varying_along(a, frozenset())) for a in unknown]
        return jax.linear_transpose(linear, *like)(list(args[len(known) :]))

    if not present:
        return [None] * len(operands)
    args = [operands[i] for i in known] + [cotangents[i] for i in present]
    results = iter(bind(backward, args))
    return [None if i in known else next(results) for i in range(len(operands))]


def _batch(args: Sequence[Any], dims: Sequence[int | None], *, source: _Source, **_: Jaxpr) -> Any:
    outs = bind(jax.vmap(lambda *xs: tracing.evaluate(source.jaxpr, *xs), tuple(dims)), args)
    return outs, [0] * len(outs)


ad.primitive_jvps[wide_p] = _jvp
ad.primitive_transposes[wide_p] = _transpose
batching.primitive_batchers[wide_p] = _batch
