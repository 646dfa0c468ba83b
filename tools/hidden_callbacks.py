"""Calling Python from a CPU program without JAX knowing of it.

JAX runs a CPU program that has callbacks before the call returns, and a TPU never does. So the
TPU's double points each callback at a handler of its own. The structures are those of XLA's
`ffi/api/c_api.h`. A handler is never freed, since no code of ours learns when its last run ends.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from ctypes import POINTER, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir

# A shape and a dtype, or `None` for a token.
Type = tuple[tuple[int, ...], np.dtype] | None

_HEADER = ("size", c_size_t), ("extension", c_void_p)
_API_VERSION = 0, 3


class _Buffer(ctypes.Structure):
    _fields_ = (*_HEADER, ("dtype", c_int), ("data", c_void_p))


class _Buffers(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("count", c_int64),
        ("types", c_void_p),
        ("items", POINTER(POINTER(_Buffer))),
    )


class _Frame(ctypes.Structure):
    _fields_ = (
        *_HEADER,
        ("api", c_void_p),
        ("context", c_void_p),
        ("stage", c_int),
        ("arguments", _Buffers),
        ("results", _Buffers),
    )


class _Metadata(ctypes.Structure):
    _fields_ = (("size", c_size_t), *_HEADER, ("major", c_int), ("minor", c_int))


class _Query(ctypes.Structure):
    """The extension by which XLA asks for a handler's version, when that is registered."""

    _fields_ = (
        ("size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


_METADATA = 1
_Handler = ctypes.CFUNCTYPE(c_void_p, POINTER(_Frame))
_handlers: list[Any] = []


def _views(buffers: _Buffers, types: Sequence[Type]) -> list[np.ndarray | None]:
    views: list[np.ndarray | None] = []
    for index, kind in enumerate(types):
        if kind is None:
            views.append(None)
            continue
        shape, dtype = kind
        memory = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
        data = memory.from_address(buffers.items[index].contents.data or 1)
        views.append(np.frombuffer(data, dtype).reshape(shape))
    return views


def redirect(
    call: Any, fun: Callable[..., Sequence[Any]], operands: Sequence[Type], results: Sequence[Type]
) -> None:
    """Make the custom call `call` run `fun`, which must not raise or keep its arguments."""

    def handle(pointer: Any) -> None:
        frame = pointer.contents
        if frame.extension and (query := _Query.from_address(frame.extension)).type == _METADATA:
            query.metadata.contents.major, query.metadata.contents.minor = _API_VERSION
            return
        values = fun(*_views(frame.arguments, operands))
        for view, value in zip(_views(frame.results, results), values):
            if view is not None:
                view[...] = value

    _handlers.append(handler := _Handler(handle))
    name = f"hidden_python_cpu_callback_{len(_handlers)}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler))
    call.attributes["call_target_name"] = ir.StringAttr.get(name)
