"""The options of the marks. Each is declared here once, with its default, its check and its text.

A mark's signature and the arguments in its docstring are made from these classes.
"""

import concurrent.futures
import dataclasses
import numbers
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import jax

from placement._differences import FiniteDifference, finite_difference
from placement._errors import OptionValueError
from placement._user_function import UserFunction

Via = Literal["auto", "compute_on", "callback"]
Rule = Callable[..., tuple[Any, Any]] | None
DenseRule = Callable[..., Any] | FiniteDifference | Literal["finite_difference"] | None
Catch = type[BaseException] | tuple[type[BaseException], ...] | None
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


def _count_or_none(user_fun: UserFunction, option: str, value: Any) -> int | None:
    if value is None:
        return None
    return _count(user_fun, option, value)


def _executor(user_fun: UserFunction, option: str, value: Any) -> object:
    wanted = "a `concurrent.futures.Executor`, such as the `get_executor()` of a Dask client"
    user_fun.require_type(option, value, (concurrent.futures.Executor, type(None)), wanted)
    return value


def _exceptions(user_fun: UserFunction, option: str, value: Any) -> Catch:
    if value is None:
        return None
    kinds = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise user_fun.invalid(option, value, "an exception class, or a tuple of them")
    return kinds


def _rule(user_fun: UserFunction, option: str, value: Any) -> Rule:
    user_fun.require_type(option, value, (Callable, type(None)), "a function")
    return value


def _dense_rule(user_fun: UserFunction, option: str, value: Any) -> object:
    is_named = isinstance(value, str) and value == "finite_difference"
    if is_named:
        return FiniteDifference()
    wanted = 'a function, or "finite_difference", or `placement.finite_difference(step)`'
    if value is finite_difference:
        raise user_fun.invalid(option, value, "what it returns: `placement.finite_difference()`")
    user_fun.require_type(option, value, (Callable, FiniteDifference, type(None)), wanted)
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
    """How a Python body with a value is differentiated, and where it runs. `Body` has these too."""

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
            "differences of `fun`, and `placement.finite_difference` sets their step and scheme.",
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
    processes: int | None = field(
        default=None,
        metadata=_about(
            _count_or_none,
            "Run it and its rules in that many worker processes of its own, which start on first "
            "use and see no accelerator. A `timeout` kills the worker, and a crash raises "
            "`WorkerDied`. Both fail one call. It needs the extra `processes`.",
        ),
    )
    executor: concurrent.futures.Executor | None = field(
        default=None,
        metadata=_about(
            _executor,
            "Submit the calls of it and its rules to this executor, in chunks. It is never shut "
            "down. Nothing is pickled for a `ThreadPoolExecutor`.",
        ),
    )
    catch: Catch = field(
        default=None,
        metadata=_about(
            _exceptions,
            "An exception class, or a tuple of them. The marked function then returns "
            "`(result, ok)`. Where it or a rule raises one of those, `ok` is false, and the result "
            "and its derivatives are zeros. A pullback that fails is raised.",
        ),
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

    workers: int | None = field(
        default=None,
        metadata=_about(
            _count_or_none,
            "How many calls of it and its rules may run at once, on threads. The default is 1. "
            "With an `executor` it is how many tasks are in flight, by default one for each core.",
        ),
    )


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
    workers: int = field(
        default=1,
        metadata=_about(
            _count,
            "How many elements of one `vmap` may run at once, on threads. They have all ended "
            "before the next effect starts.",
        ),
    )


def for_body(options: PythonOptions | EffectOptions) -> dict[str, Any]:
    """Those of `options` that are fields of `Body`."""
    fields = *dataclasses.fields(BodyOptions), *dataclasses.fields(RuleOptions)
    names = {option.name for option in fields}
    values = {name: value for name, value in vars(options).items() if name in names}
    return values | {"workers": _workers(options)}


def _workers(options: PythonOptions | EffectOptions) -> int:
    if isinstance(options, EffectOptions):
        return options.workers
    if options.processes is not None:
        return min(options.processes, options.workers or options.processes)
    if options.executor is not None:
        return options.workers or _cores()
    return options.workers or 1


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
