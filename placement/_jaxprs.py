"""What every pass does with jaxprs: walking, replaying, finding what is live, and comparing."""

import hashlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import numpy as np
from jax.core import AbstractValue
from jax.extend.core import JaxprEqn, Literal, Primitive, Var, new_jaxpr_eqn
from jax.interpreters import mlir

from placement._compat import equations, tracing
from placement._compat.tracing import Atom, Jaxpr
from placement._keys import Keyed, Same

# What to read in place of some variables.
Names = dict[Var, Atom]


def primitive(
    name: str,
    rule: Callable[..., Any] | None = None,
    types: Callable[..., Sequence[object]] | None = None,
) -> Primitive:
    """A primitive of ours with a list of results. `rule` lowers it, and `types` types them."""
    new = Primitive(f"placement_{name}")
    new.multiple_results = True
    if rule:
        mlir.register_lowering(new, rule, cacheable=False)
    if types:
        new.def_abstract_eval(types)
    return new


def walk(eqns: Iterable[JaxprEqn], platform: str | None = None) -> Iterator[JaxprEqn]:
    """`eqns` and all that is inside them, in order. A jaxpr that is used twice is entered once.

    With a `platform`, jaxprs that cannot run there are left out.
    """
    seen: set[int] = set()
    stack = [iter(eqns)]
    while stack:
        eqn = next(stack[-1], None)
        if eqn is None:
            stack.pop()
            continue
        yield eqn
        if equations.SCALARS.issuperset(map(type, eqn.params.values())):
            continue
        if platform is None:
            inside = equations.subjaxprs(eqn)
        else:
            inside = equations.bodies(eqn, platform)
        for inner in reversed(inside):
            if id(inner) not in seen:
                seen.add(id(inner))
                stack.append(iter(inner.eqns))


def replay(
    jaxpr: Jaxpr, args: Sequence[Atom], visit: Callable[[JaxprEqn, list[Atom]], Sequence[Atom]]
) -> list[Atom]:
    """Inline `jaxpr` on `args`, with its constants as literals. Returns its results.

    `visit(eqn, operands)` emits whatever replaces one equation, and returns the atoms that replace
    the equation's results.
    """
    names: dict[Any, Atom] = dict(zip(jaxpr.invars, args))
    names.update((var, Literal(x, var.aval)) for var, x in tracing.constants(jaxpr).items())
    for eqn in jaxpr.eqns:
        # This is `read`, written out to save a call for each operand.
        operands = [a if type(a) is Literal else names.get(a, a) for a in eqn.invars]
        results = visit(eqn, operands)
        if results is not eqn.outvars:
            names.update(zip(eqn.outvars, results))
    return [read(atom, names) for atom in jaxpr.outvars]


