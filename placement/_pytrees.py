"""Splitting a pytree into the arrays that cross and the leaves that stay as they are."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import jax
import jax.core
import numpy as np
from jax.extend.core import DebugInfo

from placement._compat import tracing
from placement._compat.tracing import Jaxpr, PyTreeDef
from placement._keys import Same

_BY_VALUE = (bool, int, float, complex, str, bytes)


def is_array(leaf: object) -> TypeGuard[jax.Array | np.ndarray | np.generic]:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind not in "OSUMmT" and leaf.dtype.names is None
    return isinstance(leaf, (jax.Array, jax.core.Tracer))


def overflows(leaf: object) -> bool:
    """Whether `leaf` is NumPy integers that JAX would wrap around, as it narrows them."""
    if not isinstance(leaf, (np.ndarray, np.generic)) or leaf.dtype.kind not in "iu":
        return False
    narrow = jax.dtypes.canonicalize_dtype(leaf.dtype)
    return narrow != leaf.dtype and not np.array_equal(leaf.astype(narrow), leaf)


def _is_dict(node: object) -> bool:
    """Whether JAX sorts the keys of `node`."""
    return type(node) in (dict, collections.defaultdict)


def _key_orders(tree: Any) -> Iterator[tuple[Any, ...]]:
    for node in filter(_is_dict, jax.tree.leaves(tree, is_leaf=_is_dict)):
        yield tuple(node)
        yield from _key_orders(list(node.values()))


def _reordered(tree: Any, orders: Iterator[tuple[Any, ...]]) -> Any:
    """`tree` with the keys of its dicts in `orders`, as `_key_orders` gives them.

    The dicts are changed in place, so they must not be the user's own.
    """

    def reorder(node: Any) -> Any:
        if _is_dict(node):
            for key in next(orders):
                node[key] = _reordered(node.pop(key), orders)
        return node

    return jax.tree.map(reorder, tree, is_leaf=_is_dict)


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays.

    Attributes:
        tree: The structure.
        leaves: Every leaf, with `None` in place of each array.
        slots: Where in `leaves` the arrays belong.
        orders: The order of the keys of each dict. Empty if every dict has its keys sorted.
    """

    tree: PyTreeDef
    leaves: tuple[Any, ...]
    slots: tuple[int, ...]
    orders: tuple[tuple[Any, ...], ...] = ()

    @property
    def is_plain(self) -> bool:
        """Whether it is only arrays, in tuples, lists and dicts with names as keys."""
        return len(self.leaves) == len(self.slots) and _is_plain(self.tree)

    def fill(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for slot, array in zip(self.slots, arrays):
            leaves[slot] = array
        filled = self.tree.unflatten(leaves)
        if self.orders:
            return _reordered(filled, iter(self.orders))
        return filled

    @functools.cached_property
    def _key(self) -> Hashable:
        leaves = (repr(x) if type(x) in _BY_VALUE else Same(x) for x in self.leaves)
        # Two structures are equal if their static fields are equal, even if one has 1 and the other
        # 1.0. The text of the structure tells those apart.
        return self.tree, str(self.tree), self.slots, self.orders, tuple(leaves)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key == other._key


def _is_plain(tree: PyTreeDef) -> bool:
    # The usual case is `(args, {})`: two tuples and a dict around the leaves.
    if tree.num_nodes == tree.num_leaves + 3 and tree == positional(tree.num_leaves):
        return True
    node = tree.node_data()
    if node is None:  # A leaf.
        return True
    kind, keys = node
    if kind is dict:
        is_known = all(type(key) is str for key in keys or ())
    else:
        is_known = kind in (tuple, list)
    return is_known and all(map(_is_plain, tree.children()))


@functools.lru_cache(maxsize=64)
def positional(count: int) -> PyTreeDef:
    """The structure of `(args, kwargs)` for that many positional arrays."""
    return jax.tree.structure(((0,) * count, {}))


def split(
    pytree: Any,
    crosses: Callable[[Any], bool] = is_array,
    is_leaf: Callable[[Any], bool] | None = None,
) -> tuple[list[Any], Skeleton]:
    unsorted = []

    def note_order(node: Any) -> bool:
        if _is_dict(node) and len(node) > 1 and list(node) != sorted(node):
            unsorted.append(node)
        return is_leaf is not None and is_leaf(node)

    leaves, tree = jax.tree.flatten(pytree, is_leaf=note_order)
    slots = tuple(i for i, leaf in enumerate(leaves) if crosses(leaf))
    arrays = [leaves[slot] for slot in slots]
    for slot in slots:
        leaves[slot] = None
    orders = ()
    if unsorted:
        orders = tuple(_key_orders(pytree))
    return arrays, Skeleton(tree, tuple(leaves), slots, orders)


def trace(
    fun: Callable[..., Any],
    arrays: Sequence[Any],
    crosses: Callable[[Any], bool] = is_array,
    info: DebugInfo = tracing.SEGMENT_INFO,
) -> tuple[Jaxpr, Skeleton]:
    """The jaxpr of `fun(*arrays)`, which may return any pytree, and that without its arrays."""
    skeletons = []

    def flat(*args: Any) -> list[Any]:
        outs, skeleton = split(fun(*args), crosses)
        skeletons.append(skeleton)
        return outs

    jaxpr = tracing.trace(flat, [jax.typeof(array) for array in arrays], info)
    return jaxpr, skeletons[0]
