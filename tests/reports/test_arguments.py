"""What a Python body is given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support import assert_same
from tests.support.ways import three_ways

SCALAR = jax.ShapeDtypeStruct((), jnp.float32)


@three_ways
def test_numpy_code_that_tests_for_ndarray_takes_its_array_path(way):
    """jax#21331"""
    total = on_host.python(
        lambda x: np.polynomial.polynomial.polyval(x, np.eye(2)).sum(), returns=SCALAR
    )
    assert way(total)(jnp.array([5.0, 7.0])) == 14.0


@three_ways
def test_every_array_in_a_pytree_arrives_as_a_writable_ndarray(way):
    tree = {
        "scalar": jnp.float32(1),
        "empty": jnp.zeros((0, 2)),
        "parts": [jnp.ones(2, jnp.bfloat16), jnp.ones(2, bool), *jnp.eye(3)],
    }
    seen = []
    way(on_host.effect(lambda tree: seen.extend(jax.tree.leaves(tree))))(tree)
    jax.effects_barrier()
    assert [(type(x), x.flags.writeable, x.shape, x.dtype) for x in seen] == [
        (np.ndarray, True, x.shape, x.dtype) for x in jax.tree.leaves(tree)
    ]


def zero_first(x):
    x[0] = 0
    return x


@three_ways
@pytest.mark.parametrize("make", [jnp.arange, np.arange])
@pytest.mark.parametrize("size", [3, 300_000])
def test_writing_to_an_argument_leaves_the_callers_array_alone(way, make, size):
    """jax#20701"""
    x = make(1, size + 1, dtype=np.int32)
    result = way(on_host.python(zero_first, returns=lambda x: x))(x)
    assert result[:3].tolist() == [0, 2, 3]
    assert x[:3].tolist() == [1, 2, 3]


@three_ways
def test_a_write_is_not_seen_by_another_reader_of_the_same_value(way):
    write = on_host.python(zero_first, returns=lambda x: x)
    read = on_host.python(np.cumsum, returns=lambda x: x)
    results = way(lambda x: (write(x), read(x), x + 1))(jnp.array([1, 2, 3]))
    assert [x.tolist() for x in results] == [[0, 2, 3], [1, 3, 6], [2, 3, 4]]


@three_ways
def test_an_array_passed_twice_arrives_as_two_arrays(way):
    add = on_host.python(lambda a, b: zero_first(a) + b, returns=lambda a, b: a)
    assert way(lambda x: add(x, x))(jnp.array([1, 2, 3])).tolist() == [1, 4, 6]


@three_ways
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
@pytest.mark.parametrize("batched", [False, True])
def test_typed_keys_cross_both_ways(way, impl, batched):
    """jax#28095"""

    def advance(key):
        assert jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        return jax.random.fold_in(key, 1)

    marked = on_host.python(advance, returns=lambda key: key)
    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    result = way(jax.vmap(marked))(keys) if batched else way(marked)(keys[0])
    expected = jnp.stack([advance(key) for key in keys])
    assert_same(result, expected if batched else expected[0])


@pytest.mark.parametrize("name", ["target", "fun", "self", "name", "rehearse", "returns"])
@pytest.mark.cpu
def test_a_keyword_named_like_an_option_reaches_the_function(name):
    def double(**kwargs):
        return 2 * kwargs[name]

    marked, kwargs = on_host.python(double, returns=lambda **kw: kw[name]), {name: jnp.ones(3)}
    jitted = placement.jit(marked)
    assert jitted(**kwargs).tolist() == on_host(double)(**kwargs).tolist() == [2, 2, 2]
    for plan, target in [(jitted.plan, "cpu"), (placement.plan(marked, target="tpu"), "tpu")]:
        assert (plan(**kwargs).target, plan(**kwargs).bytes_to_host) == (target, 12)
