"""`Search`: the one way to ask what a jaxpr holds, at any depth."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, Generic, Protocol, TypeVar

from jax.extend.core import JaxprEqn

from placement._compat import equations
from placement._compat.tracing import Jaxpr


class _Combinable(Protocol):
    def __or__(self, other: Any, /) -> Any: ...


T = TypeVar("T", bound=_Combinable)


class Search(Generic[T]):
    """Asks a question of each equation, combines the answers with `|`, and caches them by jaxpr.

    Args:
        nothing: The answer for a jaxpr without equations.
        own: The answer for one equation, without what is inside it.
        inside: The jaxprs of an equation that are searched too.
    """

    def __init__(
        self,
        nothing: T,
        own: Callable[[JaxprEqn], T],
        inside: Callable[[JaxprEqn], Iterable[Jaxpr]] = equations.subjaxprs,
    ) -> None:
        self._nothing = nothing
        self._own = own
        self._inside = inside
        self._known: weakref.WeakKeyDictionary[Jaxpr, T] = weakref.WeakKeyDictionary()

    def in_equation(self, eqn: JaxprEqn) -> T:
        found = self._own(eqn)
        for jaxpr in self._inside(eqn):
            found = self._combined(found, self.in_jaxpr(jaxpr))
        return found

    def in_jaxpr(self, jaxpr: Jaxpr) -> T:
        found = self._known.get(jaxpr)
        if found is None:
            found = self._nothing
            for eqn in jaxpr.eqns:
                found = self._combined(found, self.in_equation(eqn))
            self._known[jaxpr] = found
        return found

    def _combined(self, first: T, second: T) -> T:
        # Most equations add nothing, and `|` may be slow.
        if second is self._nothing:
            return first
        return first | second
