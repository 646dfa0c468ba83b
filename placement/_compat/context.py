"""JAX's thread-local state, CPU clients of our own, and the dispatch of jitted functions."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.core
import jax.extend.backend
import numpy as np
from jax.extend.core import set_current_trace
from jax.interpreters import ad

from placement._compat import Feature, has, private, tracing
from placement._compat.tracing import Device

_marks = private(Feature.MARKS, "core", "trace_ctx JaxprEqnContext")
_core = private(
    Feature.CALLBACKS,
    "core",
    "eval_trace trace_state trace_state_strong_ref axis_env_state top_axis_env",
)
_mesh = private(Feature.MARKS, "mesh", "empty_concrete_mesh get_concrete_mesh")
_HOME = "mesh" if has("mesh.device_context") else "config"
_meshes = private(Feature.MARKS, _HOME, "abstract_mesh_context_manager device_context")
_offload = private(Feature.MARKS, "compute_on", "extend_compute_type")
_pe = private(Feature.MARKS, "interpreters.partial_eval", "DynamicJaxprTrace")
_ad = private(Feature.PYTHON, "interpreters.ad", "LinearizeTracer")
_batching = private(Feature.PYTHON, "interpreters.batching", "BatchTracer")
_lax = private(Feature.PYTHON, "lax.lax", "_convert_element_type")
_keys = private(Feature.PYTHON, "config", "trace_context")
_clients = private(Feature.CALLBACKS, "lib.xla_client", "make_cpu_client")
_jaxlib = private(
    Feature.JIT, "lib._jax", "pjit PjitFunction._cache_miss PjitFunction._clear_cache"
)
_pxla = private(Feature.JIT, "interpreters.pxla", "JitGlobalCppCacheKeys cc_shard_arg")
_puts = private(Feature.PYTHON, "interpreters.pxla", "batched_device_put get_default_device")
_trees = private(Feature.JIT, "tree_util", "dispatch_registry")

Function = Callable[..., Any]
# The class of concrete arrays. `isinstance(x, jax.Array)` is slow, and also true of tracers.
Array = private(Feature.CALLBACKS, "array", "ArrayImpl").ArrayImpl
# A setting of JAX's, such as `jax.enable_x64`. Its `swap_local` and `set_local` are not public.
_State = Any

_NO_MESH = jax.sharding.AbstractMesh((), ())
_guard_in, _guard_out = jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_host
_CARRIED: tuple[_State, ...] = (
    jax.enable_x64,
    jax.default_matmul_precision,
    jax.threefry_partitionable,
    jax.default_prng_impl,
)


def new_cpu_device() -> Device:
    """The one device of a new CPU client that runs programs on the calling thread."""
    return _clients.make_cpu_client(asynchronous=False, num_devices=1).local_devices()[0]


def cleared_with_jax(clear: Any) -> None:
    """Have `jax.clear_caches()` call the function `clear`, for as long as that is alive."""
    clear.cache_clear, clear.cache_info = clear, lambda: None
    jax.extend.backend.register_backend_cache(clear, "placement")


def is_staging() -> bool:
    """Whether operations are being recorded in a jaxpr, below any `grad` or `vmap`."""
    trace = _marks.trace_ctx.trace
    while trace is not None and not isinstance(trace, _pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def is_untransformed() -> bool:
    """Whether operations simply run: outside every transformation, and outside Python bodies."""
    return _marks.trace_ctx.trace is _core.eval_trace


def allowing_transfers() -> contextlib.AbstractContextManager[object]:
    """`jax.transfer_guard("allow")`, which costs as much as a small call, where it is needed."""
    is_open = _guard_in.value in (None, "allow") and _guard_out.value in (None, "allow")
    return _NOTHING if is_open else jax.transfer_guard("allow")


def put(
    value: np.ndarray, aval: jax.core.ShapedArray, sharding: jax.sharding.Sharding | None
) -> jax.Array:
    """`jax.device_put` of a value of type `aval`. Without a sharding it is ten times as quick."""
    if sharding is not None or not current_mesh().empty or value.dtype.kind == "V":
        return jax.device_put(value, sharding)
    device = _puts.get_default_device()
    return _puts.batched_device_put(aval, _alone_on(device), [value], [device], committed=False)


_NOTHING = contextlib.nullcontext()
_alone_on = functools.cache(jax.sharding.make_single_device_sharding)


def underlying(value: Any) -> Any:
    """The array inside the tracers of an eager `grad`, `jvp` or `vmap`."""
    while isinstance(value, (ad.JVPTracer, _ad.LinearizeTracer, _batching.BatchTracer)):
        value = value.val if isinstance(value, _batching.BatchTracer) else value.primal
    return value


def current_mesh() -> jax.sharding.Mesh:
    """The mesh that the user has set. Unlike `jax.sharding.get_mesh`, it works under a jit."""
    return _mesh.get_concrete_mesh()


@contextlib.contextmanager
def without_mesh() -> Iterator[None]:
    before = _meshes.abstract_mesh_context_manager.get_local()
    try:
        _meshes.abstract_mesh_context_manager.set_local(_NO_MESH)
        yield
    finally:
        _meshes.abstract_mesh_context_manager.set_local(before)


@functools.lru_cache(maxsize=64)
def for_host(context: Any, offloaded: bool) -> Any:
    """An equation's `ctx` without its mesh; with `offloaded`, as inside `compute_on`."""
    placed = _offload.extend_compute_type("device_host" if offloaded else None)
    with context.manager, placed, without_mesh():
        return _marks.JaxprEqnContext()


