"""`executor=`. Bodies are local functions, so that their workers need not import this module."""

import concurrent.futures
import cProfile
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import HostTimeout, PlacementError, WorkerDied, on_host
from tests.support import assert_same
from tests.support.pools import dask_client, executor_of, own_network
from tests.support.processes import run_script
from tests.support.ways import WAYS, like_first, losing_a_stop, spin

X = np.float32([0.5, 1, -1.5, 2])


class Recording(concurrent.futures.Executor):
    """Passes tasks on, and notes the size of each and how many were in flight."""

    def __init__(self, inner):
        self.inner, self.tasks, self.futures, self.most = inner, [], [], 0

    def submit(self, task):
        self.tasks.append(task)
        self.most = max(self.most, 1 + sum(not future.done() for future in self.futures))
        self.futures.append(self.inner.submit(task))
        return self.futures[-1]


def test_an_executor_that_is_shut_down_is_explained():
    executor = concurrent.futures.ThreadPoolExecutor(1)
    executor.shutdown()
    with pytest.raises(RuntimeError, match=r"(?s)after shutdown.*`solve`.*with a new one"):
        like_first(abs, executor=executor, name="solve")(X)


def check_values_and_rules(executor):
    def value(w, x):
        if x < 0:
            raise ArithmeticError("diverged")
        w *= x
        return np.sin(w)

    def vjp(w, x):
        return value(w.copy(), x), lambda g: (g * x * np.cos(w * x), g * w * np.cos(w * x))

    def reference(w, x):
        return jnp.where(x > 0, jnp.sin(w * x), 0), x > 0

    def uses(f):
        batch = jax.vmap(f, (None, 0))
        slopes = jax.jacrev(batch, (0, 1), has_aux=True)
        return lambda w, xs: (batch(w, xs), slopes(w, xs), lax.map(lambda x: f(w, x), xs))

    expected = jax.jit(uses(reference))(X[3], X)
    differences = {"jacobian": "finite_difference", "argnums": (0, 1), "background": True}
    for rule in {"vjp": vjp}, differences:
        f = like_first(value, executor=executor, catch=ArithmeticError, **rule)
        for way in WAYS["eager"], placement.jit, jax.jit:
            assert_same(way(uses(f))(X[3], X), expected)
    with pytest.raises(ArithmeticError, match="diverged") as caught:
        placement.jit(jax.vmap(like_first(value, executor=executor)))(X, X)
    assert "element 2 " in " ".join(caught.value.__notes__)


def check_timeouts(executor):
    """More calls hang than there are workers."""

    def solve(x):
        while x < 0:
            time.sleep(0.01)
        return x

    xs = np.float32([1, -1, -1, 2, -1, 3])
    f = like_first(solve, executor=executor, workers=2, timeout=0.5, catch=HostTimeout)
    assert_same(placement.jit(jax.vmap(f))(xs), (xs * (xs > 0), xs > 0))
    with pytest.raises(HostTimeout, match=r"(?s)`solve`.*0\.5 s.*in solve"):
        like_first(solve, executor=executor, timeout=0.5)(xs[1])


@pytest.mark.isolated
@pytest.mark.parametrize("kind", ["threads", "processes", "loky"])
@pytest.mark.sampled(1)
def test_values_rules_and_failures(kind):
    with executor_of(kind) as executor:
        check_values_and_rules(executor)
        check_timeouts(executor)
        assert executor.submit(abs, -1).result() == 1


@pytest.mark.isolated(timeout=60)
def test_a_profiler_runs_in_a_worker_whose_earlier_call_is_stuck():
    def solve(x):
        if x < 0:
            time.sleep(600)
        with cProfile.Profile():
            return (lambda: 2 * x)()

    with executor_of("processes", 1) as executor:
        f = like_first(solve, executor=executor, timeout=2, catch=HostTimeout)
        assert_same(f(X[2]), (np.float32(0), np.False_))
        assert_same(f(X[1]), (np.float32(2), np.True_))


def retrying(clean_up):
    def retry(x):
        try:
            raise ConnectionError
        except ConnectionError:
            spin()
        finally:
            clean_up()

    return retry


@pytest.mark.slow
@pytest.mark.isolated
@pytest.mark.parametrize("body", [losing_a_stop, retrying])
def test_a_call_in_a_worker_is_stopped_even_if_it_loses_a_stop_or_handles_an_error(body, tmp_path):
    ended = tmp_path / "ended"
    with executor_of("processes", 1) as executor:
        with pytest.raises(HostTimeout):
            like_first(body(ended.touch), executor=executor, timeout=0.5)(X)
        deadline = time.monotonic() + 30
        while not ended.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
    assert ended.exists()


