"""JAX's private names, and the differences between its versions.

A *hook* is a private name of JAX that we use. Each is looked up by `private`, for the feature that
needs it. So `import placement` works on a JAX that lacks one, and only that feature raises.
"""

import collections
import contextlib
import enum
import pkgutil
import types
from collections.abc import Iterator
from typing import Any, NoReturn

import jax

from placement._errors import MissingHook


class Feature(enum.Enum):
    MARKS = "A mark"
    JIT = "`placement.jit`"
    PLANS = "`placement.plan`"
    COMPUTE_ON = "The `compute_on` route"
    CALLBACKS = "The callback route"
    PYTHON = "A Python body"
    LAPACK = "LAPACK under `compute_on`"
    X64 = "`x64=True`"
    EFFECTS = "`on_host.effect`"


# Every hook, and for each feature those that this JAX lacks.
hooks: dict[str, Feature] = {}
missing: collections.defaultdict[Feature, list[str]] = collections.defaultdict(list)


def require(*features: Feature) -> None:
    """Raise unless this JAX has every hook of `features`."""
    for feature in features:
        if lacking := missing.get(feature):
            raise MissingHook.of(feature.value, lacking, jax.__version__)


class _Absent:
    """Stands for a hook that this JAX lacks. Any use of it raises."""

    def __init__(self, feature: Feature) -> None:
        self._feature = feature

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise MissingHook.of(self._feature.value, missing[self._feature], jax.__version__)

    __getattr__ = __getitem__ = __setitem__ = __contains__ = __instancecheck__ = __call__


def has(name: str) -> bool:
    """Whether this JAX has `jax._src.<name>`."""
    try:
        pkgutil.resolve_name(f"jax._src.{name}")
    except (ImportError, AttributeError):
        return False
    return True


def private(feature: Feature, module: str, names: str) -> Any:
    """A namespace with the space-separated `names` of `jax._src.<module>`."""
    found = {}
    for name in names.split():
        hooks[hook := f"jax._src.{module}.{name}"] = feature
        try:
            found[name] = pkgutil.resolve_name(hook)
        except (ImportError, AttributeError):
            missing[feature].append(hook)
            found[name] = _Absent(feature)
    return types.SimpleNamespace(**found)


@contextlib.contextmanager
def installing(feature: Feature, what: str) -> Iterator[None]:
    """Register something with JAX on import. If this JAX has no place for it, `feature` is off."""
    try:
        yield
    except MissingHook:
        pass
    except (AttributeError, KeyError):
        missing[feature].append(what)


def closest_version(versions: list[str]) -> str:
    """The newest of `versions` that is no newer than this JAX, or else the oldest."""
    numbered = {tuple(map(int, version.split("."))): version for version in versions}
    reached = [numbers for numbers in numbered if numbers <= jax.__version_info__]
    return numbered[max(reached, default=min(numbered))]


def jax_is_before(*version: int) -> bool:
    return jax.__version_info__ < version
