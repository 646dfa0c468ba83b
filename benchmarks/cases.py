"""What is timed. Each case builds two functions that do the same work: a peer's, and ours."""

import atexit
import concurrent.futures
import functools
import hashlib
import io
import itertools
import multiprocessing
import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback

import placement
from placement import on_device, on_host

MIB = 1 << 20


@dataclass(frozen=True)
class Case:
    """`goal` is the least speed-up over the peer. Below 1, it bounds a slow-down.

    `on_hardware` is false for a case that needs more than JAX, or in which no device takes part.
    """

    name: str
    peer: str
    goal: float
    build: Callable
    rounds: int = 15
    compare: bool = True
    on_hardware: bool = True
    warms_up: bool = True


def numpy_body(x):
    return x + np.float32(1)


def traced_body(x):
    return x + 1


def in_scan(step, steps):
    """`step` between device work. `on_device` keeps the loop from moving to the host whole."""
    return lambda pin: (
        lambda x: lax.scan(lambda c, _: (pin(lambda y: y * 0.5)(step(c)), None), x, length=steps)[0]
    )


def pair(theirs, ours, steps, x):
    peer = jax.jit(in_scan(theirs, steps)(lambda f: f))
    placed = placement.jit(in_scan(ours, steps)(on_device))
    assert placed.plan(x).crossings == steps
    return lambda: peer(x), lambda: placed(x)


