"""Speed and memory as ratios to a peer in one run, on the default backend.

Usage: python benchmarks/speed.py [--only PATTERN] [--json FILE]
"""

import argparse
import gc
import json
import re
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from cases import CASES, EXPANDED, MIB, numpy_body, shared_argument, traced_body

import placement
from placement import on_host


def seconds(run):
    gc.collect()
    start = time.perf_counter()
    jax.block_until_ready(run())
    jax.effects_barrier()
    return time.perf_counter() - start


def measure(case, rounds):
    """The two sides take turns, so that a change in the machine's load hits both."""
    sides = case.build()
    first = [jax.block_until_ready(run()) for run in sides if case.warms_up]
    if case.compare:
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), *first)
    del first
    gc.freeze()
    times = [[seconds(run) for run in sides] for _ in range(rounds or case.rounds)]
    peer, ours = (statistics.median(column) for column in zip(*times))
    return peer, ours, statistics.median(a / b for a, b in times)


def peak_bytes(kind, side):
    """How far one crossing raises this process's peak resident memory."""
    if kind == "shared":
        return growth(shared_argument()[side == "placement"])
    if side == "placement" and kind == "NumPy":
        f = placement.jit(on_host.python(numpy_body, returns=lambda x: x))
    elif side == "placement":
        f = placement.jit(on_host(traced_body, via="callback"))
    else:
        body = jax.jit(traced_body) if kind == "traced" else lambda x: numpy_body(np.asarray(x))
        f = jax.jit(lambda x: jax.pure_callback(body, x, x))
    f(jnp.ones(4)).block_until_ready()
    x = jnp.ones(64 * MIB).block_until_ready()
    return growth(lambda: f(x))


def growth(run):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    run().block_until_ready()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before


def in_new_process(*arguments):
    command = [sys.executable, __file__, "--child", *arguments]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, timeout=900)
    return json.loads(done.stdout.splitlines()[-1])


def rows(only):
    """Each case has a process of its own, so that none inherits another's heap."""
    for index, case in enumerate(CASES):
        if re.search(only, case.name):
            peer, ours, ratio = in_new_process(str(index))
            yield case.name, case.peer, case.goal, ratio, f"{peer * 1e3:.3f} / {ours * 1e3:.3f} ms"
    memory = [(kind, f"{kind} body, 256 MiB", "`pure_callback`") for kind in ("NumPy", "traced")]
    for kind, what, against in [*memory, ("shared", "shared 16 MiB argument", EXPANDED)]:
        name = f"peak memory, {what}"
        if re.search(only, name):
            peer, ours = (in_new_process(kind, side) for side in ("peer", "placement"))
            yield name, against, 1, round(peer / ours, 2), f"{peer:,} / {ours:,} KiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name matches this pattern")
    parser.add_argument("--json", type=Path, help="also write, or update, the results here")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--rounds", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--list-for-hardware", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.list_for_hardware:
        print(json.dumps([(i, case.name) for i, case in enumerate(CASES) if case.on_hardware]))
        return
    if child := options.child:
        print(
            json.dumps(
                peak_bytes(*child) if child[1:] else measure(CASES[int(child[0])], options.rounds)
            )
        )
        return
    print(f"JAX {jax.__version__}. Ratios are the peer's cost over placement's.")
    results = []
    for name, peer, goal, ratio, detail in rows(options.only):
        verdict = "" if ratio >= goal else "MISSED"
        print(f"{name:42} {ratio:8.2f}  goal {goal:6.2f}  {verdict:6}  {detail}", flush=True)
        results.append({"case": name, "peer": peer, "goal": goal, "ratio": round(ratio, 3)})
    if options.json and options.only and options.json.exists():
        new = {(row["case"], row["peer"]): row for row in results}
        old = json.loads(options.json.read_text())["results"]
        every = {(row["case"], row["peer"]): row for row in old} | new
        order = {(case.name, case.peer): index for index, case in enumerate(CASES)}
        results = [every[key] for key in sorted(every, key=lambda key: order.get(key, len(order)))]
    if options.json:
        report = {"jax": jax.__version__, "backend": jax.default_backend(), "results": results}
        options.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
