"""What only a GPU's own runtime and memories show."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_device, on_host, to_device, to_host
from tests.support.processes import run_script
from tests.support.ways import both_jits, like_first

pytestmark = pytest.mark.gpu

USES_OF_A_KEY = {
    "to_device": lambda key: jax.random.bits(to_device(key)),
    "on_device": on_device(jax.random.bits),
    "compute_on": on_host(jax.random.bits),
    "callback": on_host(jax.random.bits, via="callback"),
    "python": on_host.python(jax.random.bits, returns=jnp.uint32(0)),
}


@pytest.mark.isolated
@both_jits
@pytest.mark.parametrize("use", USES_OF_A_KEY)
def test_a_key_in_host_memory_is_fetched(use, way):
    key = jax.random.key(0)
    assert way(USES_OF_A_KEY[use])(to_host(key)) == jax.random.bits(key)


@pytest.mark.isolated
def test_an_array_in_host_memory_that_was_built_from_its_shards_is_fetched():
    saved = to_host(jnp.arange(4.0))
    restored = jax.make_array_from_single_device_arrays(saved.shape, saved.sharding, [saved])
    assert placement.jit(on_device(jnp.sum))(restored) == 6


def refuse_negatives(x):
    if x[0] < 0:
        raise LookupError("negative")
    return x


@pytest.mark.isolated
@both_jits
def test_a_body_fails_only_once_the_copies_beside_it_have_ended(way):
    body, x = like_first(refuse_negatives), jnp.ones(1 << 16)
    f = way(lambda x: (to_host(2 * x), body(x)))
    # The schedule is in the order of the text, and the last callback is the one that raises.
    text = f.lower(x).compile().as_text().partition("ENTRY")[2]
    assert text.rindex(" conditional(") > text.rindex("copy-done(")
    for _ in range(5):
        with pytest.raises((LookupError, jax.errors.JaxRuntimeError, ValueError), match="negative"):
            jax.block_until_ready(f(-x))
        # JAX can crash if NumPy reads a result in host memory before it is ready.
        stored, same = jax.block_until_ready(f(x))
        assert stored.sharding.memory_kind == "pinned_host"
        assert (np.asarray(stored) == 2).all() and (same == 1).all()


def test_callbacks_make_the_compiler_print_nothing():
    script = """
        import sys, jax, jax.numpy as jnp, placement
        x = jnp.ones((8, 64)).block_until_ready()
        print("start", file=sys.stderr, flush=True)
        pair = placement.on_host.python(lambda x: (x, -x), returns=lambda x: (x, x))
        step = placement.on_host.effect(lambda x: x, returns=lambda x: x)
        placement.jit(lambda x: jax.lax.map(pair, x))(x)
        placement.jit(lambda x: jax.lax.map(lambda row: pair(step(row)), x))(x)
    """
    assert not re.sub(r"(?s)^.*?start\n", "", run_script(script).stderr)


MATRIX, VECTOR = np.arange(64, dtype=np.float32).reshape(8, 8), np.arange(8, dtype=np.float32)
SECOND_OPERANDS = {
    "by columns": (MATRIX, jax.P(None, "x")),
    "replicated": (MATRIX, jax.P()),
    "broadcast": (VECTOR, jax.P("x")),
}


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("first_in_host_memory", [False, True])
@pytest.mark.parametrize("second", SECOND_OPERANDS)
def test_operands_of_a_region_may_be_sharded_in_different_ways(second, first_in_host_memory):
    mesh, (other, spec) = jax.sharding.Mesh(jax.devices(), ("x",)), SECOND_OPERANDS[second]
    by_rows = jax.device_put(MATRIX, jax.NamedSharding(mesh, jax.P("x")))
    args = (
        to_host(by_rows) if first_in_host_memory else by_rows,
        jax.device_put(other, jax.NamedSharding(mesh, spec)),
    )
    add = placement.jit(on_host(lambda a, b: 2 * a + b, via="compute_on"))
    np.testing.assert_array_equal(add(*args), 2 * MATRIX + other)
