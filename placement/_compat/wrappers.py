"""The functions of JAX that are wrapped, where it has no hook. This is the only file that does so.

Importing `placement` wraps none. Each wrapper is installed when a program first needs it, and acts
only on programs with our primitives or effects. For any other it calls JAX's function and returns
the result. `docs/architecture.md` lists them with their reasons, and `tests/limits/test_patches.py`
fails if JAX no longer calls one, or no longer needs it.
"""

import contextlib
import contextvars
import functools
import itertools
import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax
import jax.core
import numpy as np
from jax.extend.core import JaxprEqn, Primitive, Var, jaxprs_in_params
from jax.extend.core.primitives import reduce_p, scan_p, while_p
from jax.extend.mlir import ir
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from placement._compat import arrays, context, effects, equations, hooks, releases
from placement._compat.context import Function
from placement._compat.search import Search
from placement._compat.tracing import Jaxpr, is_key, with_eqns

_MODULES = hooks.Group("A region, `placement.jit`, or a Python body under a jit")
_MODULES.names("interpreters.mlir", "lower_jaxpr_to_module")

COUNTS = hooks.Group("`on_host.effect`")
COUNTS.names("interpreters.partial_eval", "has_effects")
if releases.HOISTS_FROM_SCANS:
    COUNTS.names("lax.control_flow.loops", "_scan_known_hoisting")
    _ad = COUNTS.names("interpreters.ad", "primitive_linearizations")

_TOKENS = hooks.Group(
    otherwise="An exact effect that fails under a plain `jax.jit` fails later calls too, until "
    "`placement.wait()` has raised that."
)
_TOKENS.names("dispatch", "RuntimeTokenSet.get_token_input")

_WIDTHS = hooks.Group("`x64=True`")
_WIDTHS.names("dtypes", "canonicalize_value")

_core = arrays.TYPES.names("core", "pytype_aval_mappings Tracer._trace")

_OPTIONS = hooks.Group(
    "On CUDA, a scan over large stacks in host memory, or a `compute_on` segment in the "
    "background or in a branch,"
)
_OPTIONS.names("interpreters.pxla", "create_compile_options")

_installing = threading.RLock()


def once(install: Callable[[], None]) -> Callable[[], None]:
    """A function that calls `install` until that has succeeded, and from then on does nothing."""
    is_done = False

    @functools.wraps(install)
    def install_once() -> None:
        nonlocal is_done
        if is_done:
            return
        with _installing:
            if not is_done:
                install()
                is_done = True

    return install_once


def _wrap(hook: str, wrapper: Function) -> None:
    """Replace `jax._src.<hook>` by `wrapper`, which gets the original as its first argument."""
    path, _, name = f"jax._src.{hook}".rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, name)
    wrapped = functools.wraps(original)(lambda *args, **kw: wrapper(original, *args, **kw))
    setattr(owner, name, wrapped)


def _wrap_rule(table: dict[Any, Any], primitive: Primitive, wrapper: Function) -> None:
    """Replace the rule of `primitive` in one of JAX's tables, in the same way."""
    table[primitive] = functools.partial(wrapper, table[primitive])


@dataclass
class Module:
    """The module that this thread is lowering.

    Attributes:
        jaxpr: The jaxpr of the whole module.
        shardings: The shardings of its arguments.
        result_shardings: The shardings that the user has asked for its results.
        donated: Which of its arguments are donated.
        examined: Whether one of our rules has looked at the whole jaxpr.
        finishers: Functions that each edit the finished MLIR module once.
    """

    jaxpr: Jaxpr
    shardings: Sequence[jax.sharding.Sharding | None]
    result_shardings: Sequence[jax.sharding.Sharding | None]
    donated: Sequence[bool]
    examined: bool = False
    finishers: dict[Callable[[ir.Module], None], None] = field(default_factory=dict)
    _groups: Iterator[int] = field(default_factory=lambda: itertools.count(1 << 30))

    def new_group(self) -> int:
        """A number for a sharding group, far above those that JAX gives out."""
        return next(self._groups)


class _Restart(BaseException):
    """Not an `Exception`, so that the rules between the wrapper and our own let it pass."""


_module: contextvars.ContextVar[Module] = contextvars.ContextVar("placement module")
current_module = _module.get


