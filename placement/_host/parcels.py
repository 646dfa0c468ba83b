"""The caller's side of `serving`: pickling a function and its calls, and reading the reports."""

import contextlib
import functools
import io
import math
import pickle
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from placement._errors import PlacementError
from placement._host import catching, failures, jobs, serving
from placement._host.bodies import Body
from placement._host.chunks import Chunk, Landing, Outcome
from placement._host.work import Routine

_RULES = "fun", "jvp", "vjp", "jacobian", "hessian"
_LARGE_BYTES = 1 << 16
# The settings that a body sees, in the order of `Settings.by_state`, with JAX's defaults.
_DEFAULTS = {
    "enable_x64": False,
    "default_matmul_precision": None,
    "threefry_partitionable": True,
    "default_prng_impl": "threefry2x32",
}


def dumps(value: object, buffer_callback: Callable[[Any], bool] | None = None) -> bytes:
    import cloudpickle

    cloudpickle.register_pickle_by_value(serving)
    file = io.BytesIO()
    _pickler()(file, 5, buffer_callback).dump(value)
    return file.getvalue()


@functools.cache
def _pickler() -> Any:
    """A class like cloudpickle's, which notes each class that it sends by value."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            reduced = super().reducer_override(obj)
            if isinstance(obj, type) and reduced is not NotImplemented:
                serving.sent_classes().add(obj)
            return reduced

    return Pickler


class ByValue:
    """A function of `serving`, which any pickler then sends by value."""

    def __init__(self, fun: Callable[..., Any]) -> None:
        self._fun = fun

    def __call__(self, *args: object) -> Any:
        return self._fun(*args)

    def __reduce__(self) -> Any:
        return pickle.loads, (_pickled_once(self._fun),)


_pickled_once = functools.cache(dumps)


class Sender:
    """Makes the parcels of one function. That is pickled once, when it is first used."""

    def __init__(self) -> None:
        self._token = secrets.token_hex(16)
        self._lock = threading.Lock()
        self._functions: bytes | None = None

    def parcel(self, chunk: Chunk, with_functions: bool, abandons: bool) -> "Parcel":
        """With `abandons`, the worker itself gives up on a call that is past its timeout."""
        body = chunk.body
        functions = self._pickled(body) if with_functions else None
        values = [value for _, value in chunk.settings.by_state()]
        settings = dict(zip(_DEFAULTS, values, strict=True))
        terms = {
            "budget": chunk.budget,
            "timeout": body.timeout or math.inf,
            "abandons": abandons and body.timeout is not None,
            "catches": body.catch is not None,
            "errstate": _errstate(),
            "settings": settings,
            "needs_jax": settings != _DEFAULTS,
        }
        return Parcel(self._token, functions, *_pickled_requests(chunk), terms)

    def _pickled(self, body: Body) -> bytes:
        with self._lock:
            if self._functions is None:
                self._functions = _pickled_functions(body)
            return self._functions


def _errstate() -> dict[str, object]:
    """NumPy's, with a warning in place of a call of a handler, which stays in this process."""
    modes = dict(np.geterr())
    for kind, mode in modes.items():
        if mode in ("call", "log"):
            modes[kind] = "warn"
    return modes


def _pickled_functions(body: Body) -> bytes:
    # They go in one pickle, so that an object which several of them use stays one object.
    rules = {name: getattr(body, name) for name in _RULES if callable(getattr(body, name))}
    try:
        return dumps(rules)
    except Exception as error:
        raise body.error(
            f"cannot be sent to another process, since it or one of its rules cannot be pickled "
            f"({error!r}). Let it make that object in its first call, or run it on threads, with "
            "`workers=` or a `ThreadPoolExecutor`."
        ) from error


def _pickled_requests(chunk: Chunk) -> tuple[bytes, list[np.ndarray]]:
    """The pickle, and beside it the memory of large arrays, which a pool may send without a copy.

    An array that several rows share is one object, and so is sent once.
    """
    buffers: list[np.ndarray] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE_BYTES:
            return True
        buffers.append(np.asarray(buffer.raw()))
        return False

    requests = [tuple(item.work.routine.request(*item.row)) for item in chunk.items]
    first, *others = chunk.items
    shared = [x for x in first.row if isinstance(x, np.ndarray) and x.nbytes >= _LARGE_BYTES]
    for item in others:
        shared = [x for x in shared if id(x) in map(id, item.row)]
    try:
        return dumps((requests, first.work.routine.statics, shared), stays_inside), buffers
    except Exception as error:
        raise chunk.body.error(
            f"has an argument that cannot be pickled for another process ({error!r}). Pass "
            "arrays or plain values, and let the function make that object in its first call."
        ) from error


class Parcel:
    """A task for any pool. It unpickles without this package, as a call of `serving.serve`."""

    def __init__(self, *args: Any) -> None:
        self._args = args

    def __call__(self) -> list[serving.Report]:
        return serving.serve(*self._args)

    def __reduce__(self) -> Any:
        return functools.partial, (ByValue(serving.serve), *self._args)

    def __dask_tokenize__(self) -> str:
        """Dask would hash all of it, and take equal tasks for one."""
        return secrets.token_hex(16)


def landing_of(chunk: Chunk, reports: Sequence[serving.Report]) -> Landing:
    outcomes = {}
    for position, (kind, _, data) in enumerate(reports):
        routine = chunk.items[position].work.routine
        outcomes[position] = _outcome(chunk.body, routine, kind, data)
    return Landing(outcomes, sum(seconds for _, seconds, _ in reports))


def _outcome(body: Body, routine: Routine, kind: str, data: Any) -> Outcome:
    if kind == "timeout":
        return Outcome(error=jobs.overdue(body.label, body.timeout, data))
    if kind == "error":
        return Outcome(error=_exception(*data))
    if kind == "unloadable":
        raise body.error(
            "or its arguments could not be unpickled in the worker. Install what it imports "
            f"there, or let it make that object in its first call. The worker got:\n{data}"
        )
    try:
        result = serving.loads(data)
    except Exception as error:
        problem = f"returned what cannot be unpickled ({error!r}). Return arrays or numbers."
        raise body.error(problem) from error
    try:
        return Outcome(routine.read(result))
    except PlacementError as error:
        return Outcome(error=error)


def _loads(data: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return serving.loads(data or b"")
    return None


def _exception(
    pickled: bytes | None, args: bytes | None, kinds: Sequence[bytes | None], text: str, note: str
) -> BaseException:
    error = _loads(pickled)
    if not isinstance(error, BaseException):
        error = catching.stand_in(text, [kind for kind in map(_loads, kinds) if kind])
    else:
        # Unpickling has given its message to its constructor, which may have made another of it.
        error.args = _loads(args) or error.args
    failures.add_note(error, note)
    return error
