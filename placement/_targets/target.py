"""`Target`: the platform whose abilities decide the routes."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import jax.extend.backend
from jax.extend.core import JaxprEqn, Primitive

from placement import _jaxprs
from placement._compat import equations, lowering
from placement._targets import capabilities, platforms, precision
from placement._targets.families import family_of_equation
from placement._targets.platforms import Platform


@dataclass(frozen=True)
class Target:
    """The platform that a program is placed for, and the one that it is lowered for.

    The two differ under `rehearse`, and then the limits of both hold: rehearsing a CPU must not
    hand LAPACK to a GPU's compiler.
    """

    asked: Platform
    real: Platform

    @classmethod
    def resolve(cls, real: str, rehearse: platforms.Name | None = None) -> Self:
        """The target of a program that is lowered for the platform that JAX calls `real`."""
        platform = platforms.named(real)
        if rehearse is None:
            return cls(platform, platform)
        return cls(platforms.BY_USERS_NAME[rehearse], platform)

    @classmethod
    def named(cls, name: platforms.Name, at_hand: str) -> Self:
        """The target that a user names. `"gpu"` is the platform `at_hand`, if that is a GPU."""
        platform = platforms.named(at_hand)
        if platform.name != name:
            platform = platforms.BY_USERS_NAME[name]
        return cls(platform, platform)

    @functools.cached_property
    def either(self) -> Platform:
        """A platform with the needs of both."""
        real = vars(self.real)
        merged = {field: value or real[field] for field, value in vars(self.asked).items()}
        return dataclasses.replace(self.asked, **merged)

    @property
    def streaming(self) -> Platform:
        """The platform that streaming is arranged for. A rehearsal decides that only on a CPU."""
        if self.real.is_accelerator:
            return self.real
        return self.asked

    @functools.cached_property
    def _accelerators(self) -> list[Platform]:
        both = dict.fromkeys((self.asked, self.real))
        return [platform for platform in both if platform.is_accelerator]

    def always_runs(self, primitive: Primitive) -> bool:
        """Whether the device runs `primitive` whatever its dtypes and parameters."""
        for platform in self._accelerators:
            if not lowering.has_lowering(primitive, platform.jax_name):
                return False
            if primitive.name in equations.WITH_VARIANTS:
                return False
            if primitive.name in capabilities.table(platform.table)["not_on_device"]:
                return False
        return True

    def needs_host(self, eqn: JaxprEqn) -> bool:
        """Whether the device cannot run this one operation, though the host can."""
        is_lacking = any(_lacks(platform, eqn) for platform in self._accelerators)
        return is_lacking and lowering.has_lowering(eqn.primitive, "cpu")

    def lacking_for(self, eqn: JaxprEqn) -> str:
        """A phrase such as " in complex128", if the device has this operation for other dtypes."""
        for platform in self._accelerators:
            has_it = lowering.has_lowering(eqn.primitive, platform.jax_name)
            if has_it and capabilities.is_listed(platform, "not_on_device", eqn):
                return f" in {family_of_equation(eqn)}"
        return ""

    def lapack_call(self, eqns: Sequence[JaxprEqn]) -> JaxprEqn | None:
        """The first operation for which a host region needs LAPACK's kernels to be registered."""
        calls = (capabilities.lapack_call(platform, eqns) for platform in self._accelerators)
        return next(filter(None, calls), None)

    def obstacle(
        self, eqns: Sequence[JaxprEqn], sharded: bool, insists: bool = False
    ) -> tuple[JaxprEqn, str] | None:
        """The first operation that is not known to work under `compute_on`, and a phrase for it.

        Args:
            eqns: Searched at every depth.
            sharded: Whether the compiler will partition them over several devices. It may add
                collectives to any but elementwise operations, and the host has none.
            insists: Whether their mark asks for `compute_on`. All that is known to compile may
                then run there, such as LAPACK.
        """
        if not self._accelerators:
            return None
        for eqn in _jaxprs.walk(eqns, "cpu"):
            name = eqn.primitive.name
            if equations.callee(eqn, "cpu") or equations.is_annotation(eqn):
                continue
            if name == equations.PLATFORM_INDEX:
                continue
            for platform in self._accelerators:
                problem = _problem_in_region(platform, eqn, insists)
                if problem:
                    return eqn, problem
            asked = equations.precision(eqn)
            if not precision.works_under_compute_on(asked):
                return eqn, f"{name} with precision {asked} is not supported under compute_on"
            if sharded and name not in equations.ELEMENTWISE:
                return eqn, f"{name} is not supported under compute_on across several devices"
        return None


def at_hand() -> list[Platform]:
    """The platforms that a program of this process could run on. It starts JAX's backends."""
    clients = jax.extend.backend.backends().values()
    return [Target.resolve(lowering.platform_of_client(client)).real for client in clients]


def _lacks(platform: Platform, eqn: JaxprEqn) -> bool:
    if not lowering.has_lowering(eqn.primitive, platform.jax_name):
        return True
    if capabilities.is_listed(platform, "not_on_device", eqn):
        return True
    return equations.variant(eqn) in platform.missing_variants


def _problem_in_region(platform: Platform, eqn: JaxprEqn, insists: bool) -> str:
    """Why `eqn` may not run under `compute_on` on `platform`, or nothing."""
    name = eqn.primitive.name
    where = platform.table or platform.jax_name
    refused = capabilities.refused_family(platform, eqn, lapack=insists)
    if refused:
        if capabilities.table(platform.table)["compute_on"].get(name):
            name = f"{name} on {refused}"
        return f"{name} is not supported under compute_on on {where}"
    family = family_of_equation(eqn)
    if not insists and (name, family) in platform.loses_nan_in:
        return f"{name} on {family} loses NaN under compute_on on {where}"
    return ""
