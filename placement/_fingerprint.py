"""A key that is equal for jaxprs that compute the same thing, however often they were traced."""

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import Literal

from placement import _jaxprs
from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Atom, Equation, Jaxpr

# Each trace makes new objects for these derivative and batching rules. Running ignores them.
_RULES = {
    "custom_jvp_call": {"jvp_jaxpr_fun"},
    "custom_vjp_call": {"fwd_jaxpr_thunk", "bwd", "out_trees"},
    "custom_vmap_call": {"rule"},
    "linear_call": {"transpose_thunk"},
    "remat2": {"policy"},
}
_known: weakref.WeakKeyDictionary[Jaxpr, "_Key"] = weakref.WeakKeyDictionary()


class Same:
    """Equal only for the very same object, which it keeps alive. The object need not hash."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class _Key:
    """A tuple that remembers its hash, so that nesting costs nothing."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, *parts: Hashable) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and other._parts == self._parts


def _of_value(value: Any) -> Hashable:
    if isinstance(value, (np.ndarray, np.generic, float, complex)):
        # By bits: arrays can change in place, and -0.0 equals 0.0.
        array = np.asarray(value)
        data = array.tobytes()
        return array.dtype, array.shape, data if len(data) < 64 else hashlib.blake2b(data).digest()
    if compat.is_jaxpr(value):
        return fingerprint(value)
    if isinstance(value, (tuple, list)):
        return tuple(map(_of_value, value))
    try:
        hash(value)
    except TypeError:
        return Same(value)
    return type(value), value


def _of_params(eqn: Equation) -> Hashable:
    ignored = _RULES.get(eqn.primitive.name, ())
    return tuple((k, _of_value(v)) for k, v in sorted(eqn.params.items()) if k not in ignored)


def fingerprint(jaxpr: Jaxpr) -> Hashable:
    """The structure, types, parameters and constants of `jaxpr`, without its source lines."""
    if (key := _known.get(jaxpr)) is not None:
        return key
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def of_atoms(atoms: list[Atom]) -> Hashable:
        return tuple(
            (_of_value(a.val), a.aval) if type(a) is Literal else numbers[a] for a in atoms
        )

    parts: list[Hashable] = [tuple(var.aval for var in numbers), _of_value(compat.consts_of(jaxpr))]
    for eqn in jaxpr.eqns:
        avals = tuple(var.aval for var in eqn.outvars)
        parts.append((eqn.primitive, eqn.ctx, of_atoms(eqn.invars), _of_params(eqn), avals))
        for var in _jaxprs.variables(eqn.outvars):
            numbers[var] = len(numbers)
    key = _known[jaxpr] = _Key(*parts, of_atoms(jaxpr.outvars))
    return key
