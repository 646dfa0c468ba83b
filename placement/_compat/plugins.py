"""Giving the CUDA plugin jaxlib's LAPACK kernels, so that host regions can call them.

The plugin compiles host regions itself, and has a registry of FFI handlers of its own, which lacks
those kernels. XLA aborts on a handler that is missing. No Python function adds one for the host, so
this goes through the plugin's C interface, whose structures are those of XLA's `pjrt_c_api.h` and
`pjrt_c_api_ffi_extension.h`.
"""

import contextlib
import ctypes
import importlib
import os
import sys
from collections.abc import Iterator
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import jaxlib.version

from placement._compat import hooks

_jaxlib = hooks.Group("LAPACK under `compute_on`").names("lib.lapack", "registrations")
_FFI_EXTENSION = 5


class _Extension(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p))


class _Api(ctypes.Structure):
    """The start of `PJRT_Api`, up to its major version."""

    _fields_ = (
        ("size", c_size_t),
        ("extensions", c_void_p),
        ("version_size", c_size_t),
        ("version_extensions", c_void_p),
        ("major", c_int),
    )


class _Handler(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("name", c_char_p),
        ("name_size", c_size_t),
        ("handler", c_void_p),
        ("platform", c_char_p),
        ("platform_size", c_size_t),
        ("traits", c_int),
    )


class _Ffi(ctypes.Structure):
    _fields_ = (
        ("base", _Extension),
        ("register_type", c_void_p),
        ("add_user_data", c_void_p),
        ("register_handler", ctypes.CFUNCTYPE(c_void_p, POINTER(_Handler))),
    )


# As in C, a structure's size leaves out the padding after its last field.
_HANDLER_SIZE = _Handler.traits.offset + _Handler.traits.size
_address_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_name_of = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_registered: set[int] = set()


def _loaded_plugins() -> Iterator[tuple[int, str]]:
    """The address of the interface, and the version, of each CUDA plugin that JAX has loaded."""
    for name, module in sys.modules.copy().items():
        if name.startswith("jax_plugins.xla_cuda") and name.count(".") == 1:
            with contextlib.suppress(OSError, AttributeError, TypeError):
                path = Path(module.__file__ or "").with_name("xla_cuda_plugin.so")
                interface = ctypes.CDLL(str(path), mode=os.RTLD_NOLOAD).GetPjrtApi
                interface.restype = c_void_p
                version = importlib.import_module(f"{name}.version").__version__
                # Even a released plugin has a version that ends in `.dev` and a date.
                yield interface(), version.partition(".dev")[0]


def _ffi_extension(address: int) -> _Ffi | None:
    """The plugin's FFI extension, or `None` unless it has exactly the layout of `_Ffi`."""
    api = _Api.from_address(address)
    if api.size < ctypes.sizeof(_Api) or api.major != 0:
        return None
    link = api.extensions
    while link:
        extension = _Extension.from_address(link)
        if extension.type == _FFI_EXTENSION:
            if extension.size != ctypes.sizeof(_Ffi):
                return None
            return _Ffi.from_address(link)
        link = extension.next
    return None


def register_lapack() -> str:
    """Register the kernels with the CUDA plugin. Returns why that failed, or `""` if it worked."""
    plugins = dict(_loaded_plugins())
    if not plugins:
        return "JAX has not loaded its CUDA plugin"
    for address in plugins.keys() - _registered:
        # XLA refuses a kernel that was built for another version of its interface. The plugin does
        # not pass that refusal on, and would abort when it looks for the kernel.
        if plugins[address] != jaxlib.version.__version__.partition(".dev")[0]:
            versions = f"{plugins[address]} and jaxlib is {jaxlib.version.__version__}"
            return f"the CUDA plugin may refuse them, since it is of version {versions}"
        ffi = _ffi_extension(address)
        if ffi is None:
            return "this CUDA plugin has an interface that `placement` does not know"
        for name, capsule, _ in _jaxlib.registrations()["cpu"]:
            target = name.encode()
            handler = _address_in(capsule, _name_of(capsule))
            arguments = _Handler(_HANDLER_SIZE, target, len(target), handler, b"Host", 4, 0)
            if name.endswith("_ffi") and ffi.register_handler(arguments):
                return f"the CUDA plugin refused the kernel `{name}`"
        _registered.add(address)
    return ""