def spliced(jaxpr: Jaxpr, args: Sequence[Atom], results: Sequence[Var]) -> list[JaxprEqn]:
    """The equations of a new jaxpr, made to read `args` and to define `results`."""
    names = dict(zip(variables(jaxpr.outvars), results, strict=True))
    eqns = []

    def visit(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        eqns.append(eqn.replace(operands, [names.get(var, var) for var in eqn.outvars]))
        return eqns[-1].outvars

    replay(jaxpr, args, visit)
    return eqns


def live(
    eqns: Sequence[JaxprEqn], results: Iterable[Atom], is_root: Callable[[JaxprEqn], object]
) -> list[JaxprEqn]:
    """The equations that `is_root` picks, and all that these or `results` depend on, in order."""
    needed = set[Atom](variables(results))
    kept = []
    for eqn in reversed(eqns):
        if not needed.isdisjoint(eqn.outvars) or is_root(eqn):
            kept.append(eqn)
            for atom in eqn.invars:
                if type(atom) is not Literal:
                    needed.add(atom)
    return kept[::-1]


def only(eqn: JaxprEqn) -> Jaxpr:
    """A jaxpr of this one equation, with an input for each operand."""
    invars = fresh(eqn.invars)
    return tracing.build(invars, eqn.outvars, [eqn.replace(invars=list(invars))])


def as_one_equation(jaxpr: Jaxpr, primitive: Primitive, **params: object) -> Jaxpr:
    """A jaxpr that only calls `jaxpr`, by a primitive that holds it in `call_jaxpr`."""
    invars, outvars = fresh(jaxpr.invars), fresh(jaxpr.outvars)
    eqn = new_jaxpr_eqn(invars, outvars, primitive, {"call_jaxpr": jaxpr, **params}, jaxpr.effects)
    return tracing.build(invars, outvars, [eqn])


def fresh(atoms: Iterable[Atom]) -> list[Var]:
    """New variables of the same types."""
    return [Var(atom.aval) for atom in atoms]


def with_test_in_body(
    eqn: JaxprEqn, operands: Sequence[Any], call: Callable[..., Sequence[Any]]
) -> tuple[Callable[[Any], Any], Callable[[Any], Any], Any]:
    """The arguments of `lax.while_loop` for a `while` equation, with its test moved to its body.

    The state is the test's value and the carry. `call(jaxpr, *args)` runs a jaxpr.
    """
    loop = equations.Loop(eqn)
    of_test, of_body, carry, _ = loop.split(operands)

    def test(carry: Sequence[Any]) -> Any:
        return call(loop.test, *of_test, *carry)[0]

    def where(going: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
        sharding = jax.typeof(new).sharding
        if not sharding.mesh.explicit_axes:
            sharding = None
        mask = jax.lax.broadcast_in_dim(going, new.shape, range(going.ndim), out_sharding=sharding)
        return jax.lax.select(mask, new, old)

    def step(state: Any) -> Any:
        going, old = state
        new = list(call(loop.body, *of_body, *old))
        if going.ndim:
            # Under `vmap`, elements that have finished keep their values.
            new = [where(going, a, b) for a, b in zip(new, old)]
        return test(new), new

    def any_going(state: Any) -> Any:
        going, _ = state
        return going.any()

    going = jax.numpy.asarray(test(carry))
    if going.ndim:
        # In a `shard_map`, each step makes the carry differ between shards wherever the test does.
        carry = [tracing.vary_alike([going, x])[1] for x in carry]
    return any_going, step, (going, carry)


def with_constants(
    invars: Sequence[Var], outvars: Sequence[Atom], eqns: Sequence[JaxprEqn]
) -> Jaxpr:
    """A closed jaxpr in which each array literal has become one constant."""
    found: dict[int, tuple[Var, object]] = {}

    def named(atom: Atom) -> Atom:
        if not is_array_literal(atom):
            return atom
        if id(atom.val) not in found:
            found[id(atom.val)] = Var(atom.aval), atom.val
        return found[id(atom.val)][0]

    rewritten = []
    for eqn in eqns:
        # The first test is only there for speed: most equations have no literal at all.
        if Literal in map(type, eqn.invars) and any(map(is_array_literal, eqn.invars)):
            eqn = eqn.replace(invars=list(map(named, eqn.invars)))
        rewritten.append(eqn)
    outvars = list(map(named, outvars))
    return tracing.build(invars, outvars, rewritten, consts=dict(found.values()))


def is_array_literal(atom: Atom) -> TypeGuard[Literal]:
    return type(atom) is Literal and bool(getattr(atom.aval, "shape", ()))


def inputs_for_literals(operands: Sequence[Atom], invars: Sequence[Var]) -> dict[int, Var]:
    """The input that receives each array literal among `operands`, by the `id` of its value."""
    return {id(atom.val): var for atom, var in zip(operands, invars) if is_array_literal(atom)}


def variables(atoms: Iterable[Any]) -> list[Var]:
    # The passes spend much of their time here, and `isinstance` is slower.
    return [atom for atom in atoms if type(atom) is not Literal]


def free_variables(eqns: Iterable[JaxprEqn], outs: Iterable[Atom] = ()) -> list[Var]:
    """What `eqns` and `outs` read and `eqns` do not define, in order of first use."""
    defined: set[Var] = set()
    free: dict[Var, None] = {}
    for eqn in eqns:
        free.update((var, None) for var in variables(eqn.invars) if var not in defined)
        defined.update(eqn.outvars)
    free.update((var, None) for var in variables(outs) if var not in defined)
    return list(free)


def substitute(eqn: JaxprEqn, names: Names) -> JaxprEqn:
    return eqn.replace(invars=[read(atom, names) for atom in eqn.invars])


def read(atom: Atom, names: Names) -> Atom:
    if isinstance(atom, Literal):
        return atom
    return names.get(atom, atom)


def nbytes(aval: AbstractValue) -> int:
    """The size of a value. A symbolic dimension counts as 1."""
    if not tracing.is_array(aval) or aval.dtype == jax.dtypes.float0:
        return 0
    elements = math.prod(size for size in aval.shape if isinstance(size, int))
    return elements * aval.dtype.itemsize


def total_bytes(atoms: Iterable[Atom]) -> int:
    return sum(nbytes(atom.aval) for atom in atoms)


def needs_x64(eqns: Iterable[JaxprEqn]) -> bool:
    """Whether to lower `eqns` with 64-bit types on. They may have some in a 32-bit program."""
    atoms = (atom for eqn in walk(eqns) for atom in (*eqn.invars, *eqn.outvars))
    return jax.enable_x64.value or any(tracing.is_wide(atom.aval) for atom in atoms)


def in_host_memory(aval: AbstractValue) -> bool:
    return tracing.is_array(aval) and aval.memory_space == jax.memory.Space.Host


def transfers(sources: Sequence[Atom], results: Sequence[Atom], beside: JaxprEqn) -> list[JaxprEqn]:
    """A transfer to each of `results` that is not the same as its source."""
    pairs = zip(results, sources)
    moved = {new: old for new, old in pairs if new is not old and isinstance(new, Var)}
    return [equations.transfer(old, new, beside) for new, old in moved.items()]


def on_device(atom: Atom) -> Var:
    """A new variable for a copy of `atom` in device memory."""
    return Var(tracing.array_type(atom).update(memory_space=jax.memory.Space.Device))


def on_host(atom: Atom) -> Var:
    """A new variable for a copy of `atom` in host memory."""
    return Var(tracing.array_type(atom).update(memory_space=jax.memory.Space.Host))


def is_transfer(eqn: JaxprEqn) -> bool:
    """Whether `eqn` moves a value between host and device memory."""
    return eqn.primitive.name == equations.DEVICE_PUT and any(
        in_host_memory(source.aval) != in_host_memory(result.aval)
        for source, result in zip(eqn.invars, eqn.outvars)
    )


_known: weakref.WeakKeyDictionary[Jaxpr, Hashable] = weakref.WeakKeyDictionary()


def _of_value(value: object) -> Hashable:
    if isinstance(value, (np.ndarray, np.generic, float, complex)):
        # Numbers are compared by their bits, since arrays can change in place and -0.0 equals 0.0.
        array = np.asarray(value)
        data = array.tobytes()
        if len(data) >= 64:
            data = hashlib.blake2b(data).digest()
        return array.dtype, array.shape, data
    if tracing.is_jaxpr(value):
        return fingerprint(value)
    if isinstance(value, (tuple, list)):
        return tuple(map(_of_value, value))
    try:
        hash(value)
    except TypeError:
        return Same(value)
    return type(value), value


def _of_params(eqn: JaxprEqn) -> Hashable:
    ignored = equations.RULES.get(eqn.primitive.name, ())
    return tuple((k, _of_value(v)) for k, v in sorted(eqn.params.items()) if k not in ignored)


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """A key that is equal for jaxprs that compute the same thing, whenever they were traced."""
    key = _known.get(jaxpr)
    if key is not None:
        return key
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def of_atoms(atoms: Sequence[Atom]) -> Hashable:
        keys: list[Hashable] = []
        for atom in atoms:
            if isinstance(atom, Literal):
                keys.append((_of_value(atom.val), atom.aval))
            else:
                keys.append(numbers[atom])
        return tuple(keys)

    parts: list[Hashable] = [
        tuple(var.aval for var in numbers),
        _of_value([*tracing.constants(jaxpr).values()]),
    ]
    for eqn in jaxpr.eqns:
        avals = tuple(var.aval for var in eqn.outvars)
        parts.append((eqn.primitive, eqn.ctx, of_atoms(eqn.invars), _of_params(eqn), avals))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    key = Keyed((*parts, of_atoms(jaxpr.outvars)), None)
    _known[jaxpr] = key
    return key
