"""What tracing and lowering alone say about a probe. Nothing here loads a compiler."""

import dataclasses
import re
import warnings

import jax

from tools.capabilities.probe import Probe

_PLATFORMS = {"tpu": "tpu", "gpu": "cuda"}


@dataclasses.dataclass(frozen=True)
class Screening:
    family: str
    cpu_calls: list[str]
    """The custom calls in its CPU lowering."""
    device_calls: list[str]
    device_error: str | None
    """Why it cannot be lowered for the device."""


def screen(probe: Probe, target: str) -> Screening | None:
    """`None` if the probe is not a program that JAX can lower for a CPU."""
    with probe.precision(), warnings.catch_warnings(action="ignore"):
        try:
            fun, arguments = probe.bare()
            traced = jax.jit(fun).trace(*arguments)
            cpu = traced.lower(lowering_platforms=("cpu",)).as_text()
        except Exception:
            return None
        try:
            device, error = traced.lower(lowering_platforms=(_PLATFORMS[target],)).as_text(), None
        except Exception as failure:
            device, error = "", f"{type(failure).__name__}: {failure}"
        return Screening(probe.family(), _custom_calls(cpu), _custom_calls(device), error)


def _custom_calls(module: str) -> list[str]:
    return sorted(set(re.findall(r'custom_call @"?([\w.$]+)', module)))