@dataclass(frozen=True)
class Settings:
    """The thread-local settings that change what JAX computes."""

    x64: bool
    matmul_precision: str | None
    threefry_partitionable: bool
    prng: str

    @classmethod
    def current(cls) -> Self:
        return cls(*[state.value for state in _CARRIED])

    def by_state(self) -> list[tuple[_State, object]]:
        values = self.x64, self.matmul_precision, self.threefry_partitionable, self.prng
        return list(zip(_CARRIED, values))

    def adopt(self) -> None:
        """Use them for the rest of the calling thread's life."""
        for state, value in self.by_state():
            state.set_local(value)


def _overriding(overrides: Sequence[tuple[_State, object]], fun: Function) -> Function:
    """`fun`, with those thread-local settings and no transfer guard."""
    states, values = zip(*overrides)
    swap, restore = type(states[0]).swap_local, type(states[0]).set_local

    def call(*args: object) -> Any:
        if _guard_in.value not in (None, "allow") or _guard_out.value not in (None, "allow"):
            # NumPy arrays that go to a CPU client are no transfer in the sense of that guard.
            with jax.transfer_guard("allow"):
                return call(*args)
        # Ctrl-C can be raised after any call. So one call swaps them all, and one restores them.
        before: list[object] = []
        restoring = map(restore, states, before)
        try:
            before.extend(map(swap, states, values))
            return fun(*args)
        finally:
            any(restoring)

    return call


def on_numpy(
    compiled: jax.stages.Compiled, held: Sequence[object], x64: bool
) -> Callable[..., tuple[np.ndarray, ...]]:
    """Call a compiled function on `held` and NumPy arrays, whatever the thread's settings."""
    asarray = np.asarray
    # The program may discard NaNs and infinities, and JAX checks its results as a whole.
    return _overriding(
        [(jax.enable_x64, x64), (jax.debug_nans, False), (jax.debug_infs, False)],
        lambda *args: tuple([asarray(out) for out in compiled(*held, *args)]),
    )


