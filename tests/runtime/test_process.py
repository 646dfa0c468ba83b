"""The library is a good guest in its process: threads, forks, signals and the exit."""

import asyncio
import contextvars
import ctypes
import dataclasses
import faulthandler
import os
import signal
import socket
import sys
import tempfile
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import HostTimeout, PlacementError, on_host
from placement._host import jobs
from tests.support.processes import run_script
from tests.support.ways import each_double, like_first, raising_ways, spin

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses POSIX signals and limits")
isolated = pytest.mark.isolated(timeout=60)
QUEUED = {"background": True}

STACKS = """
import ctypes, threading, jax, jax.numpy as jnp, placement
from placement import on_host

def note_stack(x):
    libc, attributes, size = ctypes.CDLL(None), ctypes.create_string_buffer(128), ctypes.c_size_t()
    libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    print(threading.current_thread().name, size.value >= 8 << 20, flush=True)
    return x

threading.stack_size(1 << 20)
body = lambda **options: on_host.python(note_stack, returns=lambda x: x, **options)
x = jnp.ones((1, 1))
body(timeout=60)(x)
jax.vmap(body(workers=2))(jnp.ones(2))
placement.jit(lambda x: body(background=True)(x) + x @ x)(x)
on_host.effect(note_stack, background=True)(x), placement.wait()
assert threading.stack_size() == 1 << 20
"""


def test_our_threads_have_large_stacks_and_other_threads_keep_their_setting():
    printed = run_script(STACKS).stdout
    assert printed.count("placement-") == printed.count("True") == 5


CHILDREN = """
import multiprocessing, sys, time
import jax.numpy as jnp, placement

def work():
    save = lambda x: time.sleep(0.3) or print("saved", flush=True)
    placement.jit(placement.on_host.effect(save, background=True))(jnp.ones(3))

if __name__ == "__main__":
    child = multiprocessing.get_context(sys.argv[1]).Process(target=work)
    child.start(), child.join()
    print(child.exitcode)
"""


@pytest.mark.cpu
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
@pytest.mark.sampled(1)
def test_a_child_of_multiprocessing_runs_its_queued_effects(method, tmp_path):
    (script := tmp_path / "children.py").write_text(CHILDREN)
    assert run_script(script, method, double=None).stdout == "saved\n0\n"


@pytest.mark.cpu
def test_a_forked_child_gets_a_queue_of_its_own():
    script = """
        import os, sys, threading, warnings, numpy as np, placement
        gate = threading.Event()
        say = lambda x: gate.wait() and print(x, flush=True)
        log = placement.on_host.effect(say, background=True)
        log(np.int32(1))
        warnings.simplefilter("ignore")
        if not os.fork():
            gate = threading.Event()
            gate.set(), log(np.int32(2)), placement.wait(timeout=30), os._exit(0)
        os.wait(), gate.set()
    """
    assert run_script(script, double=None).stdout == "2\n1\n"


@pytest.mark.slow
def test_an_earlier_ctrl_c_does_not_cancel_the_effects_at_exit():
    script = """
        import sys, time, jax, jax.numpy as jnp, placement
        sys.last_value = sys.last_exc = KeyboardInterrupt()  # As an interactive session leaves it.
        save = placement.on_host.effect(lambda x: time.sleep(3) or print("saved"))
        placement.jit(save, block=False)(jax.jit(lambda x: (x @ x @ x).sum())(jnp.ones((900, 900))))
    """
    assert run_script(script).stdout == "saved\n"


def test_an_effect_that_a_late_exit_handler_queues_still_runs():
    script = """
        import atexit, jax, numpy as np
        atexit.register(lambda: log(np.int32(2)))
        import placement
        log = placement.on_host.effect(print, background=True)
        atexit.register(lambda: log(np.int32(1)))
    """
    assert run_script(script).stdout == "1\n2\n"


@pytest.mark.slow
def test_a_slow_program_without_effects_lets_the_process_exit_with_its_status():
    script = """
        import sys, time, jax, jax.numpy as jnp, placement
        body = lambda x: [time.sleep(0.01) for _ in range(300 * int(x))] and x or x
        f = jax.jit(placement.on_host.python(body, returns=lambda x: x))
        late = jax.jit(lambda a: (a @ a @ a)[0, 0])
        f(late(0 * jnp.eye(500))).block_until_ready()
        f(late(jnp.eye(500)))
        sys.exit(7)
    """
    assert run_script(script, check=False).returncode == 7


@pytest.mark.cpu
@pytest.mark.slow
def test_a_thread_of_a_child_may_queue_effects_after_the_childs_function_has_returned():
    script = """
        import multiprocessing, threading, time, numpy as np, placement
        log = placement.on_host.effect(lambda x: time.sleep(0.01) or print(x), background=True)
        def work():
            log(np.int32(0))
            threading.Thread(target=lambda: [log(np.int32(i)) for i in range(1, 150)]).start()
        (child := multiprocessing.get_context("fork").Process(target=work)).start(), child.join()
    """
    printed = run_script(script, double=None, env={"PYTHONUNBUFFERED": "1"}).stdout
    assert printed.split() == list(map(str, range(150)))


@isolated
def test_a_background_effect_keeps_its_context_variables_between_calls():
    count, seen = contextvars.ContextVar("count", default=0), []
    log = on_host.effect(lambda: count.set(count.get() + 1) and seen.append(count.get()), **QUEUED)
    log(), log(), placement.wait()
    assert seen == [1, 2]


def sending(number):
    return placement.jit(like_first(lambda x: os.kill(os.getpid(), number) or x))