def on_dask(folder):
    import pathlib

    def killing_once(x):
        if x == 20 and not os.path.exists(f"{folder}/killed"):
            pathlib.Path(folder, "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.01)
        return 2 * x

    def always_dying(x):
        return os._exit(1) if x < 0 else x

    xs = np.arange(64, dtype=np.float32)
    with dask_client() as client:
        executor = client.get_executor()
        check_values_and_rules(executor)
        check_timeouts(executor)
        before = set(client.run(os.getpid).values())
        f = placement.jit(jax.vmap(like_first(killing_once, executor=executor)))
        assert_same(f(xs), 2 * xs)
        client.wait_for_workers(2)
        assert len(before & set(client.run(os.getpid).values())) == 1
        f = like_first(always_dying, executor=executor, catch=WorkerDied)
        assert_same(f(X[2]), (np.float32(0), np.False_))


@pytest.mark.slow
def test_a_dask_cluster_that_loses_a_worker_during_a_batch(tmp_path):
    script = f"""
        import dask
        from tests.science.test_executors import on_dask
        with dask.config.set({{"distributed.scheduler.allowed-failures": 1}}):
            on_dask({str(tmp_path)!r})
    """
    run_script(script, timeout=240, prefix=own_network())


@pytest.mark.isolated
def test_elements_go_in_chunks_and_a_shared_argument_once_with_each():
    import pickle

    w, xs = np.ones(100_000, np.float32), np.arange(200, dtype=np.float32)
    with executor_of("threads") as inner:
        executor = Recording(inner)
        f = on_host.python(lambda w, x: w[0] + x, returns=float, executor=executor, workers=2)
        assert_same(placement.jit(jax.vmap(f, (None, 0)))(w, xs), xs + 1)
    assert len(executor.tasks) < 100 and executor.most == 2
    assert max(len(pickle.dumps(task)) for task in executor.tasks) < 1.5 * w.nbytes


@pytest.mark.isolated
def test_by_default_one_task_for_each_core_is_in_flight():
    with executor_of("threads", 1) as inner:
        executor, cores = Recording(inner), len(os.sched_getaffinity(0))
        f = like_first(lambda x: time.sleep(0.05) or x, executor=executor)
        jax.vmap(f)(np.zeros(cores + 2, np.float32))
    assert executor.most == cores


@pytest.mark.isolated(devices=2)
def test_one_thread_runs_everything_also_across_shards():
    threads, lock, made = set(), threading.Lock(), []

    def note(result):
        with lock:  # It could not be pickled.
            threads.add(threading.get_ident())
        return result

    def vjp(x):
        made.append(x)
        return note(x * x), lambda g: (note(2 * x * g),)

    with executor_of("threads", 1) as executor, jax.set_mesh(jax.make_mesh((2,), ("i",))):
        options = {"returns": "probe", "executor": executor, "timeout": 30}
        f = on_host.python(lambda x: note(x * x), vjp=vjp, **options)
        slopes = jax.shard_map(jax.vmap(jax.grad(f)), in_specs=jax.P("i"), out_specs=jax.P("i"))
        assert_same(placement.jit(slopes)(jax.device_put(X, jax.P("i"))), 2 * X)
        assert threads == {executor.submit(threading.get_ident).result()} and len(made) == 4


@pytest.mark.isolated(timeout=60)
def test_a_body_may_call_a_function_on_its_own_executor():
    with executor_of("threads", 1) as executor:
        inner = like_first(np.negative, executor=executor)
        for called in (inner, placement.jit(inner), jax.jit(inner)):
            outer = like_first(lambda x, f=called: f(x) + 1, executor=executor)
            assert_same(placement.jit(jax.vmap(outer))(X), 1 - X)


@pytest.mark.isolated(timeout=60)
@pytest.mark.parametrize("how", ["timeout", "Ctrl-C"])
def test_what_has_not_started_is_cancelled(how):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    seen, released = [], threading.Event()

    def body(x):
        seen.append(float(x))
        if how == "Ctrl-C":
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGINT)
        released.wait()
        spin()

    with executor_of("threads", 1) as executor:
        f = like_first(
            body, executor=executor, workers=3, timeout=0.3 if how == "timeout" else None
        )
        with pytest.raises(HostTimeout if how == "timeout" else KeyboardInterrupt):
            placement.jit(jax.vmap(f))(X)
        released.set()
    assert seen == [0.5]


@pytest.mark.isolated
@pytest.mark.slow
def test_a_broken_pool_and_a_body_that_cannot_be_pickled_are_explained():
    lock = threading.Lock()
    with executor_of("loky") as executor:
        with pytest.raises(PlacementError, match=r"cannot be pickled.*`ThreadPoolExecutor`"):
            like_first(lambda x: lock and x, executor=executor)(X)
        with pytest.raises(concurrent.futures.BrokenExecutor) as caught:
            jax.vmap(like_first(lambda x: os._exit(1), executor=executor, catch=Exception))(X)
    assert "`processes=`" in " ".join(caught.value.__notes__)
