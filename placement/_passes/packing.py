"""The `Packing` of a callback: the buffers in which its operands or results cross.

Each buffer has a fixed cost: a copy and a Python object, or a transfer and a channel on a TPU.
So small values of one dtype share a buffer, and values without content need none. On an
accelerator, some types are also encoded as others.

| Type | Crosses as | Why |
| --- | --- | --- |
| narrower than a byte | `int8` or `float32` | a GPU drops the last odd element, and a TPU aborts |
| complex, on a TPU | real and imaginary parts | the compiler crashes on it inside `shard_map` |
| 64 bits, on a TPU | two 32-bit words | the same, and JAX narrows it by another thread's setting |

Parts and words are stacked on a new first axis. Wherever a function here takes `xp`, that is either
`numpy` or `jax.numpy`.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from placement import _jaxprs
from placement._compat import tracing
from placement._compat.tracing import Atom
from placement._errors import PlacementError
from placement._passes.ir import Block, HostSegment
from placement._targets.target import Target

_SMALL_VALUE = 4096
_LEAST_TO_PACK = 3
# Unpacking costs a CPU or GPU a kernel to compile and to run for each value. A TPU packs any
# number, because its transfers are limited.
_MOST_TO_PACK = 32


@dataclass(frozen=True)
class Packing:
    """Which values lie in which buffer.

    Attributes:
        values: The arrays that store the values; for a PRNG key, its words.
        buffers: For each buffer, the indices of the values in it.
    """

    values: tuple[ShapedArray, ...]
    buffers: tuple[tuple[int, ...], ...]

    @classmethod
    def plain(cls, atoms: Sequence[Atom]) -> Self:
        """One buffer for each value."""
        values = tuple(tracing.physical(atom.aval) for atom in atoms)
        return cls(values, tuple((i,) for i in range(len(values))))

    @classmethod
    def of(cls, atoms: Sequence[Atom], target: Target, apart: Collection[int] = ()) -> Self:
        """Small values share buffers, except for those whose indices are in `apart`."""
        values = tuple(tracing.physical(atom.aval) for atom in atoms)
        sizes = [_jaxprs.nbytes(value) for value in values]
        small: dict[np.dtype, list[int]] = {}
        for index, value in enumerate(values):
            if 0 < sizes[index] <= _SMALL_VALUE and index not in apart:
                small.setdefault(value.dtype, []).append(index)
        most = _MOST_TO_PACK
        if target.either.most_transfers:
            most = len(values)
        packed = [tuple(group) for group in small.values() if _LEAST_TO_PACK <= len(group) <= most]
        taken = {index for group in packed for index in group}
        alone = [(index,) for index, size in enumerate(sizes) if size and index not in taken]
        return cls(values, (*alone, *packed))

    @property
    def is_plain(self) -> bool:
        """Whether the buffers are the values."""
        return len(self.buffers) == len(self.values)

    @property
    def avals(self) -> list[ShapedArray]:
        avals = []
        for group in self.buffers:
            aval = self.values[group[0]]
            if len(group) > 1:
                size = sum(self.values[index].size for index in group)
                aval = aval.update(shape=(size,))
            avals.append(aval)
        return avals

    def pack(self, xp: ModuleType, values: Sequence[Any]) -> list[Any]:
        buffers = []
        for group in self.buffers:
            if len(group) == 1:
                buffers.append(values[group[0]])
            else:
                buffers.append(xp.concatenate([values[index].reshape(-1) for index in group]))
        return buffers

    def unpack(self, xp: ModuleType, buffers: Sequence[Any]) -> list[Any]:
        values: list[Any] = [None] * len(self.values)
        for group, buffer in zip(self.buffers, buffers):
            if len(group) == 1:
                values[group[0]] = buffer
                continue
            start = 0
            for index in group:
                shape = self.values[index].shape
                end = start + math.prod(shape)
                values[index] = buffer[start:end].reshape(shape)
                start = end
        for index, aval in enumerate(self.values):
            if values[index] is None:
                values[index] = _empty(xp, aval)
        return values


def _empty(xp: ModuleType, aval: ShapedArray) -> Any:
    if aval.dtype == jax.dtypes.float0:
        return np.zeros(aval.shape, aval.dtype)
    return xp.zeros(aval.shape, aval.dtype)


def check_transfer_limit(block: Block, target: Target, function: str) -> None:
    """Refuse a TPU program with too many host transfers before anything is compiled for it."""
    most = target.either.most_transfers
    if not most:
        return
    # The step that raises a failure sends and receives the failure flag.
    count = 2
    for segment in block.segments():
        if segment.route == "callback":
            count += _transfers(segment, target)
    if count > most:
        raise PlacementError(
            f"The callbacks of `{function}` need {count:,} host transfers, and one TPU program can "
            f"hold {most:,}. Use `lax.scan` in place of a Python loop, stack the arrays "
            "that cross, or split the program."
        )


def _transfers(segment: HostSegment, target: Target) -> int:
    """How many host transfers the callback of `segment` takes, in both directions together."""
    operands = Packing.of(segment.invars, target)
    results = Packing.of(segment.outvars, target)
    # A callback also sends and receives the failure flag.
    count = len(operands.buffers) + len(results.buffers) + 2
    if segment.background:
        # This is two callbacks. The flag crosses for the second too, and a ticket goes between.
        count += 4
    return count


def encoded(aval: ShapedArray, target: Target) -> ShapedArray:
    """The type that crosses in place of `aval`."""
    dtype = aval.dtype
    if (
        target.either.loses_sub_byte_values
        and dtype.kind != "b"
        and jax.dtypes.itemsize_bits(dtype) < 8
    ):
        if jnp.issubdtype(dtype, jnp.integer):
            return aval.update(dtype=np.int8)
        return aval.update(dtype=np.float32)
    if target.either.loses_wide_values and dtype.kind == "c":
        return encoded(aval.update(shape=(2, *aval.shape), dtype=np.finfo(dtype).dtype), target)
    if target.either.loses_wide_values and dtype.itemsize == 8:
        return aval.update(shape=(2, *aval.shape), dtype=np.uint32)
    return aval


def encode(xp: ModuleType, x: Any, sent: ShapedArray) -> Any:
    if x.ndim == sent.ndim:
        return _as_type(x, sent.dtype)
    if x.dtype.kind == "c":
        return encode(xp, xp.stack([x.real, x.imag]), sent)
    if xp is np:
        words = np.ascontiguousarray(x).reshape(-1).view(np.uint32).reshape(*x.shape, 2)
    else:
        words = jax.lax.bitcast_convert_type(x, np.uint32)
    return xp.moveaxis(words, -1, 0)


def decode(xp: ModuleType, x: Any, aval: ShapedArray) -> Any:
    if x.ndim == aval.ndim:
        return _as_type(x, aval.dtype)
    if aval.dtype.kind == "c":
        x = decode(xp, x, aval.update(shape=(2, *aval.shape), dtype=np.finfo(aval.dtype).dtype))
        if xp is not np:
            return jax.lax.complex(x[0], x[1])
    pair = xp.moveaxis(x, 0, -1)
    if xp is np:
        return np.ascontiguousarray(pair).view(aval.dtype).reshape(aval.shape)
    return jax.lax.bitcast_convert_type(pair, aval.dtype)


def _as_type(x: Any, dtype: np.dtype) -> Any:
    if x.dtype == dtype:
        return x
    return x.astype(dtype)
