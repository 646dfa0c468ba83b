"""Programs that JAX has queued: waiting for them, and cleaning up after those that failed.

JAX gives each thread a token for each ordered effect, which one program hands to the next. The
token of a failed program fails every later one, so it has to be dropped.
"""

import contextlib
import functools
import logging
import operator
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from placement._compat import effects, isolation
from placement._compat.effects import Token, Tokens
from placement._compat.tracing import Device
from placement._host import clients, failures, jobs

_logger = logging.getLogger("placement")
_backends: set[Any] = set()
_thread = threading.local()
_watched: dict[threading.Thread, Tokens] = {}


def _latest_tokens() -> list[Token]:
    """The tokens of this thread's last programs with effects, whether those were ours or not."""
    tokens = Tokens()
    latest = [*tokens.by_device.values()]
    ordered = tokens.by_effect.get(effects.ORDERED)
    if ordered is not None:
        latest.append(ordered)
    return latest


def settled_tokens() -> list[Token]:
    """Wait for this thread's programs with effects, log any failure, and return their tokens."""
    tokens = _latest_tokens()
    settled = getattr(_thread, "settled", ())
    # Waiting costs a good part of a small call, even for a token that is ready. So the wait is
    # skipped if the tokens are the ones that this thread waited for last time.
    if tokens and (len(tokens) != len(settled) or any(map(operator.is_not, tokens, settled))):
        drop_failed_tokens(log=True)
        tokens = _thread.settled = _latest_tokens()
    return tokens


def wait_for_programs_since(earlier: Sequence[Token]) -> None:
    """Wait for what this thread has dispatched since `earlier = settled_tokens()`."""
    for token in _latest_tokens():
        if id(token) not in map(id, earlier):
            token.block_until_ready()


def _failure_of(token: Token) -> Exception | None:
    try:
        token.block_until_ready()
    except Exception as error:
        return error
    return None


def own_tokens() -> list[Token]:
    """All the tokens of this thread, with those of JAX's own ordered effects."""
    tokens = Tokens()
    return [*tokens.by_device.values(), *tokens.by_effect.values()]


def first_failure(tokens: list[Token]) -> Exception | None:
    """Wait for all of `tokens`, and return the error of the first one that failed, if any did."""
    errors = [_failure_of(token) for token in tokens]
    return next(filter(None, errors), None)


def _is_ours(error: Exception) -> bool:
    return failures.number_in(error) is not None or failures.quotes_interrupt(error)


def drop_failed_tokens(log: bool = False) -> None:
    """Drop the tokens of this thread that failures of ours have spoilt."""
    tokens = Tokens()
    found = None
    for table in (tokens.by_effect, tokens.by_device):
        for key, token in list(table.items()):
            error = _failure_of(token)
            if error and (key is effects.ORDERED or _is_ours(error)):
                found = error
                del table[key]
    if found and log:
        _logger.error("An earlier call failed on the host: %s", found)


def wait_for_ordered_effects() -> None:
    """Wait for this thread's exact effects. A failure is logged, as nobody else may see it."""
    if threading.current_thread() not in _watched:
        _watch_this_thread()
    token = Tokens().by_effect.get(effects.ORDERED)
    if token is not None and _failure_of(token):
        drop_failed_tokens(log=True)


def _watch_this_thread() -> None:
    # `Thread.is_alive` is not safe here: before Python 3.13, a Ctrl-C during that call marks a
    # live thread as ended.
    alive = set(threading.enumerate())
    for thread, tokens in list(_watched.items()):
        if thread not in alive and all(map(effects.is_settled, tokens.by_effect.values())):
            _watched.pop(thread, None)
    _watched[threading.current_thread()] = Tokens()


def watch(backend: object) -> None:
    """Note that programs on `backend` may call back."""
    _backends.add(backend)
    _watch_this_thread()


@functools.cache
def _trivial_program(device: Device) -> jax.stages.Compiled:
    sharding = jax.sharding.make_single_device_sharding(device)
    fun = jax.jit(lambda x: x + x, in_shardings=sharding, out_shardings=sharding)
    return fun.lower(jax.ShapeDtypeStruct((), np.float32)).compile()


def _wait_for_device(device: Device) -> None:
    """Wait for the programs queued on `device`, by queuing one more."""
    with jax.transfer_guard("allow"), contextlib.suppress(jax.errors.JaxRuntimeError):
        _trivial_program(device)(np.float32(0)).block_until_ready()


def wait_for_effects() -> None:
    """Wait for the programs with effects of all watched threads. Their errors are not raised."""
    for tokens in list(_watched.values()):
        for token in list(tokens.by_device.values()):
            _failure_of(token)


def wait() -> None:
    """Wait for all that is queued on the watched backends. Its errors are not raised here."""
    if clients.current_depth():
        return  # The caller is a Python body, and one of those programs is waiting for it.
    # A client keeps the order of each thread's programs, but not between threads.
    wait_for_effects()
    for backend in _backends.copy():
        for device in backend.local_devices():
            isolated = isolation.Isolation(device, clients.settings(), moving=False)
            isolated.around(_wait_for_device)(device)


def _leave_programs_to_parent() -> None:
    _backends.clear()
    _watched.clear()


jobs.after_fork(_leave_programs_to_parent)