@isolated
def test_an_event_loop_gets_the_signals_that_arrive_during_a_call():
    async def main():
        received = asyncio.Queue()
        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, received.put_nowait, 1)
        for _ in range(50):
            f(1.0)
            assert await asyncio.wait_for(received.get(), 20)

    signal.signal(signal.SIGINT, signal.default_int_handler)
    f, loop = sending(signal.SIGUSR1), asyncio.new_event_loop()
    loop.run_until_complete(main())
    loop.close()


@isolated
def test_a_wakeup_descriptor_is_given_back_and_one_that_a_body_sets_is_kept():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    first, second = socket.socketpair()
    with first, second:
        first.setblocking(False), second.setblocking(False)
        signal.set_wakeup_fd(first.fileno())
        placement.jit(like_first(abs))(1.0)
        # Tracing runs on the main thread, wherever a body does. The second signature is traced
        # inside the blocking call.
        setting = lambda x: x.ndim and signal.set_wakeup_fd(second.fileno())  # noqa: E731
        f = placement.jit(lambda x: (setting(x), like_first(abs)(x))[1])
        f(1.0)
        assert signal.set_wakeup_fd(first.fileno()) == first.fileno()
        f(jnp.ones(2))
        assert signal.set_wakeup_fd(-1) == second.fileno()


@isolated
@each_double
@pytest.mark.sampled(1)
def test_a_handler_that_c_code_has_installed_stays(double):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with tempfile.TemporaryFile() as log:
        faulthandler.register(signal.SIGINT, log, chain=True)
        placement.jit(like_first(abs))(1.0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        faulthandler.unregister(signal.SIGINT)
        assert log.seek(0, os.SEEK_END) > 0
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@isolated
def test_a_body_on_the_main_thread_may_catch_ctrl_c():
    signal.signal(signal.SIGINT, signal.default_int_handler)

    def patient(x):
        if x == 1 and threading.current_thread() is threading.main_thread():
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            time.sleep(0.2)
        return x + 1

    step = lambda _, x: 1 * like_first(patient)(x)  # noqa: E731
    assert placement.jit(lambda x: jax.lax.fori_loop(0, 3, step, x))(0.0) == 3


@isolated
def test_stopping_a_job_never_reaches_the_next_one_on_its_thread():
    worker = jobs.Worker("placement-test")
    for _ in range(300):
        early = jobs.Job().start(lambda: None, worker)
        early.wait(None)
        later = jobs.Job().start(lambda: time.sleep(0.0002) or "unharmed", worker)
        early.stop(KeyboardInterrupt)
        assert later.wait(20) and later.result() == "unharmed"
    worker.retire()


@isolated
def test_a_call_that_holds_the_gil_past_its_timeout_fails():
    hog = like_first(lambda x: ctypes.PyDLL(None).usleep(300_000) or x, timeout=0.05)
    for _ in range(3):
        with pytest.raises(HostTimeout, match=r"timeout of 0\.05 s"):
            placement.jit(hog)(1.0)


@isolated
def test_a_retry_loop_cannot_swallow_the_end_of_its_timeout():
    ended = threading.Event()

    def stubborn(x):
        try:
            while True:
                try:  # noqa: SIM105
                    spin()
                except Exception:
                    pass
        finally:
            ended.set()

    with pytest.raises(HostTimeout):
        like_first(stubborn, timeout=0.5)(jnp.float32(1))
    assert ended.wait(30)


@isolated
def test_a_body_that_sets_the_default_device_is_still_known_to_be_one():
    def save(x):
        with jax.default_device(jax.devices()[0]):
            placement.wait(timeout=5)

    on_host.effect(save, background=True)(1.0)
    with pytest.raises(PlacementError, match="inside a Python body"):
        placement.wait()


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    step: int


@isolated
@raising_ways
def test_a_frozen_exception_arrives_as_itself_with_its_note(way):
    def check(x):
        raise Frozen(3)

    with pytest.raises(Frozen) as caught:
        way(on_host.effect(check))(jnp.ones(2))
    assert caught.value.step == 3 and "`check`" in caught.value.__notes__[0]


@isolated
def test_a_new_signature_waits_though_the_earlier_ones_only_queued():
    log = on_host.effect(lambda x: None, background=True)
    check = like_first(lambda x: 1 // 0)
    f = placement.jit(lambda x, y=None: log(x) or (x if y is None else check(y)))
    slow = jax.jit(lambda a: (a @ a @ a @ a)[0, 0])
    slow(jnp.ones((600, 600))), f(1.0)
    with pytest.raises(ZeroDivisionError):
        f(1.0, slow(jnp.ones((600, 600))))


def test_no_array_is_looked_at_that_was_not_passed(monkeypatch):
    looked_at = []
    monkeypatch.setattr(
        "placement._host.pullbacks._serials_on_devices", lambda x: looked_at.append(x) or set()
    )
    tokens = jnp.zeros((4, 5), jnp.uint32)  # It has the type of a pullback's handles.
    sin = like_first(np.sin, vjp=lambda x: (np.sin(x), lambda g: (g * np.cos(x),)))
    assert jax.grad(placement.jit(sin))(0.0) == 1
    assert not any(x is tokens for x in looked_at)


@isolated
def test_jaxs_profiler_shows_a_background_effect_while_it_runs():
    save = on_host.effect(lambda x: time.sleep(0.1), background=True, name="my_checkpoint")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            save(1.0), placement.wait()
        files = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
        (path,) = [file for file in files if file.endswith(".xplane.pb")]
        planes = jax.profiler.ProfileData.from_file(path).planes
        names = [event.name for plane in planes for line in plane.lines for event in line.events]
    # One event for queuing the call, and one for running it.
    assert names.count("my_checkpoint") == 2
