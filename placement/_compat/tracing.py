"""Jaxprs and the types of their values: building, tracing and inspecting them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import jax.core
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, DebugInfo, JaxprEqn, Literal, Var, find_top_trace
from jax.extend.core import Jaxpr as OpenJaxpr
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from placement._compat import effects, hooks, releases
from placement._errors import PlacementError

if TYPE_CHECKING:
    # JAX exports these classes as variables, which a type checker cannot use.
    from jaxlib._jax import Device as Device
    from jaxlib._jax import PyTreeDef as PyTreeDef

    # Not at run time: `tools.hardware` runs from a checkout, with nothing installed but JAX.
    from typing_extensions import TypeIs
else:
    Device, PyTreeDef = jax.Device, jax.tree_util.PyTreeDef

_keys = hooks.Group("A PRNG key in a marked program").names("core", "physical_aval")
_hijax = hooks.Group("A hijax primitive in a marked program").names(
    "interpreters.partial_eval", "lower_jaxpr2"
)
_pe = hooks.Group("A marked program with a `Ref`, a collective or one of JAX's effects").names(
    "interpreters.partial_eval", "make_jaxpr_effects"
)

VARIATION = hooks.Group("A mark on a mesh")
_core = VARIATION.names("core", "auto_insert_reshard")
_config = VARIATION.names("config", "_check_vma")

_LINES = hooks.Group(otherwise="Plans and errors give the line of a mark, not that of its call.")
_sources = _LINES.names("source_info_util", "user_frames")

_NAMES = hooks.Group(otherwise="JAX's errors under `placement.jit` name no function or argument.")
_NAMES.attributes("jax.core.Trace()", releases.trace_under(lambda fun: fun), "frame.debug_info")

_CACHES = hooks.Group(otherwise="JAX's caches keep marked functions alive for longer.")
_util = _CACHES.names("util", "weakref_cache_key_types")

PLANS = hooks.Group("`placement.plan`")
PLANS.names("stages", "Traced._params Traced._meta_tys_flat")
_dispatch = PLANS.names("dispatch", "get_intermediate_shardings")
_state = hooks.Group("The plan of a program with a `Ref`").names(
    "state.discharge", "discharge_state"
)

# Before JAX 0.11, a jaxpr with constants and one without are of two classes. Both have `invars`,
# `outvars`, `eqns`, `constvars` and `effects`, so the package treats them as one.
Jaxpr = ClosedJaxpr
Atom = Var | Literal
# The stack that JAX records with an equation, or `None`. Its class has no public name.
Traceback = Any
T = TypeVar("T")

WIDE_NAMES = "float64", "int64", "uint64", "complex128"
_WIDE_TYPES = frozenset(map(np.dtype, WIDE_NAMES))  # Asking a dtype for its name is slow.
SEGMENT_INFO = DebugInfo("placement", "segment", None, None)


def weakly_cached(cls: type[T]) -> type[T]:
    """Keep JAX's caches from holding equation parameters of this class, and their closures."""
    if not _CACHES.missing:
        _util.weakref_cache_key_types.add(cls)
    return cls


def is_jaxpr(value: object) -> "TypeIs[Jaxpr]":
    return isinstance(value, (OpenJaxpr, ClosedJaxpr))


def opened(jaxpr: Jaxpr) -> OpenJaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> dict[Var, Any]:
    return dict(zip(jaxpr.constvars, getattr(jaxpr, "consts", ())))


def origin_of_enclosing_jit(arguments: int) -> DebugInfo:
    """How JAX describes the `jit` being traced, so that errors name the user's arguments."""
    frame = getattr(find_top_trace(()), "frame", None)
    if frame is None or _NAMES.missing:
        return SEGMENT_INFO
    info = frame.debug_info
    names = info.arg_names
    if not names or len(names) != arguments:
        names = None
    return info._replace(arg_names=names, result_paths=None)


def build(
    invars: Sequence[Var],
    outvars: Sequence[Atom],
    eqns: Sequence[JaxprEqn],
    *,
    consts: Mapping[Var, object] | None = None,
    like: Jaxpr | None = None,
    info: DebugInfo = SEGMENT_INFO,
) -> Jaxpr:
    """A closed jaxpr, or an open one if `like` is open."""
    constvars = list(consts or ())
    found = {effect for eqn in eqns for effect in eqn.effects}
    if not found <= effects.OF_MARKS:
        found = _pe.make_jaxpr_effects(constvars, invars, outvars, eqns)
    is_high = like is not None and like.is_high
    jaxpr = OpenJaxpr(constvars, invars, outvars, eqns, found, info, is_high)
    if like is not None and not isinstance(like, ClosedJaxpr):
        return jaxpr
    return ClosedJaxpr(jaxpr, list((consts or {}).values()))


