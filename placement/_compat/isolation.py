"""Running code on a CPU client of our own, whatever state JAX has on the calling thread.

JAX's context managers cost as much as a small crossing, and Ctrl-C can cut one short. So the
thread's state is swapped directly. On a JAX without the hooks for that, the managers are used.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import set_current_trace

from placement._compat import context, hooks, tracing
from placement._compat.context import EVAL_TRACE, NO_MESH, Function, Settings, State
from placement._compat.tracing import Device

CLIENTS = hooks.Group("A Python body, or a region on the callback route,")
_clients = CLIENTS.names("lib.xla_client", "make_cpu_client")

_lax = hooks.Group("A Python body that computes on a weakly typed array from outside it").names(
    "lax.lax", "_convert_element_type"
)

_SWAPS = hooks.Group(
    "A Python body under both a mesh and a named axis", "Each call of a Python body is slower."
)
_SWAPS.attributes("jax.enable_x64", jax.enable_x64, "swap_local set_local get_local get_global")
_SWAPS.attributes("jax.core.Trace()", EVAL_TRACE, "_weakref")
_core = _SWAPS.names("core", "trace_state trace_state_strong_ref axis_env_state top_axis_env")
_config = _SWAPS.names("config", "trace_context")
_mesh = _SWAPS.names("mesh", "empty_concrete_mesh")
_MESH_MODULE = "config" if hooks.exists("config.device_context") else "mesh"
_meshes = _SWAPS.names(_MESH_MODULE, "abstract_mesh_context_manager device_context")

Overrides = Sequence[tuple[State, object]]


def new_cpu_device() -> Device:
    """The one device of a new CPU client that runs programs on the calling thread."""
    return _clients.make_cpu_client(asynchronous=False, num_devices=1).local_devices()[0]


def _swapping(overrides: Overrides, fun: Function) -> Function:
    states, values = zip(*overrides)
    swap, restore = type(states[0]).swap_local, type(states[0]).set_local
    guard_in, guard_out = jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_host

    def call(*args: object) -> Any:
        if guard_in.value not in (None, "allow") or guard_out.value not in (None, "allow"):
            with jax.transfer_guard("allow"):
                return call(*args)
        # Ctrl-C can be raised after any call. So a single call, `extend`, swaps all the settings,
        # and a single call, `any`, restores them by running the lazy `map` to its end.
        before: list[object] = []
        restoring = map(restore, states, before)
        try:
            before.extend(map(swap, states, values))
            return fun(*args)
        finally:
            any(restoring)

    return call


def _managing(overrides: Overrides, fun: Function) -> Function:
    def call(*args: object) -> Any:
        with context.overridden(overrides), jax.transfer_guard("allow"):
            return fun(*args)

    return call


def _overriding(overrides: Overrides, fun: Function) -> Function:
    """`fun`, with those thread-local settings.

    The transfer guard is off too, since passing a NumPy array to a CPU client is no real transfer.
    """
    if _SWAPS.missing:
        return _managing(overrides, fun)
    return _swapping(overrides, fun)


def on_numpy(
    compiled: jax.stages.Compiled, held: Sequence[object], x64: bool
) -> Callable[..., tuple[np.ndarray, ...]]:
    """Call a compiled function on `held` and NumPy arrays, whatever the thread's settings."""
    asarray = np.asarray
    # The checks for NaNs and infinities are off. The calling program may discard such values, and
    # JAX checks the results of that program as a whole.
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
        moved = jax.device_put(tracing.stored(value))
        if jax.typeof(value).weak_type:
            return _lax._convert_element_type(moved, moved.dtype, weak_type=True)
        return moved

    def _destination(self, device: Any) -> Any:
        """A CPU device that the body names stands for the one that it already runs on."""
        if isinstance(device, jax.sharding.Sharding):
            found = device.device_set
        else:
            found = {device}
        is_one_cpu = len(found) == 1 and getattr(next(iter(found)), "platform", "") == "cpu"
        if is_one_cpu and found != self.devices:
            return None
        return device

    def stage_value(self, val: Any) -> Any:
        return EVAL_TRACE.stage_value(val)

    def process_primitive(self, primitive: Any, tracers: Any, params: Any, /) -> Any:
        if primitive is jax.lax.device_put_p:
            params = {**params, "devices": tuple(map(self._destination, params["devices"]))}
        # The body may have made another device the default, as code for `pure_callback` does.
        on_device = _overriding([(jax.default_device, self.device)], self._evaluate)
        return on_device(primitive, tracers, params)

    def _evaluate(self, primitive: Any, tracers: Any, params: Any) -> Any:
        with set_current_trace(EVAL_TRACE):
            operands = [self._move(operand) for operand in tracers]
            return EVAL_TRACE.process_primitive(primitive, operands, params)

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, /, **params: Any) -> Any:
        with set_current_trace(EVAL_TRACE):
            operands = [self._move(operand) for operand in args]
            return EVAL_TRACE.process_shard_map(primitive, fun, operands, **params)

    def _call_without_rules(self, _: object, fun: Any, *rules_and_operands: Any, **__: Any) -> Any:
        with set_current_trace(self):
            return fun.call_wrapped(*rules_and_operands[-1])

    process_custom_jvp_call = process_custom_vjp_call = _call_without_rules  # pyright: ignore


