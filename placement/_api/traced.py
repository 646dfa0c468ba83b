"""Marking JAX code."""

from collections.abc import Callable
from typing import Any

import jax

from placement import _source
from placement._api import memory
from placement._api.options import Subject
from placement._compat import jaxprs as compat
from placement._compat import runtime
from placement._errors import OptionValueError, PlacementError
from placement._marks import leaves, regions
from placement._runtime import clients

_NEEDS_VALUES = (
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.ConcretizationTypeError,
)


def mark(fun: Any, *, side: Any, name: Any, via: Any, outputs: Any) -> Callable[..., Any]:
    subject = Subject(f"on_{side}", fun, name)
    subject.require_choice("via", via, ("auto", "compute_on", "callback"))
    for choice in jax.tree.leaves(outputs, is_leaf=lambda node: node is None):
        subject.require_choice("outputs", choice, ("device", "host"))
    marking = regions.Mark(subject.name, side, via, subject.line)

    def marked(*args: Any, **kwargs: Any) -> Any:
        if side == "device" and clients.current_depth():
            raise PlacementError(
                "The `on_device` function "
                f"{_source.describe(subject.name, _source.current_line())} is called inside a "
                "Python body, while the device is waiting for that body. Return from the body, "
                "and call it on the result."
            )
        arrays, skeleton = leaves.split((args, kwargs))

        def body(*inputs: Any) -> Any:
            args, kwargs = skeleton.fill(memory.to_device(inputs))
            return _stored(fun(*args, **kwargs), outputs, subject)

        if runtime.jit_disabled() and not runtime.is_staging():
            return body(*arrays) if side == "device" else _step_by_step(body, arrays)
        try:
            origin = compat.origin(subject.mark, subject.name)
            return regions.call(regions.region_p, body, arrays, origin, mark=marking)[0]
        except _NEEDS_VALUES as error:
            if side == "device":
                raise
            raise PlacementError(
                f"`{subject.name}` is marked `on_host`, so it is traced, but at "
                f"{_source.line_that_raised(error) or subject.line} it hands a traced array to "
                "NumPy or to Python. Use `jax.numpy` and `jax.lax` there, or mark it "
                "`on_host.python(returns=...)`, which gives it NumPy arrays."
            ) from error

    return subject.dress(marked)


def _stored(result: Any, outputs: Any, subject: Subject) -> Any:
    if outputs == "device":
        return memory.to_device(result)
    try:
        choices = jax.tree.broadcast(outputs, result)
    except ValueError:
        raise OptionValueError(
            subject.problem(
                f"`outputs={outputs!r}` is not a prefix of its result, "
                f"{jax.tree.structure(result)}. Give one string for the whole result, or one for "
                "each of its parts."
            )
        ) from None
    moves = {"host": memory.to_host, "device": memory.to_device}
    return jax.tree.map(lambda choice, leaf: moves[choice](leaf), choices, result)


def _step_by_step(body: Callable[..., Any], arrays: list[Any]) -> Any:
    """Under `disable_jit` the body sees concrete arrays, on a CPU even if the default is not."""
    if jax.default_backend() == "cpu":
        return body(*arrays)
    host = clients.device_at(0)
    with jax.default_device(host):
        results, skeleton = leaves.split(body(*jax.device_put(arrays, host)))
    return skeleton.fill(jax.device_put(results, jax.local_devices()[0]))
