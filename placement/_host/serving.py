"""What runs in another process: it calls the user's functions, and pickles what they give.

These functions are sent by value, and use nothing else of this package. So a worker imports JAX
only if the body does, and it starts in a fraction of the time.
"""

import _thread
import contextlib
import copy
import ctypes
import importlib
import io
import math
import multiprocessing
import os
import pickle
import signal
import struct
import sys
import threading
import time
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

# Before each call, a worker of our own writes its position in the chunk and the time.
STAMP = "<dd"
# How many functions a worker keeps. That of an executor may serve any number of them.
_KEPT_FUNCTIONS = 32

# What became of one call: its kind, its seconds and its data.
#   "result": the pickled result.
#   "error": what `_described` gives.
#   "timeout": text that says where it was.
#   "unloadable": text that says why the function or its arguments could not be unpickled.
Report = tuple[str, float, Any]


def _state() -> dict[str, Any]:
    """What outlives a task. The globals of a function that is sent by value do not."""
    name = "_placement_worker"
    return vars(sys.modules.setdefault(name, types.ModuleType(name)))


def sent_classes() -> "weakref.WeakSet[type]":
    """The classes that this very process has sent by value. A forked child starts with none."""
    return _state().setdefault(f"classes of {os.getpid()}", weakref.WeakSet())


def loads(data: bytes, buffers: Any = None) -> Any:
    """Like `pickle.loads`, but it leaves the `sent_classes` as they are.

    cloudpickle knows such a class when it comes back, and sets all its attributes again. The
    user's own class would then have stale values, and methods that see a copy of their globals.
    """
    setter = "_class_setstate"
    if setter.encode() not in data:
        return pickle.loads(data, buffers=buffers)

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str, /) -> Any:
            found = super().find_class(module, name)
            if name != setter:
                return found
            return lambda kind, state: kind if kind in sent_classes() else found(kind, state)

    return Unpickler(io.BytesIO(data), buffers=buffers).load()


def start_worker(progress: Any) -> None:
    """Prepare a worker of our own. All that it starts is in its session, and is killed with it."""
    os.setsid()
    # Pebble's handler turns SIGTERM into an exit status, and never runs while the body is in C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # Pebble ignores SIGINT, which the programs that the body starts would inherit.
    signal.signal(signal.SIGINT, lambda *_: None)
    # A pool that the body spawns would tell its own workers to use loky's method, which they lack.
    multiprocessing.set_start_method(None, force=True)
    # What a body prints just before it crashes or is killed must not be left in a buffer.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    _state()["progress"] = progress


def serve(
    token: str, functions: bytes | None, chunk: bytes, buffers: list[Any], terms: dict[str, Any]
) -> list[Report]:
    """Make the calls of a chunk in order. It stops early once its time is used up.

    Args:
        token: Names the functions among those that this process has been sent.
        functions: The body and its rules, unless this process is known to have them.
        chunk: The requests, the objects in them that are not to be copied, and the large arrays
            that are in all of them.
        buffers: The memory of the large arrays in `chunk`.
        terms: How to run them. `Sender.parcel` makes it.
    """
    try:
        with _jax_settings(terms):
            rules = _loaded(token, functions)
            requests, statics, shared = loads(chunk, buffers)
    except Exception:
        return [("unloadable", 0.0, traceback.format_exc())]
    reports = []
    deadline = time.monotonic() + terms["budget"]
    copiers = {id(array): _copier(array) for array in shared}

    def own(request: Any) -> Any:
        """Requests share arrays, and each call may change and keep its own."""
        known = {id(leaf): leaf for leaf in statics}
        known |= {key: copier() for key, copier in copiers.items()}
        return copy.deepcopy(request, known)

    for position, request in enumerate(requests):
        reports.append(_report(rules, own(request), position, terms))
        has_failed = reports[-1][0] != "result"
        if time.monotonic() > deadline or (has_failed and not terms["catches"]):
            break
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A worker is killed, and never gets to flush.
            stream.flush()
    _stamp(len(reports) - 1, math.inf)
    return reports


def _copier(array: np.ndarray) -> Callable[[], np.ndarray]:
    """A function that copies `array`, into the memory of its last copy if nothing has kept that.

    Touching fresh pages takes many times as long as the copying itself.
    """
    memory = np.empty(0, np.uint8)
    last: weakref.ref[np.ndarray] | None = None

    def new_copy() -> np.ndarray:
        nonlocal memory, last
        if last is None or last() is not None:
            memory = np.empty(array.nbytes, np.uint8)
        # Its base is no array, so every view that is made of it holds this very object.
        root = np.frombuffer(memory.data, np.uint8)
        last = weakref.ref(root)
        made = root.view(array.dtype).reshape(array.shape)
        made[...] = array
        return made

    return new_copy


