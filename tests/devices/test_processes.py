"""Two `jax.distributed` processes on loopback: which runs which body, and how both fail."""

import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import placement
from placement import on_host
from tests.support import counted
from tests.support.processes import run_script

pytestmark = pytest.mark.cpu  # The processes talk through CPU collectives.

DATA = np.arange(8, dtype=np.float32)
WORKER = """
import json, sys
from tests.devices.test_processes import observe
print("\\nobserved", json.dumps(observe(int(sys.argv[1]), sys.argv[2])))
"""


def observe(process, address):
    """What one of two processes, with two devices each, sees of each program."""
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, process, **options)
    forward, backward = (jax.sharding.Mesh(jax.devices()[::step], ("i",)) for step in (1, -1))
    seen, bar = [], io.StringIO()

    def cumsum(x):
        seen.append(x.tolist())
        if (x < 0).any():
            raise LookupError("negative input")
        return np.cumsum(x)

    def call(fun, data=DATA, mesh=forward, jit=placement.jit):
        x = jax.make_array_from_callback((8,), jax.NamedSharding(mesh, P("i")), data.__getitem__)
        seen.clear()
        try:
            result, callbacks = counted(jit(fun, out_shardings=jax.NamedSharding(mesh, P())), x)
        except Exception as error:
            return {"error": type(error).__name__, "text": str(error)}
        return {"result": result.tolist(), "seen": sorted(seen), "callbacks": callbacks}

    def each(fun):
        return jax.shard_map(fun, mesh=forward, in_specs=P("i"), out_specs=P("i"))

    bodies = {
        "traced": on_host(jnp.cumsum, via="callback"),
        "python": on_host.python(cumsum, returns=lambda x: x),
        "effect": on_host.effect(cumsum, returns=lambda x: x),
    }
    found = {"reversed mesh": call(bodies["python"], mesh=backward)}
    for name, body in bodies.items():
        found[f"{name} whole"], found[f"{name} per shard"] = call(body), call(each(body))
    found["compute_on"] = call(each(on_host(jnp.cumsum, via="compute_on")))
    call(placement.progress(lambda x: lax.fori_loop(0, 7, lambda _, x: x + 1, x), file=bar))
    found["bar"] = bar.getvalue()

    bad = np.where(DATA == 7, -1, DATA)
    for name in ("python", "effect"):
        summed = each(lambda x, name=name: x + lax.psum(bodies[name](x), "i"))
        found[f"{name} fails whole"] = call(bodies[name], bad)
        found[f"{name} fails per shard"] = call(summed, bad)
        found[f"{name} afterwards"] = call(each(bodies[name]))
    found["plain jit fails"] = call(each(bodies["python"]), bad, jit=jax.jit)
    jax.distributed.shutdown()
    return found


@pytest.fixture(scope="module")
def observed():
    """For each program, what process 0 and process 1 saw."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ThreadPoolExecutor(2) as pool:
        done = list(
            pool.map(lambda i: run_script(WORKER, i, address, devices=2, timeout=240), range(2))
        )
    first, second = (json.loads(d.stdout.split("\nobserved")[1].splitlines()[0]) for d in done)
    return {name: (first[name], second[name]) for name in first}


def both(pair, field):
    return [process.get(field, process) for process in pair]


PER_SHARD = DATA.reshape(4, 2).cumsum(1).ravel().tolist()


@pytest.mark.parametrize("body", ["traced", "python", "effect"])
@pytest.mark.sampled(1)
def test_outside_shard_map_the_first_process_runs_the_body_for_both(observed, body):
    pair = observed[f"{body} whole"]
    assert both(pair, "callbacks") == [1, 0]
    assert both(pair, "result") == [DATA.cumsum().tolist()] * 2
    assert both(pair, "seen") == [[] if body == "traced" else [DATA.tolist()], []]


def test_the_first_process_is_the_one_with_the_meshs_first_device(observed):
    assert both(observed["reversed mesh"], "seen") == [[], [DATA.tolist()]]


@pytest.mark.parametrize("body", ["traced", "python", "effect"])
def test_inside_shard_map_each_process_runs_its_own_shards(observed, body):
    pair = observed[f"{body} per shard"]
    assert both(pair, "callbacks") == [2, 2]
    assert both(pair, "result") == [PER_SHARD] * 2
    assert both(pair, "seen") == ([[], []] if body == "traced" else DATA.reshape(2, 2, 2).tolist())


def test_compute_on_needs_no_callback_in_either_process(observed):
    assert observed["compute_on"] == ({"result": PER_SHARD, "seen": [], "callbacks": 0},) * 2


def test_only_the_first_process_draws_a_progress_bar(observed):
    first, second = observed["bar"]
    assert "7/7" in first
    assert not second


@pytest.mark.parametrize("body", ["python", "effect"])
@pytest.mark.parametrize(("where", "culprit"), [("whole", 0), ("per shard", 1)])
def test_a_failure_in_one_process_reaches_both(observed, body, where, culprit):
    pair = observed[f"{body} fails {where}"]
    assert pair[culprit] == {"error": "LookupError", "text": "negative input"}
    assert "A host segment failed, on another device or in another" in pair[1 - culprit]["text"]
    assert both(observed[f"{body} afterwards"], "result") == [PER_SHARD] * 2


def test_a_failure_under_plain_jit_reaches_both(observed):
    other, culprit = both(observed["plain jit fails"], "text")
    assert "LookupError: negative input" in culprit
    assert "A host segment failed" in other
