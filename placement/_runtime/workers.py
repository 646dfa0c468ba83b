"""Running a body on another thread: to time it out, or to leave a TPU's callback thread."""

import ctypes
import queue
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from placement._errors import HostTimeout
from placement._runtime import activity


class _Worker:
    """A daemon thread, since a body that never returns must not keep the process alive."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name="placement-body", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        try:
            while self._serve_one():
                pass
        except HostTimeout:
            pass  # Sent to stop a body that had just finished.

    def _serve_one(self) -> bool:
        job = self.jobs.get()
        if job is None:
            return False
        try:
            self.results.put((True, job()))
        except BaseException as error:
            self.results.put((False, error))
        return True

    def abandon(self) -> None:
        self.jobs.put(None)
        interrupt(self.thread.ident or 0, HostTimeout)


_idle: list[_Worker] = []


def prepare() -> None:
    """Have a worker ready. Some Pythons start no thread at exit, when effects may be pending."""
    if not _idle:
        _idle.append(_Worker())


def interrupt(thread: int, error: type[BaseException]) -> None:
    """Raise `error` in a thread, the next time that it runs Python code."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


def stack_of(thread: int) -> str:
    frame = sys._current_frames().get(thread)
    return "".join(traceback.format_stack(frame)) if frame else ""


def run(job: Callable[[], Any], label: str, timeout: float | None) -> Any:
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _Worker()
    thread = worker.thread.ident or 0
    worker.jobs.put(job)
    activity.delegates[threading.get_ident()] = thread
    try:
        succeeded, result = worker.results.get(timeout=timeout)
    except queue.Empty:
        stack = stack_of(thread)
        worker.abandon()
        raise HostTimeout(
            f"{label} ran past its timeout of {timeout} s. Raise `timeout=`, or find why it is "
            f"slow. It was at:\n{stack}"
        ) from None
    except BaseException:
        worker.abandon()
        raise
    finally:
        activity.delegates.pop(threading.get_ident(), None)
    _idle.append(worker)
    if not succeeded:
        raise result
    return result
