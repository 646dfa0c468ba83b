"""`processes=`. Bodies are local functions, so that their workers need not import this module."""

import ctypes
import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import HostTimeout, PlacementError, WorkerDied, on_host
from tests.support import assert_same
from tests.support.pools import assert_all_end
from tests.support.processes import DOUBLE, run_script
from tests.support.ways import WAYS, like_first, raising_ways

X = np.float32([0.5, 1, 1.5, 2])


def pid_of_worker(**options):
    return on_host.python(lambda *_: os.getpid(), returns=int, **options)


@pytest.mark.isolated
def test_values_however_it_is_called():
    f = like_first(lambda x, power, *, shift: x**power + shift, processes=2)

    def g(x):
        return f(x, 2, shift=X[0])

    for way in WAYS.values():
        assert_same(way(g)(X), X**2 + 0.5)
        assert_same(way(jax.vmap(g))(X), X**2 + 0.5)
        assert_same(way(lambda x: lax.map(g, x))(X), X**2 + 0.5)
        chosen = jax.vmap(lambda x: placement.when(x > 1, g)(x))
        assert_same(way(chosen)(X), (X > 1) * (X**2 + 0.5))


@pytest.mark.parametrize(
    ("rule", "more"),
    [
        *((rule, {}) for rule in ("jvp", "vjp", "jacobian", "differences")),
        ("vjp", {"vectorized": "expand_dims"}),
        ("vjp", {"background": True}),
        ("vjp", {"catch": ValueError, "timeout": 30}),
    ],
    ids=str,
)
@pytest.mark.sampled(1)
@pytest.mark.isolated
def test_every_rule_runs_in_the_workers(rule, more):
    parent = os.getpid()

    def value(w, x):
        assert os.getpid() != parent
        return np.sin(w * x)

    def slopes(w, x):
        value(w, x)
        return x * np.cos(w * x), w * np.cos(w * x)

    def jvp(primals, tangents):
        terms = zip(slopes(*primals), tangents)
        return value(*primals), sum(a * t for a, t in terms if t is not None)

    rules = {
        "jvp": {"jvp": jvp},
        "vjp": {"vjp": lambda w, x: (value(w, x), lambda g: [g * a for a in slopes(w, x)])},
        "jacobian": {"jacobian": slopes},
        "differences": {},
    }
    options = {"hessian": "finite_difference", "argnums": (0, 1), **rules[rule], **more}
    marked = on_host.python(value, returns="probe", processes=2, **options)

    def derivatives(f):
        batch = jax.vmap(lambda w, x: jax.tree.leaves(f(w, x))[0], (None, 0))
        first = [mode(batch, (0, 1)) for mode in (jax.jacfwd, jax.jacrev)]
        return lambda *args: [g(*args) for g in (*first, jax.hessian(batch))]

    expected = jax.jit(derivatives(lambda w, x: jnp.sin(w * x)))(X[2], X)
    for way in WAYS["eager"], placement.jit:
        assert_same(way(derivatives(marked))(X[2], X), expected, 1e-4)


@pytest.mark.isolated
def test_the_function_is_sent_once_and_keeps_its_state():
    class Solver:
        scale = 1
        lock = None

        def __call__(self, x):
            if self.lock is None:
                self.lock, self.calls = threading.Lock(), 0
            self.calls += 1
            return self.scale * self.calls

    solver = Solver()
    f = on_host.python(solver, returns=int, processes=1)
    assert f(X) == 1
    solver.scale = 100
    assert jax.vmap(f)(X).tolist() == [2, 3, 4, 5] and solver.lock is None


@pytest.mark.skipif(DOUBLE == "tpu", reason="that double keeps every function alive")
@pytest.mark.isolated
@pytest.mark.slow
def test_workers_start_outside_the_timeout_and_end_with_the_function():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (1.5,)

    slow = SlowToLoad()
    f = on_host.python(lambda _: slow or os.getpid(), returns=int, processes=2, timeout=1)
    pids = set(placement.jit(jax.vmap(f))(X).tolist())
    assert len(pids - {os.getpid()}) == 2
    del f
    assert_all_end(pids)


@pytest.mark.isolated
def test_each_call_gets_arguments_of_its_own_and_may_reuse_its_result():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Params:
        w: np.ndarray

    buffer, kept = np.zeros(()), []

    def body(params, x):
        params.w += x
        buffer[...] = params.w.max()
        if x % 3 == 0:
            kept.append((params.w[:2], x))
        assert all(view[0] == 1 + then for view, then in kept[-3:])
        return Params(buffer), {"lock": threading.Lock()}

    f = on_host.python(body, returns=(Params(X[0]), None), processes=1)
    xs = np.arange(300, dtype=np.float32)
    found, _ = placement.jit(jax.vmap(f, (None, 0)))(Params(np.ones(20_000, np.float32)), xs)
    assert_same(found.w, 1 + xs)


