"""The exceptions that `placement` raises."""

from typing import Self


class PlacementError(Exception):
    """The program cannot be placed.

    Raised while tracing or lowering, and by `Plan.check`. The message names the function,
    the cause and the fix.
    """

    __module__ = "placement"


class HostTimeout(TimeoutError):
    """A Python body ran past its `timeout`. The message shows where the body was."""

    __module__ = "placement"


class WorkerDied(RuntimeError):
    """The process that ran a Python body has died. The message names the signal or exit status."""

    __module__ = "placement"


class OptionValueError(PlacementError, ValueError):
    """An option has a value that means nothing."""


class OptionTypeError(PlacementError, TypeError):
    """An option is missing, or of the wrong type."""


class ResultError(PlacementError, ValueError):
    """A Python body returned something other than what it declared."""


class HostGradientError(PlacementError, ValueError):
    """JAX cannot sum a gradient that is in host memory."""


class UncountableEffect(PlacementError, NotImplementedError):
    """A transformation would change how often an exact effect runs."""


class MissingHook(PlacementError, NotImplementedError):
    """This JAX lacks a private name that a construct needs."""

    @classmethod
    def of(cls, construct: str, hooks: list[str], version: str) -> Self:
        return cls(
            f"{construct} cannot work on JAX {version}, which lacks {', '.join(hooks)}. Upgrade "
            "`jax-placement`, or install a version of JAX that its README lists."
        )
