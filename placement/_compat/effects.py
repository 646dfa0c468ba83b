"""The JAX effects of `on_host.effect`, and the runtime tokens that keep them in order."""

import logging
import sys
import threading
from typing import Any

from jax._src import callback, dispatch, effects

_logger = logging.getLogger("placement")
_failures = 0
_this_thread = threading.local()


class _Ordered(effects.Effect):
    def __str__(self) -> str:
        return "OnHostEffect"

    def __hash__(self) -> int:
        # JAX feeds each effectful program the token of the thread's last one. A failed program
        # leaves a failed token, which fails every later call. Looking up the token by this
        # effect is the only code of ours that a plain `jax.jit` runs before it dispatches.
        if _failures and getattr(_this_thread, "failures", 0) != _failures:
            _drop_failed_token()
        return id(self)


class _Unordered(effects.Effect):
    def __str__(self) -> str:
        return "OnHostEffect(exact=False)"


ORDERED = _Ordered()
# JAX refuses to batch a `cond`, or a `while` with a batched predicate, only for its own effect.
EXACT = frozenset({ORDERED, callback._IOEffect})
INEXACT = frozenset({_Unordered()})

for _allowed in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.partial_eval_kept_effects,
):
    _allowed.add_type(_Ordered)
    _allowed.add_type(_Unordered)
effects.ordered_effects.add_type(_Ordered)
effects.shardable_ordered_effects.add_type(_Ordered)
effects.remat_allowed_effects.add_type(_Unordered)


def note_failure() -> None:
    """Tell every thread to check its token before its next effectful call."""
    global _failures
    _failures += 1


def _drop_failed_token() -> None:
    seen, _this_thread.failures = getattr(_this_thread, "failures", 0), _failures
    tokens = dispatch.runtime_tokens.current_tokens
    token: Any = tokens.get(ORDERED)
    try:
        if token is not None and not token._buf.is_ready():
            _this_thread.failures = seen
        elif token is not None:
            token.block_until_ready()
    except Exception as error:
        del tokens[ORDERED]
        _logger.error("An earlier call with host effects failed: %s", error)


def _pending_tokens() -> list[Any]:
    tokens = dispatch.runtime_tokens
    return [*tokens.current_tokens.values(), *tokens.output_runtime_tokens.values()]


def wait_for_effects() -> None:
    """Wait for this thread's effectful programs, and raise what they raised."""
    for token in _pending_tokens():
        token.block_until_ready()


def forget_failed_effects() -> None:
    """Drop this thread's failed tokens, once their error has been raised."""
    tokens = dispatch.runtime_tokens
    _this_thread.failures = _failures
    for table in (tokens.current_tokens, tokens.output_runtime_tokens):
        for key, token in list(table.items()):
            try:
                token.block_until_ready()
            except Exception:
                del table[key]  # pyright: ignore[reportArgumentType]


def scan_is_hoisting() -> bool:
    """Whether `grad` of a scan is looking for loop-invariant work, to run it once.

    It takes for invariant whatever partial evaluation does not stage, effects included. Staging
    an effect in all partial evaluation would break `custom_jvp` and `linearize` of `while_loop`,
    and nothing but the stack tells this use from those.
    """
    frame = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name in ("_scan_known_hoisting", "_scan_partial_eval_custom"):
            return True
    return False


def is_refusal(error: BaseException) -> bool:
    """Whether JAX raised `error` because a transformation cannot keep an effect's count."""
    texts = (
        "IO effect not supported in vmap-of-cond",
        "IO effects not supported in while_loop",
        "Effects not supported in partial-eval of `checkpoint`",
    )
    return any(text in str(error) for text in texts)