def with_eqns(
    jaxpr: Jaxpr,
    eqns: Sequence[JaxprEqn],
    invars: Sequence[Var] | None = None,
    outvars: Sequence[Atom] | None = None,
) -> Jaxpr:
    """A jaxpr of the same kind and with the same constants, but other equations."""
    if invars is None:
        invars = jaxpr.invars
    if outvars is None:
        outvars = jaxpr.outvars
    return build(invars, outvars, eqns, consts=constants(jaxpr), like=jaxpr)


def trace(
    fun: Callable[..., Sequence[Any]],
    avals: Sequence[AbstractValue],
    info: DebugInfo = SEGMENT_INFO,
) -> Jaxpr:
    """Trace a function of flat lists. JAX's trace cache is bypassed, so nothing can be stale."""
    wrapped = linear_util.wrap_init(fun, debug_info=info)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return ClosedJaxpr(jaxpr, consts)


def lift_consts(jaxpr: Jaxpr, lift: Callable[[Any], bool]) -> tuple[Jaxpr, list[Any]]:
    """Turn the constants that `lift` picks into leading arguments. Returns their values too."""
    every = constants(jaxpr)
    lifted = {var: value for var, value in every.items() if lift(value)}
    if not lifted:
        return jaxpr, []
    kept = {var: value for var, value in every.items() if var not in lifted}
    info = jaxpr.debug_info.with_unknown_names()
    invars = [*lifted, *jaxpr.invars]
    inner = OpenJaxpr(
        list(kept), invars, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info, jaxpr.is_high
    )
    return ClosedJaxpr(inner, list(kept.values())), list(lifted.values())


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return jax.core.eval_jaxpr(opened(jaxpr), getattr(jaxpr, "consts", ()), *args)


def without_hijax(jaxpr: Jaxpr) -> Jaxpr:
    """Expand the hijax calls that JAX leaves for a primitive's own lowering rule to expand."""
    if not jaxpr.is_high:
        return jaxpr
    # The jaxpr may come from a 64-bit region of a 32-bit program.
    defined = [var for eqn in jaxpr.eqns for var in eqn.outvars]
    needs_x64 = jax.enable_x64.value or any(is_wide(var.aval) for var in (*jaxpr.invars, *defined))
    with jax.enable_x64(needs_x64):
        return _hijax.lower_jaxpr2(jaxpr)


def is_array(aval: AbstractValue) -> "TypeIs[ShapedArray]":
    """False for tokens, refs and other types that have no plain buffer."""
    return isinstance(aval, ShapedArray)


def array_type(atom: Atom) -> ShapedArray:
    """The type of a variable or literal that is known to be an array."""
    return cast(ShapedArray, atom.aval)


def bare(aval: AbstractValue) -> AbstractValue:
    """`aval` without its mesh, its sharding and its memory space."""
    if not is_array(aval):
        return aval
    return ShapedArray(aval.shape, aval.dtype, aval.weak_type)


def physical(aval: AbstractValue) -> ShapedArray:
    """The bare array that stores `aval`. A PRNG key, for one, is a pair of 32-bit words."""
    words = stored_type(bare(aval))
    return ShapedArray(words.shape, words.dtype)


def stored_type(aval: AbstractValue) -> ShapedArray:
    """The array that stores `aval`, with its sharding."""
    if is_array(aval) and isinstance(aval.dtype, np.dtype):
        return aval
    return _keys.physical_aval(aval)


def is_key(typed: object) -> bool:
    """Whether a value, or a type, is a typed PRNG key."""
    dtype = getattr(typed, "dtype", None)
    is_extended = type(dtype).__module__.startswith("jax")
    return is_extended and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_wide(aval: AbstractValue) -> bool:
    """Whether JAX narrows this type unless `enable_x64` is on."""
    return is_array(aval) and aval.dtype in _WIDE_TYPES


def names_host_memory(error: Exception) -> bool:
    """Whether `error` is JAX's refusal of some types, of which one is in host memory."""
    return not isinstance(error, PlacementError) and "<host>" in str(error)


def stored(value: Any) -> np.ndarray:
    """A concrete value, or the words of a key, in NumPy. No operation runs on its device."""
    if is_key(value):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    if hasattr(value, "block_until_ready"):
        # On a GPU with asynchronous dispatch, JAX reads host memory too early, and can crash.
        value.block_until_ready()
    return np.asarray(value)


def map_words(fun: Callable[[jax.Array], jax.Array], key: Any) -> jax.Array:
    """A concrete key with `fun` applied to its words, and no other operation on any device."""
    with jax.core.eval_context():
        words = jax.random.key_data(key)
    words = fun(words)
    with jax.core.eval_context():
        return jax.random.wrap_key_data(words, dtype=key.dtype)


