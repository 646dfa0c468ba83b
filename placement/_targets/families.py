"""The families of dtypes by which the capability tables are keyed."""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

# Most exotic first. An equation belongs to the first family that one of its dtypes is in, so
# the integer indices of a gather or the boolean result of a comparison never decide.
FAMILIES = (
    "other",
    "rbg_key",
    "key",
    "float8",
    "complex128",
    "float64",
    "complex64",
    "float16",
    "bfloat16",
    "int64",
    "float32",
    "small_int",
    "int32",
    "bool",
)

_SHARED = {
    "key<fry>": "key",
    # These draw their bits with XLA's own generator, which compiles in fewer places.
    **dict.fromkeys(("key<rbg>", "key<urbg>"), "rbg_key"),
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "float8"),
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "small_int"),
    "uint32": "int32",
    "uint64": "int64",
}


def family(dtypes: Iterable[object]) -> str:
    """The family of an equation whose operands and results have these dtypes.

    A dtype that no probe covers, such as `int4`, `float0` or `None` for a token, gives `"other"`,
    which is never in the table. So does an equation with neither operands nor results.
    """
    return min(map(_family_of, dtypes), key=FAMILIES.index, default="other")


@functools.cache
def _family_of(dtype: Any) -> str:
    if dtype is None:
        return "other"
    if jnp.issubdtype(dtype, jax.dtypes.extended):
        name = str(dtype)
    else:
        name = jnp.dtype(dtype).name
    name = _SHARED.get(name, name)
    if name not in FAMILIES:
        return "other"
    return name


def _dtypes(eqn: JaxprEqn) -> set[object]:
    return {getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars)}


def family_of_equation(eqn: JaxprEqn) -> str:
    return family(_dtypes(eqn))


def families_in(eqn: JaxprEqn) -> set[str]:
    """The families of all its operands and results."""
    return set(map(_family_of, _dtypes(eqn)))