def restart(jaxpr: Jaxpr) -> NoReturn:
    """Give up the module that is being lowered, and lower `jaxpr` in its place."""
    raise _Restart(jaxpr)


def finish_with(edit: Callable[[ir.Module], None]) -> None:
    """Call `edit` on the MLIR module once all of it has been lowered."""
    current_module().finishers[edit] = None


def _lower_module(original: Function, module_name: str, jaxpr: Jaxpr, **options: Any) -> Any:
    def attempt(module: Module) -> Any:
        outer = _module.set(module)
        try:
            lowered = _with_memory_kinds_for_tokens(original, module_name, module.jaxpr, options)
            for edit in module.finishers:
                with lowered.module.context, ir.Location.unknown():
                    edit(lowered.module)
            return lowered
        finally:
            _module.reset(outer)

    jaxpr, options = _with_keys_on_devices(jaxpr, options)
    shardings = options.get("arg_shardings") or ()
    result_shardings = options.get("result_shardings") or ()
    donated = options.get("donated_args") or ()
    try:
        return attempt(Module(jaxpr, shardings, result_shardings, donated))
    except _Restart as request:
        (jaxpr,) = request.args
    return attempt(Module(jaxpr, shardings, result_shardings, donated))


# Whether a jaxpr holds one of our primitives.
_is_ours = Search(False, lambda eqn: eqn.primitive.name.startswith("placement_")).in_jaxpr


def _with_keys_on_devices(jaxpr: Jaxpr, options: dict[str, Any]) -> tuple[Jaxpr, dict[str, Any]]:
    """Fetch the PRNG keys that would be returned in host memory, unless `out_shardings` asks that.

    On several devices JAX takes such a result to be in device memory, and its next use fails.
    """
    kinds: list[str | None] = list(options.get("propagated_out_mem_kinds") or ())
    if "pinned_host" not in kinds or getattr(options["axis_context"], "num_devices", 1) == 1:
        return jaxpr, options
    outvars = list(jaxpr.outvars)
    fetches = []
    for i, (key, sharding) in enumerate(zip(jaxpr.outvars, options["result_shardings"])):
        if kinds[i] == "pinned_host" and is_key(key.aval) and sharding is None and _is_ours(jaxpr):
            fetched = Var(key.aval.update(memory_space=jax.memory.Space.Device))
            outvars[i] = fetched
            kinds[i] = "device"
            fetches.append(equations.transfer(key, fetched, jaxpr.eqns[-1]))
    if fetches:
        jaxpr = with_eqns(jaxpr, [*jaxpr.eqns, *fetches], outvars=outvars)
    return jaxpr, {**options, "propagated_out_mem_kinds": tuple(kinds)}


def _with_memory_kinds_for_tokens(
    original: Function, name: str, jaxpr: Jaxpr, options: dict[str, Any]
) -> Any:
    """Lower a module, and work around a fault of JAX's in programs with tokens and host memory.

    JAX counts the tokens among the results, but not in its list of their memory kinds, and so fails
    before any equation is lowered. The list is padded only after that failure, so that a JAX
    without the fault works too.
    """
    try:
        return original(name, jaxpr, **options)
    except ValueError as error:
        if "safe_zip" not in str(error):
            raise
        if not _is_ours(jaxpr) and effects.ORDERED not in jaxpr.effects:
            raise
    token_kinds = [None] * len(options["ordered_effects"])
    kinds = (*token_kinds, *options["propagated_out_mem_kinds"])
    return original(name, jaxpr, **{**options, "propagated_out_mem_kinds": kinds})


@once
def prepare_for_marks() -> None:
    """Wrap JAX's lowering of modules. Call this before one of our primitives gets into a jaxpr."""
    _MODULES.require()
    _wrap("interpreters.mlir.lower_jaxpr_to_module", _lower_module)


def before_ordered_calls(prepare: Callable[[], None]) -> None:
    """Call `prepare` whenever JAX is about to feed our ordered effect's token to a program."""

    def get_token_input(original: Function, tokens: object, effect: object, devices: Any) -> Any:
        if effect is not effects.ORDERED:
            return original(tokens, effect, devices)
        prepare()
        # JAX makes a thread's first token from a NumPy array, which `transfer_guard` would refuse.
        with jax.transfer_guard("allow"):
            return original(tokens, effect, devices)

    if not _TOKENS.missing:
        _wrap("dispatch.RuntimeTokenSet.get_token_input", get_token_input)


