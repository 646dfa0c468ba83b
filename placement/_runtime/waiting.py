"""Returning from a call only once its Python bodies have run, and raising what they raised."""

from typing import Any, NoReturn

import jax

from placement._compat import effects, runtime
from placement._runtime import failures, pending


def wait(results: Any) -> None:
    """Wait for the program that returned `results`. Inside a trace nothing has run yet."""
    if runtime.is_staging():
        return
    for leaf in jax.tree.leaves(results):
        if isinstance(array := runtime.underlying(leaf), jax.Array):
            array.block_until_ready()
    effects.wait_for_effects()


def reraise(error: BaseException, program: str) -> NoReturn:
    """Raise the host's own exception in place of JAX's, and leave the thread fit for more calls."""
    if isinstance(error, KeyboardInterrupt):
        pending.interrupt(program)
        raise error
    effects.forget_failed_effects()
    original = failures.claim(error)
    if original is None:
        raise error
    context = original.__context__
    try:
        raise original
    finally:
        # Raising here would otherwise present JAX's error as what led to it.
        original.__context__ = context
