"""Leaving the interpreter while host work is pending."""

import pytest

from tests.support.processes import run_script

PRELUDE = """
import sys, threading, time
import jax, jax.numpy as jnp
import placement
from placement import on_host

def say(i):
    time.sleep(0.02)
    print(int(jnp.add(i, 0)), flush=True)
    return i

slow = jax.jit(lambda a, i: i + 0 * (a @ a @ a @ a).sum())
a = jnp.ones((500, 500))

def queue(f):
    for i in range(10):
        f(slow(a, i))
"""
PENDING = {
    "block=False": "queue(placement.jit(on_host.effect(say), block=False))",
    "timeout": "queue(jax.jit(on_host.effect(say, timeout=60)))",
    "inexact": "queue(jax.jit(on_host.effect(say, exact=False)))",
    "thread": "threading.Thread(target=queue, args=[jax.jit(on_host.effect(say))]).start()",
}


@pytest.mark.parametrize("case", PENDING)
@pytest.mark.sampled(1)
def test_pending_effects_finish_first(case):
    lines = run_script(PRELUDE + PENDING[case], timeout=60).stdout.split()
    assert (sorted(lines) if case == "inexact" else lines) == list("0123456789")


def test_pending_bodies_without_effects_keep_the_scripts_exit_code():
    script = "queue(jax.jit(on_host.python(say, returns=lambda i: i))); sys.exit(7)"
    done = run_script(PRELUDE + script, timeout=60, check=False)
    assert done.returncode == 7, done.stderr


def test_a_failure_in_the_last_pending_effect_is_shown():
    script = "jax.jit(on_host.effect(lambda i: {}['no such row']))(slow(a, 0))"
    done = run_script(PRELUDE + script, timeout=60, check=False)
    assert done.returncode >= 0
    assert "KeyError: 'no such row'" in done.stderr


def test_a_body_that_timed_out_does_not_keep_the_process_alive():
    script = """
try:
    placement.jit(on_host.effect(lambda: time.sleep(1000), timeout=0.1))()
except placement.HostTimeout:
    print("gave up")
"""
    assert run_script(PRELUDE + script, timeout=60).stdout == "gave up\n"


@pytest.mark.slow
def test_the_exit_waits_for_a_timed_out_body_to_leave_its_c_code():
    script = """
import numpy as np, scipy.fft
signals = np.ones((3001, 8))

def transform():
    try:
        while True:
            scipy.fft.fft(signals, axis=0)
    finally:
        time.sleep(0.3)
        print("left")

try:
    placement.jit(on_host.effect(transform, timeout=1))()
except placement.HostTimeout:
    pass
"""
    assert run_script(PRELUDE + script, timeout=60).stdout == "left\n"


def test_a_body_that_left_thread_local_state_on_a_worker_keeps_the_exit_clean():
    script = """
import scipy.sparse, scipy.sparse.linalg
factorise = lambda: scipy.sparse.linalg.splu(scipy.sparse.eye(4, format="csc"))
placement.jit(on_host.effect(factorise, timeout=60))()
print("done")
"""
    assert run_script(PRELUDE + script, timeout=60).stdout == "done\n"
