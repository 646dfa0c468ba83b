"""Pullbacks that stay on the host between the forward and the backward pass.

The program gets a *handle* for each: a row of 32-bit words.

| Words | Meaning |
| --- | --- |
| 0 | this process. JAX may also pass a row of zeros, for a branch that was not taken |
| 1 | the serial number of the call. A whole batch is one call |
| 2 | the place in that batch |
| 3 | the `number` of the body |
| 4 | a checksum of the call's arguments |
| two for each inexact output | a digest of the output, which a rebuilt pullback must match |

The branches of a `cond` share their residuals. Under `vmap` all branches run, so a backward call
can be given the handle and the arguments of another call, and JAX then discards its results. Such a
row is skipped if it is zeros or names another body. If it is from another call of the same body, it
must not be compared with this call's output, and must not get a pullback stored for the other.
"""

import collections
import itertools
import math
import secrets
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from placement._host.bodies import Body, Call

# The pullbacks of one call, by `key_of` their handles.
Entry = dict[Hashable, Callable[..., Any]]

_PROCESS = 1 + secrets.randbelow(2**32 - 1)
_serials = itertools.count()
_WEIGHTS = np.random.default_rng(0).uniform(1, 2, 1021) * (-1) ** np.arange(1021)
_BODY, _CHECKSUM, _DIGESTS = 3, 4, 5
_FACTORS = np.random.default_rng(0).integers(2**64, size=1021, dtype=np.uint64) | 1
# Relative to an output's norm, how far a second run may differ beyond the rounding of its type.
_TOLERANCE = 1e-5


class Store:
    """The pullbacks of one function.

    It keeps the pullbacks of up to `capacity` calls. Beyond that, it drops the used ones first.

    Most pullbacks are used once, and a training loop must not pile them up. So a used pullback is
    also dropped as soon as another one is used. There are three exceptions: the capacity is `None`,
    an array still holds its handle, or a pullback of this function has been asked for again after
    it was dropped in this way.

    `drop` can change the dictionaries at any moment, even while the lock is held. The other methods
    therefore iterate over copies, and allow for a key that has vanished.

    Attributes:
        in_use: The serial numbers of the calls whose handles an array still holds.
    """

    def __init__(self, capacity: int | None) -> None:
        self._capacity = math.inf if capacity is None else capacity
        self._lock = threading.Lock()
        self._unused: dict[int, Entry] = {}
        self._spent: dict[int, Entry] = {}
        self._keeps_spent = capacity is None
        # The serial numbers of the latest entries that were dropped because they had been used.
        self._let_go = collections.deque[int](maxlen=capacity or 0)
        self.in_use: set[int] = set()

    def keep(self, serial: int, entry: Entry) -> None:
        with self._lock:
            self._unused[serial] = entry
            self._trim()

    def take(self, handles: np.ndarray) -> dict[int, Entry]:
        """The entries that `handles` name. Those that are gone are empty, and can be refilled."""
        with self._lock:
            found = _serials_in(handles)
            if not found.isdisjoint(self._let_go):
                self._keeps_spent = True
            taken = {}
            for serial in found:
                entry = self._unused.pop(serial, None)
                if not entry:
                    entry = self._spent.pop(serial, {})
                taken[serial] = entry
            if not self._keeps_spent:
                for serial in self._spent.copy().keys() - self.in_use:
                    self._spent.pop(serial, None)
                    self._let_go.append(serial)
            self._spent.update(taken)
            self._trim()
        return taken

    def _trim(self) -> None:
        for entries in (self._spent, self._unused):
            while entries and len(self._spent) + len(self._unused) > self._capacity:
                oldest = next(iter(entries.copy()), -1)
                entries.pop(oldest, None)

    def drop(self, serial: int) -> None:
        # The garbage collector calls this, so it must not take the lock.
        self._unused.pop(serial, None)
        self._spent.pop(serial, None)
        self.in_use.discard(serial)


_stores: weakref.WeakKeyDictionary[Body, Store] = weakref.WeakKeyDictionary()


