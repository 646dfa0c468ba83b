"""What `import placement` gives, and what it leaves alone."""

import inspect

import pytest

import placement
from tests.support.processes import run_script

PUBLIC = {
    *("on_host", "on_device", "jit", "plan", "to_host", "to_device", "progress", "profile"),
    *("wait", "Plan", "Segment", "PlacementError", "HostTimeout"),
    *("WorkerDied", "finite_difference", "when"),
}


def public_names(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


def test_the_public_names_are_exactly_the_documented_ones():
    assert sorted(placement.__all__) == sorted(PUBLIC)
    assert public_names(placement) == PUBLIC
    assert public_names(placement.on_host) == {"python", "effect"}


def test_each_public_name_has_a_docstring():
    assert [name for name in PUBLIC if not inspect.getdoc(getattr(placement, name))] == []


@pytest.mark.cpu
def test_importing_and_marking_start_no_backend_and_no_thread():
    script = """
        import os, sys, threading
        import jax, jax.numpy as jnp

        def threads():
            # Linux also lists the threads of XLA, of which any client starts some.
            tasks = "/proc/self/task"
            return set(os.listdir(tasks) if os.path.isdir(tasks) else threading.enumerate())

        before = threads()
        import placement
        placement.jit(placement.on_host(jnp.sin))
        placement.on_host.effect(print, timeout=1)
        assert threads() <= before
        assert not {"tqdm", "torch", "matplotlib"} & set(sys.modules)

        # JAX refuses this setting once a backend has started.
        jax.config.update("jax_num_cpu_devices", 3)
        print(jax.device_count())
    """
    done = run_script(script)
    assert (done.stdout, done.stderr) == ("3\n", "")
