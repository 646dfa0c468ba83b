"""Ctrl-C while the main thread is inside XLA.

Python raises `KeyboardInterrupt` only on the main thread, and only when that runs Python code. We
leave that as it is, and add two things during a blocking call.

- If the program calls back on another thread, the main one may not run until the program ends. The
  wakeup descriptor is the one way for another thread to learn of the signal. So we borrow that,
  and pass all that arrives on to its owner.
- If the program calls back on the main thread, Python raises as the next callback is entered,
  before any `try` of ours. That is harmless except on a GPU. There a handler of ours defers the
  exception until the callback can catch it.
"""

# The functions of `signal` wrap these in conversions to enums, which cost more than a crossing.
import _signal  # pyright: ignore[reportMissingImports]
import contextlib
import ctypes
import functools
import os
import selectors
import signal
import socket
import threading
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Protocol, TypeVar

from placement._host import jobs
from placement._targets import target

F = TypeVar("F", bound=Callable[..., object])
T = TypeVar("T")

_SIGINT = int(signal.SIGINT)
_NO_DESCRIPTOR = -1
# Larger than C's `struct sigaction` on any system.
_SignalAction = ctypes.c_char * 512
# Python does not tell whether the owner of a descriptor wanted that warning.
_set_descriptor = functools.partial(signal.set_wakeup_fd, warn_on_full_buffer=False)

_shielded: set[CodeType] = set()


class Call(Protocol):
    """A blocking call on the main thread.

    Attributes:
        owes_interrupt: Whether a `KeyboardInterrupt` was deferred, and is still to be raised.
    """

    owes_interrupt: bool

    def interrupt(self) -> None:
        """End the call's program."""


def shielded(fun: F) -> F:
    """On a GPU, defer a Ctrl-C in the code of `fun` itself. What it calls can still get one."""
    _shielded.add(fun.__code__)
    return fun


class _Relay:
    """A wakeup descriptor, and the thread that reads it.

    Attributes:
        call: The main thread's outermost blocking call, if it is in one.
        owners_descriptor: The one that was set before ours, such as that of an event loop.
    """

    def __init__(self) -> None:
        self.call: Call | None = None
        self.owners_descriptor = _NO_DESCRIPTOR
        self.main_thread = threading.main_thread().ident
        self.defers = any(platform.raises_unsafely for platform in target.at_hand())
        # Held while signals are read and acted on.
        self._reading = threading.Lock()
        self._receiver, sender = socket.socketpair()
        self._receiver.setblocking(False)
        sender.setblocking(False)
        # It stays open for the life of the process.
        self.descriptor = sender.detach()
        with contextlib.suppress(RuntimeError):  # Some Pythons start no thread at exit.
            jobs.start_thread("placement-signals", self._serve)

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._receiver, selectors.EVENT_READ)
            while selector.select():
                self.read()

    def read(self) -> None:
        """Act on the signals that have arrived. Each is one byte."""
        with self._reading, contextlib.suppress(BlockingIOError):
            signals = self._receiver.recv(4096)
            call = self.call
            if call is not None and _SIGINT in signals:
                call.interrupt()
            if self.owners_descriptor != _NO_DESCRIPTOR:
                _send(self.owners_descriptor, signals)


def _send(descriptor: int, signals: bytes) -> None:
    """Write to a wakeup descriptor, which may be full or closed, as Python itself would."""
    with contextlib.suppress(OSError):
        if os.name != "nt":
            os.write(descriptor, signals)
            return
        with socket.socket(fileno=socket.dup(descriptor)) as copy:
            copy.send(signals)


_relay = functools.cache(_Relay)


def _leave_relay_to_parent() -> None:
    """A child that a body forks must not send its own signals to the parent's call."""
    if _relay.cache_info().currsize and _relay().call is not None:
        _set_descriptor(_NO_DESCRIPTOR)
    _relay.cache_clear()


jobs.after_fork(_leave_relay_to_parent)


def listening(call: Call, fun: Callable[..., T], args: Sequence[object]) -> T:
    """Call `fun`. If this is the main thread's outermost call, Ctrl-C ends its program."""
    relay = _relay()
    if relay.call is not None or threading.get_ident() != relay.main_thread:
        return fun(*args)
    if _signal.getsignal(_SIGINT) not in _RAISING_HANDLERS:
        return fun(*args)  # The user's own handler decides what Ctrl-C means.
    # Ctrl-C can be raised after any call. So one call takes the descriptor and notes its owner's,
    # and one call gives it back.
    taken: list[int] = []
    giving_back = map(_set_descriptor, taken)
    try:
        relay.call = call
        taken.extend(map(signal.set_wakeup_fd, [relay.descriptor]))
        relay.owners_descriptor = taken[0]
        if relay.defers:
            return _deferring(call, fun, args)
        return fun(*args)
    finally:
        relay.call = None
        try:
            for replaced in giving_back:
                if replaced != relay.descriptor:
                    _set_descriptor(replaced)  # A body has set one of its own.
        except (OSError, ValueError):  # Its owner has closed it.
            _set_descriptor(_NO_DESCRIPTOR)


def forget_signals() -> None:
    """Call it once Ctrl-C has been raised, so that it is not also relayed to the next call."""
    relay = _relay()
    if relay.call is None:
        relay.read()


def _deferring(call: Call, fun: Callable[..., T], args: Sequence[object]) -> T:
    try:
        _set_python_handler(_defer_or_raise)
        return fun(*args)
    finally:
        # A body, or the function as it was traced, may have set a handler of its own.
        if _signal.getsignal(_SIGINT) is _defer_or_raise:
            _set_python_handler(signal.default_int_handler)
        if call.owes_interrupt:
            raise KeyboardInterrupt


def _defer_or_raise(_: int, frame: FrameType | None) -> None:
    call = _relay().call
    if call is None or frame is None or frame.f_code not in _shielded:
        raise KeyboardInterrupt
    call.owes_interrupt = True
    call.interrupt()


# Ctrl-C may have kept `_deferring` from removing ours, which then acts as Python's own.
_RAISING_HANDLERS = signal.default_int_handler, _defer_or_raise


def _set_python_handler(handler: object) -> None:
    """`signal.signal`, but a handler that C code has put in front of Python's stays there."""
    sigaction = _c_library().sigaction
    action = _SignalAction()
    sigaction(_SIGINT, None, action)
    try:
        _signal.signal(_SIGINT, handler)
    finally:
        sigaction(_SIGINT, action, None)


@functools.cache
def _c_library() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)
