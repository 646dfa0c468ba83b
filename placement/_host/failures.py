"""How the exception of a crossing appears in JAX's error, and how it is found there again.

JAX keeps only the text of a callback's exception. So the exception is kept under a random number,
which stands in that text and is also the value of the failure flag.
"""

import contextlib
import re
import secrets
import threading
import traceback
from collections.abc import Collection

_TAG = "placement failure"
_NUMBER = re.compile(rf"\[{_TAG} (\d+)\]")
# The last line of the traceback that JAX quotes, if Ctrl-C came as a callback was entered.
_INTERRUPT = re.compile(r"^KeyboardInterrupt:?\s*$", re.MULTILINE)
# Nobody claims the failures of a plain `jax.jit`, so a program keeps only its newest.
_MOST_KEPT = 256


class HostFailure(Exception):
    """What a callback raises to fail its program. JAX's own error will quote it."""

    def __init__(self, number: int, text: str | None) -> None:
        if text is None:
            text = "A host segment failed, on another device or in another process."
        super().__init__(f"[{_TAG} {number}]\n{text}")


class KeptFailures:
    """The failures of one program's crossings, by their numbers.

    Args:
        callers: The calls that are waiting for the program, as they come and go.

    Attributes:
        errors: The exceptions that one of those calls may still claim.
    """

    def __init__(self, callers: Collection[object]) -> None:
        self.errors: dict[int, BaseException] = {}
        self._texts: dict[int, str] = {}
        self._callers = callers
        self._lock = threading.RLock()

    def add(self, error: BaseException) -> int:
        """Keep `error`, and return its number."""
        number = _new_number()
        text = text_of(error)
        with self._lock:
            self._texts[number] = text
            # An exception holds its crossing's operands, so keep it only for a caller who waits.
            if self._callers:
                self.errors[number] = error
            if len(self._texts) > _MOST_KEPT:
                oldest = next(iter(self._texts))
                del self._texts[oldest]
                self.errors.pop(oldest, None)
        return number

    def text(self, number: int) -> str | None:
        return self._texts.get(number)

    def original_of(self, error: Exception) -> BaseException | None:
        """The exception that JAX's `error` stands for, which can be claimed once."""
        number = number_in(error)
        if number is not None:
            return self.errors.pop(number, None)
        if quotes_interrupt(error):
            return KeyboardInterrupt()
        return None

    def drop_unclaimed(self) -> None:
        with self._lock:
            if not self._callers:
                self.errors.clear()


def _new_number() -> int:
    """One that fits the flag, is not 0, and is unlikely to be in use here or in another process."""
    return 1 + secrets.randbelow(2**31 - 1)


def number_in(error: BaseException) -> int | None:
    """The number of the failure that an error of JAX's quotes."""
    match = _NUMBER.search(str(error))
    if match is None:
        return None
    return int(match[1])


def quotes_interrupt(error: BaseException) -> bool:
    return _INTERRUPT.search(str(error)) is not None


def text_of(error: BaseException) -> str:
    """Its traceback and message, as text that C++ can hold: no lone surrogate, and no NUL."""
    try:
        text = "".join(traceback.format_exception(error))
    except Exception:
        text = f"{type(error).__name__}, which cannot be shown"
    return text.encode("utf-8", "backslashreplace").decode().replace("\0", "\\0")


def add_note(error: BaseException, note: str) -> None:
    """Add `note` once, also to an exception that is frozen or has no `add_note` that works."""
    with contextlib.suppress(Exception):
        notes = list(getattr(error, "__notes__", ()))
        if note not in notes:
            object.__setattr__(error, "__notes__", [*notes, note])
