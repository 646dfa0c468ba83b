"""The dtype families by which the capability table is keyed."""

from collections.abc import Iterable
from typing import Any

import jax

# Most exotic first. An equation belongs to the first family that one of its dtypes is in, so
# the integer indices of a gather or the boolean result of a comparison never decide.
FAMILIES = (
    "other",
    "key",
    "sub_byte",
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

_INTEGERS = {
    **dict.fromkeys(("int8", "uint8", "int16", "uint16"), "small_int"),
    "uint32": "int32",
    "uint64": "int64",
}


def family(dtypes: Iterable[Any]) -> str:
    """The family of an equation whose operands and results have these dtypes.

    A dtype that no probe covers, such as `float0` or `None` for a token, gives `"other"`, which
    is never in the table. So does an equation with neither operands nor results.
    """
    return min(map(_family_of, dtypes), key=FAMILIES.index, default="other")


def _family_of(dtype: Any) -> str:
    if dtype is None:
        return "other"
    if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
        return "key" if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) else "other"
    name = jax.numpy.dtype(dtype).name
    if name.startswith("float8_"):
        return "float8"
    if name.startswith(("float4_", "float6_")) or name.lstrip("u") in ("int1", "int2", "int4"):
        return "sub_byte"
    name = _INTEGERS.get(name, name)
    return name if name in FAMILIES else "other"
