"""Finding the user's own line."""

import functools
import inspect
import os
import traceback
from collections.abc import Iterable

import jax
from jax.extend import source_info_util

from placement._compat import tracing

_PACKAGE = os.path.dirname(__file__) + os.sep
_JAX = os.path.dirname(jax.__file__) + os.sep
_INSTALL_FOLDERS = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
source_info_util.register_exclusion(_PACKAGE)


@functools.lru_cache(maxsize=4096)
def _is_library(file: str) -> bool:
    if file.startswith((_PACKAGE, _JAX)):
        return True
    return not _INSTALL_FOLDERS.isdisjoint(file.split(os.sep))


def _first_of_user(frames: Iterable[tuple[str, int]]) -> str:
    for file, line in frames:
        if not _is_library(file):
            # No folder, so that plans are the same in every checkout.
            return f"{os.path.basename(file)}:{line}"
    return ""


def line_of(trace: tracing.Traceback) -> str:
    """The innermost `file:line` of a JAX traceback that is outside installed libraries."""
    return _first_of_user(tracing.user_frames(trace))


def current_line() -> str:
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        file = frame.f_code.co_filename
        if not _is_library(file) and not file.startswith(_STANDARD_LIBRARY):
            return f"{os.path.basename(file)}:{line}"
    return ""


def depth_of_user() -> int:
    """The `stacklevel` with which the calling function's warning names the user's line."""
    frames = traceback.walk_stack(inspect.currentframe())
    for depth, (frame, _) in enumerate(frames):
        if not _is_library(frame.f_code.co_filename):
            return depth
    return 1


def line_that_raised(error: BaseException) -> str:
    frames = traceback.walk_tb(error.__traceback__)
    return _first_of_user(reversed([(frame.f_code.co_filename, line) for frame, line in frames]))


def name_of(fun: object) -> str:
    while isinstance(fun, functools.partial):
        fun = fun.func
    return getattr(fun, "__name__", type(fun).__name__)


def describe(name: str, line: str) -> str:
    """How messages refer to a function."""
    return f"`{name}` ({line})" if line else f"`{name}`"
