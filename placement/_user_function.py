"""`UserFunction`: naming a function in errors, and making its wrapper look like it."""

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

from jax.extend.core import DebugInfo

from placement import _source
from placement._errors import OptionTypeError, OptionValueError

F = TypeVar("F")

# Stands for a function that is still to come, in `@mark(option=...)`.
LATER: Any = type("Later", (), {"__repr__": lambda _: "<decorated function>"})()


class UserFunction:
    """The function that `mark` is being applied to, for checks whose errors name it."""

    def __init__(self, mark: str, fun: Callable[..., Any], name: object = None) -> None:
        self.mark = mark
        self.fun = fun
        self.line = _source.current_line()
        if isinstance(name, str):
            self.name: str = name
        else:
            self.name = _source.name_of(fun)
        if not callable(fun):
            raise OptionTypeError(
                f"`{mark}` ({self.line}) needs a function, but got {fun!r:.80} of type "
                f"{type(fun).__name__}. Pass the function itself, and options by keyword."
            )
        self.require_type("name", name, (str, type(None)), "a string")

    @property
    def origin(self) -> DebugInfo:
        """How JAX's own errors should describe the function."""
        return DebugInfo(self.mark, self.name, None, None)

    def problem(self, text: str) -> str:
        return f"`{self.mark}` of {_source.describe(self.name, self.line)}: {text}"

    def require_type(self, option: str, value: object, kinds: Any, wanted: str) -> None:
        if not isinstance(value, kinds):
            raise self.invalid(option, value, wanted)

    def invalid(self, option: str, value: object, wanted: str) -> OptionTypeError:
        problem = f"`{option}={value!r:.80}` is not valid. Pass {wanted}."
        return OptionTypeError(self.problem(problem))

    def require_flag(self, **options: object) -> None:
        for option, value in options.items():
            self.require_type(option, value, bool, "True or False")

    def require_choice(self, option: str, value: object, choices: tuple[str | None, ...]) -> None:
        if not isinstance(value, (str, type(None))) or value not in choices:
            known = ", ".join(f'"{c}"' if c else "None" for c in choices)
            raise OptionValueError(
                self.problem(f"`{option}={value!r:.80}` is unknown. Use one of {known}.")
            )

    def dress(self, wrapper: F) -> F:
        """Give `wrapper` the function's name, docstring, signature and attributes."""
        target: Any = wrapper
        functools.update_wrapper(target, self.fun, updated=())
        # Only a plain function's attributes are copied. Those of a callable object are its state.
        if isinstance(self.fun, types.FunctionType):
            for name, value in vars(self.fun).items():
                if not hasattr(target, name):
                    vars(target)[name] = value
        if not hasattr(self.fun, "__name__"):
            target.__name__ = target.__qualname__ = _source.name_of(self.fun)
        return wrapper


def decorator(mark: Callable[..., Any], fun: Any, **options: Any) -> Any:
    """`mark(fun, **options)`, or a decorator that does that if `fun` is still to come."""
    if fun is LATER:
        return lambda later: mark(later, **options)
    return mark(fun, **options)