@pytest.mark.slow
@pytest.mark.isolated
def test_a_body_that_uses_jax_has_a_cpu_and_the_callers_settings():
    def body(x, key):
        import jax

        assert jax.default_backend() == "cpu" and os.environ["CUDA_VISIBLE_DEVICES"] == ""
        return jax.numpy.asarray(x) / 3, jax.random.split(key)[0]

    f, key = on_host.python(body, returns=lambda *args: args, processes=1), jax.random.key(0)
    with jax.enable_x64(True):
        assert_same(f(np.float64(1), key), (np.float64(1 / 3), jax.random.split(key)[0]), 1e-15)


@pytest.mark.isolated
def test_a_worker_follows_numpys_errstate_but_calls_no_handler():
    f = like_first(np.log, processes=1)
    with np.errstate(all="call", call=print):
        assert np.isnan(f(np.float32(-1)))
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        f(np.float32(-1))


def unreliable():
    """A body whose argument says how it fails."""

    def solve(x):
        if x == -1:
            ctypes.string_at(0)
        if x == -2:
            os._exit(0)
        if x == -3:
            ctypes.PyDLL(None).sleep(600)  # This keeps the GIL.
        if x == -4:
            os._exit(3)
        return 2 * x

    return solve


@raising_ways
@pytest.mark.sampled(1)
@pytest.mark.isolated
def test_a_death_or_a_timeout_raises_and_the_worker_is_replaced(way):
    f = way(jax.vmap(like_first(unreliable(), processes=2, timeout=1)))
    cases = {-1: "SIGSEGV", -2: "exit status 0", -3: "timeout of 1 s", -4: "exit status 3"}
    for how, text in cases.items():
        with pytest.raises(HostTimeout if how == -3 else WorkerDied, match=text) as caught:
            f(np.float32([1, 2, how, 3]))
        assert "`solve`" in str(caught.value) and "element 2 " in " ".join(caught.value.__notes__)
    assert_same(f(X), 2 * X)


@pytest.mark.isolated
@pytest.mark.slow
def test_they_fail_only_their_own_element_even_in_a_large_chunk():
    f = like_first(unreliable(), processes=2, timeout=1, catch=(WorkerDied, HostTimeout))
    xs = np.arange(500, dtype=np.float32)
    xs[[100, 101, 300]] = -1, -3, -2
    assert_same(placement.jit(jax.vmap(f))(xs), (2 * xs * (xs >= 0), xs >= 0))


@pytest.mark.isolated
def test_a_worker_that_is_killed_while_idle_fails_no_call():
    f = pid_of_worker(processes=1)
    first = int(f(X))
    os.kill(first, signal.SIGKILL)
    assert int(f(X)) != first


@pytest.mark.isolated
def test_exceptions_arrive_as_themselves_or_as_their_text():
    class Diverged(Exception):
        pass

    class Unpicklable(ArithmeticError):
        def __init__(self, step, residual):
            super().__init__(f"at step {step}")

    def solve(x):
        if x == 1:
            raise Diverged("too stiff", 7)
        if x == 2:
            raise Unpicklable(3, 1.0)
        raise KeyError(threading.Lock())

    f = placement.jit(like_first(solve, processes=1))
    with pytest.raises(Diverged) as caught:
        f(1)
    assert caught.value.args == ("too stiff", 7) and "in solve" in caught.value.__notes__[0]
    with pytest.raises(RuntimeError, match="Unpicklable: at step 3"):
        f(2)
    f = like_first(solve, processes=1, catch=(ArithmeticError, RuntimeError))
    assert not f(jnp.int32(2))[1]
    with pytest.raises(RuntimeError, match=r"KeyError.*lock"):
        f(jnp.int32(3))


@pytest.mark.isolated
def test_a_class_that_comes_back_from_a_worker_is_left_as_it_is():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class State:
        value: float
        unit = "m"

        def scaled(self):
            return scale * self.value

    class Diverged(Exception):
        limit = 1

    def solve(x):
        if x < 0:
            raise Diverged
        return State(x)

    scale = 1
    f = on_host.python(solve, returns=State(X[0]), processes=1, catch=Diverged)
    f(X[0])
    scale, State.unit, Diverged.limit = 10, "km", 2
    (state, _), (_, ok) = f(X[1]), f(-X[1])
    assert not ok
    assert (state.scaled(), State.unit, Diverged.limit) == (10, "km", 2)


@pytest.mark.isolated
@pytest.mark.slow
def test_jax_arrays_keep_their_64_bits_in_a_worker():
    def value(x):
        return x * scale[0], count[0]

    def vjp(x):
        return value(x), lambda cotangents: (cotangents[0] * scale[0],)

    f = on_host.python(value, returns=(float, int), vjp=vjp, processes=1)
    with jax.enable_x64(True):
        scale, count = jnp.array([1 + 1e-12]), jnp.array([2**40])
        assert f(jnp.array(1.0)) == (scale[0], count[0])
        assert jax.grad(f, has_aux=True)(1.0) == (scale[0], count[0])


