"""Ctrl-C while the main thread is inside XLA, waiting for a body on another thread.

Python handles signals only on the main thread, which may not get to run until the body returns.
A wakeup descriptor is the one way for another thread to learn of the signal.
"""

import functools
import signal
import socket
import threading

from placement._runtime import activity, workers

_awaited: list[str] = []


def interrupt(program: str | None = None) -> None:
    """Raise `KeyboardInterrupt` in the running crossings of one program, or of all."""
    for label, thread in activity.running.copy().values():
        if program in (None, label.program) and thread != threading.main_thread().ident:
            workers.interrupt(thread)


def _relay(signals: socket.socket) -> None:
    while numbers := signals.recv(64):
        if (
            signal.SIGINT in numbers
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            for program in list(_awaited):
                interrupt(program)


@functools.cache
def _sender() -> int:
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_relay, args=(receiver,), name="placement-signals", daemon=True).start()
    return sender.detach()  # It stays open for the life of the process.


def listen(program: str) -> None:
    """Relay Ctrl-C to `program` until `stop`, unless an event loop has the wakeup descriptor."""
    if _awaited or threading.get_ident() != threading.main_thread().ident:
        return
    before = signal.set_wakeup_fd(_sender(), warn_on_full_buffer=False)
    if before == -1:
        _awaited.append(program)
    else:
        signal.set_wakeup_fd(before)


def stop(program: str) -> None:
    if _awaited == [program] and threading.get_ident() == threading.main_thread().ident:
        signal.set_wakeup_fd(-1)
        _awaited.clear()
