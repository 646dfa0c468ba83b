"""Bodies that take too long: `timeout=`, and the warning without one."""

import cProfile
import os
import threading
import time
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import HostTimeout, on_host
from tests.support import program_fails
from tests.support.processes import run_script
from tests.support.ways import WAYS, like_first, logger, losing_a_stop, settled


def stuck_if_negative(x):
    if x < 0:
        threading.Event().wait()
    return x


@pytest.mark.isolated
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("effect", [False, True], ids=["python", "effect"])
@pytest.mark.sampled(1)
def test_a_timeout_shows_where_the_body_was_and_the_next_call_works(way, effect):
    mark = on_host.effect if effect else on_host.python
    f = WAYS[way](mark(stuck_if_negative, returns=lambda x: x, timeout=1, name="fetch"))
    text = r"(?s)`fetch`.*timeout of 1 s.*in stuck_if_negative\n.*Event\(\).wait"
    with program_fails(text) if way == "jax" else pytest.raises(HostTimeout, match=text):
        settled(f, jnp.float32(-1))
    assert settled(f, jnp.float32(2)) == 2


@pytest.mark.isolated
@pytest.mark.parametrize("timeout", [np.float32(0.25), Fraction(1, 4)], ids=repr)
def test_a_timeout_may_be_any_real_number(timeout):
    with pytest.raises(HostTimeout):
        like_first(stuck_if_negative, timeout=timeout)(jnp.float32(-1))


@pytest.mark.isolated
def test_a_timeout_bounds_the_derivative_rules():
    f = like_first(abs, vjp=lambda x: (x, lambda g: (stuck_if_negative(-g),)), timeout=2)
    with pytest.raises(HostTimeout, match="stuck_if_negative"):
        placement.jit(jax.grad(f))(1.0)


@pytest.mark.isolated
def test_a_timed_out_python_loop_is_stopped():
    stopped = threading.Event()

    def spin(x):
        try:
            while True:
                pass
        finally:
            stopped.set()

    with pytest.raises(HostTimeout):
        placement.jit(like_first(spin, timeout=2))(1.0)
    assert stopped.wait(30)


@pytest.mark.isolated(timeout=60)
@pytest.mark.slow
def test_a_body_that_loses_its_stop_gets_another_and_may_then_take_long_to_clean_up():
    cleaned_up = threading.Event()

    def clean_up():
        time.sleep(1.5)
        cleaned_up.set()

    with pytest.raises(HostTimeout):
        like_first(losing_a_stop(clean_up), timeout=0.5)(jnp.float32(1))
    assert cleaned_up.wait(30)


@pytest.mark.isolated(timeout=60)
def test_a_profiler_runs_while_a_timed_out_body_is_stuck_in_c_code():
    reader, writer = os.pipe()
    stopped = threading.Event()

    def read(x):
        try:
            with open(reader, "rb") as pipe:
                pipe.read()  # It takes the GIL for each piece, and runs no Python code.
        except BaseException:
            stopped.set()
            raise

    with pytest.raises(HostTimeout):
        placement.jit(like_first(read, timeout=1))(1.0)
    for _ in range(3):
        with cProfile.Profile():
            assert stuck_if_negative(1) == 1
        os.write(writer, b"piece")
        time.sleep(0.05)
    os.close(writer)
    assert stopped.wait(30)


@pytest.mark.isolated
def test_a_late_answer_reaches_neither_later_effects_nor_the_next_call():
    release = threading.Lock()
    release.acquire()
    seen, log = logger()

    def late(x):
        release.acquire() if x < 0 else release.release()
        time.sleep(0.01)
        return x

    f = placement.jit(lambda x: log(like_first(late, timeout=2)(x)))
    with pytest.raises(HostTimeout):
        f(-1)
    f(2)
    assert seen == [2]


def test_a_long_segment_logs_one_warning_with_its_name_and_stack():
    done = run_script("""
        import time
        import placement
        from placement._host import watchdog

        watchdog.WARN_AFTER = 1

        def dawdle(seconds):
            time.sleep(float(seconds))

        def run(name, seconds, timeout=None, rehearse=None):
            effect = placement.on_host.effect(dawdle, name=name, timeout=timeout)
            placement.jit(effect, rehearse=rehearse)(seconds)

        run("quick", 0.0)
        run("bounded", 1.5, timeout=60)
        run("slow", 2.5)
        run("offloaded", 2.5, rehearse="tpu")
    """)
    counts = [done.stderr.count(f"`{name}`") for name in ("quick", "bounded", "slow", "offloaded")]
    assert counts == [0, 0, 1, 1]
    assert done.stderr.count("in dawdle") == done.stderr.count("timeout=` to") == 2
