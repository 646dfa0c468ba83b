"""An exception in a Python body reaches the caller as itself, and harms no later call."""

import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support.processes import run_script


class Negative(Exception):
    def __init__(self, *, lowest):
        self.lowest = lowest


def checked(x):
    if x.min() < 0:
        raise Negative(lowest=x.min())
    return x


python = on_host.python(checked, returns=lambda x: x)
effect = on_host.effect(checked, returns=lambda x: x)
PROGRAMS = {
    "python": python,
    "effect": effect,
    "in scan": lambda x: jax.lax.map(python, x),
    "in cond": lambda x: jax.lax.cond(x[0] > 0, effect, jnp.negative, x),
    "under vmap": jax.vmap(python),
    "between collectives": lambda x: python(x + 0 * x.sum()) + 0 * x.max(),
}


def alternate(program, put):
    """A cold failure, a good call, and then both again."""
    jitted = placement.jit(PROGRAMS[program])
    for lowest in (-1, -2):
        with pytest.raises(Negative) as caught:
            jitted(put(np.float32([1, lowest])))
        assert caught.value.lowest == lowest
        assert "checked" in [entry.name for entry in caught.traceback]
        assert jitted(put(np.float32([1, 2]))).tolist() == [1, 2]


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_bodys_own_exception_is_raised_on_a_cold_and_on_a_warm_call(program):
    """jax#26102, equinox#1156"""
    alternate(program, jnp.asarray)


@pytest.mark.isolated(devices=2, timeout=60)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.sampled(2)
def test_an_exception_in_a_sharded_program_neither_hangs_nor_aborts(program):
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))
    alternate(program, lambda x: jax.device_put(x, sharding))


def test_an_effect_that_fails_on_one_shard_fails_one_call_and_leaves_a_silent_exit():
    """jax#37587"""
    script = """
        import sys
        import jax, jax.numpy as jnp, placement

        @placement.on_host.effect
        def check(x):
            if x < 0:
                raise LookupError(x.item())

        mesh = jax.sharding.Mesh(jax.devices(), ("i",))

        @placement.jit
        @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P())
        def total(x):
            check(x[0])
            return jax.lax.psum(x[0], "i")

        for values in ([1, -2], [1, 2], [-3, 4], [3, 4], [5, -6]):
            try:
                print(total(jnp.array(values)))
            except LookupError as error:
                print(repr(error))
        print("leaving", file=sys.stderr)
    """
    done = run_script(script, devices=2)
    assert done.stdout.split() == [
        "LookupError(-2)",
        "3",
        "LookupError(-3)",
        "7",
        "LookupError(-6)",
    ]
    assert done.stderr.endswith("leaving\n")


def spin(released):
    while not released.is_set():
        pass


WAITS = {"spinning": spin, "sleeping": lambda _: time.sleep(600)}


@pytest.mark.isolated(timeout=60)
@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("input_is_ready", [True, False])
def test_the_first_ctrl_c_raises_keyboard_interrupt(wait, input_is_ready):
    # A process that was started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    released = threading.Event()

    @on_host.python(returns=lambda x: x)
    def stuck(x):
        if not released.is_set():
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            WAITS[wait](released)
        return x

    jitted, x = placement.jit(stuck), jnp.eye(500).block_until_ready()
    released.set()
    jitted(x)
    released.clear()
    with pytest.raises(KeyboardInterrupt):
        jitted(x if input_is_ready else jnp.linalg.matrix_power(x, 31))
    released.set()
    np.testing.assert_array_equal(jitted(x), x)
