"""Private CPU clients, one for each depth of nesting.

A client admits a fixed number of running programs. If a body's work went to the client of the
program that is waiting for it, it could wait for a slot that its own caller holds. So a program
at depth `n` runs its Python bodies on the client of depth `n + 1`. Traced segments call nothing,
and share the client of depth 0.
"""

import threading
from typing import Any

from placement._compat import runtime
from placement._errors import PlacementError

MAX_DEPTH = 16

_lock = threading.Lock()
_devices: dict[int, Any] = {}
_depths: dict[Any, int] = {}


def device_at(depth: int) -> Any:
    with _lock:
        if depth not in _devices:
            _devices[depth] = runtime.new_cpu_device()
            _depths[_devices[depth]] = depth
        return _devices[depth]


def current_depth() -> int:
    """How many Python bodies enclose the calling code."""
    return _depths.get(runtime.default_device(), 0)


def device_for_body(name: str) -> Any:
    """The device for a Python body of the program that is being run or lowered on this thread."""
    depth = current_depth() + 1
    if depth > MAX_DEPTH:
        raise PlacementError(
            f"`{name}` is called inside {MAX_DEPTH} other Python bodies, which is the limit. If it "
            "calls itself, make the inner calls go to the unmarked function."
        )
    return device_at(depth)
