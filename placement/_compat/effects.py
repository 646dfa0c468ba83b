"""The JAX effects of `on_host.effect`, and the runtime tokens that keep them in order."""

import contextlib
import logging
import sys
import threading
from types import FrameType
from typing import Any

from jax._src import callback, config, dispatch, effects

from placement._compat import counts
from placement._errors import PlacementError

_logger = logging.getLogger("placement")
_failures = 0
_this_thread = threading.local()
_watched: dict[threading.Thread, dict[str, Any]] = {}


class _Ordered(effects.Effect):
    def __str__(self) -> str:
        return "OnHostEffect"

    def __hash__(self) -> int:
        # JAX feeds each effectful program the token of the thread's last one. A failed program
        # leaves a failed token, which fails every later call. Looking up the token by this
        # effect is the only code of ours that a plain `jax.jit` runs before it dispatches.
        if not hasattr(_this_thread, "checked"):
            _this_thread.checked = None
            watch_this_thread()
        if _failures:
            _check_ordered_token()
        if config.transfer_guard_host_to_device.value not in (None, "allow"):
            _make_first_token(sys._getframe(1))
        # Behind a `jit` whose trace JAX has cached, this is also all that runs of ours.
        if problem := counts.hoisting_problem():
            raise PlacementError(f"An `on_host.effect` call in a jitted function {problem}")
        return id(self)


class _Unordered(effects.Effect):
    def __str__(self) -> str:
        return "OnHostEffect(exact=False)"


def note_failure() -> None:
    """Tell every thread to check its token before its next effectful call."""
    global _failures
    _failures += 1


def wait_for_effects() -> None:
    """Wait for this thread's effectful programs, and raise what they raised."""
    tokens = dispatch.runtime_tokens
    for token in [*tokens.current_tokens.values(), *tokens.output_runtime_tokens.values()]:
        token.block_until_ready()


def drop_failed_tokens() -> Exception | None:
    """Drop this thread's failed tokens. Returns the error of one."""
    _this_thread.failures = _failures
    tokens, found = dispatch.runtime_tokens, None
    for table in (tokens.current_tokens, tokens.output_runtime_tokens):
        for key, token in list(table.items()):
            try:
                token.block_until_ready()
            except Exception as error:
                found = error
                if key is ORDERED:
                    _this_thread.checked = token  # Or hashing the key would check it again.
                del table[key]  # pyright: ignore[reportArgumentType]
    return found


def _drop_and_log() -> None:
    # It is logged, since nobody may ever look at the results of the call that failed.
    if error := drop_failed_tokens():
        _logger.error("An earlier call failed on the host: %s", error)


def forget_earlier_failures() -> None:
    """Keep the failure of a call that did not block from being raised by the next that does."""
    if _failures and getattr(_this_thread, "failures", 0) != _failures:
        _drop_and_log()


def _check_ordered_token() -> None:
    for effect, token in list(dispatch.runtime_tokens.current_tokens.items()):
        if effect is ORDERED and token is not _this_thread.checked:
            _this_thread.checked = token
            try:
                token.block_until_ready()  # As JAX does before it dispatches.
            except Exception:
                _drop_and_log()


def _make_first_token(caller: FrameType) -> None:
    """JAX makes a thread's first token from a NumPy array, which `transfer_guard` would refuse."""
    tokens = dispatch.runtime_tokens
    is_missing = not any(effect is ORDERED for effect in tokens.current_tokens)
    if is_missing and caller.f_code.co_name == "get_token_input":
        with config.transfer_guard("allow"):
            tokens.get_token_input(ORDERED, caller.f_locals["devices"])


def watch_this_thread() -> None:
    """Let `wait_for_all_threads` see this thread's tokens, also after it has ended."""
    for thread in list(_watched):
        state = _watched.get(thread, {})
        tokens = list(state.get("current_tokens", {}).values())
        if not thread.is_alive() and all(_is_settled(token) for token in tokens):
            _watched.pop(thread, None)
    _watched[threading.current_thread()] = vars(dispatch.runtime_tokens)


def _is_settled(token: Any) -> bool:
    try:
        return token._buf.is_ready()
    except Exception:
        return True


def wait_for_all_threads() -> None:
    """Wait for the effectful programs of every watched thread. Their errors stay theirs."""
    for state in list(_watched.values()):
        for token in list(state["output_runtime_tokens"].values()):
            with contextlib.suppress(Exception):
                token.block_until_ready()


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
