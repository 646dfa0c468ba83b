"""The JAX effects of `on_host.effect`, and the runtime tokens that keep them in order."""

from typing import Any, Protocol

import jax
import jax.experimental
import jax.extend.core
from jax.extend.core import Effect

from placement._compat import hooks, releases

TOKENS = hooks.Group("A Python body, or a region on the callback route,")
_dispatch = TOKENS.names(
    "dispatch", "runtime_tokens runtime_tokens.current_tokens runtime_tokens.output_runtime_tokens"
)
_BUFFERS = hooks.Group(otherwise="The tokens of threads that have ended are kept until exit.")
_BUFFERS.attributes("jax.extend.core.Token()", jax.extend.core.Token(None), "_buf")


def _effect_of_io_callback(ordered: bool) -> Effect:
    (call,) = releases.equations_of(
        lambda _: jax.experimental.io_callback(print, None, ordered=ordered)
    )
    (effect,) = call.effects
    return effect


_OrderedIO: Any = type(_effect_of_io_callback(ordered=True))


# An effect's class decides where JAX allows it, so our effects inherit from JAX's own classes.
# A debug effect survives differentiation, and an ordered IO effect works on several devices.
class _Ordered(jax.debug.OrderedDebugEffect, _OrderedIO):
    def __str__(self) -> str:
        return "OnHostEffect"


class _Unordered(jax.debug.DebugEffect):
    def __str__(self) -> str:
        return "OnHostEffect(exact=False)"


ORDERED = _Ordered()
# For its own IO effect, JAX refuses to batch a `cond`, to batch the predicate of a `while`, and to
# differentiate a `remat`. All three would change how often an exact effect runs.
EXACT: frozenset[Effect] = frozenset({ORDERED, _effect_of_io_callback(ordered=False)})
INEXACT: frozenset[Effect] = frozenset({_Unordered()})
OURS = INEXACT | {ORDERED}
# Every effect that one of our own equations can have.
OF_MARKS = EXACT | INEXACT


class Token(Protocol):
    """Completes with a program that has effects. If that failed, waiting for it raises."""

    def block_until_ready(self) -> object: ...


class Tokens:
    """The tokens of the thread that makes this object. They stay readable after it has ended.

    Attributes:
        by_effect: For each ordered effect, the token that JAX feeds to the next program with it.
        by_device: For each device, the token of the last program with any effect.
    """

    def __init__(self) -> None:
        self._state = vars(_dispatch.runtime_tokens)

    @property
    def by_effect(self) -> dict[object, Token]:
        return self._state["current_tokens"]

    @property
    def by_device(self) -> dict[object, Token]:
        return self._state["output_runtime_tokens"]


def has_tokens() -> bool:
    """Whether this thread has tokens, as it does once it has dispatched a program with effects."""
    tokens = _dispatch.runtime_tokens
    return bool(tokens.output_runtime_tokens or tokens.current_tokens)


def is_settled(token: Any) -> bool:
    """Whether the program of a token in `by_effect` is known to have ended, well or badly."""
    if _BUFFERS.missing:
        return False
    buffer = token._buf
    try:
        return buffer.is_ready()
    except Exception:
        return True