def numpy_crossing(size, steps):
    ours = on_host.python(numpy_body, returns=lambda x: x)
    # Like ours, the peer's body gets a NumPy array.
    body = lambda x: numpy_body(np.asarray(x))  # noqa: E731
    return lambda: pair(lambda x: jax.pure_callback(body, x, x), ours, steps, jnp.ones(size // 4))


def float64_crossing():
    def body(x):
        return x + np.ones(4)

    def theirs(x):
        return jax.pure_callback(lambda x: body(np.asarray(x)).astype(np.float32), x, x)

    return pair(theirs, on_host.python(body, returns=lambda x: x), 2000, jnp.ones(4))


def environment_step():
    """A body that returns what a gymnasium environment does."""

    def step(action):
        return action + np.ones(4), 0.5, False, False

    def casting(action):
        seen, reward, ended, cut = step(np.asarray(action))
        return seen.astype(np.float32), np.float32(reward), np.bool_(ended), np.bool_(cut)

    def used(results):
        seen, reward, ended, cut = results
        return jnp.where(ended | cut, 0, seen + reward)

    x = jnp.ones(4)
    types = x, jnp.float32(0), jnp.bool_(False), jnp.bool_(False)
    ours = on_host.python(step, returns=types)
    return pair(
        lambda x: used(jax.pure_callback(casting, types, x)), lambda x: used(ours(x)), 2000, x
    )


def traced_crossing(size, steps):
    ours, body = on_host(traced_body, via="callback"), jax.jit(traced_body)
    return lambda: pair(lambda x: jax.pure_callback(body, x, x), ours, steps, jnp.ones(size // 4))


def eight_regions():
    bodies = [lambda x, i=i: x + i for i in range(1, 9)]
    jitted = list(map(jax.jit, bodies))

    def theirs(xs):
        return jnp.stack([jax.pure_callback(f, x, x) for f, x in zip(jitted, xs)])

    def ours(xs):
        return jnp.stack([on_host(f, via="callback")(x) for f, x in zip(bodies, xs)])

    return pair(theirs, ours, 500, jnp.ones((8, 4)))


def host_loop():
    x, body = jnp.ones(4), jax.jit(traced_body)
    peer = jax.jit(in_scan(lambda x: jax.pure_callback(body, x, x), 1000)(lambda f: f))
    placed = placement.jit(in_scan(on_host(traced_body, via="callback"), 1000)(lambda f: f))
    assert placed.plan(x).crossings == 1
    return lambda: peer(x), lambda: placed(x)


def batch():
    xs = jnp.ones((1000, 4))

    def theirs(x):
        return jax.pure_callback(
            lambda x: numpy_body(np.asarray(x)), x, x, vmap_method="sequential"
        )

    peer = jax.jit(jax.vmap(theirs))
    placed = placement.jit(jax.vmap(on_host.python(numpy_body, returns=lambda x: x)))
    return lambda: peer(xs), lambda: placed(xs)


def effect():
    def ignore(x):
        pass

    def theirs(x):
        io_callback(ignore, None, x, ordered=True)
        return x

    log = on_host.effect(ignore)
    return pair(theirs, lambda x: log(x) or x, 2000, jnp.ones(4))


def progress(with_tqdm):
    steps = jnp.arange(1_000_000)

    def step(x, _):
        return jnp.sin(x) + 0.5, None

    def loop(step):
        return lambda steps: lax.scan(step, 0.0, steps)[0]

    def build():
        import jax_tqdm  # The other cases need only JAX.

        barred = jax_tqdm.scan_tqdm(len(steps), tqdm_type="std", file=io.StringIO())(step)
        peer = jax.jit(loop(barred if with_tqdm else step))
        placed = placement.jit(placement.progress(loop(step), file=io.StringIO()))
        return lambda: peer(steps), lambda: placed(steps)

    return build


def cached_call():
    x = jnp.ones(4)

    def repeated(f):
        def run():
            for _ in range(500):
                y = f(x)
            return y

        return run

    return repeated(jax.jit(traced_body)), repeated(placement.jit(on_host(traced_body)))


def eig_loop():
    a = jax.random.normal(jax.random.key(0), (500, 500), jnp.complex64)
    peer = jax.jit(jnp.linalg.eig)
    placed = placement.jit(on_host(jnp.linalg.eig), rehearse="tpu")
    return lambda: peer(a), lambda: placed(a)


def chain(equations, mark):
    """A fresh function with a region of five equations, and a matrix product, in each hundred."""

    def region(x):
        return lax.neg(lax.tanh(lax.cos(lax.abs(lax.sin(x)))))

    def f(x):
        for _ in range(equations // 100):
            x = lax.dot(mark(region)(x), x)
            for _ in range(47):
                x = lax.add(lax.sin(x), x)
        return x

    return f


def trace_and_lower():
    x = jax.ShapeDtypeStruct((4, 4), jnp.float32)

    def lower(jit, mark):
        return lambda: jit(chain(5000, mark)).trace(x).lower(lowering_platforms=("tpu",))

    return lower(jax.jit, lambda f: f), lower(placement.jit, on_host)


def planning():
    x = jax.ShapeDtypeStruct((4, 4), jnp.float32)

    def plan(equations):
        return lambda: placement.plan(chain(equations, on_host), target="tpu")(x)

    return plan(5000), plan(50_000)


def streamed_regions():
    state = placement.to_host([jax.ShapeDtypeStruct((4096, 4096), jnp.float32)] * 3)
    halve = on_device(lambda leaves: [leaf / 2 for leaf in leaves], outputs="host")

    def plan(regions):
        def f(state):
            for _ in range(regions):
                state = halve(state)
            return state

        return lambda: placement.plan(lambda state: f(state), target="tpu")(state)

    return plan(40), plan(400)


def in_parallel(body, xs, **options):
    def theirs(x):
        return jax.pure_callback(lambda x: body(np.asarray(x)), x, x, vmap_method="sequential")

    peer = jax.jit(jax.vmap(theirs))
    placed = placement.jit(jax.vmap(on_host.python(body, returns=lambda x: x, **options)))
    return lambda: peer(xs), lambda: placed(xs)


def sleeping():
    return in_parallel(lambda x: time.sleep(0.05) or x, jnp.ones((8, 4)), workers=8)


def solving():
    import scipy.linalg  # The other cases need only JAX.
    import threadpoolctl

    threadpoolctl.threadpool_limits(1)
    a = np.random.default_rng(0).normal(size=(1000, 1000)) + 100 * np.eye(1000)

    def body(b):
        return scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b).astype(np.float32)

    return in_parallel(body, jnp.ones((8, 1000)), workers=2)


def counting():
    """Pure Python, which holds the GIL for about 50 ms."""

    def count(steps):
        total = 0
        for i in range(steps):
            total += i

    steps = int(10**5 * 0.05 / min(timeit.repeat(lambda: count(10**5), number=1, repeat=9)))
    return in_parallel(lambda x: count(steps) or x, jnp.ones((16, 4)), processes=2)


def warmed(*sides):
    """Every worker has started, and the time that a call takes is known."""
    for run in sides * 3:
        jax.block_until_ready(run())
    return sides


def mapped_by(executor, body):
    """The peer: one `pure_callback` that gives a batch, and what it shares, to `executor.map`."""

    def run(xs, *shared):
        columns = [[np.asarray(each)] * len(xs) for each in shared]
        return np.stack(list(executor.map(body, np.asarray(xs), *columns)))

    return jax.jit(lambda xs, *shared: jax.pure_callback(run, xs, xs, *shared))


def empty_bodies():
    pool = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    peer, xs = mapped_by(pool, np.asarray), jnp.ones((256, 4))
    placed = placement.jit(jax.vmap(on_host.python(np.asarray, returns=xs[0], processes=2)))
    return warmed(lambda: peer(xs), lambda: placed(xs))


def loky_pool():
    import loky  # The other cases need only JAX.

    return loky.ProcessPoolExecutor(2)


def dask_cluster():
    import distributed  # The other cases need only JAX.

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    quiet = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    client = distributed.Client(n_workers=2, scheduler_kwargs=quiet, **local)
    atexit.register(client.shutdown)
    return client.get_executor(pure=False)  # Or Dask would run equal tasks only once.


def shared_on(new_executor):
    def body(x, table):
        return x + table[0]

    def build():
        executor, table = new_executor(), jnp.ones((500_000, 4))
        peer, xs = mapped_by(executor, body), jnp.arange(256.0).reshape(64, 4)
        ours = on_host.python(body, returns=xs[0], executor=executor, workers=2)
        placed = placement.jit(jax.vmap(ours, (0, None)))
        return warmed(lambda: peer(xs, table), lambda: placed(xs, table))

    return build


def sleeping_effects():
    def sleep(x):
        time.sleep(0.05)

    peer = jax.jit(lambda xs: [io_callback(sleep, None, x, ordered=True) for x in xs])
    placed, xs = placement.jit(jax.vmap(on_host.effect(sleep, workers=8))), jnp.ones((8, 4))
    return lambda: peer(xs) and None, lambda: placed(xs)


def one_in_a_hundred():
    def body(x):
        end = time.perf_counter() + 0.001
        while time.perf_counter() < end:
            pass
        return np.asarray(x)

    def theirs(x):
        return jax.pure_callback(body, x, x, vmap_method="sequential")

    ours, xs = on_host.python(body, returns=float), jnp.arange(100.0)
    peer = jax.jit(jax.vmap(lambda x: lax.cond(x == 37, theirs, jnp.zeros_like, x)))
    placed = placement.jit(jax.vmap(lambda x: placement.when(x == 37, ours)(x)))
    return lambda: peer(xs), lambda: placed(xs)


def shared_argument():
    w, xs = jnp.full((2048, 2048), 1 / 2048), jnp.ones((64, 2048))

    def body(w, xs):
        return np.asarray(xs) @ np.asarray(w)[0]

    peer = jax.jit(
        jax.vmap(
            lambda w, x: jax.pure_callback(body, x, w, x, vmap_method="expand_dims"), (None, 0)
        )
    )
    ours = on_host.python(body, returns=lambda w, x: x, vectorized="expand_dims")
    placed = placement.jit(jax.vmap(ours, (None, 0)))
    return lambda: peer(w, xs), lambda: placed(w, xs)


def differences():
    def body(x):
        return np.dot(x, x)

    @jax.custom_jvp
    def theirs(x):
        scalar = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(lambda x: body(np.asarray(x)), scalar, x, vmap_method="sequential")

    @theirs.defjvp
    def rule(primals, tangents):
        (x,), steps = primals, jnp.eye(100) / 128
        slopes = (jax.vmap(theirs)(x + steps) - jax.vmap(theirs)(x - steps)) * 64
        return theirs(x), slopes @ tangents[0]

    ours = on_host.python(body, returns=float, jacobian="finite_difference")
    peer, placed, x = jax.jit(jax.grad(theirs)), placement.jit(jax.grad(ours)), jnp.ones(100) / 8
    return lambda: [peer(x) for _ in range(10)], lambda: [placed(x) for _ in range(10)]


def repeatedly(f, x, calls=200):
    """A Python loop that waits for each call, as one that reads a loss does."""

    def run():
        for _ in range(calls):
            y = f(x).block_until_ready()
        return y

    return run


def single_effect():
    def ignore(x):
        pass

    def step(log):
        return lambda x: log(x) or x * 0.5

    peer = jax.jit(step(lambda x: io_callback(ignore, None, x, ordered=True)))
    placed = placement.jit(step(on_host.effect(ignore)))
    return repeatedly(peer, jnp.ones(4)), repeatedly(placed, jnp.ones(4))


def single_body(jitted):
    def body(x):
        return numpy_body(np.asarray(x))

    def build():
        pair = (
            lambda x: jax.pure_callback(body, x, x),
            on_host.python(numpy_body, returns=lambda x: x),
        )
        if jitted:
            jits = zip((jax.jit, placement.jit), pair)
            pair = [jit(lambda x, f=f: f(x) * 0.5) for jit, f in jits]
        return [repeatedly(f, jnp.ones(4)) for f in pair]

    return build


def first_call(count):
    """Each call is of a new function with a new constant, so that nothing is cached."""
    leaves, constants = [jnp.full(4, i, jnp.float32) for i in range(count)], itertools.count()

    def body(xs):
        return [numpy_body(np.asarray(x)) for x in xs]

    def first(jit, crossing):
        return lambda: jit(lambda xs: (crossing(xs), xs[0] + next(constants)))(leaves)[0]

    ours = on_host.python(body, returns=lambda xs: xs)
    return first(jax.jit, lambda xs: jax.pure_callback(body, xs, xs)), first(placement.jit, ours)


def device_work():
    """A step that keeps one core busy for about 10 ms, and how long it takes."""

    def timed(steps):
        def work(x):
            return lax.fori_loop(0, steps, lambda _, x: jnp.sin(x) + 0.5, x)

        jitted = jax.jit(work)
        runs = timeit.repeat(lambda: jitted(jnp.ones(4)).block_until_ready(), number=1, repeat=9)
        return work, statistics.median(runs)

    # A GPU launches a kernel for each step, so it takes far fewer than a CPU.
    return timed(int(5000 * 0.01 / timed(5000)[1]))


def busy_for(seconds):
    """Work for the host's processor that takes that long, and releases the GIL."""
    data = bytes(MIB)
    each = min(timeit.repeat(lambda: hashlib.sha256(data), number=1, repeat=9))
    data = bytes(int(MIB * seconds / each))
    return lambda: hashlib.sha256(data)


def background_effect():
    work, seconds = device_work()
    busy = busy_for(seconds)

    def write(x):
        busy()

    def loop(log):
        return lambda x: lax.scan(lambda x, _: (x := work(x), log(x)), x, length=20)[0]

    peer = jax.jit(loop(lambda x: io_callback(write, None, x, ordered=True)))
    placed, x = placement.jit(loop(on_host.effect(write, background=True))), jnp.ones(4)
    return lambda: peer(x), lambda: (placed(x), placement.wait())[0]


def background_body():
    work, seconds = device_work()
    busy = busy_for(seconds)

    def loop(background):
        body = on_host.python(lambda x: busy() and x, returns=lambda x: x, background=background)

        def step(x, _):
            # Without the option, the body gets the work's result, so the two must take turns.
            y = work(x)
            return y + 0 * body(x if background else y), None

        f = placement.jit(lambda x: lax.scan(step, x, length=20)[0])
        return lambda: f(jnp.ones(4))

    return loop(False), loop(True)


ORDERED = "ordered `io_callback`"
SEQUENTIAL, EXPANDED = "sequential `pure_callback`", '`pure_callback` with `"expand_dims"`'
JITTED = "`pure_callback` around a jitted body"
POOL = "`ProcessPoolExecutor.map` in a `pure_callback`"
ITS_MAP = "its `map` in a `pure_callback`"
BATCHED_COND = "a batched `cond` around `pure_callback`"
CASTING = "`pure_callback` with `astype`"

CASES = [
    Case("NumPy body, 16 B", "`pure_callback`", 6, numpy_crossing(16, 2000)),
    Case("NumPy body, 1 MiB", "`pure_callback`", 1.3, numpy_crossing(MIB, 100)),
    Case("NumPy body, 64 MiB", "`pure_callback`", 1.5, numpy_crossing(64 * MIB, 3)),
    Case("NumPy body that returns float64", CASTING, 8, float64_crossing),
    Case("an environment's step", CASTING, 6, environment_step),
    Case("traced body, 16 B", JITTED, 3.5, traced_crossing(16, 2000)),
    Case("traced body, 1 MiB", JITTED, 1.2, traced_crossing(MIB, 100)),
    Case("traced body, 64 MiB", JITTED, 1, traced_crossing(64 * MIB, 3)),
    Case("8 small traced regions per step", "8 `pure_callback`s", 15, eight_regions),
    Case("1,000-step loop of host work", "one `pure_callback` per step", 100, host_loop),
    Case("`vmap` over 1,000 small inputs", SEQUENTIAL, 15, batch),
    Case("8 bodies that sleep 50 ms, `workers=8`", SEQUENTIAL, 6, sleeping, 5),
    Case("8 SciPy solves, `workers=2`", SEQUENTIAL, 1.6, solving, on_hardware=False),
    Case(
        "16 Python bodies of 50 ms, `processes=2`", SEQUENTIAL, 1.7, counting, 7, on_hardware=False
    ),
    Case("256 empty bodies, `processes=2`", POOL, 1, empty_bodies, on_hardware=False),
    Case(
        "64 elements share 8 MB, on loky", ITS_MAP, 10, shared_on(loky_pool), 7, on_hardware=False
    ),
    Case(
        "64 elements share 8 MB, on Dask",
        ITS_MAP,
        10,
        shared_on(dask_cluster),
        5,
        on_hardware=False,
    ),
    Case("8 effects that sleep 50 ms, `workers=8`", f"{ORDERED}s", 6, sleeping_effects, 5),
    Case("`when`, 1 of 100 elements, body of 1 ms", BATCHED_COND, 30, one_in_a_hundred),
    Case("shared 16 MiB argument, batch of 64", EXPANDED, 1, shared_argument, 41),
    Case("finite differences, 100 inputs", "`custom_jvp` around `pure_callback`", 10, differences),
    Case("effect in a scan", ORDERED, 4, effect),
    Case("one jitted call with an effect", ORDERED, 4, single_effect, 31),
    Case("one jitted call with a NumPy body", "`pure_callback`", 4, single_body(True), 31),
    Case("one eager call of a NumPy body", "eager `pure_callback`", 2, single_body(False), 31),
    Case("background effect as long as the step", ORDERED, 1.5, background_effect, 7),
    Case("background body beside as much work", "the two in turn", 1.5, background_body, 7),
    *(
        Case(
            f"first call with {count:,} small leaves",
            "`pure_callback`",
            1 / 1.5,
            functools.partial(first_call, count),
            rounds,
            compare=count < 10_000,
            on_hardware=count < 10_000,
            warms_up=count < 10_000,
        )
        for count, rounds in ((1000, 5), (10_000, 1))
    ),
    Case("bar on 1,000,000 steps", "jax-tqdm", 5, progress(with_tqdm=True), on_hardware=False),
    Case(
        "bar on 1,000,000 steps",
        "the bare loop",
        1 / 1.15,
        progress(with_tqdm=False),
        on_hardware=False,
    ),
    Case("cached call, no callback", "`jax.jit`", 1 / 1.1, cached_call, rounds=101),
    Case("`eig` of 500x500 complex, 100 times", "`jax.jit`", 1 / 1.05, eig_loop, rounds=100),
    Case("trace and lower 5,000 equations", "unmarked", 1 / 1.3, trace_and_lower, 15, False, False),
    Case("plan 50,000 equations", "planning 5,000", 1 / 13, planning, 5, False, False),
    Case("plan 400 streamed regions", "planning 40", 1 / 13, streamed_regions, 5, False, False),
]
