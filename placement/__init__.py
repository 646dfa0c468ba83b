"""Say where each part of a JAX program runs: on the host or on the device."""

from placement._differences import finite_difference
from placement._errors import HostTimeout, PlacementError, WorkerDied
from placement._jit import jit
from placement._lower import entry as _entry  # noqa: F401  (It registers the lowering rules.)
from placement._marks import on_device, on_host
from placement._memory import to_device, to_host
from placement._plan import Plan, Segment
from placement._plan.planning import plan
from placement._profile import profile
from placement._progress import progress
from placement._wait import wait
from placement._when import when

__all__ = [
    "HostTimeout",
    "PlacementError",
    "Plan",
    "Segment",
    "WorkerDied",
    "finite_difference",
    "jit",
    "on_device",
    "on_host",
    "plan",
    "profile",
    "progress",
    "to_device",
    "to_host",
    "wait",
    "when",
]
