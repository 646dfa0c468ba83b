"""Load and faults: no hang, no wrong value, flat memory. Exits non-zero if a check fails.

Each scenario runs in a process of its own with a timeout, on one core and on two.

Usage: python benchmarks/load.py [--short] [--only NAME]
"""

import argparse
import concurrent.futures
import ctypes
import gc
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import lax

import placement
from placement import on_device, on_host

THREADS = 8
# Allocators settle slowly, but a leak of 20 bytes in each of a million crossings exceeds this.
FLAT_MIB = 16

add_one = on_host.python(lambda x: x + 1, returns=lambda x: x, name="add_one")
double = on_host(lambda x: x * 2, via="callback", name="double")


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def flat(run, rounds):
    """Run once to warm up, then `rounds` more times without growing."""
    run()
    before = resident_mib()
    for _ in range(rounds):
        run()
    growth = resident_mib() - before
    assert growth < FLAT_MIB, f"resident memory grew by {growth:.1f} MiB"
    return f"memory {growth:+.1f} MiB"


def on_threads(work):
    start = threading.Barrier(THREADS)

    def run(thread):
        start.wait()
        return work(thread)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def crossings(scale):
    steps = int(50_000 * scale)

    def step(_, x):
        return on_device(lambda y: y // 2)(double(on_device(jnp.negative)(add_one(-x - 2))))

    f = placement.jit(lambda x: lax.fori_loop(0, steps, step, x))
    assert f.plan(0).crossings == 2 * steps

    def run():
        assert f(0) == steps

    return f"{20 * steps:,} crossings, {flat(run, 10)}"


def threads(scale):
    seen = [[] for _ in range(THREADS)]
    log = on_host.effect(lambda thread, i: seen[thread].append(int(i)))
    f = placement.jit(lambda thread, i: log(thread, i) or double(add_one(i)))
    calls = int(1000 * scale)

    def work(thread):
        seen[thread].clear()
        for i in range(calls):
            assert f(thread, i) == 2 * (i + 1)
        assert seen[thread] == list(range(calls))

    memory = flat(lambda: on_threads(work), 3)
    return f"{THREADS} threads from the first call, {3 * THREADS * calls:,} calls, {memory}"


def queued(scale):
    slow = jax.jit(lambda x: x @ x @ x @ x @ x @ x)
    x, inner, count = jnp.eye(300), jax.jit(jnp.negative), int(1000 * scale)
    body = on_host.python(lambda y: inner(y + x), returns=lambda y: y)
    f = placement.jit(lambda y, i: body(double(y))[0, 0] + i, block=False)

    def run():
        results = [f(slow(x), i) for i in range(count)]
        assert [float(result) for result in results] == [i - 3.0 for i in range(count)]

    return f"{count:,} queued calls, {flat(run, 1)}"


def nested(scale):
    f = placement.jit(double)
    for _ in range(3):
        f = placement.jit(on_host.python(lambda x, inner=f: inner(x) + 1, returns=lambda x: x))
    calls = int(250 * scale)

    def work(thread):
        for i in range(calls):
            assert f(jnp.int32(i + thread)) == 2 * (i + thread) + 3

    return f"{THREADS * calls:,} calls three deep, {flat(lambda: on_threads(work), 1)}"


class Injected(Exception):
    pass


def exceptions(scale):
    def fail_if_odd(thread, i):
        if i % 2:
            raise Injected(int(thread), int(i))
        return i

    marks = on_host.python, on_host.effect
    functions = [placement.jit(mark(fail_if_odd, returns=lambda _, i: i)) for mark in marks]

    def work(thread):
        caught = 0
        for i in range(int(250 * scale)):
            try:
                assert functions[i // 2 % 2](thread, i) == i and i % 2 == 0
            except Injected as error:
                assert error.args == (thread, i)
                caught += 1
        return caught

    return f"{sum(on_threads(work)):,} exceptions each reached its own caller"


EXIT_WITH_WORK_PENDING = """
import jax, jax.numpy as jnp, placement
slow = jax.jit(lambda x: x @ x @ x @ x @ x @ x)
sine = placement.on_host(jnp.sin, via="callback")
log = placement.on_host.effect(lambda x: print("ran", flush=True), exact={exact})
f, g = placement.jit(lambda x: log(sine(x)), block=False), jax.jit(sine)
for _ in range(5):
    f(slow(jnp.eye(600))), g(slow(jnp.eye(600)))
"""


def exits(scale):
    count = max(int(50 * scale), 2)
    for i in range(count):
        command = [sys.executable, "-c", EXIT_WITH_WORK_PENDING.format(exact=bool(i % 2))]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout) == (0, "ran\n" * 5), done.stderr
        assert "Traceback" not in done.stderr and "terminate" not in done.stderr, done.stderr
    return f"{count} clean exits with work pending"


def in_background(scale):
    steps = int(5000 * scale)
    slow = on_host.python(lambda x: x + 1, returns=lambda x: x, background=True)

    def step(_, pair):
        return slow(pair[0]), on_device(jnp.negative)(pair[1] - 1) + 2 * pair[1]

    f = placement.jit(lambda x: lax.fori_loop(0, steps, step, (x, x)))
    assert any("runs beside" in segment.reason for segment in f.plan(0).segments)

    def work(thread):
        assert f(thread) == (thread + steps,) * 2

    return f"{2 * THREADS * steps:,} overlapped calls, {flat(lambda: on_threads(work), 1)}"


def full_queue(scale):
    """Without the bound, the arguments that wait would take over 600 MiB."""
    seen, calls = [], int(4000 * scale) + 300

    @on_host.effect(background=True)
    def write(i, _):
        time.sleep(0.001)
        seen.append((int(i), threading.get_ident()))

    f = placement.jit(lambda x: lax.fori_loop(0, calls, lambda i, x: write(i, x) or x + 1, x))
    before, most = resident_mib(), 0
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        done = pool.submit(lambda: (f(jnp.zeros(2**19)), placement.wait()))
        while not concurrent.futures.wait([done], 0.1).done:
            most = max(most, resident_mib() - before)
        done.result()
    assert seen == [(i, seen[0][1]) for i in range(calls)]
    assert most < 450, f"the queue took {most:.0f} MiB"
    return f"{calls:,} calls of 2 MiB, in order and on one thread, memory at most +{most:.0f} MiB"


def failing_queue(scale):
    seen, rounds = [], int(100 * scale)

    @on_host.effect(background=True)
    def write(i, bad):
        if i == bad:
            raise Injected(int(i))
        seen.append(int(i))

    f = placement.jit(lambda bad: lax.fori_loop(0, 1000, lambda i, _: write(i, bad), None))
    for bad in np.random.default_rng(0).integers(0, 998, rounds).tolist():
        seen.clear()
        f(bad)
        try:
            placement.wait()
            raise AssertionError("the failure was lost")
        except Injected as error:
            assert error.args == (bad,) and f" {999 - bad} calls" in error.__notes__[0]
        f(-1), placement.wait()
        assert seen == [*range(bad), *range(1000)]
    return f"{rounds} failures among 1,000 calls, each raised once with its count"


EXIT_WITH_A_QUEUE = """
import time, jax, jax.numpy as jnp, placement
slow = jax.jit(lambda x: (x @ x @ x @ x)[0, 0].astype(int))
log = placement.on_host.effect(lambda i: time.sleep(0.002) or print(i), background=True)
placement.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, _: log(i), None))(50 * slow(jnp.eye(600)))
"""


def queue_at_exit(scale):
    count, expected = max(int(50 * scale), 2), "".join(f"{i}\n" for i in range(50))
    for _ in range(count):
        command = [sys.executable, "-c", EXIT_WITH_A_QUEUE]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert (done.returncode, done.stdout, done.stderr) == (0, expected, ""), done.stderr
    return f"{count} exits with a queue pending lost nothing"


def running(pids):
    """Those of these processes that are still running after ten seconds at most."""

    def is_running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        gc.collect()  # It may take several passes to free a dropped function.
        time.sleep(0.05)
    return list(filter(is_running, pids))


def faulty_workers(scale):
    def solve(i, fate):
        if fate == 1:
            os.kill(os.getpid(), signal.SIGSEGV)
        if fate == 2:
            ctypes.PyDLL(None).sleep(600)  # This keeps the GIL.
        return 3 * i, os.getpid()

    logging.getLogger("placement").setLevel(logging.ERROR)
    calls, faults = int(10_000 * scale), int(100 * scale)
    fates = np.random.default_rng(0).permutation([1, 2] * faults + [0] * (calls - 2 * faults))
    catch = placement.WorkerDied, placement.HostTimeout
    marked = on_host.python(solve, returns=(int, int), processes=2, timeout=1, catch=catch)
    f, workers, files = placement.jit(jax.vmap(marked)), set(), psutil.Process().num_fds()
    with placement.profile() as seen:
        for numbers in np.split(np.arange(calls), 10):
            (results, pids), ok = f(numbers, fates[numbers])
            assert (ok == (fates[numbers] == 0)).all() and (results == 3 * numbers * ok).all()
            workers.update(pids[ok].tolist())
    assert seen.segments[0].failures == 2 * faults
    del f, marked
    assert not running(workers)
    time.sleep(1)
    assert psutil.Process().num_fds() < files + 16, "descriptors were left open"
    return f"{calls:,} calls, of which {faults} crashed and {faults} hung, each result checked"


ENDING_WITH_WORKERS = """
import ctypes, os, signal, subprocess, sys, time, jax, numpy as np, placement
ending, record = sys.argv[1:]
signal.signal(signal.SIGINT, signal.default_int_handler)

@placement.on_host.python(returns=int, processes=2, timeout=2 if ending == "timeout" else None)
def simulate(x):
    with open(record, "a") as file:
        print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)
    return ending != "exit" and ctypes.PyDLL(None).sleep(600)

try:
    placement.jit(jax.vmap(simulate))(np.arange(2))
except (KeyboardInterrupt, placement.HostTimeout):
    print("ended", flush=True)
    sys.stdin.read()
"""


def worker_endings(scale):
    def end(ending, record):
        command = [sys.executable, "-c", ENDING_WITH_WORKERS, ending, record.name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, text=True, **pipes) as parent:
            while len(Path(record.name).read_text().split()) < 4:
                assert parent.poll() is None or ending == "exit"
                time.sleep(0.02)
            pids = list(map(int, record.read().split()))
            if ending.startswith("SIG"):
                pids += [p.pid for p in psutil.Process(parent.pid).children() if is_guard(p)]
                parent.send_signal(getattr(signal, ending))
            if ending in ("timeout", "SIGINT"):
                assert parent.stdout.readline() == "ended\n"
            else:
                parent.wait()
            assert not running(pids), f"processes were left after {ending}"

    def is_guard(process):
        return "guard.py" in " ".join(process.cmdline())

    rounds = max(int(10 * scale), 1)
    for ending in ["timeout", "SIGINT", "exit", "SIGKILL"] * rounds:
        with tempfile.NamedTemporaryFile("r") as record:
            end(ending, record)
    return f"{rounds} each of timeouts, Ctrl-C, exits and kill -9 left no process"


def dropped(scale):
    def use_once(i):
        table = np.full(64, i, np.float32)
        read = on_host.python(lambda x: x + table, returns=lambda x: x)
        traced = on_host(lambda x: x * table + float(i), via="callback")
        f = placement.jit(lambda x: traced(read(x)))
        assert f(np.zeros(64, np.float32))[0] == i * i + i
        return weakref.ref(table)

    def executables():
        # One pass frees JAX's cache entries, and the next what those held.
        gc.collect(), gc.collect()
        clients = {device.client for device in devices_in_use()}
        return sum(len(client.live_executables()) for client in clients)

    use_once(0)
    before, count = executables(), int(1000 * scale)
    tables = [use_once(i) for i in range(count)]
    for _ in range(10):
        extra, alive = executables() - before, sum(table() is not None for table in tables)
        if (extra, alive) == (0, 0):
            break
        time.sleep(1)  # The watchdog holds a crossing that it has sampled until its next sample.
    assert (extra, alive) == (0, 0), f"{extra} executables and {alive} closures are still alive"
    return f"{count:,} dropped functions left no executable and no closure"


def devices_in_use():
    """The default device, and that of the private client which holds traced segments."""
    from placement._host import clients

    return jax.devices()[0], clients.device_at(0)


SCENARIOS = {
    f.__name__: f for f in (crossings, threads, queued, nested, exceptions, exits, dropped)
}
SCENARIOS |= {f.__name__: f for f in (in_background, full_queue, failing_queue, queue_at_exit)}
SCENARIOS |= {f.__name__: f for f in (faulty_workers, worker_endings)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a twenty-fifth of the load")
    parser.add_argument("--only", choices=SCENARIOS)
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(SCENARIOS[options.only](0.04 if options.short else 1))
        return 0
    failed, allowed = False, sorted(os.sched_getaffinity(0))
    for cores in (1, 2):
        os.sched_setaffinity(0, allowed[:cores])
        for name in [options.only] if options.only else SCENARIOS:
            command = [sys.executable, __file__, "--child", "--only", name]
            start = time.perf_counter()
            try:
                done = subprocess.run(
                    command + ["--short"] * options.short,
                    capture_output=True,
                    text=True,
                    timeout=180 if options.short else 900,
                )
                passed = done.returncode == 0
                report = done.stdout.strip() if passed else f"FAILED\n{done.stderr[-3000:]}"
            except subprocess.TimeoutExpired:
                passed, report = False, "HUNG"
            failed |= not passed
            print(
                f"{cores} core(s)  {name:13} {time.perf_counter() - start:5.0f} s  {report}",
                flush=True,
            )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
