"""The persistent compilation cache never runs the body of another process."""

import json

from tests.support.processes import run_script

SCRIPT = """
    import json, sys
    import jax, jax.numpy as jnp, numpy as np
    import placement
    from placement import on_host

    scale, hits = float(sys.argv[1]), []
    jax.monitoring.register_event_listener(
        lambda event, **_: hits.append(event) if event.endswith("/cache_hits") else None
    )
    table = np.full(2, scale, np.float32)
    x = jax.device_put(np.ones(2, np.float32))
    results = {}
    for name, mark in {
        "compute_on": on_host(via="compute_on"),
        "callback": on_host(via="callback"),
        "python": on_host.python(returns=x),
        "effect": on_host.effect(returns=x),
    }.items():
        literal, constant = mark(lambda x: x * scale), mark(lambda x: x + table)
        # With two callbacks of one type, a cached program could also call them in the wrong order.
        first, second = (literal, constant) if scale < 4 else (constant, literal)
        program = placement.jit(lambda x: second(placement.on_device(jnp.negative)(first(x))))
        hits.clear()
        values = [np.asarray(fun(x))[0].item() for fun in (program, literal, constant)]
        results[name] = {"values": values, "hit": bool(hits)}
    print(json.dumps(results))
"""


def test_a_changed_body_is_run_by_a_process_that_shares_the_cache(tmp_path):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
    }
    for scale, expected in [(2, [0, 2, 3]), (5, [-30, 5, 6]), (2, [0, 2, 3])]:
        results = json.loads(run_script(SCRIPT, scale, env=cache).stdout)
        assert [result["values"] for result in results.values()] == [expected] * 4
    # The last process repeats the first, which shows that the cache was in use.
    assert results["compute_on"]["hit"]
    assert results["callback"]["hit"]
