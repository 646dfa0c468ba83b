"""Returning from a call only once its Python bodies have run, and raising what they raised."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax

from placement._compat import effects, runtime
from placement._runtime import activity, failures, interrupts


def _finish(program: str, results: Any) -> None:
    """Wait for the program that returned `results`. Inside a trace nothing has run yet."""
    if not runtime.is_staging():
        for leaf in jax.tree.leaves(results):
            if isinstance(array := runtime.underlying(leaf), jax.Array):
                array.block_until_ready()
        effects.wait_for_effects()
    interrupts.stop(program)


def _fail(program: str, error: BaseException) -> NoReturn:
    """Raise the host's own exception in place of JAX's, and leave the thread fit for more calls."""
    interrupts.stop(program)
    for finish_early in list(activity.unfinished.values()):
        finish_early()
    if isinstance(error, KeyboardInterrupt):
        interrupts.interrupt(program)
        raise error from None
    effects.drop_failed_tokens()
    original = failures.claim(error)
    if original is None:
        raise error
    context = original.__context__
    try:
        raise original
    finally:
        # Raising here would otherwise present JAX's error as what led to it.
        original.__context__ = context


def run(program: str, dispatch: Callable[[], Any]) -> Any:
    """Call `dispatch`, which starts `program`, and wait for it."""
    effects.forget_earlier_failures()
    interrupts.listen(program)
    try:
        results = dispatch()
        _finish(program, results)
    except BaseException as error:
        _fail(program, error)
    return results
