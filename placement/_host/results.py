"""Checking what a Python body returned against what it declared."""

import contextlib
import contextvars
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from placement._compat import tracing
from placement._compat.tracing import PyTreeDef
from placement._errors import ResultError

_DEFERRED = (types.CoroutineType, types.GeneratorType, types.AsyncGeneratorType)
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))
_PLAIN_TYPES = frozenset({np.ndarray, bool, int, float, complex, *(t.type for t in _PLAIN_DTYPES)})
# NumPy keeps its error state in a context variable. Running in a copy of this context is many
# times quicker than `np.errstate`.
_QUIET = contextvars.Context()
_QUIET.run(np.seterr, all="ignore")
_KINDS = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)


def _kind(dtype: np.dtype) -> int | None:
    return next((i for i, kind in enumerate(_KINDS) if jnp.issubdtype(dtype, kind)), None)


def _show(value: Any) -> str:
    return f"{value.dtype}[{','.join(map(str, value.shape))}]"


def as_declared(
    value: Any, declared: jax.ShapeDtypeStruct, owner: str, leaf: str, shape_fix: str = ""
) -> np.ndarray:
    """`value` as an array of the declared type, or as its words if that is a PRNG key.

    Args:
        value: What came back.
        declared: Its type.
        owner: The function, as messages name it.
        leaf: Which of its results this is.
        shape_fix: What to advise for a wrong shape, if that does not come from `returns` alone.
    """

    def mismatch(got: str, fix: str) -> ResultError:
        return ResultError(f"{owner} returned {got} for {leaf}, declared {_show(declared)}. {fix}")

    if not jax.tree_util.all_leaves([value]):
        got = "None"
        if value is not None:
            got = f"a {type(value).__name__}, {jax.tree.structure(value)},"
        raise mismatch(got, "Return one array there, or give `returns` that structure.")
    if isinstance(value, jax.core.Tracer):
        raise mismatch("a traced value", "Pass what the body closes over as an argument.")
    if tracing.is_key(declared) or tracing.is_key(value):
        if not hasattr(value, "dtype") or (value.shape, value.dtype) != (
            declared.shape,
            declared.dtype,
        ):
            got = _show(value) if hasattr(value, "dtype") else repr(value)
            raise mismatch(got, "Return a typed key exactly where `returns` has one.")
        return np.asarray(jax.random.key_data(value))
    if np.ma.is_masked(value):
        raise mismatch("a masked array", "JAX has no mask: return its `.filled(np.nan)`.")
    array = np.asarray(value)
    found, wanted = _kind(array.dtype), _kind(declared.dtype)
    if found is None and type(value) is int and wanted is not None and wanted > 1:
        array, found = np.asarray(float(value)), 2
    if found is None:
        fix = "It does not fit that type." if type(value) is int else "Return an array or a number."
        if hasattr(value, "toarray"):
            raise mismatch(f"a sparse {type(value).__name__}", "Return its `.toarray()`.")
        raise mismatch(f"{value!r:.80}", fix)
    if array.shape != declared.shape:
        if shape_fix:
            raise ResultError(
                f"{owner} returned the shape {array.shape} for {leaf}, which must have the shape "
                f"{declared.shape}. {shape_fix}"
            )
        fix = "Return that shape, or correct `returns`."
        if array.ndim == len(declared.shape):
            fix += ' If its length depends on the data, pad it: see "Results of varying length" in '
            fix += "docs/science.md."
        raise mismatch(_show(array), fix)
    if array.dtype == declared.dtype:
        return array
    if wanted is None or found > wanted:
        raise mismatch(
            _show(array), "The cast would lose values: cast in the body, or correct `returns`."
        )
    if found == wanted == 1 and array.size:
        limits = jnp.iinfo(declared.dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise mismatch(str(extreme), "It overflows that type: declare a wider one.")
    with np.errstate(over="ignore"):
        return array.astype(declared.dtype)


def converter(
    declared: jax.ShapeDtypeStruct, slow: Callable[[Any], np.ndarray], casts: bool
) -> Callable[[Any], np.ndarray]:
    """A function like `slow`, which is quick for NumPy's and Python's values that need no check.

    Without `casts`, a float64 stays as it is.
    """
    shape, dtype = declared.shape, declared.dtype
    if dtype not in _PLAIN_DTYPES:
        return slow
    kept = {dtype}
    castable = {source for source in _PLAIN_DTYPES if _casts_without_check(source, dtype)}
    if not casts and dtype.kind in "fc":
        castable = set()
        kept.add(np.result_type(dtype, np.float64))
    asarray = np.asarray

    def convert(value: Any) -> np.ndarray:
        if type(value) in _PLAIN_TYPES:
            array = asarray(value)
            if array.shape == shape:
                if array.dtype in kept:
                    return array
                if array.dtype in castable:
                    return _QUIET.copy().run(array.astype, dtype)
                if type(value) is int and dtype.kind in "iu":
                    with contextlib.suppress(OverflowError):
                        return asarray(value, dtype)
        return slow(value)

    return convert


@functools.cache
def _casts_without_check(source: np.dtype, declared: np.dtype) -> bool:
    """Whether the cast can lose no more than precision."""
    if declared.kind == "c":
        return True
    if declared.kind == "f":
        return source.kind != "c"
    return bool(np.can_cast(source, declared))


def own_precision(value: Any, declared: np.dtype) -> np.dtype:
    """The inexact type that holds `value` as it is, and is of the kind that was declared."""
    # PyTorch and others have dtypes of their own, and a list may hold NumPy's scalars.
    with contextlib.suppress(Exception):  # `as_declared` has the error for what is no array.
        dtype = np.asarray(value).dtype
        if _kind(dtype) == _kind(declared):
            return dtype
    return np.dtype(np.complex128 if declared.kind == "c" else np.float64)


def require_done(result: object, owner: str) -> None:
    """Refuse an ignored result that shows that the body's code has not run."""
    if isinstance(result, _DEFERRED):
        getattr(result, "close", lambda: None)()  # Or Python warns that it was never awaited.
        raise ResultError(
            f"{owner} returned a {type(result).__name__}, which nothing will run. Run it in the "
            "body, with `asyncio.run` or a loop."
        )


def leaves_of(
    result: Any, tree: PyTreeDef, owner: str, what: str, none_is_zero: bool = False
) -> list[Any]:
    """The leaves of `result`, which must have the structure `tree`.

    With `none_is_zero`, `None` may stand for any part of it, and fills that part's leaves.
    """
    if none_is_zero and result is None:
        return [None] * tree.num_leaves
    try:
        return tree.flatten_up_to(result)
    except ValueError:
        pass
    # NumPy and SciPy return named tuples where a plain one is the natural thing to declare.
    kind = tree.node_data()
    if kind is not None and kind[0] is tuple and isinstance(result, tuple):
        if len(result) == len(tree.children()):
            pairs = zip(result, tree.children())
            return [
                x for part, sub in pairs for x in leaves_of(part, sub, owner, what, none_is_zero)
            ]
    elif none_is_zero and kind is not None:
        parts, top = jax.tree.flatten(result, is_leaf=lambda node: node is not result)
        if top.node_data() == kind and len(parts) == len(tree.children()):
            pairs = zip(parts, tree.children())
            return [x for part, sub in pairs for x in leaves_of(part, sub, owner, what, True)]
    raise ResultError(
        f"{owner} returned the structure {jax.tree.structure(result)} for {what}, but {tree} was "
        "expected. Return that structure, with arrays or numbers as its leaves, or correct "
        "`returns`."
    )


def leaf_names(tree: PyTreeDef, prefix: str) -> Sequence[str]:
    paths, _ = jax.tree.flatten_with_path(tree.unflatten(range(tree.num_leaves)))
    return [prefix + jax.tree_util.keystr(path) for path, _ in paths]
