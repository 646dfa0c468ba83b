"""XLA aborts the process when a device has waited too long in a collective."""

import pytest

from tests.support.processes import run_script

LIMIT = "xla_cpu_collective_call_terminate_timeout_seconds"
# XLA's minute, and our own times, are scaled down to a few seconds.
IMPATIENT = {"XLA_FLAGS": f"--{LIMIT}=2 --xla_cpu_collective_call_warn_stuck_timeout_seconds=1"}
PRELUDE = """
import time
import jax, jax.numpy as jnp, numpy as np
from jax import P, lax
import placement
from placement import on_host
from placement._host import crossing, watchdog

crossing.POLL_SECONDS, watchdog.WARN_AFTER = 0.2, 2
mesh = jax.sharding.Mesh(jax.devices(), ("i",))
x = jax.device_put(np.arange(2.0, dtype=np.float32), jax.NamedSharding(mesh, P("i")))
calls = []

def slow(x):
    calls.append(x.tolist())
    time.sleep(4.5 * (x[0] == 0))
    return x + 1

def per_shard(f):
    return jax.shard_map(lambda x: lax.psum(f(x), "i"), mesh=mesh, in_specs=P("i"), out_specs=P())
"""


def run(text, **options):
    return run_script(PRELUDE + text, devices=2, env=IMPATIENT, timeout=60, double=None, **options)


@pytest.mark.parametrize(
    ("call", "printed"),
    [
        ("placement.jit(on_host.effect(slow, returns=x))(x)", "[1. 2.] [[0.0, 1.0]]"),
        ("jax.jit(per_shard(on_host.python(slow, returns=x[:1])))(x)", "[3.] [[0.0], [1.0]]"),
    ],
)
@pytest.mark.slow
def test_a_slow_body_runs_once_and_the_other_devices_outlast_it(call, printed):
    done = run(f"print({call}.block_until_ready(), sorted(calls))")
    assert done.stdout.strip() == printed
    assert LIMIT not in done.stderr


def test_a_slow_body_can_still_fail():
    script = """
late = on_host.python(lambda x: (time.sleep(1), 1 // 0), returns=x)
try:
    placement.jit(late)(x)
except ZeroDivisionError:
    print("raised")
"""
    assert run(script).stdout == "raised\n"


@pytest.mark.cpu
@pytest.mark.slow
def test_where_shards_take_different_paths_a_warning_names_the_flag_before_the_abort():
    script = """
body = on_host.python(slow, returns=lambda x: x)
placement.jit(per_shard(lambda x: lax.cond(x[0] == 0, body, jnp.sin, x)))(x)
"""
    done = run(script, check=False)
    assert done.returncode < 0
    assert f"`XLA_FLAGS=--{LIMIT}=SECONDS`" in done.stderr.partition("Termination timeout")[0]
    assert "`slow`" in done.stderr
