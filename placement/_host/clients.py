"""Private CPU clients, one for each depth of nesting.

A client admits a fixed number of running programs. If a body's work went to the client of the
program that is waiting for it, it could wait for a slot that its own caller holds. So a program
at depth `n` runs its Python bodies on the client of depth `n + 1`. Traced segments call nothing,
and share the client of depth 0.
"""

import dataclasses
import threading

from placement._compat import context, effects, isolation
from placement._compat.tracing import Device
from placement._errors import PlacementError
from placement._targets.precision import default_precision_on_host

MAX_DEPTH = 16

_lock = threading.Lock()
_devices: dict[int, Device] = {}


class _Nesting(threading.local):
    depth = 0


# `BodyRunner` sets its depth around each body.
nesting = _Nesting()


def require_hooks() -> None:
    """Refuse a callback, before it can start, on a JAX that lacks what it needs to run."""
    isolation.CLIENTS.require()
    effects.TOKENS.require()


def device_at(depth: int) -> Device:
    with _lock:
        if depth not in _devices:
            _devices[depth] = isolation.new_cpu_device()
        return _devices[depth]


def current_depth() -> int:
    """How many Python bodies enclose the calling code."""
    return nesting.depth


def depth_for_body(name: str) -> int:
    """The depth of a Python body of the program that is being run or lowered on this thread."""
    depth = current_depth() + 1
    if depth > MAX_DEPTH:
        raise PlacementError(
            f"`{name}` is called inside {MAX_DEPTH} other Python bodies, which is the limit. If it "
            "calls itself, make the inner calls go to the unmarked function."
        )
    return depth


def settings() -> context.Settings:
    """The calling thread's JAX settings, as a private client should apply them."""
    current = context.Settings.current()
    if current.matmul_precision is None:
        return current
    precision = default_precision_on_host(current.matmul_precision)
    return dataclasses.replace(current, matmul_precision=precision)