def varying_axes(aval: AbstractValue) -> frozenset[str]:
    """The `shard_map` axes along which a value may differ, when `check_vma` tracks them."""
    if not is_array(aval):
        return frozenset()
    return aval.mat.varying


def tracking_variation(is_on: bool) -> contextlib.AbstractContextManager[object]:
    """Trace as inside a `shard_map` with that value of `check_vma`."""
    return _config._check_vma(is_on)


def untracked() -> contextlib.AbstractContextManager[object]:
    """Trace as if `check_vma` were off, as it is outside every `shard_map`."""
    if VARIATION.missing and not jax.sharding.get_abstract_mesh().manual_axes:
        return contextlib.nullcontext()
    return tracking_variation(False)


def varying_along(aval: ShapedArray, axes: frozenset[str]) -> ShapedArray:
    return aval.update(manual_axis_type=jax.sharding.ManualAxisType(varying=axes))


def inputs_of_result(jaxpr: Jaxpr, result: int) -> list[int]:
    """The inputs on which one result depends."""
    wanted = [i == result for i in range(len(jaxpr.outvars))]
    _, used = pe.dce_jaxpr(opened(jaxpr), wanted)
    used = used[-len(jaxpr.invars) :]
    return [i for i, is_used in enumerate(used) if is_used]


def manual_axes_if_tracked() -> frozenset[str]:
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if axes and _config._check_vma.value:
        return frozenset(axes)
    return frozenset()


def vary_alike(values: Sequence[Any]) -> Sequence[Any]:
    """Make `values` vary along the same `shard_map` axes, so that cotangents get their psum."""
    if VARIATION.missing and all(jax.typeof(x).sharding.mesh.empty for x in values):
        return values
    return _core.auto_insert_reshard(*values)


def zero_tangent(value: object) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def nonzero(tangents: Sequence[Any]) -> tuple[int, ...]:
    """Which of `tangents` are not known to be zero."""
    return tuple(
        i
        for i, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero and jax.typeof(tangent).dtype != jax.dtypes.float0
    )


def user_frames(traceback: Traceback) -> Iterator[tuple[str, int]]:
    """The files and lines in a traceback that are not JAX's, innermost first."""
    if _LINES.missing:
        return iter(())
    return ((frame.file_name, frame.start_line) for frame in _sources.user_frames(traceback))


class AsLowered:
    """What a `jax.stages.Traced` will be lowered as.

    Attributes:
        jaxpr: As lowering rules will see it, without hijax, refs or dead code.
        shardings: For each argument, its sharding, or `None` if it has none.
        donated: For each argument, whether it is donated.
    """

    def __init__(self, traced: jax.stages.Traced, has_state: Callable[[Jaxpr], bool]) -> None:
        self._params = traced._params
        jaxpr = traced.lojax.jaxpr
        if not self._params["keep_unused"]:
            live, _ = pe.dce_jaxpr(opened(jaxpr), [True] * len(jaxpr.outvars), instantiate=True)
            jaxpr = ClosedJaxpr(live, jaxpr.consts)
        if has_state(jaxpr):
            jaxpr, _ = lift_consts(jaxpr, lambda value: not is_array(jax.typeof(value)))
            jaxpr = _state.discharge_state(jaxpr)
        self.jaxpr: Jaxpr = jaxpr
        self.donated: Sequence[bool] = self._params["donated_invars"]
        self.shardings: list[jax.sharding.Sharding | None] = []
        for given, argument in zip(self._params["in_shardings"], traced._meta_tys_flat):
            if isinstance(given, jax.sharding.Sharding):
                self.shardings.append(given)
            else:
                self.shardings.append(argument.sharding)

    def device_count(self) -> int:
        meshes = [jax.sharding.get_abstract_mesh()]
        meshes += [var.aval.sharding.mesh for var in self.jaxpr.invars if is_array(var.aval)]
        counts = [sharding.num_devices for sharding in self.all_shardings()]
        return max([1, *counts, *(mesh.size for mesh in meshes if not mesh.empty)])

    def all_shardings(self) -> list[jax.sharding.Sharding]:
        """Those of the arguments, the results, the values between and the mesh that is set."""
        found = [*self.shardings, *self._params["out_shardings"]]
        found += [s for s, _ in _dispatch.get_intermediate_shardings(opened(self.jaxpr))]
        if not self._params["ctx_mesh"].empty:
            found.append(jax.NamedSharding(self._params["ctx_mesh"], jax.P()))
        return [sharding for sharding in found if isinstance(sharding, jax.sharding.Sharding)]
