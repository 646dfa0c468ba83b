"""The options of the marks. Each is declared here once, with its default, its check and its text.

A mark's signature and the arguments in its docstring are made from these classes.
"""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import jax

from placement._errors import OptionValueError
from placement._user_function import UserFunction

Via = Literal["auto", "compute_on", "callback"]
Rule = Callable[..., tuple[Any, Any]] | None
DenseRule = Callable[..., Any] | Literal["finite_difference"] | None
# Gets the option's name and value. It raises, or returns the value in its ordinary Python type.
Check = Callable[[UserFunction, str, Any], Any]


def _about(check: Check | None, text: str) -> dict[str, Any]:
    return {"check": check, "text": text}


def _flag(user_fun: UserFunction, option: str, value: Any) -> bool:
    user_fun.require_flag(**{option: value})
    return value


def _via(user_fun: UserFunction, option: str, value: Any) -> str:
    user_fun.require_choice(option, value, ("auto", "compute_on", "callback"))
    return value


def _memories(user_fun: UserFunction, option: str, value: Any) -> Any:
    for choice in jax.tree.leaves(value, is_leaf=lambda node: node is None):
        user_fun.require_choice(option, choice, ("device", "host"))
    return value


def _vectorized(user_fun: UserFunction, option: str, value: Any) -> bool | str:
    if not (isinstance(value, str) and value == "expand_dims"):
        user_fun.require_type(option, value, bool, 'True or False, or "expand_dims"')
    return value


def _seconds(user_fun: UserFunction, option: str, value: Any) -> float | None:
    if value is None:
        return None
    user_fun.require_type(option, value, numbers.Real, "a number of seconds")
    if not 0 < value < 1e9:
        problem = f"`{option}={value}` is not valid. Pass seconds above 0, or None."
        raise OptionValueError(user_fun.problem(problem))
    return float(value)


def _is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _count(user_fun: UserFunction, option: str, value: Any, least: int = 1) -> int:
    if not _is_whole(value):
        raise user_fun.invalid(option, value, "a whole number")
    if value < least:
        problem = f"`{option}={value}` is not valid. Pass {least} or more."
        raise OptionValueError(user_fun.problem(problem))
    return int(value)


def _capacity(user_fun: UserFunction, option: str, value: Any) -> int | None:
    if value is None:
        return None
    return _count(user_fun, option, value, least=0)


def _rule(user_fun: UserFunction, option: str, value: Any) -> Rule:
    user_fun.require_type(option, value, (Callable, type(None)), "a function")
    return value


def _dense_rule(user_fun: UserFunction, option: str, value: Any) -> object:
    if not (isinstance(value, str) and value == "finite_difference"):
        wanted = 'a function, or "finite_difference"'
        user_fun.require_type(option, value, (Callable, type(None)), wanted)
    return value


def _positions(user_fun: UserFunction, option: str, value: Any) -> int | tuple[int, ...]:
    if _is_whole(value):
        return int(value)
    is_sequence = isinstance(value, Sequence) and len(value) > 0 and all(map(_is_whole, value))
    if not is_sequence or len(set(value)) < len(value):
        raise user_fun.invalid(option, value, "a position, or a tuple of different ones")
    return tuple(map(int, value))


@dataclass(frozen=True, eq=False, kw_only=True)
class MarkOptions:
    """Those of every mark."""

    name: str | None = field(
        default=None, metadata=_about(None, "Its name in plans, profiles and errors.")
    )

    def checked(self, user_fun: UserFunction) -> Self:
        """The same options in their ordinary types. It raises if one is not valid."""
        values = {}
        for option in dataclasses.fields(self):
            check = option.metadata["check"]
            if check is not None:
                values[option.name] = check(user_fun, option.name, getattr(self, option.name))
        return dataclasses.replace(self, **values)