class Isolation:
    """Makes JAX operations run eagerly on one device, with given settings and outside any mesh.

    Args:
        moving: Whether arrays of other clients are first copied to `device`.
    """

    def __init__(self, device: Device, settings: Settings, moving: bool = True) -> None:
        self._device = device
        self._settings = settings
        self._trace: Any = _Moving(device) if moving else EVAL_TRACE

    def around(self, fun: Function) -> Function:
        """`fun`, isolated. The thread's own state is restored after each call."""
        x64, *rarer = self._settings.by_state()
        overrides = [(jax.default_device, self._device), x64]
        if _SWAPS.missing:
            return _managing([*overrides, *rarer], _outside_any_mesh(self._trace, fun))
        # Each swap has a cost, so the rarer settings are skipped where they are the global ones.
        overrides += [(state, value) for state, value in rarer if value != state.get_global()]
        overrides += [
            (_core.trace_state_strong_ref, self._trace),
            (_core.trace_state, self._trace._weakref),
            (_core.axis_env_state, _core.top_axis_env),
            (_meshes.abstract_mesh_context_manager, NO_MESH),
            (_meshes.device_context, _mesh.empty_concrete_mesh),
        ]
        return _swapping(overrides, fun)


def _outside_any_mesh(trace: Any, fun: Function) -> Function:
    def call(*args: object) -> Any:
        with _mesh_unset(), set_current_trace(trace):
            return fun(*args)

    return call


def _mesh_unset() -> contextlib.AbstractContextManager[object]:
    try:
        with jax.core.eval_context():
            return jax.set_mesh(None)
    except ValueError:  # JAX sets no mesh under a named axis.
        if jax.sharding.get_abstract_mesh().empty:
            return contextlib.nullcontext()
        raise _SWAPS.refusal() from None


def saved_state() -> tuple[Callable[[], object], Callable[[], None]]:
    """Two functions: one reads all of this thread's settings quickly, and one restores them.

    The second restores the settings that an isolation sets, to the values that they have now.
    """
    if _SWAPS.missing:
        # Each call of `object` gives a new value, so the settings always seem to have changed.
        return object, _restorer_by_managers()
    states = *context.CARRIED, jax.default_device, _core.axis_env_state, *vars(_meshes).values()
    saved = [(state, state.get_local()) for state in states]

    def restore() -> None:
        for state, value in saved:
            state.set_local(value)

    return _config.trace_context, restore


def _restorer_by_managers() -> Callable[[], None]:
    saved = [(state, state.value) for state in (*context.CARRIED, jax.default_device)]

    def restore() -> None:
        # These managers are entered and never left. When the isolation leaves its own managers,
        # that undoes these too.
        for state, value in saved:
            state(value).__enter__()
        _mesh_unset()

    return restore
