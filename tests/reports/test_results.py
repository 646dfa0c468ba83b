"""What a Python body may return."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import PlacementError, on_host
from tests.support import assert_same

Bounds = collections.namedtuple("Bounds", ["lo", "hi"])
INT = jax.ShapeDtypeStruct((), jnp.int32)


def returned(value, declared):
    def answer(x):
        return value

    return placement.jit(on_host.python(answer, returns=declared))(0)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (0, jnp.float32),
        (2.5, jnp.float32),
        (2.5, jnp.bfloat16),
        (2.5, jnp.complex64),
        (True, jnp.int32),
        (np.float64(0.1), jnp.float32),
        (np.int64(-128), jnp.int8),
        (2**32 - 1, jnp.uint32),
    ],
)
def test_a_number_is_cast_to_the_declared_dtype(value, dtype, x64):
    """jax#20534"""
    with jax.enable_x64(x64):
        assert_same(returned(value, jax.ShapeDtypeStruct((), dtype)), np.array(value, dtype), 0)


@pytest.mark.parametrize(
    ("matrix", "expected"), [([[2, 0], [0, 3]], [2, 3]), ([[0, -1], [1, 0]], [1j, -1j])]
)
def test_eigenvalues_are_complex_whether_or_not_numpy_returns_reals(matrix, expected):
    eigvals = on_host.python(np.linalg.eigvals, returns=jnp.zeros(2, jnp.complex64))
    result = placement.jit(eigvals)(jnp.array(matrix, jnp.float32))
    assert_same(result, jnp.array(expected, jnp.complex64))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(2**32 + 7, "int32"), (2**31, "int32"), (2**70, "int32"), (-1, "uint32"), (128, "int8")],
)
def test_an_integer_that_overflows_names_the_function_and_the_result(value, dtype):
    with pytest.raises(PlacementError, match=rf"answer.*{value}.*\['count'\].*{dtype}"):
        returned({"count": value}, {"count": jax.ShapeDtypeStruct((), dtype)})


@pytest.mark.parametrize(("value", "dtype"), [(2.5, "int32"), (1j, "float32"), (2, "bool")])
def test_a_narrower_kind_is_refused(value, dtype):
    with pytest.raises(PlacementError, match=rf"answer.*{dtype}.*would lose values"):
        returned(value, jax.ShapeDtypeStruct((), dtype))


@pytest.mark.parametrize("value", [{"lo": 1, "hi": 9}, None, [1, 9], 1], ids=repr)
def test_another_structure_is_an_error_that_shows_both(value):
    declared = Bounds(INT, INT)
    with pytest.raises(PlacementError, match="answer") as caught:
        returned(value, declared)
    for tree in (value, declared):
        assert str(jax.tree.structure(tree)) in str(caught.value)


def test_another_structure_in_one_field_is_an_error_that_names_the_field():
    with pytest.raises(PlacementError, match=r"answer.*\(\*, \*\).*result\.hi.*int32\[\]"):
        returned(Bounds(1, (9, 9)), Bounds(INT, INT))


def test_a_dict_is_matched_by_key_and_not_by_order():
    assert returned({"lo": 1, "hi": 9}, {"hi": INT, "lo": INT}) == {"lo": 1, "hi": 9}


REPEATS = {
    "vmap": jax.vmap,
    "scan": lambda fun: lambda xs: jax.lax.map(fun, xs),
    "unrolled": lambda fun: lambda xs: jnp.stack([fun(x) for x in xs]),
}


@pytest.mark.parametrize("repeat", REPEATS.values(), ids=REPEATS)
@pytest.mark.parametrize("jit", [placement.jit, lambda fun: fun], ids=["jit", "eager"])
@pytest.mark.parametrize("shape", [(), (100_000,)])
def test_a_body_may_refill_the_buffer_that_it_returns(repeat, jit, shape):
    buffer = np.zeros(shape, np.float32)

    @on_host.python(returns=jax.ShapeDtypeStruct(shape, jnp.float32))
    def refill(x):
        buffer[...] = x
        return buffer

    result = jit(repeat(refill))(jnp.array([1.0, 2.0, 3.0])).block_until_ready()
    buffer[...] = -1
    assert result.reshape(3, -1)[:, -1].tolist() == [1, 2, 3]
