"""Disjoint sets."""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Groups(Generic[T]):
    """Items that start out alone, and are joined in pairs."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def _root(self, item: T) -> T:
        parent = self._parent
        while item in parent:
            parent[item] = parent.get(parent[item], parent[item])
            item = parent[item]
        return item

    def join(self, first: T, second: T) -> None:
        first, second = self._root(first), self._root(second)
        if first != second:
            self._parent[first] = second

    def split(self, items: Iterable[T]) -> list[list[T]]:
        """`items` by group. Groups and their members keep the given order."""
        members: dict[T, list[T]] = {}
        for item in items:
            members.setdefault(self._root(item), []).append(item)
        return list(members.values())