def _loaded(token: str, functions: bytes | None) -> dict[str, Any]:
    kept = _state().setdefault("functions", {})
    rules = kept.get(token)
    if rules is None:
        assert functions is not None
        rules = kept.setdefault(token, loads(functions))
        for old in list(kept)[:-_KEPT_FUNCTIONS]:
            kept.pop(old, None)
    return rules


def _stamp(position: int, now: float) -> None:
    progress = _state().get("progress")
    if progress is not None:
        os.write(progress.fileno(), struct.pack(STAMP, position, now))


def _report(rules: dict[str, Any], request: Any, position: int, terms: dict[str, Any]) -> Report:
    import cloudpickle

    rule, args, kwargs, cotangents = request
    overdue: list[str] = []
    seconds = 0.0

    def call(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal seconds
        start = time.monotonic()
        try:
            with np.errstate(**terms["errstate"]), _jax_settings(terms):
                start = time.monotonic()
                _stamp(position, start)
                return fun(*args, **kwargs)
        finally:
            took = time.monotonic() - start
            seconds += took
            if took > terms["timeout"]:
                overdue.append(f"It took {took:.3g} s.")

    def perform() -> Report:
        try:
            result = call(rules[rule], *args, **kwargs)
            if rule == "vjp":
                with _jax_settings(terms):
                    result = _pulled(result, cotangents or (), call)
        except BaseException as error:
            return "error", seconds, _described(error)
        try:
            return "result", seconds, cloudpickle.dumps(result)
        except Exception:
            return "result", seconds, cloudpickle.dumps(_picklable(result))

    if terms["abandons"]:
        report = _bounded(perform, terms["timeout"] * (1 + len(cotangents or ())))
    else:
        report = perform()
    if overdue and report[0] != "timeout":
        return "timeout", seconds, overdue[0]
    return report


def _pulled(result: Any, cotangents: Any, call: Callable[..., Any]) -> Any:
    """What `vjp` has returned, and what its pullback gives. The pullback itself stays here."""
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if not is_pair or not callable(result[1]):
        return result, []  # The caller has the error for it.
    output, pullback = result
    # The user's code may reuse the arrays that it returns.
    if cotangents:
        output = copy.deepcopy(_picklable(output))
    found = [copy.deepcopy(call(pullback, cotangent)) for cotangent in cotangents]
    return (output, callable), found


@contextlib.contextmanager
def _jax_settings(terms: dict[str, Any]) -> Iterator[None]:
    """The caller's. Without them, JAX narrows a 64-bit array as it unpickles or copies it."""
    with contextlib.ExitStack() as stack:
        if terms["needs_jax"] or "jax" in sys.modules:
            jax = importlib.import_module("jax")
            for name, value in terms["settings"].items():
                stack.enter_context(getattr(jax, name)(value))
        yield


def _bounded(perform: Callable[[], Report], timeout: float) -> Report:
    """Run `perform` on a thread that can be abandoned, which frees this one for the executor."""
    done: list[Report] = []
    thread = threading.Thread(target=lambda: done.append(perform()), daemon=True)
    thread.start()
    thread.join(timeout)
    frame = sys._current_frames().get(thread.ident or 0)
    if done or frame is None:
        return done[0]
    stack = "".join(traceback.format_stack(frame))
    _thread.start_new_thread(_stop, (thread,))
    return "timeout", timeout, f"It was at:\n{stack}"


def _stop(thread: threading.Thread) -> None:
    """End `thread` when it next runs Python code. `jobs._follow_stops` explains these steps."""
    send = ctypes.pythonapi.PyThreadState_SetAsyncExc
    identifier = thread.ident or 0
    is_cleaning_up = False  # An exception that it is handling before the first stop is its own.
    while thread.is_alive():
        with contextlib.suppress(TimeoutError):
            if not is_cleaning_up:
                send(ctypes.c_ulong(identifier), ctypes.py_object(SystemExit))
            send(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeoutError))
        thread.join(1)
        is_cleaning_up = sys._current_exceptions().get(identifier) not in (None, (None, None, None))


def _dumps(value: object) -> bytes | None:
    import cloudpickle

    try:
        return cloudpickle.dumps(value)
    except Exception:
        return None


def _picklable(value: Any) -> Any:
    """`value` with text in place of what cannot be pickled, which `returns` may drop anyway."""
    if _dumps(value) is not None:
        return value
    if isinstance(value, dict):
        return {key: _picklable(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_picklable, value))
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_picklable, value))
    return f"a {type(value).__name__} that cannot be pickled"


def _described(error: BaseException) -> tuple[Any, ...]:
    """The pickled exception, `args` and classes of it, its text, and its traceback."""
    kinds = [_dumps(kind) for kind in type(error).__mro__]
    text = "".join(traceback.format_exception_only(error)).strip()
    trace = "".join(traceback.format_exception(error)).strip()
    note = f"Raised in the worker process {os.getpid()}:\n{trace}"
    return _dumps(error), _dumps(error.args), kinds, text, note
