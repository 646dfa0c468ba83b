"""Looking operations up in the measured tables. docs/capabilities.md says how those are made."""

import functools
import importlib.resources
import json
from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from placement import _jaxprs
from placement._compat.releases import closest_version
from placement._targets.families import families_in, family_of_equation
from placement._targets.platforms import Platform


@functools.cache
def table(name: str) -> dict[str, Any]:
    """What the compiler of this JAX accepts, or that of the closest JAX that was measured."""
    if not name:
        return {"barred_families": [], "compute_on": {}, "not_on_device": {}}
    folder = importlib.resources.files(__package__) / "tables"
    prefix = f"{name}-"
    stems = [path.name.removesuffix(".json") for path in folder.iterdir()]
    versions = [stem.removeprefix(prefix) for stem in stems if stem.startswith(prefix)]
    path = folder / f"{prefix}{closest_version(versions)}.json"
    return json.loads(path.read_text())


def is_listed(platform: Platform, column: str, eqn: JaxprEqn) -> bool:
    families = table(platform.table).get(column, {}).get(eqn.primitive.name)
    return families is not None and family_of_equation(eqn) in families


def refused_family(platform: Platform, eqn: JaxprEqn, lapack: bool) -> str | None:
    """The family of dtypes that keeps `eqn` out of `compute_on`, if one does."""
    for barred in table(platform.table)["barred_families"]:
        if barred in families_in(eqn):
            return barred
    if is_listed(platform, "compute_on", eqn):
        return None
    if lapack and is_listed(platform, "with_lapack", eqn):
        return None
    return family_of_equation(eqn)


def lapack_call(platform: Platform, eqns: Sequence[JaxprEqn]) -> JaxprEqn | None:
    """The first operation for which a host region on `platform` needs LAPACK's kernels."""
    if not platform.takes_lapack:
        return None
    for eqn in _jaxprs.walk(eqns, "cpu"):
        if is_listed(platform, "with_lapack", eqn):
            return eqn
    return None