def before_dropping(check: Callable[[JaxprEqn], None]) -> None:
    """Call `check` on each equation that JAX takes for dead code."""

    def has_effects(original: Function, eqn: JaxprEqn, *rest: Any) -> bool:
        found = original(eqn, *rest)
        if not found:
            check(eqn)
        return found

    _wrap("interpreters.partial_eval.has_effects", has_effects)


def before_unrolling(check: Callable[[str, Jaxpr], None]) -> None:
    """Call `check` on the function of a `reduce`, before JAX's derivative applies it in a tree."""

    def jvp(rule: Function, *args: Any, **params: Any) -> Any:
        check(reduce_p.name, params["jaxpr"])
        return rule(*args, **params)

    _wrap_rule(ad.primitive_jvps, reduce_p, jvp)


def before_splitting(refuse: Callable[[Sequence[Jaxpr]], NoReturn]) -> None:
    """Call `refuse` on the jaxprs of a `while` with an exact effect, if JAX would run it twice.

    JAX runs the known part of a loop at once, and the whole loop again for the unknown results.
    The rules of our own primitives cannot detect that. They see the same as in a `cond` or a
    `custom_jvp` under `grad`, where the effect runs once.
    """

    def split(rule: Function, trace: Any, *tracers: Any, **params: Any) -> Any:
        exact = [jaxpr for jaxpr in jaxprs_in_params(params) if effects.ORDERED in jaxpr.effects]
        if exact and len({tracer.pval.is_known() for tracer in tracers}) > 1:
            refuse(exact)
        return rule(trace, *tracers, **params)

    _wrap_rule(pe.custom_partial_eval_rules, while_p, split)


# Whether the scan that JAX is splitting must keep its Python bodies inside the loop.
_pinning = contextvars.ContextVar("placement pinning", default=False)


def _pinned(rule: Function, *args: Any, **params: Any) -> Any:
    outer = _pinning.set(True)
    try:
        return rule(*args, **params)
    finally:
        _pinning.reset(outer)


def keep_in_scans(
    must_stay: Callable[[Jaxpr, object], bool], pin: Callable[[Jaxpr], Jaxpr], pin_p: Any
) -> None:
    """Under `grad`, some releases move what is the same in every step out of a scan. Prevent that.

    Args:
        must_stay: Given the body and the length of a scan, whether something must stay inside.
        pin: Puts each such equation of a body inside an equation of `pin_p` that has an operand.
        pin_p: A call primitive.
    """

    def known_hoisting(
        original: Function, jaxpr: Jaxpr, consts: Any, count: int, *rest: Any
    ) -> Any:
        if _pinning.get() or must_stay(jaxpr, None):
            return jaxpr, consts, [False] * count, []
        return original(jaxpr, consts, count, *rest)

    def for_grad(rule: Function, *args: Any, **params: Any) -> Any:
        if must_stay(params["jaxpr"], params["length"]):
            return _pinned(rule, *args, **params)
        return rule(*args, **params)

    def for_remat(rule: Function, *args: Any) -> Any:
        # This rule evaluates before the loop whatever has only constant operands. So the equations
        # that must stay go inside `pin_p`, which declines to be evaluated early.
        scan = equations.Loop(args[-1])
        if not must_stay(scan.body, scan.length):
            return rule(*args)
        return _pinned(rule, *args[:-1], equations.with_subjaxprs(scan.eqn, [pin(scan.body)]))

    def holding_back(rule: Function, trace: Any, *tracers: Any, **params: Any) -> Any:
        if _pinning.get():
            unknown = [trace.instantiate_const(tracer) for tracer in tracers]
            return trace.default_process_primitive(pin_p, unknown, params)
        return rule(trace, *tracers, **params)

    if not releases.HOISTS_FROM_SCANS or COUNTS.missing:
        return
    _wrap("lax.control_flow.loops._scan_known_hoisting", known_hoisting)
    _wrap_rule(_ad.primitive_linearizations, scan_p, for_grad)
    _wrap_rule(pe.custom_partial_eval_rules, scan_p, for_grad)
    _wrap_rule(pe.partial_eval_jaxpr_custom_rules, scan_p, for_remat)
    _wrap_rule(pe.custom_partial_eval_rules, pin_p, holding_back)


