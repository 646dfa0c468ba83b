"""`background=True` on an effect, and `placement.wait`."""

import gc
import sqlite3
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import HostTimeout, PlacementError, on_host
from placement._host import queues
from tests.support.processes import DOUBLE, run_script
from tests.support.ways import WAYS, like_first, logger, settled

pytestmark = pytest.mark.isolated


def queued(fun, **options):
    return on_host.effect(fun, background=True, **options)


def each_of(log):
    return lambda xs: lax.scan(lambda _, x: (log(x), None), None, xs)[0]


def gated():
    """A list, an effect that appends to it, and the event that this waits for."""
    seen, gate = [], threading.Event()
    return seen, queued(lambda x: gate.wait(60) and seen.append(int(x.flat[0])), name="log"), gate


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled(1)
def test_the_program_ends_before_its_effects_run(way):
    seen, log, gate = gated()
    f = WAYS[way](lambda xs: log(xs[0] - 1) or each_of(log)(xs) or xs)
    settled(f, jnp.arange(5)), settled(f, jnp.arange(6, 8))
    with pytest.raises(HostTimeout, match=r"(?s)`log` \(test_queued.*9 calls left.*gate.wait"):
        placement.wait(timeout=1)
    assert not seen
    gate.set()
    placement.wait()
    assert seen == list(range(-1, 8))


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.sampled(1)
def test_a_function_owns_a_connection_however_it_is_marked_and_called(timeout):
    class Table:
        connection = None

        def insert(self, x):
            self.connection = self.connection or sqlite3.connect(":memory:")
            rows.extend(self.connection.execute("select ?", [int(x)]).fetchone())

    rows, table = [], Table()
    for i, way in enumerate(WAYS.values()):
        way(lambda xs: jax.vmap(queued(table.insert, timeout=timeout))(xs))(np.arange(2) + 2 * i)
        placement.wait()
        jax.clear_caches(), gc.collect()
    assert rows == list(range(8))


def test_the_thread_ends_with_its_function():
    def threads():
        return {thread for thread in threading.enumerate() if thread.name == "placement-effect"}

    before = threads()
    f = placement.jit(queued(lambda x: None))
    f(1), placement.wait()
    (thread,) = threads() - before
    del f
    jax.clear_caches(), gc.collect(), gc.collect()
    thread.join(20)
    assert not thread.is_alive()


def test_one_function_does_not_hold_up_another():
    seen, log, gate = gated()
    placement.jit(lambda x: log(x) or queued(lambda: gate.set())())(7)
    placement.wait(timeout=30)
    assert seen == [7]


@pytest.mark.parametrize("bound", ["calls", "bytes", "less than one call"])
def test_a_full_queue_makes_the_program_wait(bound):
    (seen, log, gate), (passed, mark) = gated(), logger()
    limits = queues.MOST_CALLS, queues.MOST_BYTES
    queues.MOST_CALLS, queues.MOST_BYTES, room = {
        "calls": (4, 1000, 4),
        "bytes": (1000, 12, 3),
        "less than one call": (1000, 1, 1),
    }[bound]
    f = placement.jit(each_of(lambda x: log(x) or mark(x)))
    try:
        (caller := threading.Thread(target=f, args=[np.arange(20)])).start()
        while len(passed) < room:
            time.sleep(0.01)
        caller.join(0.2)
        assert len(passed) == room
        gate.set(), caller.join(), placement.wait()
    finally:
        queues.MOST_CALLS, queues.MOST_BYTES = limits
    assert seen == list(range(20))


def test_an_effect_may_queue_itself_past_the_bound():
    seen = []

    @queued
    def spread(n):
        seen.append(int(n))
        for _ in range(queues.MOST_CALLS + 1 if n else 0):
            spread(np.int32(0))

    spread(np.int32(1))
    placement.wait()
    assert len(seen) == queues.MOST_CALLS + 2


@pytest.mark.parametrize("by", ["wait", "the next call", "the next call, block=False"])
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.sampled(2)
def test_an_exception_is_raised_once_and_says_what_was_skipped(by, batched):
    error, seen, failed = KeyError("full disk"), [], threading.Event()

    @queued
    def log(x):
        if x == 300:
            raise error
        seen.append(int(x))

    f = placement.jit(jax.vmap(log) if batched else each_of(log), block="False" not in by)
    other = placement.jit(queued(lambda: failed.set()))
    f(np.arange(1000))
    while not queues.failures:
        time.sleep(0.01)
    other()
    with pytest.raises(KeyError) as caught:
        placement.wait() if by == "wait" else f(np.arange(2))
    assert (
        caught.value is error
        and "`log`" in error.__notes__[0]
        and "699 calls" in error.__notes__[0]
    )
    f(np.arange(2))
    placement.wait()
    assert seen == [*range(300), 0, 1] and failed.is_set()


def test_a_timeout_bounds_each_call():
    seen = []
    log = queued(lambda x: time.sleep(30) if x else seen.append(0), timeout=2, name="slow")
    log(np.int32(1))
    with pytest.raises(HostTimeout, match=r"`slow`.*past its timeout"):
        placement.wait()
    log(np.int32(0)), placement.wait()
    assert seen == [0]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.sampled(1)
