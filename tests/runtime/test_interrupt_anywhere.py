"""Wherever in a call Ctrl-C lands, it is raised, and the process is left as it was."""

import _thread
import itertools
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from placement._compat import isolation
from placement._host import interrupts, jobs
from placement._host import programs as runtimes
from tests.support.ways import like_first

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")

PACKAGE = str(Path(placement.__file__).parent)


class Signals:
    # Python handles a signal after a call, but not after a subscript. So one that a trace function
    # sends in this way is handled in the traced code, at a place where a real one could be.
    __getitem__ = staticmethod(_thread.interrupt_main)


def interrupted_at(step, call, files):
    """Send Ctrl-C at that line of `files`, counted as they run. Whether `call` got so far."""
    steps, signals, sent = itertools.count(), Signals(), []

    def trace(frame, *_):
        if not frame.f_code.co_filename.startswith(files):
            return None
        if next(steps) == step:
            sys.settrace(None)
            sent.append(step)
            signals[signal.SIGINT]
        return trace

    try:
        # Python itself drops an interrupt that lands in a finalizer or the garbage collector.
        with mock.patch.object(sys, "unraisablehook") as dropped:
            sys.settrace(trace)
            call()
            sys.settrace(None)
    except KeyboardInterrupt:
        assert sent, f"the interrupt before step {step} was raised twice"
        return True
    assert len(sent) == dropped.call_count, f"the interrupt at step {step} was lost"
    return bool(sent)


def programs(queued):
    double = like_first(lambda x: np.asarray(jnp.add(x, x)))
    log = on_host.effect(lambda _: queued.add(threading.get_ident()), background=True)
    return {
        "eager": double,
        "jit": placement.jit(double),
        "tpu": placement.jit(double, rehearse="tpu"),
        "batch": placement.jit(jax.vmap(double)),
        "float64": placement.jit(lambda x: on_host(jnp.abs, x64=True, via="callback")(double(x))),
        "timeout": placement.jit(like_first(lambda x: x + x, timeout=60)),
        "queue": placement.jit(lambda x: log(x) or x + x),
    }


@pytest.mark.isolated(timeout=180)
@pytest.mark.parametrize("name", ["eager", "jit", "tpu", "batch", "float64", "timeout", "queue"])
@jax.default_matmul_precision("highest")  # A setting that has to be carried to the host.
@pytest.mark.sampled(1)
def test_an_interrupt_at_any_line_leaves_nothing_changed(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    queued, x = set(), np.float32([1, 2])
    f = programs(queued)[name]
    # Python's own code for threads is not safe from Ctrl-C, so queuing a call must do without it.
    files = (PACKAGE, threading.__file__) if name == "queue" else PACKAGE

    def call():
        return f(x)  # Always from this line, since an eager call is prepared for each.

    for _ in range(20):  # Later calls take the same steps.
        call()
    read_settings, _ = isolation.saved_state()
    settings = read_settings()
    for step in itertools.count():
        with mock.patch.object(runtimes, "GRACE_SECONDS", 0):
            if not interrupted_at(step, call, files):
                break
        assert read_settings() == settings and jax.default_device.value is None, step
        assert interrupts._relay().call is None and signal.set_wakeup_fd(-1) == -1, step
        assert threading.get_ident() not in jobs.running.values()
        assert call().tolist() == [2, 4], step
        placement.wait()
    assert step > 20
    assert len(queued) <= 1 and threading.get_ident() not in queued
