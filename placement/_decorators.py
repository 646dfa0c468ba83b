"""Making a mark from a class of options, and from the function that applies it.

A mark can be called as `mark(fun, option=...)`, or be used as the decorator `@mark(option=...)`.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast, overload

from placement import _source
from placement._errors import OptionTypeError
from placement._options import MarkOptions
from placement._user_function import LATER, UserFunction, decorator

# The arguments and the result of a user's function.
P = ParamSpec("P")
R = TypeVar("R")
# The options of a mark: as keyword arguments, and as the class that takes those.
Keywords = ParamSpec("Keywords")
Options = TypeVar("Options", bound=MarkOptions)
Apply = Callable[[UserFunction, Options], Callable[..., Any]]


class _TracedDecorator(Protocol):
    def __call__(self, fun: Callable[P, R], /) -> Callable[P, R]: ...


class _PythonDecorator(Protocol):
    def __call__(self, fun: Callable[P, Any], /) -> Callable[P, Any]: ...


class TracedMark(Protocol[Keywords]):
    """The type of a mark whose function keeps its type."""

    @overload
    def __call__(
        self, fun: Callable[P, R], *_: Keywords.args, **options: Keywords.kwargs
    ) -> Callable[P, R]: ...
    @overload
    def __call__(self, *_: Keywords.args, **options: Keywords.kwargs) -> _TracedDecorator: ...


class PythonMark(Protocol[Keywords]):
    """The type of a mark whose function returns JAX arrays in place of its own results."""

    @overload
    def __call__(
        self, fun: Callable[P, Any], *_: Keywords.args, **options: Keywords.kwargs
    ) -> Callable[P, Any]: ...
    @overload
    def __call__(self, *_: Keywords.args, **options: Keywords.kwargs) -> _PythonDecorator: ...


def traced_mark(
    name: str, options: Callable[Keywords, Options]
) -> Callable[[Apply[Options]], TracedMark[Keywords]]:
    return lambda apply: cast(Any, _Mark(name, options, apply))


def python_mark(
    name: str, options: Callable[Keywords, Options]
) -> Callable[[Apply[Options]], PythonMark[Keywords]]:
    return lambda apply: cast(Any, _Mark(name, options, apply))


class _Mark:
    """The mark that users know as `name`, which takes the options of the dataclass `kind`.

    It is no function, so that it does not bind `self` as the attribute of a class.
    """

    def __init__(self, name: str, kind: Any, apply: Apply[Any]) -> None:
        functools.update_wrapper(self, apply)
        self._name = name
        self._kind = kind
        self._apply = apply
        self._options = inspect.signature(kind).parameters
        first = inspect.Parameter("fun", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=LATER)
        self.__signature__ = inspect.Signature([first, *self._options.values()])
        self.__doc__ = _with_arguments(inspect.getdoc(apply) or "", kind)

    def __call__(self, fun: Any = LATER, **given: Any) -> Any:
        unknown = [option for option in given if option not in self._options]
        if unknown:
            raise OptionTypeError(
                f"{_source.describe(self._name, _source.current_line())} got an unexpected keyword "
                f"argument '{unknown[0]}'. Its options are {', '.join(self._options)}."
            )
        return decorator(self._apply_checked, fun, **given)

    def _apply_checked(self, fun: Any, **given: Any) -> Callable[..., Any]:
        options = self._kind(**given)
        user_fun = UserFunction(self._name, fun, options.name)
        return self._apply(user_fun, options.checked(user_fun))

    def __repr__(self) -> str:
        return f"placement.{self._name}"

    def __reduce__(self) -> str:
        return self._apply.__name__


def _with_arguments(docstring: str, kind: Any) -> str:
    """`docstring`, with a section on the arguments before its examples."""
    lines = ["Args:", "    fun: Any callable."]
    for option in dataclasses.fields(kind):
        entry = f"{option.name}: {option.metadata['text']}"
        lines += textwrap.wrap(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return docstring.replace("Examples:", "\n".join([*lines, "", "Examples:"]))