def store_of(body: Body) -> Store:
    return _stores.setdefault(body, Store(body.pullbacks))


def new_serial() -> int:
    return next(_serials) % 2**32


def handle_of(
    body: Body, serial: int, first: int, outputs: Sequence[np.ndarray], batch: tuple[int, ...]
) -> Any:
    """The handle of a pullback, with one row for each element of a vectorized `batch`.

    It still needs `sign`.
    """
    count = math.prod(batch)
    handle = np.empty((count, _DIGESTS + 2 * len(outputs)), np.uint32)
    handle[:, :2] = _PROCESS, serial
    handle[:, 2] = range(first, first + count)
    handle[:, _BODY] = body.number
    if count:
        for i, output in enumerate(outputs):
            digests = _digest(_finite(output.reshape(count, -1)))
            start = _DIGESTS + 2 * i
            handle[:, start : start + 2] = digests[:, None].view("u4")
    return handle.reshape(*batch, handle.shape[1])


def kind_of(call: Call) -> int:
    """A number that a call shares with its derivatives, and with no call of other types."""
    return hash((call.body, call.arguments, call.in_types)) % 2**32


def checksums(kind: int, primals: Sequence[np.ndarray], axes: int) -> np.ndarray:
    """A checksum for each element of a batch, in an array that broadcasts to its shape.

    Each primal starts with that many `axes` of the batch, on which it has size 1 if it is shared.
    """
    total = np.full((1,) * (axes + 1), kind, np.uint64)
    for primal in primals:
        if primal.nbytes:
            rows = np.ascontiguousarray(primal.reshape(*primal.shape[:axes], -1))
            total = total * _FACTORS[0] + _weighted_words(rows)
    # Only the upper half of a product depends on all the bits of its factors.
    return (total * _FACTORS[0] >> 32)[..., 0]


def _weighted_words(rows: np.ndarray) -> np.ndarray:
    """A weighted sum of all the bits of each row, as a row of one number."""
    words = rows.view(f"u{min(rows.itemsize, 4)}")
    period = len(_FACTORS)
    if words.shape[-1] <= period:
        return words @ _FACTORS[: words.shape[-1], None]
    whole = words.shape[-1] - words.shape[-1] % period
    periods = words[..., :whole].reshape(*words.shape[:-1], -1, period)
    folded = periods.sum(-2, words.dtype)
    folded[..., : words.shape[-1] - whole] += words[..., whole:]
    return folded @ _FACTORS[:, None]


def sign(handles: np.ndarray, sums: np.ndarray) -> None:
    """Write the `checksums` of a batch into its handles."""
    handles[..., _CHECKSUM] = sums


def key_of(kind: int, handle: np.ndarray) -> Hashable:
    # The handle of a vectorized call matches no pullback once it is sliced or reordered.
    return kind, handle.shape, handle[..., :_CHECKSUM].tobytes()


def key_of_rebuilt(kind: int, handle: np.ndarray, primals: Sequence[np.ndarray]) -> Hashable:
    """The handle may be that of another call, so this key also depends on all of `primals`."""
    return key_of(kind, handle), *(zlib.crc32(primal.tobytes()) for primal in primals)


def are_stray(body: Body, handles: np.ndarray) -> np.ndarray:
    """Which rows of `handles` cannot be from a call of `body`."""
    process = handles[..., 0]
    return (process == 0) | ((process == _PROCESS) & (handles[..., _BODY] != body.number))


def serial_of(handle: np.ndarray) -> int:
    """The serial number in the first row, or -1 if this process did not make that row."""
    if handle.size and handle.flat[0] == _PROCESS:
        return int(handle.flat[1])
    return -1


def _serials_in(handles: np.ndarray) -> set[int]:
    ours = handles[handles[..., 0] == _PROCESS]
    return set(ours[:, 1].tolist())


