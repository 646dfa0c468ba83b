"""Looking up *hooks*, the private names of JAX that we use.

Hooks are declared in groups, and each group says what a JAX that lacks one of them costs. Either a
slower or narrower path takes over, or one construct is refused. So `import placement` always works.
"""

import operator
import pkgutil
import types
from dataclasses import dataclass
from typing import Any, NoReturn

import jax

from placement._errors import MissingHook


class Group:
    """Hooks that serve one purpose.

    Args:
        needed_by: The construct that is refused without them, as the subject of a sentence.
        otherwise: What happens without them, if most programs still work.

    Attributes:
        missing: The names of the group's hooks that this JAX lacks.
    """

    def __init__(self, needed_by: str = "", otherwise: str = "") -> None:
        self.needed_by = needed_by
        self.otherwise = otherwise
        self.missing: list[str] = []

    @property
    def cost(self) -> str:
        """What a missing hook costs, as a sentence."""
        return self.otherwise or f"{self.needed_by} is refused."

    def names(self, module: str, names: str) -> Any:
        """A namespace with the space-separated `names` of `jax._src.<module>`.

        In place of one that is missing, it has an object that raises `MissingHook` when used.
        """
        found = {name: self._declare(f"jax._src.{module}.{name}") for name in names.split()}
        return types.SimpleNamespace(**found)

    def attributes(self, label: str, sample: object, names: str) -> None:
        """Declare private attributes of objects like `sample`, which messages call `label`."""
        for name in names.split():
            self._declare(f"{label}.{name}", sample, name)

    def require(self) -> None:
        """Refuse the construct unless this JAX has every hook of the group."""
        if self.missing:
            raise self.refusal()

    def refusal(self) -> MissingHook:
        return MissingHook.of(self.needed_by, self.missing, jax.__version__)

    def _declare(self, name: str, sample: object = None, attribute: str = "") -> object:
        try:
            value = look_up(name, sample, attribute)
        except (ImportError, AttributeError):
            self.missing.append(name)
            value = _Absent(self)
        declared[name] = Hook(self, value)
        return value


@dataclass(frozen=True)
class Hook:
    group: Group
    value: object


# Every hook that this JAX should have, by its full name.
declared: dict[str, Hook] = {}


def look_up(name: str, sample: object = None, attribute: str = "") -> object:
    """The one place where hooks are found, so that a test can hide any of them."""
    if attribute:
        return operator.attrgetter(attribute)(sample)
    return pkgutil.resolve_name(name)


def exists(name: str) -> bool:
    """Whether this JAX has `jax._src.<name>`. For hooks whose module depends on the release."""
    try:
        look_up(f"jax._src.{name}")
    except (ImportError, AttributeError):
        return False
    return True


def missing() -> dict[str, Group]:
    """The hooks that this JAX lacks."""
    return {name: hook.group for name, hook in declared.items() if name in hook.group.missing}


class _Absent:
    """Stands for a hook that this JAX lacks. Any use of it raises."""

    def __init__(self, group: Group) -> None:
        self._group = group

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise self._group.refusal()

    __getattr__ = __getitem__ = __setitem__ = __contains__ = __instancecheck__ = __call__
