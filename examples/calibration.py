"""Calibrate a simulator that is a separate program, and sometimes diverges, hangs or crashes.

An ensemble Kalman inversion finds the damping and the frequency of an oscillator. Members whose
simulation fails are left out of that round. It needs the extra `processes`, or Dask.

Usage: python examples/calibration.py [dask]
"""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import placement
from placement import HostTimeout, WorkerDied, on_host

TRUTH = jnp.array([0.3, 2.0])
TIMES = jnp.arange(1, 9) / 4
MEMBERS, ROUNDS = 12, 6

SIMULATOR = """
import math, os, sys, time
damping, frequency, fate = map(float, sys.argv[1:])
if damping < 0:
    sys.exit("diverged")
if fate == 1:
    time.sleep(3600)
if fate == 2:
    os.abort()
print(*(math.exp(-damping * i / 4) * math.cos(frequency * i / 4) for i in range(1, 9)))
"""


def simulate(parameters, fate):
    """`fate` stands for the bad luck of a real solver: 1 hangs, and 2 crashes."""
    command = [sys.executable, "-S", "-c", SIMULATOR, *map(str, parameters), str(fate)]
    # An executor abandons a call that is past its timeout, so the program needs a limit too.
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=3)
    return np.array(done.stdout.split(), float)


def inversion(**where):
    """The program, and its argument. `where` says where the simulations run."""
    failures = subprocess.SubprocessError, HostTimeout, WorkerDied
    model = on_host.python(simulate, returns=TIMES, timeout=2, catch=failures, **where)
    observed = jnp.exp(-TRUTH[0] * TIMES) * jnp.cos(TRUTH[1] * TIMES)

    def improve(members, fates):
        predicted, ok = jax.vmap(model)(members, fates)
        spread = jnp.cov(jnp.hstack([members, predicted]).T, fweights=ok.astype(int))
        noise = 1e-3 * jnp.trace(spread[2:, 2:]) * jnp.eye(len(TIMES))
        gain = jnp.linalg.solve(spread[2:, 2:] + noise, spread[2:, :2])
        # Half a step keeps the ensemble from collapsing before it has arrived.
        moved = members + (observed - predicted) @ gain / 2
        best = (members + (observed - predicted) @ gain).mean(0, where=ok[:, None])
        moved += best - moved.mean(0, where=ok[:, None])
        return jnp.where(ok[:, None], moved, best), (best, ok)

    start = jnp.array([0.5, 1.6]) + 0.3 * jax.random.normal(jax.random.key(0), (MEMBERS, 2))
    start = start.at[0, 0].set(-0.1)
    fates = jnp.zeros((ROUNDS, MEMBERS), int).at[1, 3].set(1).at[2, 7].set(2)
    return lambda members: jax.lax.scan(improve, members, fates)[1], (start,)


def programs():
    return [inversion(processes=2)]


def calibrate(**where):
    program, arguments = inversion(**where)
    estimates, ok = placement.jit(program)(*arguments)
    print(f"estimate {estimates[-1].round(3)}, truth {TRUTH}")
    print(f"{(~ok).sum()} of {ok.size} simulations failed")
    np.testing.assert_allclose(estimates[-1], TRUTH, atol=1e-3)
    assert not (ok[0, 0] or ok[1, 3] or ok[2, 7])


if __name__ == "__main__":
    if sys.argv[1:] == ["dask"]:
        from distributed import Client

        # A cluster on this machine, which listens only on the loopback address.
        local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
        quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
        with Client(n_workers=2, scheduler_kwargs=quiet, **local) as client:
            calibrate(executor=client.get_executor())
    else:
        calibrate(processes=2)
