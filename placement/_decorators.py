"""Making a mark from a class of options, and from the function that applies it.

A mark can be called as `mark(fun, option=...)`, or be used as the decorator `@mark(option=...)`.
"""

import dataclasses
import functools
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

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
    return functools.partial(_mark, name, options)


def python_mark(
    name: str, options: Callable[Keywords, Options]
) -> Callable[[Apply[Options]], PythonMark[Keywords]]:
    return functools.partial(_mark, name, options)


def _mark(name: str, kind: Any, apply: Apply[Any]) -> Any:
    """The mark that users know as `name`, which takes the options of the dataclass `kind`."""
    parameters = inspect.signature(kind).parameters

    def apply_checked(fun: Any, **given: Any) -> Callable[..., Any]:
        options = kind(**given)
        user_fun = UserFunction(name, fun, options.name)
        return apply(user_fun, options.checked(user_fun))

    @functools.wraps(apply, assigned=("__module__", "__name__", "__qualname__"))
    def mark(fun: Any = LATER, **given: Any) -> Any:
        for option in given.keys() - parameters.keys():
            raise OptionTypeError(
                f"{_source.describe(name, _source.current_line())} got an unexpected keyword "
                f"argument '{option}'. Its options are {', '.join(parameters)}."
            )
        return decorator(apply_checked, fun, **given)

    first = inspect.Parameter("fun", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=LATER)
    vars(mark)["__signature__"] = inspect.Signature([first, *parameters.values()])
    mark.__doc__ = _with_arguments(inspect.getdoc(apply) or "", kind)
    return mark


def _with_arguments(docstring: str, kind: Any) -> str:
    """`docstring`, with a section on the arguments before its examples."""
    lines = ["Args:", "    fun: Any callable."]
    for option in dataclasses.fields(kind):
        entry = f"{option.name}: {option.metadata['text']}"
        lines += textwrap.wrap(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return docstring.replace("Examples:", "\n".join([*lines, "", "Examples:"]))
