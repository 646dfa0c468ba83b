"""A body may change and keep its arguments, and reuse what it returns."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support import assert_same, counted
from tests.support.ways import every_way, like_first, settled

# Small operands share a buffer, and XLA can adopt a large one without a copy.
sizes = pytest.mark.parametrize("size", [3, 70_000])


@like_first
def doubled_in_place(x):
    x *= 2
    return x


def reusing(size):
    buffer = np.empty(size, np.float32)
    return like_first(lambda x: np.add(x, 1, out=buffer))


@every_way
@sizes
def test_writing_to_an_argument_changes_nothing_else(way, size):
    def f(x):
        y = x + 1
        return doubled_in_place(x), doubled_in_place(y), doubled_in_place(y) + y, x, y

    for x in (np.ones(size, np.float32), jnp.ones(size)):
        assert_same(way(f)(x), tuple(np.full(size, v, np.float32) for v in (2, 4, 6, 1, 2)))
        assert (x == 1).all()


@every_way
@sizes
def test_one_array_passed_twice_arrives_as_two(way, size):
    @like_first
    def difference(a, b):
        a += 1
        return a - b

    assert_same(way(lambda x: difference(x, x))(jnp.zeros(size)), jnp.ones(size))


@every_way
def test_writing_to_a_constant_does_not_reach_the_next_call(way):
    constant = np.ones(3, np.float32)
    f = way(lambda: (doubled_in_place(constant), doubled_in_place(jnp.float32(1))))
    assert_same([f(), f()], [(np.full(3, 2, np.float32), np.float32(2))] * 2)


@every_way
@sizes
def test_a_reused_result_buffer_does_not_change_earlier_results(way, size):
    increment = reusing(size)
    f = way(lambda x: (a := increment(x), increment(a), increment(10 * a)))
    results = [f(jnp.full(size, v, jnp.float32)) for v in (0, 1)]
    expected = [tuple(np.full(size, v, np.float32) for v in vs) for vs in ((1, 2, 11), (2, 3, 21))]
    assert_same(results, expected)


@every_way
def test_a_reused_result_buffer_is_safe_under_vmap_and_scan(way):
    increment = reusing(3)
    xs = jnp.arange(12.0).reshape(4, 3)
    results = way(lambda xs: (jax.vmap(increment)(xs), jax.lax.map(increment, xs)))(xs)
    assert_same(results, (xs + 1, xs + 1))


@sizes
def test_fused_bodies_and_traced_code_do_not_see_each_others_writes(size):
    increment, triple = reusing(size), on_host(lambda x: 3 * x, via="callback")
    view = like_first(lambda x: x[::-1])

    @placement.jit
    def f(x):
        a = increment(x)
        b = triple(a)
        c = view(b)
        return a, b, c, doubled_in_place(a), doubled_in_place(c), increment(b), triple(x)

    x = np.arange(size, dtype=np.float32)
    a, b = x + 1, 3 * x + 3
    results, crossings = counted(f, x)
    assert_same(results, (a, b, b[::-1], 2 * a, 2 * b[::-1], b + 1, 3 * x))
    assert crossings == 1


@every_way
@sizes
def test_kept_arguments_hold_their_values(way, size):
    kept = []
    keep = on_host.effect(lambda *xs: kept.append(xs))

    def step(x, _):
        keep(x, x + 1, x + 2)
        return doubled_in_place(x), None

    settled(way(lambda x: jax.lax.scan(step, x, length=5)[0]), jnp.ones(size))
    assert_same(
        kept, [tuple(np.full(size, 2**i + j, np.float32) for j in range(3)) for i in range(5)]
    )


@every_way
def test_a_kept_argument_that_was_also_returned_is_not_changed_by_the_next_body(way):
    kept = []
    keep = on_host.effect(lambda x: kept.append(x) or x, returns=lambda x: x)
    result = settled(way(lambda x: doubled_in_place(keep(x))), jnp.ones(3))
    assert_same([result, *kept], [2 * jnp.ones(3), jnp.ones(3)])


@every_way
@pytest.mark.parametrize("count", [1, 5], ids=["alone", "packed"])
@pytest.mark.sampled(4)
def test_results_may_have_any_layout(way, count):
    def views(x):
        unaligned = np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
        swapped = x.astype(x.dtype.newbyteorder())
        strided = np.repeat(x, 2, axis=1)[:, ::2]
        layouts = x[::-1, ::-1], x.T, np.broadcast_to(x[0], x.shape), strided, unaligned, swapped
        return [view for view in layouts for _ in range(count)]

    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    expected = [np.array(view, np.float32) for view in views(x)]
    for view, want in zip(range(0, 6 * count, count), expected[::count]):
        part = on_host.python(lambda x, i: views(x)[i : i + count], returns=[x] * count)
        assert_same(way(lambda x, f=part, i=view: f(x, i))(x), [want] * count)


def test_a_donated_argument_can_be_returned_and_kept():
    kept = []
    keep = like_first(lambda x: kept.append(x) or x)
    f = placement.jit(lambda x: keep(x) + 1, donate_argnums=0)
    assert_same(f(f(jnp.zeros(70_000))), 2 * jnp.ones(70_000))
    assert_same(kept, [jnp.zeros(70_000), jnp.ones(70_000)])
