"""Carrying an exception past JAX, which keeps only its text."""

import collections
import itertools
import re
import secrets
import threading
import traceback

from placement import _source
from placement._compat import effects
from placement._runtime.activity import Label

# Nobody claims the failures of a plain `jax.jit`, so only the newest are kept.
_CAPACITY = 256
_MARKER = re.compile(r"\[placement failure (\d+)\]")

_lock = threading.Lock()
_recent: collections.OrderedDict[int, BaseException] = collections.OrderedDict()
# A number fits an int32 flag, is never 0, and is unlikely to be in use in another process.
_numbers = itertools.count(secrets.randbits(30))


class HostFailure(Exception):
    """What a callback raises to fail its program. JAX's own error will quote it."""


def annotate(error: BaseException, label: Label) -> None:
    note = f"Raised on the host, in the segment {_source.describe(label.name, label.line)}."
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def record(error: BaseException, label: Label) -> int:
    """Keep `error`, with a note of where it came from. Returns its number."""
    annotate(error, label)
    with _lock:
        number = next(_numbers) % (2**31 - 1) + 1
        _recent[number] = error
        if len(_recent) > _CAPACITY:
            _recent.popitem(last=False)
    return number


def failure(number: int) -> HostFailure:
    effects.note_failure()
    error = _recent.get(number)
    if error is None:
        return HostFailure("A host segment failed, on another device or in another process.")
    return HostFailure(
        f"[placement failure {number}]\n{''.join(traceback.format_exception(error))}"
    )


def claim(error: BaseException) -> BaseException | None:
    """The host exception that made JAX raise `error`, if there is one."""
    match = _MARKER.search(str(error))
    with _lock:
        return _recent.pop(int(match[1]), None) if match else None
