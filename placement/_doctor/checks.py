"""What the doctor tries. A check runs on the default device, and raises if anything is wrong."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from placement._api.jit import Jitted, jit
from placement._api.marks import on_device, on_host
from placement._api.memory import to_device, to_host

HARDWARE = "hardware"
# The bytes that cross each way, and how many crossings one timed call makes.
TRIPS = {16: 200, 1 << 20: 20}
_REPEATS = 5


@dataclass(frozen=True)
class Finding:
    """How a check ended.

    Attributes:
        platform: The platform that it ran on, if it was asked.
        costs: Seconds per crossing for each size in `TRIPS`, if it measured any.
    """

    note: str = ""
    works: bool = True
    platform: str = ""
    costs: Sequence[float] = ()


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def _increment(x: Any) -> Any:
    return x + 1


BODIES: dict[str, Callable[..., Any]] = {
    "on_host, compute_on": on_host(_increment, via="compute_on"),
    "on_host, callback": on_host(_increment, via="callback"),
    "on_host.python": on_host.python(_increment, returns=lambda x: x),
    "on_host.effect": on_host.effect(_increment, returns=lambda x: x),
}


def loop(body: Callable[..., Any], trips: int) -> Jitted[..., Any]:
    """Alternates `body` with a step on the device, so that no two crossings can be fused."""
    between = on_device(jnp.abs)
    return jit(lambda x: jax.lax.scan(lambda x, _: (between(body(x)), None), x, length=trips)[0])


def _seconds(program: Callable[..., Any], x: jax.Array) -> float:
    start = time.perf_counter()
    program(x).block_until_ready()
    return time.perf_counter() - start


def hardware() -> Finding:
    device = jax.devices()[0]
    _require(jnp.ones(2).sum() == 2, "JAX itself computes a wrong sum")
    note = (
        f"JAX {jax.__version__} on {device.platform}: {jax.device_count()} x {device.device_kind}"
    )
    return Finding(note, platform=device.platform)


def _crossings(body: Callable[..., Any]) -> Finding:
    costs = []
    for size, trips in TRIPS.items():
        start = np.arange(size // 4, dtype=np.float32)
        program, x = loop(body, trips), jnp.asarray(start)
        _require(program.plan(x).crossings == trips, "the loop does not cross once in each trip")
        _require(np.array_equal(program(x), start + trips), "the loop computed wrong values")
        costs.append(min(_seconds(program, x) for _ in range(_REPEATS)) / trips)
    return Finding(costs=costs)


def _lapack() -> Finding:
    a = np.array([[4, 1], [2, 3]], np.float32)
    program = jit(jax.scipy.linalg.schur)
    eigenvalues = np.sort(np.diag(program(a)[0]))
    _require(np.allclose(eigenvalues, [2, 5], atol=1e-4), "schur computed wrong values")
    moved = program.plan(a).crossings
    return Finding("schur moves to the host" if moved else "schur runs on the device")


def _host_memory() -> Finding:
    state = to_host(jnp.zeros(1024))
    for mark in (on_host, on_device):
        state = jit(mark(_increment, outputs="host"))(state)
        kind = state.sharding.memory_kind
        _require(kind == "pinned_host", f'a result with outputs="host" is in {kind} memory')
    _require((np.asarray(to_device(state)) == 2).all(), "the state holds wrong values")
    return Finding("updated on both sides")


def _exception() -> Finding:
    refusal = LookupError("raised on purpose")

    def picky(x: Any) -> Any:
        if x < 0:
            raise refusal
        return x

    program, caught = jit(on_host.effect(picky, returns=lambda x: x)), None
    try:
        program(jnp.float32(-1))
    except LookupError as error:
        caught = error
    _require(caught is refusal, "the call did not raise its body's exception")
    _require(program(jnp.float32(1)) == 1, "the call after a failure computed a wrong value")
    return Finding("raised as itself; the next call works")


CHECKS: dict[str, Callable[[], Finding]] = {
    **{name: functools.partial(_crossings, body) for name, body in BODIES.items()},
    "automatic placement": _lapack,
    "host memory": _host_memory,
    "exception": _exception,
}
