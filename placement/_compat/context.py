"""JAX's thread-local state: the current trace, the mesh and the settings."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.core
import jax.extend.backend
import numpy as np
from jax.extend.core import find_top_trace, new_jaxpr_eqn, no_effects
from jax.interpreters import ad

from placement._compat import hooks, releases
from placement._compat.tracing import Device, is_wide

Function = Callable[..., Any]
# A setting of JAX's, such as `jax.enable_x64`. Its class has no public name.
State = Any

NO_MESH = jax.sharding.AbstractMesh((), ())
CARRIED: tuple[State, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.threefry_partitionable,
    jax.default_prng_impl,
)
with jax.core.eval_context():
    EVAL_TRACE: Any = find_top_trace(())
_StagingTrace = type(releases.trace_under(lambda fun: fun))

_PARENTS = hooks.Group("A mark under `grad`, `jvp` or `vmap`, or in a Python body,")
_PARENTS.attributes("jax.core.Trace()", releases.trace_under(jax.grad), "parent_trace")

EAGER_TRACERS = hooks.Group("An eager `grad`, `jvp` or `vmap` of a program with a Python body")
_ad = EAGER_TRACERS.names("interpreters.ad", "LinearizeTracer LinearizeTracer.primal")
_batching = EAGER_TRACERS.names("interpreters.batching", "BatchTracer BatchTracer.val")

_MESH = hooks.Group("A mark under a named axis")
_mesh = _MESH.names("mesh", "get_concrete_mesh")

COMPUTE_ON = hooks.Group(
    "The `compute_on` route", "Regions take the callback, and those that cannot are refused."
)
_offload = COMPUTE_ON.names("compute_on", "extend_compute_type")

_EAGER = hooks.Group(otherwise="An eager call of a Python body is slower.")
_puts = _EAGER.names("interpreters.pxla", "batched_device_put")
_arrays = _EAGER.names("array", "ArrayImpl")
# The class of concrete arrays, for quick tests of `type(x)`. `isinstance(x, jax.Array)` is slow,
# and also true of tracers. Without the hook, `jax.Array` stands in. No value has exactly that type,
# so every quick test then fails.
Array = jax.Array if _EAGER.missing else _arrays.ArrayImpl

_NOTHING = contextlib.nullcontext()
_alone_on = functools.cache(jax.sharding.make_single_device_sharding)


def cleared_with_jax(cached: Any) -> None:
    """Have `jax.clear_caches()` clear a function under `functools.lru_cache`."""
    jax.extend.backend.register_backend_cache(cached, "placement")


def is_staging() -> bool:
    """Whether operations are being recorded in a jaxpr, below any `grad` or `vmap`."""
    trace = find_top_trace(())
    while trace is not None and trace is not EVAL_TRACE:
        if isinstance(trace, _StagingTrace):
            return True
        _PARENTS.require()
        trace = getattr(trace, "parent_trace", None)
    return False


def enclosing_traces() -> list[Any]:
    """The current trace and those around it."""
    found = []
    trace = find_top_trace(())
    while trace is not None:
        found.append(trace)
        trace = getattr(trace, "parent_trace", None)
    return found


def is_untransformed() -> bool:
    """Whether operations simply run: outside every transformation, and outside Python bodies."""
    return find_top_trace(()) is EVAL_TRACE


def allows_explicit_x64() -> bool:
    """Whether a 64-bit dtype that is asked for by name is kept while `jax_enable_x64` is off."""
    return jax.config.jax_explicit_x64_dtypes.name == "ALLOW"


def allowing_transfers() -> contextlib.AbstractContextManager[object]:
    """`jax.transfer_guard("allow")`, only if a guard is set. It costs as much as a small call."""
    inward, outward = jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_host
    if inward.value in (None, "allow") and outward.value in (None, "allow"):
        return _NOTHING
    return jax.transfer_guard("allow")


def put(
    value: np.ndarray, aval: jax.core.ShapedArray, sharding: jax.sharding.Sharding | None
) -> jax.Array:
    """`jax.device_put` of a value of type `aval`. Without a sharding it is ten times as quick."""
    if value.dtype.itemsize >= 8 and not jax.enable_x64.value and is_wide(aval):
        with jax.enable_x64(True):  # The user has allowed explicit 64-bit types.
            return put(value, aval, sharding)
    is_plain = sharding is None and current_mesh().empty and value.dtype.kind != "V"
    if not is_plain or _EAGER.missing:
        return jax.device_put(value, sharding)
    device: Device = jax.extend.backend.get_default_device()
    return _puts.batched_device_put(aval, _alone_on(device), [value], [device], committed=False)


def underlying(value: Any) -> Any:
    """The array inside the tracers of an eager `grad`, `jvp` or `vmap`."""
    while isinstance(value, jax.core.Tracer):
        if isinstance(value, (ad.JVPTracer, _ad.LinearizeTracer)):
            value = value.primal
        elif isinstance(value, _batching.BatchTracer):
            value = value.val
        else:
            break
    return value


def current_mesh() -> jax.sharding.Mesh:
    """The mesh that the user has set. Unlike `jax.sharding.get_mesh`, it works under a jit."""
    if not _MESH.missing:
        return _mesh.get_concrete_mesh()
    try:
        with jax.core.eval_context():
            return jax.sharding.get_mesh()
    except ValueError:  # JAX does not give out the mesh under a named axis.
        raise _MESH.refusal() from None


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """For tracing JAX code of our own, which a user's strict settings are not meant for."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def without_mesh() -> contextlib.AbstractContextManager[object]:
    return jax.sharding.use_abstract_mesh(NO_MESH)


@functools.lru_cache(maxsize=64)
def for_host(context: Any, offloaded: bool) -> Any:
    """An equation's `ctx` without its mesh; with `offloaded`, as inside `compute_on`."""
    if offloaded:
        placed = _offload.extend_compute_type("device_host")
    else:
        placed = _NOTHING
    with context.manager, placed, without_mesh():
        return new_jaxpr_eqn([], [], jax.lax.copy_p, {}, no_effects).ctx


@contextlib.contextmanager
def overridden(values: Iterable[tuple[State, object]]) -> Iterator[None]:
    """Give each of those settings its value, on this thread."""
    with contextlib.ExitStack() as stack:
        for state, value in values:
            stack.enter_context(state(value))
        yield


@dataclass(frozen=True)
class Settings:
    """The thread-local settings that change what JAX computes."""

    x64: bool
    matmul_precision: str | None
    threefry_partitionable: bool
    prng: str

    @classmethod
    def current(cls) -> Self:
        return cls(*[state.value for state in CARRIED])

    def by_state(self) -> list[tuple[State, object]]:
        values = self.x64, self.matmul_precision, self.threefry_partitionable, self.prng
        return list(zip(CARRIED, values))