@pytest.mark.isolated
def test_an_exception_that_makes_its_own_message_keeps_it():
    class Diverged(Exception):
        def __init__(self, step):
            super().__init__(f"at step {step}")
            self.step = step

    def solve(x):
        raise Diverged(3)

    with pytest.raises(Diverged) as caught:
        like_first(solve, processes=1)(X)
    assert (str(caught.value), caught.value.step) == ("at step 3", 3)


@pytest.mark.isolated(timeout=60)
def test_signals_act_on_a_worker_and_its_programs_as_on_any_other():
    def stop(number):
        if number == signal.SIGTERM:
            os.kill(os.getpid(), signal.SIGTERM)
        with subprocess.Popen(["sleep", "20"]) as program:
            program.send_signal(int(number))
            return program.wait()

    f = on_host.python(stop, returns=int, processes=1)
    assert f(int(signal.SIGINT)) == -signal.SIGINT
    with pytest.raises(WorkerDied, match="killed by SIGTERM"):
        f(int(signal.SIGTERM))


@pytest.mark.isolated
def test_what_cannot_be_pickled_is_explained():
    class Unloadable:
        def __reduce__(self):
            return __import__, ("no_such_solver",)

    lock, solver = threading.Lock(), Unloadable()
    with pytest.raises(PlacementError, match=r"`a`.*cannot be pickled.*lock.*first call"):
        like_first(lambda x: lock and x, processes=1, name="a", catch=Exception)(X)
    with pytest.raises(PlacementError, match=r"`b`.*argument.*cannot be pickled.*lock"):
        like_first(lambda x, _: x, processes=1, name="b")(X, lock)
    with pytest.raises(PlacementError, match=r"(?s)`c`.*unpickled.*Install.*no_such_solver"):
        like_first(lambda x: solver and x, processes=1, name="c", catch=Exception)(X)


@pytest.mark.isolated
def test_a_pullback_that_cannot_be_rebuilt_is_refused():
    def vjp(x):
        scale = np.random.default_rng().uniform(1, 1000, x.shape)
        return scale * x, lambda g: (scale * g,)

    with pytest.raises(PlacementError, match=r"another output.*another process.*seed"):
        jax.jacrev(like_first(np.copy, vjp=vjp, processes=1))(X)


def test_options_that_make_no_sense_and_a_missing_extra():
    from concurrent.futures import Executor

    cases = {
        "1 or more": {"processes": 0},
        "whole number": {"processes": True},
        "get_executor": {"executor": 2},
        "Drop one": {"processes": 2, "executor": Executor()},
    }
    for text, options in cases.items():
        with pytest.raises(PlacementError, match=f"`sin`.*{text}"):
            like_first(np.sin, **options)
    for missing, options in ("pebble", {"processes": 1}), ("cloudpickle", {"executor": Executor()}):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, missing, None)
            with pytest.raises(PlacementError, match=rf"`sin`.*needs {missing}.*\[processes\]"):
                like_first(np.sin, **options)


@pytest.mark.isolated(devices=2)
@pytest.mark.slow
def test_shards_and_threads_share_the_workers():
    one, square = (
        pid_of_worker(processes=1),
        like_first(np.square, vjp=lambda x: (x * x, lambda g: (2 * x * g,)), processes=2),
    )
    f = jax.vmap(lambda x: (one(x), jax.grad(square)(x)))
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        xs = jax.device_put(X, jax.P("i"))
        for g in f, jax.shard_map(f, in_specs=jax.P("i"), out_specs=jax.P("i")):
            pids, slopes = placement.jit(g)(xs)
            assert len(set(pids.tolist())) == 1 and slopes.tolist() == (2 * X).tolist()


# It has no `__main__` guard. Its body starts two programs, of which one leaves its process group.
ENDINGS = """
import ctypes, os, signal, subprocess, sys, threading, time
import jax, numpy as np, placement, psutil

ending, record = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

@placement.on_host.python(returns=int, processes=2, timeout=2 if ending == "timeout" else None)
def simulate(x):
    programs = [subprocess.Popen(["sleep", "600"], start_new_session=bool(i)) for i in range(2)]
    with open(record, "a") as file:
        print(os.getpid(), *(program.pid for program in programs), file=file)
    if ending != "exit":
        ctypes.PyDLL(None).sleep(600)
    return 0

def started():
    return [int(pid) for pid in open(record).read().split()]

def end_when_all_have_started(number):
    while len(started()) < 6:
        time.sleep(0.01)
    family = psutil.Process().children(recursive=True)
    print(*(process.pid for process in family), flush=True)
    os.kill(os.getpid(), number)

open(record, "w").close()
if ending in ("SIGINT", "SIGKILL"):
    threading.Thread(target=end_when_all_have_started, args=[getattr(signal, ending)]).start()
try:
    placement.jit(jax.vmap(simulate))(np.arange(2))
except (KeyboardInterrupt, placement.HostTimeout):
    from tests.support.pools import assert_all_end
    assert_all_end(started())
    print(0)
"""


