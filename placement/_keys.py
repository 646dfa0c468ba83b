"""Keys for caches."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Same:
    """Equal only for the very same object, which it keeps alive. The object need not hash."""

    __slots__ = ("value",)

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


class Keyed(Generic[T]):
    """A value that is compared by a key, as an argument of a function under `lru_cache`.

    It remembers its hash, so that one inside another's key costs nothing.
    """

    __slots__ = ("_hash", "_key", "value")

    def __init__(self, key: Hashable, value: T) -> None:
        self._key = key
        self._hash = hash(key)
        self.value = value

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Keyed) and other._key == self._key