def _finite(values: np.ndarray) -> np.ndarray:
    """`values`, with zero in place of each one that is not finite.

    One infinite value, such as a masked logit, must not hide a change in the others.
    """
    is_finite = np.isfinite(values)
    if is_finite.all():
        return values
    return np.where(is_finite, values, np.zeros((), values.dtype))


def _digest(rows: np.ndarray) -> np.ndarray:
    """A weighted sum of each row. It moves by about the norm of any change to that row."""
    period = len(_WEIGHTS)
    wide = np.complex128 if rows.dtype.kind == "c" else np.float64
    whole = rows.shape[1] - rows.shape[1] % period
    with np.errstate(all="ignore"):
        total = rows[:, whole:].astype(wide) @ _WEIGHTS[: rows.shape[1] - whole]
        if whole:
            total += rows[:, :whole].reshape(len(rows), -1, period).sum(1, wide) @ _WEIGHTS
        return total.real + math.sqrt(2) * total.imag


def matches(
    handle: np.ndarray, sums: Callable[[], np.ndarray], outputs: Sequence[np.ndarray]
) -> bool:
    """Whether `outputs` are, up to rounding, those for which `handle` was made.

    Rows that were not made for arguments with the checksums `sums()` are passed over.
    """
    rows = handle.reshape(-1, handle.shape[-1])
    if not len(rows):
        return True
    differs = np.zeros(len(rows), np.bool_)
    digests = rows[:, _DIGESTS:].copy().view(np.float64)
    for before, output in zip(digests.T, outputs):
        values = _finite(output.reshape(len(rows), -1))
        with np.errstate(all="ignore"):
            norms = np.linalg.norm(np.abs(values).astype(np.float64), axis=1)
            allowed = norms * (_TOLERANCE + 4 * float(jnp.finfo(output.dtype).eps))
            now = _digest(values)
            same = (abs(now - before) <= allowed) | ~(np.isfinite(now) | np.isfinite(before))
        differs |= ~same
    if not differs.any():
        return True
    ours = (rows[:, 0] == _PROCESS) & (handle[..., _CHECKSUM] == sums()).ravel()
    return not differs[ours].any()


class _Keeper:
    """Marks an entry of a store as in use, and drops the entry when this object is collected."""

    def __init__(self, store: Store, serial: int) -> None:
        store.in_use.add(serial)
        weakref.finalize(self, store.drop, serial).atexit = False


def _hold_with(array: jax.Array, keepers: list[_Keeper]) -> None:
    """Keep `keepers` alive until `array` is collected."""
    weakref.finalize(array, keepers.clear).atexit = False


def free_with(array: jax.Array, body: Body, handle: np.ndarray) -> None:
    """Free the entry of `handle` along with the array that holds it."""
    _hold_with(array, [_Keeper(store_of(body), serial_of(handle))])


def free_with_handles(saved: Iterable[tuple[Store, int]], results: object) -> None:
    """Free each entry that a finished call has saved, once none of its results holds a handle."""
    leaves = jax.tree.leaves(results)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
        return  # An eager `jax.vjp` keeps the handles to itself.
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array) and _may_be_handles(leaf)]
    if not all(array.is_fully_addressable for array in arrays):
        return
    # A keeper that no array holds is collected when this function returns, which frees its entry.
    keepers = {serial: _Keeper(store, serial) for store, serial in saved}
    for array in arrays:
        named = _serials_on_devices(array) & keepers.keys()
        if named:
            _hold_with(array, [keepers[serial] for serial in named])


def _serials_on_devices(array: jax.Array) -> set[int]:
    serials: set[int] = set()
    with jax.transfer_guard("allow"):
        for shard in array.addressable_shards:
            # JAX would cache the result of `np.asarray(array)`, and the cached value would keep
            # the array from being donated. So each shard is copied instead.
            serials |= _serials_in(np.array(shard.data))
    return serials


def _may_be_handles(array: jax.Array) -> bool:
    is_rows = array.dtype == np.uint32 and array.ndim > 0 and array.shape[-1] > _DIGESTS
    return is_rows and (array.shape[-1] - _DIGESTS) % 2 == 0