# While this thread traces in 64 bits, this maps the `id` of each NumPy array that JAX has converted
# to that array and our view of it.
_views: contextvars.ContextVar[dict[int, tuple[np.ndarray, np.ndarray]] | None] = (
    contextvars.ContextVar("placement views", default=None)
)


def _canonical(original: Function, value: Any) -> Any:
    """Give JAX a view in place of each NumPy array, while this thread traces in 64 bits.

    JAX remembers the conversion of an array by its identity, whatever `enable_x64` was at the time.
    """
    if type(value) is np.ndarray:
        views = _views.get()
        if views is not None:
            _, value = views.setdefault(id(value), (value, value.view()))
    return original(value)


@once
def _convert_views() -> None:
    _WIDTHS.require()
    _wrap("dtypes.canonicalize_value", _canonical)


@contextlib.contextmanager
def in_64_bits() -> Iterator[None]:
    """`jax.enable_x64`, for code that shares NumPy constants with a 32-bit program around it."""
    _convert_views()
    outer = _views.set({})
    try:
        with jax.enable_x64(True):
            yield
    finally:
        _views.reset(outer)


# While this thread traces a marked function as if its closure were fetched, the traces around it.
_outer_traces: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar(
    "placement outer traces", default=None
)


def _type_as_fetched(original: Function, value: Any) -> Any:
    aval = original(value)
    outer = _outer_traces.get()
    if outer is None or getattr(aval, "memory_space", None) != jax.memory.Space.Host:
        return aval
    if isinstance(value, jax.core.Tracer) and not any(value._trace is trace for trace in outer):
        return aval  # The function has put this value in host memory itself.
    return aval.update(memory_space=jax.memory.Space.Device)


@once
def _retype_closures() -> None:
    arrays.TYPES.require()
    table = _core.pytype_aval_mappings
    for cls in list(table):
        if issubclass(cls, (jax.Array, jax.core.Tracer)):
            table[cls] = functools.partial(_type_as_fetched, table[cls])


@contextlib.contextmanager
def closures_as_fetched() -> Iterator[None]:
    """Give the arrays in host memory that exist already the types of device arrays.

    A function can reach them in any way, and JAX refuses them before any rule of a trace is asked.
    """
    _retype_closures()
    outer = _outer_traces.set(context.enclosing_traces())
    try:
        yield
    finally:
        _outer_traces.reset(outer)


# Attributes of a module, which name an option of the compiler to turn on and the passes to skip.
_OPTION = "placement.option"
_PASS = "placement.skipped_pass"
_DISABLED = "xla_disable_hlo_passes"


def _compile_options(original: Function, module: ir.Module, *args: Any, **kwargs: Any) -> Any:
    options = original(module, *args, **kwargs)
    attributes = module.operation.attributes
    if _OPTION in attributes:
        name = ir.StringAttr(attributes[_OPTION]).value
        overrides = {name: True, **dict(options.env_option_overrides)}
        options.env_option_overrides = list(overrides.items())
    if _PASS in attributes:
        overrides = dict(options.env_option_overrides)
        from_flags = options.executable_build_options.debug_options.xla_disable_hlo_passes
        users_passes = overrides.get(_DISABLED, from_flags)
        our_passes = ir.StringAttr(attributes[_PASS]).value
        overrides[_DISABLED] = ",".join(filter(None, (users_passes, our_passes)))
        options.env_option_overrides = list(overrides.items())
    return options


@once
def _add_compile_options() -> None:
    _OPTIONS.require()
    _wrap("interpreters.pxla.create_compile_options", _compile_options)


def compile_with(option: str, module: ir.Module) -> None:
    """Have `module` compiled with an option of XLA turned on, unless its user sets that option."""
    _add_compile_options()
    module.operation.attributes[_OPTION] = ir.StringAttr.get(option, module.context)


def compile_without(name: str, module: ir.Module) -> None:
    """Have `module` compiled without a pass of XLA, besides those that its user disables."""
    _add_compile_options()
    attributes = module.operation.attributes
    if _PASS in attributes:
        name = f"{ir.StringAttr(attributes[_PASS]).value},{name}"
    attributes[_PASS] = ir.StringAttr.get(name, module.context)
