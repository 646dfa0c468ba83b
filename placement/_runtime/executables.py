"""Compiling traced segments for a private client."""

import concurrent.futures
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from placement._compat import runtime
from placement._runtime import clients

# An executable lives as long as a program that calls it.
_compiled: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def traced_step(
    fun: Callable[..., Sequence[Any]],
    key: Hashable,
    consts: Sequence[Any],
    avals: Sequence[Any],
    wide: bool,
    reused: Sequence[int],
) -> Callable[..., tuple[Any, ...]]:
    """Compile `fun(*consts, *operands)` now, as a function of NumPy operands.

    Args:
        fun: Takes and returns plain arrays.
        key: Equal for functions that are the same, which then compile once.
        consts: Copied to the private client once, and held there.
        avals: The types of the operands.
        wide: Whether it has 64-bit values, which it may even if the program round it has none.
        reused: The operands whose memory may hold a result.
    """
    sharding = runtime.single_device_sharding(clients.device_at(0))
    settings = runtime.Settings.current()
    wide = wide or settings.x64

    donated = tuple(len(consts) + index for index in reused)

    def prepare() -> tuple[Any, list[Any]]:
        settings.apply()
        with jax.transfer_guard("allow"), jax.enable_x64(wide):
            compiled = _compiled.get((key, donated, settings))
            if compiled is None:
                types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (*consts, *avals)]
                jitted = jax.jit(
                    fun, in_shardings=sharding, out_shardings=sharding, donate_argnums=donated
                )
                compiled = _compiled[key, donated, settings] = jitted.lower(*types).compile()
            # JAX 0.10 gives a type narrower than a byte a layout that executables refuse, unless
            # the call itself copies it.
            return compiled, [
                np.array(const)
                if _is_sub_byte(const.dtype)
                else jax.device_put(np.array(const), sharding)
                for const in consts
            ]

    # A fresh thread is free of the mesh, the named axes and the trace that this one lowers under.
    compiled, held = _on_fresh_thread(prepare)
    return runtime.executable_caller(compiled, held, wide)


def _on_fresh_thread(fun: Callable[[], Any]) -> Any:
    # Not an executor, which takes no work once the main thread has ended.
    future: concurrent.futures.Future[Any] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(fun())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=run, name="placement-compile")
    thread.start()
    thread.join()
    return future.result()


def _is_sub_byte(dtype: Any) -> bool:
    return dtype.kind == "V" and jax.dtypes.itemsize_bits(dtype) < 8
