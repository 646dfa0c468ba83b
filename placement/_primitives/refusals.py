"""JAX's own refusals, said again with the function that caused them and the fix.

They are caught where JAX traces a marked function or transforms its equation, so all of a
`placement.jit` is covered. Code that is outside every mark gets JAX's own words.
"""

import contextvars
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend import source_info_util

from placement import _jaxprs, _source
from placement._compat import effects
from placement._compat.tracing import Jaxpr, Traceback
from placement._errors import HostGradientError, PlacementError, UncountableEffect
from placement._host.bodies import Body

# The call of an effect, and where it is in the user's code.
Site = tuple[Body, Traceback]

_IN_COND = "JAX repeats or merges what is inside a `cond` under `vmap` or `jacfwd`"
_IN_WHILE = "JAX repeats or merges what is inside a `while_loop` with a batched predicate"
_WITH_WHEN = {
    _IN_COND: " To run it for some elements only, use `placement.when` in place of the `cond`.",
    _IN_WHILE: (
        " To run it for some elements only, loop until all are done, with the `vmap` inside the "
        "loop and `placement.when` around the effect."
    ),
}
# JAX's words where it refuses an IO effect, and the reason in ours.
_CAUSES = {
    "IO effect not supported in vmap-of-cond": _IN_COND,
    "IO effects not supported in while_loop": _IN_WHILE,
    "Effects not supported in (partial-eval|AD) of `checkpoint`.*IO": (
        "JAX repeats or merges what is inside `remat` under `grad`"
    ),
}
_HOST_COTANGENT = "Expected cotangent type .*<host>"
_MOST_NAMED = 4

# The exact effects that this thread has traced inside the outermost mark so far.
_traced: contextvars.ContextVar[list[Site]] = contextvars.ContextVar("placement effects")


def note_effect(body: Body) -> None:
    """Remember that an exact effect is being traced, since JAX's refusal will not name it."""
    _traced.get([]).append((body, source_info_util.current().traceback))


class Explaining:
    """A context in which JAX traces a marked function, or transforms its equation.

    Args:
        params: Those of the equation. While the function is being traced, they lack `call_jaxpr`.
    """

    def __init__(self, params: dict[str, Any]) -> None:
        self._jaxpr: Jaxpr | None = params.get("call_jaxpr")
        self._owner = params.get("mark") or params.get("program")

    def __enter__(self) -> None:
        self._sites = _traced.get([])
        self._first = len(self._sites)
        self._outer = _traced.set(self._sites)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        _traced.reset(self._outer)
        if isinstance(error, Exception) and not isinstance(error, PlacementError):
            self._explain(error)

    def _explain(self, error: Exception) -> None:
        if isinstance(error, ValueError) and re.search(_HOST_COTANGENT, str(error)):
            raise self._gradient_in_host_memory() from error
        for words, cause in _CAUSES.items():
            if re.search(words, str(error)):
                self._blame_effects(cause, error)

    def _blame_effects(self, cause: str, error: Exception) -> None:
        if self._jaxpr is None:
            # The construct that JAX refuses was the last to be traced.
            raise miscounted(self._sites[self._first :][::-1], cause) from error
        if effects.ORDERED in self._jaxpr.effects:
            raise miscounted(sites_in([self._jaxpr], [effects.ORDERED]), cause) from error

    def _gradient_in_host_memory(self) -> PlacementError:
        if self._owner:
            where = _source.describe(self._owner.name, self._owner.line)
        else:
            where = _source.describe("progress", "")
        return HostGradientError(
            f"In the backward pass of {where}, a gradient is in host memory "
            "where JAX must sum it on the device. That happens when a loop closes over an array in "
            "host memory. Fetch that with `to_device` before the loop, or pass a stack of weights "
            "as the loop's input. A `shard_map` over a replicated one needs `check_vma=True`."
        )


def sites_in(jaxprs: Sequence[Jaxpr], kinds: Iterable[object]) -> list[Site]:
    """The calls of Python bodies that have one of the effects in `kinds`, at any depth."""
    eqns = _jaxprs.walk(eqn for jaxpr in jaxprs for eqn in jaxpr.eqns)
    calls = [eqn for eqn in eqns if "call" in eqn.params and not eqn.effects.isdisjoint(kinds)]
    bodies = [getattr(eqn.params["call"], "body", None) for eqn in calls]
    return [(body, eqn.source_info.traceback) for body, eqn in zip(bodies, calls) if body]


def describe(sites: Sequence[Site]) -> str:
    """The subject of a sentence that is about one of the effects at `sites`."""
    named = [
        _source.describe(body.name, _source.line_of(where) or body.line) for body, where in sites
    ]
    names = list(dict.fromkeys(named))
    if not names:
        # No site is known if the effect is in a function that JAX traced earlier or in a hijax
        # primitive, or if it is one of JAX's own.
        return "An effect or an `io_callback`"
    if len({body for body, _ in sites}) == 1:
        return f"The effect {names[0]}"
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += " and others"
    return f"One of the effects {listed}"


def miscounted(sites: Sequence[Site], cause: str) -> PlacementError:
    advice = _WITH_WHEN.get(cause, "")
    return UncountableEffect(
        f"{describe(sites)} cannot run exactly once here: {cause}. Move the effect out of it, or "
        f"pass `exact=False` to `on_host.effect` if extra calls do no harm.{advice}"
    )