def test_it_gets_arrays_of_its_own_and_may_use_jax(way):
    kept, gate = [], threading.Event()
    log = queued(
        lambda x, key: gate.wait(60) and kept.append((x, jnp.sin(x), jax.random.bits(key)))
    )
    change = like_first(lambda x: np.negative(x, out=x))
    x, key = np.ones(3, np.float32), jax.random.key(1)
    settled(WAYS[way](lambda x: log(x, key) or change(x)), x)
    x[:] = 5
    gate.set(), placement.wait()
    np.testing.assert_allclose(kept[0][:2], [np.ones(3), np.sin(np.ones(3))], rtol=1e-6)
    assert kept[0][2] == jax.random.bits(key)


@pytest.mark.parametrize("exact", [True, False])
def test_under_grad_of_a_scan_it_runs_once_in_each_step(exact):
    seen, log = logger(background=True, exact=exact)

    def loss(x):
        return lax.scan(lambda x, i: (log(i) or jnp.sin(x), None), x, jnp.arange(4))[0]

    f = placement.jit(jax.grad(loss))
    f(1.0), placement.wait()
    assert (seen if exact else sorted(seen)) == [0, 1, 2, 3] and not f.plan(1.0).blocks


@pytest.mark.isolated(devices=4)
def test_on_a_mesh_it_runs_once_or_once_for_each_shard():
    (whole, of_whole), (shards, of_shard) = logger(background=True), logger(background=True)
    mesh, split = jax.sharding.Mesh(jax.devices(), "d"), jax.P("d")
    mapped = jax.shard_map(of_shard, mesh=mesh, in_specs=split, out_specs=None)
    x = jax.device_put(np.arange(4), jax.NamedSharding(mesh, split))
    placement.jit(lambda x: of_whole(x) or mapped(x))(x)
    placement.wait()
    assert whole == [[0, 1, 2, 3]] and sorted(shards) == [[0], [1], [2], [3]]


@pytest.mark.skipif(DOUBLE is not None, reason="JAX's own callbacks need its CPU backend")
def test_wait_covers_plain_effects_and_jaxs_own():
    seen, log = logger()

    def f(x):
        x = lax.fori_loop(0, 20, lambda _, x: x @ x, x)
        log(x[0, 0]), jax.debug.callback(lambda x: seen.append(float(x)), x[0, 0], ordered=True)

    for timeout in (None, 60):
        seen.clear()
        jax.jit(f)(jnp.eye(300) + 0)
        placement.wait(timeout)
        assert seen == [1.0] * 2


def test_the_plan_advises_it_for_an_effect_in_a_hot_loop():
    def advice(**options):
        log = on_host.effect(print, **options)
        return "".join(placement.plan(each_of(lambda x: (log(x), None)[1]))(np.arange(500)).advice)

    assert "`background=True` to `print`" in advice()
    assert not advice(background=True) and "background" not in advice(returns=np.int32)


def test_misuse_is_explained():
    with pytest.raises(PlacementError, match=r"`print`.*Drop `returns`"):
        queued(print, returns=float)
    for timeout in ("1", True, -1, float("nan")):
        with pytest.raises(PlacementError, match=r"`placement.wait`.*`timeout="):
            placement.wait(timeout)
    with pytest.raises(PlacementError, match="while JAX traces"):
        jax.jit(lambda: placement.wait())()
    queued(placement.wait)()
    with pytest.raises(PlacementError, match="inside a Python body"):
        placement.wait()


EXIT = """
import time, jax, jax.numpy as jnp, placement
@placement.on_host.effect(background=True, timeout={timeout})
def log(x):
    time.sleep(0.02)
    print(10 // int(10 - x))
slow = jax.jit(lambda x: (x @ x @ x)[0, 0].astype(int))
placement.jit(jax.vmap(log))(jnp.arange({count}) * slow(jnp.eye(500)))
"""


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize("count", [10, 13])
@pytest.mark.sampled(1)
def test_exit_drains_the_queue_and_prints_an_unseen_failure(count, timeout):
    done = run_script(EXIT.format(count=count, timeout=timeout))
    assert done.stdout.split() == [str(10 // (10 - x)) for x in range(10)]
    assert ("ZeroDivisionError" in done.stderr and "2 calls" in done.stderr) or count == 10
    assert count == 13 or not done.stderr


@pytest.mark.slow
def test_a_failure_that_stays_unseen_is_logged():
    done = run_script("""
        import jax, numpy as np, placement
        placement._host.queues.WARN_AFTER = 0
        jax.jit(jax.vmap(placement.on_host.effect(lambda x: 1 // 0, background=True)))(np.arange(9))
    """)
    assert done.stderr.count("Its calls are skipped until `placement.wait()`") == 1


@pytest.mark.slow
def test_ctrl_c_ends_a_wait_for_room_or_for_the_queue_and_loses_nothing():
    done = run_script(
        """
        import os, signal, threading, jax, numpy as np, placement
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
        placement._host.queues.MOST_CALLS, gate = 2, threading.Event()
        log = placement.on_host.effect(lambda x: gate.wait() and print(x), background=True)
        f = placement.jit(jax.vmap(log))
        for call in (lambda: (f(np.arange(5)), placement.wait()), placement.wait):
            f.lower(np.arange(5)).compile()
            threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                call()
            except KeyboardInterrupt:
                print("interrupted")
        gate.set()
    """,
        timeout=60,
    )
    assert done.stdout.split()[:4] == ["interrupted", "interrupted", "0", "1"]


def test_the_first_call_of_another_program_raises_the_failure():
    log = queued(lambda x: 1 // int(x))
    placement.jit(log)(0)
    while not queues.failures:
        time.sleep(0.01)
    with pytest.raises(ZeroDivisionError):
        placement.jit(lambda x: log(x))(1)
