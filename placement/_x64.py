"""Calling the function of `on_host(fun, x64=True)`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from placement import _jaxprs, _pytrees
from placement._compat import context, equations, tracing, wrappers
from placement._errors import PlacementError
from placement._primitives import wide
from placement._primitives.definitions import MARKS, name_in, region_p
from placement._user_function import UserFunction


@jax.tree_util.register_dataclass
@dataclass
class _Words:
    """A 64-bit NumPy argument as 32-bit words, which JAX does not narrow."""

    words: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    dtype: str = field(metadata={"static": True})

    def unpacked(self) -> jax.Array:
        pairs = self.words.reshape(-1, 2)
        if self.dtype != "complex128":
            return jax.lax.bitcast_convert_type(pairs, self.dtype).reshape(self.shape)
        parts = jax.lax.bitcast_convert_type(pairs, jnp.float64)
        return jax.lax.complex(parts[::2], parts[1::2]).reshape(self.shape)


def packed(arguments: Any, integers: bool) -> Any:
    """`arguments` in a form in which NumPy floats, and with `integers` those too, keep 64 bits."""

    def is_chosen(leaf: object) -> bool:
        return _would_be_narrowed(leaf) and (integers or not _is_integer(leaf))

    arrays, skeleton = _pytrees.split(arguments, is_chosen)
    if not arrays:
        return arguments
    return skeleton.fill(list(map(_pack, arrays)))


def has_integers_to_pack(arguments: Any) -> bool:
    return any(_would_be_narrowed(x) and _is_integer(x) for x in jax.tree.leaves(arguments))


def _would_be_narrowed(leaf: object) -> bool:
    if not isinstance(leaf, (np.ndarray, np.generic)) or leaf.dtype.name not in tracing.WIDE_NAMES:
        return False
    if not leaf.dtype.isnative:
        return True  # JAX would refuse it.
    # Integers that do not fit 32 bits reach the function as they are.
    return not jax.enable_x64.value and not _pytrees.overflows(leaf)


def _is_integer(leaf: Any) -> bool:
    return leaf.dtype.kind in "iu"


def _pack(x: np.ndarray) -> _Words:
    native = np.asarray(x, x.dtype.name)
    # The words are flattened, since XLA folds the bitcast of a transposed constant wrongly.
    return _Words(native.flatten().view(np.uint32), x.shape, x.dtype.name)


_MIXED = (
    "with `x64=True` its float32 arguments become float64, so they no longer match a float32 that "
    "it makes or closes over. Take that type from an argument, or mark a smaller step."
)


def call(fun: Callable[..., Any], args: Any, kwargs: Any, user_fun: UserFunction) -> Any:
    """`fun` on packed arguments, in 64 bits."""
    arrays, skeleton = _pytrees.split((args, kwargs), lambda leaf: isinstance(leaf, jax.Array))
    skeletons = []
    # With `jax_explicit_x64_dtypes`, a program can have 64-bit arrays while `enable_x64` is off.
    stays_wide = jax.enable_x64.value or any(tracing.is_wide(jax.typeof(x)) for x in arrays)

    def flat(*inputs: jax.Array) -> list[jax.Array]:
        given = skeleton.fill(list(map(wide.widened, inputs)))
        packs, rest = _pytrees.split(given, _is_packed, is_leaf=_is_packed)
        args, kwargs = rest.fill([pack.unpacked() for pack in packs])
        try:
            outs, result = _pytrees.split(fun(*args, **kwargs))
        except TypeError as error:
            if "float64" in str(error) and "float32" in str(error):
                error.add_note(user_fun.problem(_MIXED))
            raise
        skeletons.append(result)
        if stays_wide:
            return outs
        return list(map(wide.narrowed, outs))

    if jax.enable_x64.value or not context.is_staging():
        with wrappers.in_64_bits():
            outs = flat(*arrays)
    else:
        outs = wide.bind(flat, arrays, user_fun.origin, check=lambda j: _require_whole(j, user_fun))
    return skeletons[0].fill(outs)


def _is_packed(node: object) -> bool:
    return isinstance(node, _Words)


def _require_whole(jaxpr: tracing.Jaxpr, user_fun: UserFunction) -> None:
    """Refuse what would cut the region, since 64-bit values would then reach the device."""
    for eqn in _jaxprs.walk(jaxpr.eqns, "cpu"):
        is_region = eqn.primitive is region_p
        leaves_host = is_region and eqn.params["mark"].side == "device"
        if leaves_host or (equations.is_bound_to_device(eqn) and not equations.bodies(eqn, "cpu")):
            if eqn.primitive in MARKS:
                what = name_in(eqn.params)
            else:
                what = eqn.primitive.name
            raise PlacementError(
                user_fun.problem(
                    f"with `x64=True` it must be JAX code that runs on the host in one piece, but "
                    f"it calls `{what}`. Make that call outside it. If a library makes it "
                    "to raise errors, turn that off, as with `throw=False` in diffrax."
                )
            )
