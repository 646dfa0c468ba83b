"""Ctrl-C ends a program that is stuck in a Python body."""

import signal
import sys
import threading
import time
from unittest import mock

import jax
import numpy as np
import pytest

import placement
from placement import on_host
from placement._host import jobs
from tests.support.processes import run_script
from tests.support.ways import like_first, spin

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")

PRELUDE = """
import os, signal, threading, time
import jax, jax.numpy as jnp
import placement
from placement import on_host

# A shell starts background jobs with the signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

def spin():
    while True:
        pass

def sleep():
    time.sleep(1000)

def stuck(wait):
    def body(x):
        if x > 0:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            wait()
        return x
    return body

# Where JAX can, an operand that is not ready puts the callback on one of XLA's threads.
slow = jax.jit(lambda a: (a @ a @ a @ a)[0, 0])
late = lambda value: slow(jnp.full((500, 500), value, jnp.float32))
ready = jnp.float32
"""


@pytest.mark.slow
def test_a_caught_interrupt_leaves_the_function_usable():
    script = """
ways = {
    "eager": lambda f: f,
    "jit": placement.jit,
    "tpu": lambda f: placement.jit(f, rehearse="tpu"),
}
for name, way in ways.items():
    for wait in (spin, sleep):
        for operand in (ready, late):
            for mark in (on_host.python, on_host.effect):
                f = way(mark(stuck(wait), returns=lambda x: x))
                f(operand(0))
                try:
                    f(operand(1))
                except KeyboardInterrupt:
                    print(f(operand(0)), flush=True)
"""
    assert run_script(PRELUDE + script, timeout=90).stdout.split() == ["0.0"] * 24


@pytest.mark.parametrize(
    ("jit", "wait", "warm_calls"),
    [
        ("placement.jit", "sleep", 1),
        ("placement.jit", "sleep", 40),
        ("jax.jit", "spin", 1),
        ("jax.jit", "sleep", 1),
    ],
)
@pytest.mark.sampled(1)
def test_an_uncaught_interrupt_ends_the_process(jit, wait, warm_calls):
    script = f"""
f = {jit}(on_host.python(stuck({wait}), returns=lambda x: x))
for _ in range({warm_calls}):
    f(late(0)).block_until_ready()
f(late(1)).block_until_ready()
"""
    done = run_script(PRELUDE + script, timeout=40, check=False)
    assert done.returncode in (1, -signal.SIGINT), done.stderr
    assert "KeyboardInterrupt" in done.stderr


@pytest.mark.parametrize("rehearse", [None, "tpu"])
@pytest.mark.parametrize("grace", [1, 0], ids=["in time", "after the caller has left"])
@pytest.mark.sampled(1)
def test_an_interrupt_between_bodies_ends_an_endless_loop(rehearse, grace):
    script = f"""
placement._host.programs.GRACE_SECONDS = {grace}

def tick(i):
    if i == 3:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    return i

def step(i, x):
    busy = jax.lax.fori_loop(0, 200, lambda _, y: jnp.tanh(y @ y), x)
    return busy + on_host.effect(tick, returns=lambda i: i)(i)

f = placement.jit(lambda x, steps: jax.lax.fori_loop(0, steps, step, x), rehearse={rehearse!r})
before = f(jnp.eye(100), 2)
try:
    f(jnp.eye(100), 2**31 - 1)
except KeyboardInterrupt:
    print((f(jnp.eye(100), 2) == before).all())
"""
    assert run_script(PRELUDE + script, timeout=60).stdout == "True\n"


@pytest.mark.isolated(timeout=40)
@pytest.mark.parametrize("waits_for", ["timeout", "tpu", "workers", "background", "queue"])
def test_a_signal_that_does_not_wake_the_main_thread_still_ends_its_wait(waits_for):
    """A signal wakes no wait that starts just after it, and none on another thread."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    released = threading.Event()

    def stall(_):
        time.sleep(0.2)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        released.wait()

    def body(x):
        return (stall(x) if x.any() else None) or x

    f = {
        "timeout": like_first(body, timeout=100),
        "tpu": placement.jit(like_first(body), rehearse="tpu"),
        "workers": jax.vmap(like_first(body, workers=2)),
        "background": placement.jit(like_first(body, background=True)),
        "queue": on_host.effect(stall, background=True),
    }[waits_for]
    with pytest.raises(KeyboardInterrupt):
        f(np.float32([0, 1]))
        placement.wait()
    released.set()
    placement.wait()


@pytest.mark.isolated(timeout=40)
def test_an_interrupt_between_the_start_of_a_body_and_the_wait_ends_the_body():
    started, ended = threading.Event(), threading.Event()

    def body(x):
        try:
            started.set()
            spin()
        finally:
            ended.set()

    def interrupted(*_):
        assert started.wait(10)
        raise KeyboardInterrupt

    with mock.patch.object(jobs.Job, "wait", interrupted), pytest.raises(KeyboardInterrupt):
        like_first(body, timeout=100)(np.float32(0))
    assert ended.wait(10)