class _Moving(jax.core.Trace):
    """Eager evaluation that first copies operands of other clients to one device.

    A default device is not enough: an operation on an array that the body closed over would be
    queued on that array's client, behind the program that is waiting for the body.
    """

    def __init__(self, device: Device) -> None:
        super().__init__()
        self.device, self.devices = device, {device}

    def _move(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer) or not isinstance(value, jax.Array):
            return value
        if value.sharding.device_set == self.devices:
            return value
        if tracing.is_key(value):
            return tracing.map_words(self._move, value)
        # Not committed, so that the caller can use whatever the body keeps with its own arrays.
        moved = jax.device_put(np.asarray(value))
        if jax.typeof(value).weak_type:
            return _lax._convert_element_type(moved, moved.dtype, weak_type=True)
        return moved

    def _destination(self, device: Any) -> Any:
        """A CPU device that the body names stands for the one that it already runs on."""
        found = device.device_set if isinstance(device, jax.sharding.Sharding) else {device}
        is_one_cpu = len(found) == 1 and getattr(next(iter(found)), "platform", "") == "cpu"
        return None if is_one_cpu and found != self.devices else device

    def stage_value(self, val: Any) -> Any:
        return _core.eval_trace.stage_value(val)

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        if primitive is jax.lax.device_put_p:
            params = {**params, "devices": tuple(map(self._destination, params["devices"]))}
        before = jax.default_device.get_local()
        try:
            # The body may have made another device the default, as code for `pure_callback` does.
            jax.default_device.set_local(self.device)
            with set_current_trace(_core.eval_trace):
                operands = [self._move(operand) for operand in tracers]
                return _core.eval_trace.process_primitive(primitive, operands, params)
        finally:
            jax.default_device.set_local(before)

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, /, **params: Any) -> Any:
        with set_current_trace(_core.eval_trace):
            operands = [self._move(operand) for operand in args]
            return _core.eval_trace.process_shard_map(primitive, fun, operands, **params)

    def _call_without_rules(self, _: object, fun: Any, *rules_and_operands: Any, **__: Any) -> Any:
        with set_current_trace(self):
            return fun.call_wrapped(*rules_and_operands[-1])

    process_custom_jvp_call = process_custom_vjp_call = _call_without_rules  # pyright: ignore


class Confinement:
    """Makes JAX operations run eagerly on one device, with given settings and outside any mesh.

    The settings are swapped directly, since their context managers cost as much as a crossing.

    Args:
        moving: Whether arrays of other clients are first copied to `device`.
    """

    def __init__(self, device: Device, settings: Settings, moving: bool = True) -> None:
        trace: Any = _Moving(device) if moving else _core.eval_trace
        self._overrides: list[tuple[_State, object]] = [
            (jax.default_device, device),
            (jax.enable_x64, settings.x64),
            (_core.trace_state_strong_ref, trace),
            (_core.trace_state, trace._weakref),
            (_core.axis_env_state, _core.top_axis_env),
            (_meshes.abstract_mesh_context_manager, _NO_MESH),
            (_meshes.device_context, _mesh.empty_concrete_mesh),
            *((s, v) for s, v in settings.by_state()[1:] if v != s.get_global()),
        ]

    def around(self, fun: Function) -> Function:
        """`fun`, confined. The thread's own state is restored after each call."""
        return _overriding(self._overrides, fun)


def saved_state() -> tuple[Callable[[], object], Callable[[], None]]:
    """A quick way to read all of this thread's settings, and a function that restores ours."""
    states = *_CARRIED, jax.default_device, _core.axis_env_state, *vars(_meshes).values()
    saved = [(state, state.get_local()) for state in states]

    def restore() -> None:
        for state, value in saved:
            state.set_local(value)

    return _keys.trace_context, restore


def with_own_dispatch(jitted: Any, choose: Callable[..., Function | None]) -> Function:
    """A function that calls `jitted`, with no Python frame in a cached call.

    A wrapper in Python would make a small call about 15% slower. So this is a second dispatch cache
    of JAX's own kind, and `choose(*args, **kwargs)` is asked only where it misses. That returns
    `None` to let the call through and be cached. Or it returns a function to call in place of
    `jitted`, and is then asked again next time.
    """

    def miss(*args: Any, **kwargs: Any) -> Any:
        instead = choose(*args, **kwargs)
        if instead is None:
            return jitted._cache_miss(*args, **kwargs)
        return instead(*args, **kwargs), None, False

    statics = jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
    dispatching = _pxla.JitGlobalCppCacheKeys(), _trees.dispatch_registry, _pxla.cc_shard_arg
    function = _jaxlib.pjit(jitted.__name__, jitted._fun, miss, *statics, *dispatching)
    function._fun = jitted._fun  # `debug_nans` runs it again to find the operation.
    return function


def static_arguments_of(jitted: Any) -> Callable[[Sequence[object], dict[str, object]], Hashable]:
    """A function from the `args` and `kwargs` of a call of `jitted` to those that are static."""
    numbers, names = jitted._jit_info.static_argnums, jitted._jit_info.static_argnames
    if not numbers and not names:
        return lambda *_: ()
    return lambda args, kwargs: (
        *(args[i] for i in numbers if -len(args) <= i < len(args)),
        *map(kwargs.get, names),
    )


def clear_own_dispatch(function: Any) -> None:
    function._clear_cache()
