"""`python -m placement doctor`: what works on this machine, and what a crossing costs.

Each check runs this module in a process of its own, since it could hang or abort. It runs on the
default device, and raises if anything is wrong. The parent never starts a backend: a GPU's memory,
or a TPU, would then be taken from the checks.
"""

import contextlib
import dataclasses
import functools
import json
import logging
import re
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from placement._compat import hooks, wrappers
from placement._errors import UncountableEffect
from placement._jit import Jitted, jit
from placement._marks import on_device, on_host
from placement._memory import to_device, to_host
from placement._wording import human_bytes, table

_HARDWARE = "hardware"
_HOOKS = "hooks"
# The bytes that cross each way, and how many crossings one timed call makes.
TRIPS = {16: 200, 1 << 20: 20}
_REPEATS = 5


@dataclass(frozen=True)
class Finding:
    """How a check ended.

    Attributes:
        platform: The platform that it ran on. Only the check of the hardware reports this.
        costs: Seconds per crossing for each size in `TRIPS`, if it measured any.
    """

    note: str = ""
    works: bool = True
    platform: str = ""
    costs: Sequence[float] = ()


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise RuntimeError(problem)


def _increment(x: Any) -> Any:
    return x + 1


# Each entry marks `_increment` only when it is called, since marking raises on a JAX that lacks the
# hooks for that mark.
BODIES: dict[str, Callable[[], Callable[..., Any]]] = {
    "on_host, compute_on": lambda: on_host(_increment, via="compute_on"),
    "on_host, callback": lambda: on_host(_increment, via="callback"),
    "on_host.python": lambda: on_host.python(_increment, returns=lambda x: x),
    "on_host.effect": lambda: on_host.effect(_increment, returns=lambda x: x),
}


def loop(body: Callable[..., Any], trips: int) -> Jitted[..., Any]:
    """Alternates `body` with a step on the device, so that no two crossings can be fused."""
    between = on_device(jnp.abs)
    return jit(lambda x: jax.lax.scan(lambda x, _: (between(body(x)), None), x, length=trips)[0])


def _seconds(program: Callable[..., Any], x: jax.Array) -> float:
    start = time.perf_counter()
    program(x).block_until_ready()
    return time.perf_counter() - start


def _hardware() -> Finding:
    device = jax.devices()[0]
    _require(jnp.ones(2).sum() == 2, "JAX itself computes a wrong sum")
    note = (
        f"JAX {jax.__version__} on {device.platform}: {jax.device_count()} x {device.device_kind}"
    )
    return Finding(note, platform=device.platform)


