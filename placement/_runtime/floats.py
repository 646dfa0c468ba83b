"""Ordinary floating-point behaviour on threads where XLA flushes subnormal numbers to zero."""

import ctypes
import ctypes.util
import functools
import sys
from collections.abc import Callable
from typing import Any

# `SMALLEST_NORMAL * 0.5` is zero exactly when the calling thread flushes.
SMALLEST_NORMAL = sys.float_info.min
_Environment = ctypes.c_char * 64


@functools.cache
def _library() -> Any:
    if sys.platform == "win32":
        return ctypes.PyDLL("ucrtbase")
    process = ctypes.PyDLL(None)
    return process if hasattr(process, "fesetenv") else ctypes.PyDLL(ctypes.util.find_library("m"))


_ordinary = _Environment()
_flushing = _Environment()
_seen: set[bool] = set()


def _remember() -> None:
    flushes = not SMALLEST_NORMAL * 0.5
    _library().fegetenv(_flushing if flushes else _ordinary)
    _seen.add(flushes)


def prepare() -> None:
    """Learn the ordinary environment from the calling thread."""
    if False not in _seen:
        _remember()


def unflushed(fun: Callable[..., Any], *args: Any) -> Any:
    """Call `fun` in the ordinary environment, from a thread that flushes."""
    if True not in _seen:
        _remember()
    if False not in _seen:
        return fun(*args)
    switch = _library().fesetenv
    switch(_ordinary)
    try:
        return fun(*args)
    finally:
        switch(_flushing)
