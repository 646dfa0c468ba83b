"""XLA's threads flush subnormal numbers to zero. NumPy and SciPy get the ordinary mode back."""

import ctypes
import ctypes.util
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

# Half of this is zero exactly when the calling thread flushes.
SMALLEST_NORMAL = sys.float_info.min
_Environment = ctypes.c_char * 64

# The floating-point environment of an ordinary thread (False), and of one that flushes (True).
_environments: dict[bool, ctypes.Array[ctypes.c_char]] = {}


@functools.cache
def _math_library() -> ctypes.PyDLL:
    if sys.platform == "win32":
        return ctypes.PyDLL("ucrtbase")
    process = ctypes.PyDLL(None)
    if hasattr(process, "fesetenv"):
        return process
    return ctypes.PyDLL(ctypes.util.find_library("m"))


def remember() -> None:
    """Note this thread's environment. Call it on an ordinary thread before the other functions."""
    flushes = not SMALLEST_NORMAL * 0.5
    if flushes not in _environments:
        environment = _Environment()
        _math_library().fegetenv(environment)
        _environments[flushes] = environment


def stop_flushing() -> None:
    if False in _environments:
        _math_library().fesetenv(_environments[False])


def without_flushing(fun: Callable[..., T], args: Sequence[object]) -> T:
    """Call `fun` in the ordinary environment, on a thread that flushes."""
    if len(_environments) < 2:
        remember()
    if len(_environments) < 2:
        return fun(*args)
    switch = _math_library().fesetenv
    try:
        switch(_environments[False])
        return fun(*args)
    finally:
        switch(_environments[True])