@pytest.mark.parametrize("ending", ["timeout", "SIGINT", "exit", "SIGKILL"])
@pytest.mark.sampled(1)
def test_nothing_is_left_running(ending, tmp_path):
    script, record = tmp_path / "script.py", tmp_path / "pids"
    script.write_text(ENDINGS)
    done = run_script(script, ending, record, check=False)
    pids = [int(pid) for pid in (record.read_text() + done.stdout).split()]
    assert_all_end(filter(None, pids))
    assert done.returncode == (-signal.SIGKILL if ending == "SIGKILL" else 0), done.stderr
    assert len(pids) >= 6 and (0 in pids) == (ending in ("timeout", "SIGINT"))
    assert ending == "SIGKILL" or "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_program_that_is_pending_at_exit_still_has_its_workers():
    script = """
        import jax, jax.numpy as jnp, placement
        double = placement.on_host.python(lambda x: 2 * x, returns=float, processes=1)
        log = placement.on_host.effect(lambda x: print(x, flush=True))
        slow = jax.jit(lambda x: (x @ x @ x @ x @ x @ x)[0, 0])
        f = placement.jit(lambda x: log(double(x)), block=False)
        f(slow(jnp.eye(4))), placement.wait(), f(slow(jnp.eye(900)))
    """
    assert run_script(script).stdout.split() == ["2.0", "2.0"]


@pytest.mark.slow
def test_workers_can_first_be_needed_after_the_script_has_ended():
    script = """
        import threading, placement
        double = placement.on_host.python(lambda x: 2 * x, returns=float, processes=1)

        def late():
            threading.main_thread().join()
            print(double(1.0))

        threading.Thread(target=late).start()
    """
    assert run_script(script).stdout.split() == ["2.0"]


@pytest.mark.slow
def test_a_crash_is_noticed_without_an_exit_code_and_its_last_words_are_kept():
    script = """
        import os, signal, placement
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)

        @placement.on_host.python(returns=float, processes=1, catch=placement.WorkerDied)
        def solve(x):
            if x < 0:
                print("crashing")
                os._exit(1)
            return x

        print(*solve(-1.0), *solve(2.0))
    """
    done = run_script(script, timeout=60, env={"PYTHONUNBUFFERED": None})
    assert done.stdout.split() == ["crashing", "0.0", "False", "2.0", "True"]


@pytest.mark.isolated
@pytest.mark.slow
def test_a_body_may_spawn_a_pool_of_its_own():
    def solve(x):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(abs, [float(x)])

    assert on_host.python(solve, returns=float, processes=1, timeout=30)(-1.0) == 1


@pytest.mark.isolated
@pytest.mark.slow
def test_a_worker_that_dies_as_it_starts_is_tried_once_more(tmp_path):
    def dying(times):
        class DiesAsItLoads:
            def __reduce__(self):
                return die_unless_done, ()

        def die_unless_done():
            with open(tmp_path / str(times), "a") as starts:
                starts.write("x")
                is_done = starts.tell() > times
            if not is_done:
                os._exit(3)

        held = DiesAsItLoads()
        return like_first(lambda x: held or x, processes=1)

    assert_same(dying(1)(X), X)
    with pytest.raises(WorkerDied, match="exit status 3 as it started"):
        dying(2)(X)


@pytest.mark.isolated
def test_a_daemonic_process_is_told_why_it_can_have_no_workers():
    with mock.patch.dict(multiprocessing.current_process()._config, daemon=True):
        f = like_first(np.sin, processes=1)
        with pytest.raises(PlacementError, match=r"`sin`.*daemonic.*ProcessPoolExecutor"):
            f(X)


@pytest.mark.isolated
@pytest.mark.slow
def test_a_long_batch_lets_the_call_of_another_thread_have_a_turn(tmp_path):
    def solve(x):
        (tmp_path / str(x)).touch()
        if not (tmp_path / "-1.0").exists():
            time.sleep(0.05)
        return x

    f = like_first(solve, processes=1)
    f(X[0])
    batch = threading.Thread(target=jax.vmap(f), args=[np.arange(400, dtype=np.float32)])
    batch.start()
    while not (tmp_path / "0.0").exists():
        time.sleep(0.01)
    assert f(np.float32(-1)) == -1
    batch.join()
    assert (tmp_path / "-1.0").stat().st_mtime <= (tmp_path / "300.0").stat().st_mtime