def _crossings(make_body: Callable[[], Callable[..., Any]]) -> Finding:
    costs = []
    for size, trips in TRIPS.items():
        start = np.arange(size // 4, dtype=np.float32)
        program = loop(make_body(), trips)
        x = jnp.asarray(start)
        _require(program.plan(x).crossings == trips, "the loop does not cross once in each trip")
        _require(np.array_equal(program(x), start + trips), "the loop computed wrong values")
        costs.append(min(_seconds(program, x) for _ in range(_REPEATS)) / trips)
    return Finding(costs=costs)


def _lapack() -> Finding:
    a = np.array([[4, 1], [2, 3]], np.float32)
    program = jit(jax.scipy.linalg.schur)
    eigenvalues = np.sort(np.diag(program(a)[0]))
    _require(np.allclose(eigenvalues, [2, 5], atol=1e-4), "schur computed wrong values")
    if program.plan(a).crossings:
        return Finding("schur moves to the host")
    return Finding("schur runs on the device")


def _lapack_without_python() -> Finding:
    if jax.default_backend() == "tpu":
        return Finding("not offered on a TPU")
    a = np.array([[4, 1], [2, 3]], np.float32)
    eigenvalues = np.sort(jit(on_host(jnp.linalg.eigvals, via="compute_on"))(a).real)
    _require(np.allclose(eigenvalues, [2, 5], atol=1e-4), "eig computed wrong values")
    return Finding('eig ran with via="compute_on"')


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

    program = jit(on_host.effect(picky, returns=lambda x: x))
    caught = None
    try:
        program(jnp.float32(-1))
    except LookupError as error:
        caught = error
    _require(caught is refusal, "the call did not raise its body's exception")
    _require(program(jnp.float32(1)) == 1, "the call after a failure computed a wrong value")
    return Finding("raised as itself; the next call works")


def _hooks() -> Finding:
    """Whether JAX has the private names that we use, and still calls the functions that we wrap."""
    missing = hooks.missing()
    if missing:
        costs = [f"{name} is missing. {group.cost}" for name, group in missing.items()]
        return Finding(" ".join(costs), works=False)
    _try_effects()
    _try_shared_constants()
    _try_compiler_options()
    return Finding(f"all {len(hooks.declared)} are there, and the wrappers work")


def _try_shared_constants() -> None:
    near_one = np.array([1 + 2.0**-40])
    excess = on_host(lambda x: jnp.subtract(near_one, x) * 2.0**40, x64=True)
    found = jit(lambda x: excess(x) + jnp.multiply(near_one, x))(np.float32(1))
    _require(found == 2, "a constant has one width inside and outside a 64-bit region")


def _try_compiler_options() -> None:
    unknown = "no_such_option"
    lowered = jax.jit(_increment).lower(1)
    wrappers.compile_with(unknown, cast(Any, lowered.compiler_ir()))
    try:
        lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if unknown in str(error):
            return
        raise
    _require(False, "the option that a module asks for does not reach the compiler")


def _try_effects() -> None:
    calls: list[object] = []
    log = on_host.effect(calls.append)

    def logged(x: jax.Array) -> jax.Array:
        log(x)
        return x

    def loss(x: jax.Array, w: jax.Array) -> jax.Array:
        def step(x: jax.Array, _: None) -> tuple[jax.Array, None]:
            return x * jax.lax.cond(w > 0, lambda: logged(w), lambda: w), None

        return jax.lax.scan(step, x, length=3)[0]

    jit(jax.grad(loss))(1.0, 2.0)
    _require(len(calls) == 3, f"an effect in a scan of 3 steps ran {len(calls)} times under grad")

    def in_while(x: jax.Array) -> jax.Array:
        return jax.lax.while_loop(lambda y: y < 2, lambda y: logged(y) + 1, x)

    def in_dead_code(x: jax.Array) -> None:
        jax.lax.reduce(x[None], 0.0, lambda a, b: logged(a) + b, [0])

    for program in (lambda x: jax.linearize(in_while, x)[0], in_dead_code):
        with contextlib.suppress(UncountableEffect):
            jax.jit(program).lower(1.0)
            _require(False, "an effect that JAX would miscount was not refused")

    divide = jax.jit(on_host.effect(lambda x: calls.append(1 // int(x))))
    logging.getLogger("placement").disabled = True
    with contextlib.suppress(jax.errors.JaxRuntimeError, ValueError):
        divide(0)
    divide(1)
    jax.effects_barrier()
    _require(calls[3:] == [1], "an effect did not run after a failed one")


CHECKS: dict[str, Callable[[], Finding]] = {
    **{name: functools.partial(_crossings, body) for name, body in BODIES.items()},
    "automatic placement": _lapack,
    "LAPACK in compute_on": _lapack_without_python,
    "host memory": _host_memory,
    "exception": _exception,
}


# Marks the line with the finding, since drivers and plugins write to the standard output too.
_PREFIX = "placement finding: "
_CAUSE = re.compile(r"^(?:[\w.]+(?:Error|Exception|Timeout): |F\d{4} ).*", re.MULTILINE)
_LONGEST_CAUSE = 300


def _encode(finding: Finding) -> str:
    return f"\n{_PREFIX}{json.dumps(dataclasses.asdict(finding))}"


def _run(name: str, timeout: float) -> Finding:
    """The finding of the check `name`, or a failed one that says how its process ended."""
    command = [sys.executable, "-m", "placement._doctor", name]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=timeout
        )
    except subprocess.TimeoutExpired:
        return Finding(f"did not finish in {timeout:g} s", works=False)
    _, found, rest = done.stdout.rpartition(_PREFIX)
    if found and done.returncode == 0:
        return Finding(**json.loads(rest.splitlines()[0]))
    return Finding(_ending(done.returncode, done.stderr), works=False)


def _ending(status: int, errors: str) -> str:
    # A Python exception may be followed by notes, and XLA's fatal message by a stack trace.
    causes = _CAUSE.findall(errors) or errors.strip().splitlines()
    cause = ""
    if causes:
        cause = causes[-1][:_LONGEST_CAUSE]
    if status < 0:
        return f"killed by signal {-status} ({signal.strsignal(-status)}). {cause}".strip()
    return cause or f"exited with status {status} and no result"


_COSTS = (
    "Times are for one crossing in a loop, with that many bytes each way and a trivial step on "
    "each side."
)
_INLINE = (
    "On a CPU, compute_on is inline: nothing crosses, so its row says nothing about a GPU or TPU."
)


def _row(name: str, finding: Finding) -> list[str]:
    if finding.costs:
        costs = [f"{seconds * 1e6:,.1f} us" for seconds in finding.costs]
    else:
        costs = ["-"] * len(TRIPS)
    result = "ok" if finding.works else "FAILED"
    return [name, result, *costs, finding.note]


def _report_on_hooks(finding: Finding) -> str:
    if finding.works:
        return f"Private JAX hooks: {finding.note}"
    return f"Private JAX hooks: FAILED: {finding.note}"


def _verdict(failed: Sequence[str], hooks_work: bool) -> str:
    if failed:
        return f"{len(failed)} of {len(CHECKS)} checks failed. For the full output of one, run: "
    if hooks_work:
        return "Everything works."
    return "The checks work, but the hooks do not."


def examine(timeout: float) -> bool:
    """Print the report, giving each check `timeout` seconds. Returns whether all of them work."""
    hardware = _run(_HARDWARE, timeout)
    if not hardware.works:
        print(f"JAX cannot run on this machine, so nothing else was tried: {hardware.note}")
        return False
    private = _run(_HOOKS, timeout)
    print(hardware.note)
    print(textwrap.fill(_report_on_hooks(private), 100))
    print(f"Running {len(CHECKS)} checks, each in its own process.\n", flush=True)

    findings = {name: _run(name, timeout) for name in CHECKS}
    sizes = [human_bytes(size) for size in TRIPS]
    rows = [_row(name, finding) for name, finding in findings.items()]
    print(table(["check", "result", *sizes, "note"], rows, right_aligned=sizes), end="\n\n")

    failed = [name for name, finding in findings.items() if not finding.works]
    notes = [_COSTS]
    if hardware.platform == "cpu":
        notes.append(_INLINE)
    notes.append(_verdict(failed, private.works))
    for note in notes:
        print(textwrap.fill(note, 100))
    for name in failed:
        print(f'  python -m placement._doctor "{name}"')
    return private.works and not failed


if __name__ == "__main__":
    _all_checks = {_HARDWARE: _hardware, _HOOKS: _hooks, **CHECKS}
    _chosen = _all_checks[sys.argv[1]]
    print(_encode(_chosen()))
