"""Python bodies under `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support import assert_same, counted
from tests.support.ways import every_way, like_first, settled, three_ways

A = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
either = pytest.mark.parametrize("vectorized", [False, True], ids=["looped", "vectorized"])
BATCHINGS = {
    "last axis": (lambda f: jax.vmap(f, -1, 1), A[0], A[1]),
    "one argument": (lambda f: jax.vmap(f, (None, 0)), A[0, 0], A[1]),
    "nested": (lambda f: jax.vmap(jax.vmap(f)), A, A + 1),
    "outer product": (lambda f: jax.vmap(jax.vmap(f, (0, None)), (None, 0)), A[0], A[1, :2]),
    "three deep": (
        lambda f: jax.vmap(jax.vmap(jax.vmap(f, (0, None)), (1, 0)), (None, 0)),
        A[..., 0],
        A[0].T,
    ),
    "one element": (jax.vmap, A[:1], A[1:]),
    "no elements": (jax.vmap, A[:0], A[:0]),
    "empty elements": (jax.vmap, A[:, :0], A[:, :0]),
    "nothing batched": (lambda f: jax.vmap(f, None, axis_size=2), A[0], A[1]),
}


def mix(x, y):
    x *= 2
    y += 1
    return {"mixed": x - y, "above": x > 5 * y}


@three_ways
@either
@pytest.mark.parametrize("case", BATCHINGS)
@pytest.mark.sampled(15)
def test_batching_agrees_with_jax(way, vectorized, case):
    batched, *args = BATCHINGS[case]
    f = on_host.python(mix, returns=lambda *xs: jax.eval_shape(mix, *xs), vectorized=vectorized)
    assert_same(way(batched(f))(*args), jax.jit(batched(mix))(*args))


@every_way
def test_the_whole_batch_crosses_once_and_the_host_loops(way):
    seen = []
    f = like_first(lambda x: seen.append(x.tolist()) or x)
    _, crossings = counted(way(jax.vmap(jax.vmap(f))), A)
    assert (crossings, seen) == (1, A.reshape(6, 4).tolist())


@every_way
def test_a_vectorized_body_gets_every_array_with_the_batch_axes_in_front(way):
    seen = []

    @on_host.python(returns=lambda x, **_: x, vectorized=True)
    def f(x, *, shift, label):
        seen.append((x.shape, shift.shape, label))
        return x + shift[..., None]

    inner = jax.vmap(lambda x, shift: f(x, shift=shift, label="a"), (1, None))
    result = settled(way(jax.vmap(inner, (None, 0))), A[0], jnp.arange(5.0))
    assert seen == [((5, 4, 3), (5, 4), "a")]
    assert_same(result, A[0].T + jnp.arange(5.0)[:, None, None])


@three_ways
@either
def test_batched_keys_arrive_as_keys(way, vectorized):
    def draw(key, shared):
        return jax.random.key_data(key) + jax.random.key_data(shared), key

    f = on_host.python(draw, returns=lambda *ks: jax.eval_shape(draw, *ks), vectorized=vectorized)
    args = jax.random.split(jax.random.key(0), 3), jax.random.key(1)
    assert_same(way(jax.vmap(f, (0, None)))(*args), jax.vmap(draw, (0, None))(*args))


@three_ways
def test_a_body_works_in_batched_branches_and_loops(way):
    def program(half, x):
        x = jax.lax.cond(x > 10, half, lambda x: x, x)
        return jax.lax.while_loop(lambda x: x > 1, half, x)

    half = like_first(lambda x: x / 2)
    expected = jax.vmap(lambda x: program(lambda x: x / 2, x))(A.ravel())
    assert_same(way(jax.vmap(lambda x: program(half, x)))(A.ravel()), expected)


def test_a_failure_in_one_element_stops_the_batch():
    seen = []

    @like_first
    def f(x):
        seen.append(int(x))
        return 1 / (int(x) - 2)

    with pytest.raises(ZeroDivisionError):
        placement.jit(jax.vmap(f))(jnp.arange(5.0))
    assert seen == [0, 1, 2]


def test_a_bodys_stop_iteration_does_not_pass_for_the_end_of_the_batch():
    items = iter([1.0])
    f = on_host.python(lambda x: np.float32(next(items)), returns=lambda x: x)
    with pytest.raises(StopIteration):
        placement.jit(jax.vmap(f))(jnp.ones(3))
