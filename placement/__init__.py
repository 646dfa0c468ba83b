"""Say where each part of a JAX program runs: on the host or on the device."""

from placement import _lowering as _lowering
from placement._api.jit import jit
from placement._api.marks import on_device, on_host
from placement._api.memory import to_device, to_host
from placement._api.plan import plan
from placement._api.progress import progress
from placement._errors import HostTimeout, PlacementError
from placement._plan import Plan, Segment
from placement._runtime.profile import profile

__all__ = [
    "HostTimeout",
    "PlacementError",
    "Plan",
    "Segment",
    "jit",
    "on_device",
    "on_host",
    "plan",
    "profile",
    "progress",
    "to_device",
    "to_host",
]
