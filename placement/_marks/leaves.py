"""Splitting a pytree into the arrays that cross and the leaves that stay as they are."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import numpy as np

from placement._fingerprint import Same

_BY_VALUE = (bool, int, float, complex, str, bytes)


def is_array(leaf: object) -> bool:
    if isinstance(leaf, (np.ndarray, np.generic)):
        return leaf.dtype.kind not in "OSUMmT" and leaf.dtype.names is None
    return isinstance(leaf, (jax.Array, jax.core.Tracer))


@dataclass(frozen=True, eq=False)
class Skeleton:
    """A pytree without its arrays.

    Attributes:
        tree: The structure.
        leaves: Every leaf, with `None` in place of each array.
        slots: Where in `leaves` the arrays belong.
    """

    tree: Any
    leaves: tuple[Any, ...]
    slots: tuple[int, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        leaves = list(self.leaves)
        for slot, array in zip(self.slots, arrays):
            leaves[slot] = array
        return self.tree.unflatten(leaves)

    def _key(self) -> Hashable:
        leaves = (repr(x) if type(x) in _BY_VALUE else Same(x) for x in self.leaves)
        return self.tree, self.slots, tuple(leaves)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Skeleton) and self._key() == other._key()


def split(pytree: Any) -> tuple[list[Any], Skeleton]:
    leaves, tree = jax.tree.flatten(pytree)
    slots = tuple(i for i, leaf in enumerate(leaves) if is_array(leaf))
    arrays = [leaves[slot] for slot in slots]
    for slot in slots:
        leaves[slot] = None
    return arrays, Skeleton(tree, tuple(leaves), slots)