@dataclass(frozen=True, eq=False, kw_only=True)
class DeviceOptions(MarkOptions):
    """Those of `on_device`."""

    outputs: Any = field(
        default="device",
        metadata=_about(
            _memories,
            '`"device"` or `"host"`, the memory that the results are left in, or a pytree prefix '
            "of these.",
        ),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class HostOptions(DeviceOptions):
    """Those of `on_host`."""

    via: Via = field(
        default="auto",
        metadata=_about(
            _via,
            '`"auto"` takes `compute_on` where the target is known to support everything in the '
            'segment, and the callback otherwise. `"compute_on"` raises `PlacementError` where it '
            'is not supported. `"callback"` always takes the callback.',
        ),
    )
    x64: bool = field(
        default=False,
        metadata=_about(
            _flag,
            "Whether it and its derivatives compute in 64 bits. Its float32 and complex64 "
            "arguments are widened, and NumPy values keep their precision. Its results are "
            "narrowed, unless `jax_enable_x64` is on or it was given a 64-bit JAX array. Nothing "
            "can then be cut out of it.",
        ),
    )
    background: bool = field(
        default=False,
        metadata=_about(
            _flag, "Whether device work that does not need its results runs beside it."
        ),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class BodyOptions:
    """How any Python body is run. `Body` has these as its own fields."""

    vectorized: bool | Literal["expand_dims"] = field(
        default=False,
        metadata=_about(
            _vectorized,
            "Whether, under `vmap`, it and its rules take the whole batch in one call, with the "
            'batch axes in front of every array. Otherwise the host loops. With `"expand_dims"`, '
            "an argument that is not batched has size 1 there.",
        ),
    )
    timeout: float | None = field(
        default=None,
        metadata=_about(_seconds, "Seconds after which the call fails with `HostTimeout`."),
    )
    background: bool = field(
        default=False,
        metadata=_about(
            _flag,
            "Whether device work that does not need its results runs beside it. An effect is then "
            "only queued, and returns nothing. One thread runs the calls of `fun` in order. "
            "`placement.wait` waits for the queue, and raises its exception.",
        ),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class RuleOptions:
    """How a Python body with a value is differentiated and spread. `Body` has these too."""

    jvp: Rule = field(
        default=None,
        metadata=_about(
            _rule,
            "`jvp(primals, tangents)` returns `(output, tangent)`. A tangent that is known to be "
            "zero, or belongs to an integer or a non-array, is `None`.",
        ),
    )
    vjp: Rule = field(
        default=None,
        metadata=_about(
            _rule,
            "`vjp(*primals)` returns `(output, pullback)`, and `pullback(cotangent)` returns a "
            "cotangent or `None` for each positional argument. The pullback stays on the host. "
            "Both rules get the call's keyword arguments by keyword.",
        ),
    )
    jacobian: DenseRule = field(
        default=None,
        metadata=_about(
            _dense_rule,
            "Takes the arguments of `fun`, and returns what `jax.jacobian(fun, argnums)` would. It "
            'serves each mode that has no rule above. `"finite_difference"` takes central '
            "differences of `fun`.",
        ),
    )
    hessian: DenseRule = field(
        default=None,
        metadata=_about(
            _dense_rule,
            'The same for `jax.hessian(fun, argnums)`. `"finite_difference"` takes central '
            "differences of a first derivative's rule, or else of `fun`.",
        ),
    )
    argnums: int | Sequence[int] = field(
        default=0,
        metadata=_about(
            _positions, "The positional arguments that `jacobian` and `hessian` cover."
        ),
    )
    workers: int = field(
        default=1,
        metadata=_about(_count, "How many calls of it and its rules may run at once, on threads."),
    )
    pullbacks: int | None = field(
        default=128,
        metadata=_about(
            _capacity,
            "How many calls keep their pullback. An older one is rebuilt by calling `vjp` again. "
            "`None` keeps all, and a whole `vmap` batch counts as one call.",
        ),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class _ReturningOptions(MarkOptions):
    returns: Any = field(
        default=None,
        metadata=_about(
            None,
            "A pytree of arrays or `ShapeDtypeStruct`s; a function from the arguments, with "
            '`ShapeDtypeStruct`s for their arrays, to one; or `"probe"`, which calls `fun` once '
            "for each input signature on stand-in values. Results are cast to the declared dtype "
            "where no more than precision is lost, and take a declared `NamedSharding`. A dtype "
            "stands for a scalar, and a `None` in a container drops whatever comes back there. "
            '`on_host.python` requires it. An effect cannot take `"probe"`, and without `returns` '
            "its call gives `None`.",
        ),
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class PythonOptions(RuleOptions, BodyOptions, _ReturningOptions):
    """Those of `on_host.python`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class EffectOptions(BodyOptions, _ReturningOptions):
    """Those of `on_host.effect`."""

    exact: bool = field(
        default=True,
        metadata=_about(
            _flag,
            "If false it works in all those places, but it may run again, out of order, or for "
            "elements that a branch or a loop has left. It then returns nothing.",
        ),
    )


def for_body(options: PythonOptions | EffectOptions) -> dict[str, Any]:
    """Those of `options` that are fields of `Body`."""
    fields = *dataclasses.fields(BodyOptions), *dataclasses.fields(RuleOptions)
    names = {option.name for option in fields}
    return {name: value for name, value in vars(options).items() if name in names}
