"""`workers=`. A barrier shows that calls overlap, so no test needs a clock."""

import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import HostTimeout, on_host
from tests.support import assert_same
from tests.support.ways import every_way, like_first, raising_ways, settled, spin

X = np.arange(8, dtype=np.float32)
pytestmark = pytest.mark.isolated


def meeting(count):
    """A function that returns only with `count` callers, and records the most there were."""
    barrier, inside, most = threading.Barrier(count), [], [0]

    def meet():
        inside.append(None)
        barrier.wait(10)
        time.sleep(0.005)
        most[0] = max(most[0], len(inside))
        barrier.wait(10)
        inside.pop()

    return meet, most


@every_way
def test_the_elements_of_a_batch_and_their_rules_overlap(way):
    meet, most = meeting(4)

    def vjp(x):
        return meet() or x**2, lambda g: (meet() or 2 * x * g,)

    f = like_first(lambda x: meet() or x**2, vjp=vjp, workers=4)
    assert_same(way(jax.vmap(f))(X), X**2)
    assert_same(way(jax.vmap(jax.grad(f)))(X), 2 * X)
    assert most == [4]


def test_independent_calls_in_one_crossing_overlap():
    meet, most = meeting(2)
    f = like_first(lambda x: meet() or x + 1, workers=2)
    g = placement.jit(lambda a, b, c, d: (f(f(a)), f(f(b)), f(c), f(d)))
    assert_same(g(*X[:4]), tuple(X[:4] + np.float32([2, 2, 1, 1])))
    assert most == [2] and g.plan(*X[:4]).crossings == 1


@every_way
def test_the_points_of_a_difference_overlap(way):
    meet, most = meeting(4)

    def body(x):
        return (None if (x == X).all() else meet()) or (x**2).sum()

    f = on_host.python(body, returns=float, jacobian="finite_difference", workers=4)
    assert_same(way(jax.grad(f))(X), 2 * X)
    assert most == [4]


def test_nested_loops_share_the_workers():
    inside, most = [], []

    def body(x):
        most.append(inside.append(None) or len(inside))
        time.sleep(0.002)
        inside.pop()
        return (x**2).sum()

    f = jax.vmap(
        jax.grad(on_host.python(body, returns=float, jacobian="finite_difference", workers=4))
    )
    x = X.reshape(2, 4)
    assert_same(placement.jit(lambda x: f(x) + f(-2 * x))(x), -2 * x)
    assert max(most) <= 4


def test_a_sum_does_not_depend_on_the_threads():
    rng, xs = np.random.default_rng(0), np.float32([1e8, 1, -1e8, 1, 3e7, 1, -3e7, 1])

    def vjp(w, x):
        return w * x, lambda g: (time.sleep(rng.random() / 200) or g * x, None)

    def total(workers):
        f = jax.vmap(like_first(np.multiply, vjp=vjp, workers=workers), (None, 0))
        return jax.grad(lambda w: f(w, xs).sum())(1.0)

    assert [total(8) for _ in range(4)] == [total(1)] * 4


@raising_ways
def test_the_first_elements_exception_wins(way):
    later = threading.Event()

    def body(x):
        if x == 3:
            later.set()
            raise KeyError(3)
        if x == 1 and later.wait(10):
            time.sleep(0.1)
            raise StopIteration(1)
        return x

    f = way(jax.vmap(like_first(body, workers=4)))
    with pytest.raises(StopIteration):
        f(X)
    assert_same(f(X + 10), X + 10)


def test_a_later_element_that_hangs_does_not_hold_up_an_exception():
    started = threading.Event()

    def body(x):
        while x == 1:
            started.set()
            time.sleep(0.01)
        raise KeyError(started.wait(10))

    with pytest.raises(KeyError, match="True"):
        placement.jit(jax.vmap(like_first(body, workers=2)))(X)


@pytest.mark.slow
def test_the_timeout_is_for_each_call():
    def body(x):
        time.sleep(60 if x == 105 else 0.8)
        return x

    f = placement.jit(jax.vmap(like_first(body, workers=2, timeout=3)))
    with pytest.raises(HostTimeout, match=r"time\.sleep"):
        f(X + 100)
    assert_same(f(X), X)


@pytest.mark.isolated(timeout=40)
@pytest.mark.parametrize("how", ["eager", "jit", "tpu", "timeout", "independent"])
def test_ctrl_c_ends_every_worker(how):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    barrier, running = threading.Barrier(2), set()

    def body(x):
        if x < 0:
            return x
        running.add(float(x))
        try:
            if not barrier.wait(10):
                os.kill(os.getpid(), signal.SIGINT)
            spin()
        finally:
            running.discard(float(x))

    one = like_first(body, workers=2, timeout=100 if how == "timeout" else None)
    f = (lambda x: jnp.stack([*map(one, x)])) if how == "independent" else jax.vmap(one)
    f = f if how == "eager" else placement.jit(f, rehearse="tpu" if how == "tpu" else None)
    with pytest.raises(KeyboardInterrupt):
        f(X)
    while running:  # The test's own timeout ends this, if a body goes on.
        time.sleep(0.01)
    assert_same(f(-1 - X), -1 - X)


@pytest.mark.isolated(cores=1)
def test_jax_in_the_bodies_is_confined_and_does_not_hang():
    a = jnp.eye(300)
    before, inner = jax.jit(lambda x: x @ x @ x), placement.jit(like_first(np.negative))

    def body(x):
        assert np.float32(1e-38) / np.float32(10) > 0
        return inner(jnp.sum(a * x)) / -300

    f = jax.jit(lambda a: jax.vmap(like_first(body, workers=4))(a[0, :6]))
    for found in [f(before(a)) for _ in range(40)]:
        assert_same(found, a[0, :6])


def test_workers_have_the_callers_numpy_error_state():
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        jax.vmap(like_first(np.log, workers=2))(jnp.zeros(4))


@every_way
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.sampled(3)
def test_the_elements_of_an_effect_overlap_and_end_before_the_next_effect(way, background):
    meet, most = meeting(4)
    seen = []

    @on_host.effect(workers=4, background=background)
    def write(x):
        meet()
        seen.append(int(x))

    def step(xs, _):
        jax.vmap(write)(xs)
        jax.vmap(lambda x: placement.when(x % 2 == 0, write)(x))(xs + 10)
        return xs + 20, None

    settled(way(lambda xs: jax.lax.scan(step, xs, length=2)), X)
    placement.wait()
    assert [x // 10 for x in seen] == [0] * 8 + [1] * 4 + [2] * 8 + [3] * 4 and most == [4]


def test_an_effect_with_workers_returns_in_order_and_is_never_cut_short():
    started, ended = threading.Event(), []

    def step(x):
        if x == -1:
            raise KeyError(started.wait(10))
        if x == -2:
            started.set()
            time.sleep(1.3)
            ended.append(True)
        return x + 1

    f = placement.jit(jax.vmap(on_host.effect(step, returns=float, workers=2)))
    assert_same(f(X), X + 1)
    with pytest.raises(KeyError):
        f(-1 - X[:2])
    assert ended
