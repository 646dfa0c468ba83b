"""Repeated calls of a mark compile nothing more, keep nothing more, and are never stale."""

import gc

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import on_device, on_host
from tests.support.stored import compilations

MARKS = {
    "compute_on": on_host(via="compute_on"),
    "callback": on_host(via="callback"),
    "on_device": on_device,
    "python": on_host.python(returns=lambda *args: args[-1]),
    "effect": on_host.effect(returns=lambda *args: args[-1]),
}
each_mark = pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)


def live_objects():
    gc.collect()
    return len(gc.get_objects())


def test_a_compilation_is_seen_by_these_tests():
    with compilations() as events:
        jax.jit(lambda x: x + 1)(1.0)
    assert len(events) == 1


@each_mark
@pytest.mark.parametrize("marked_anew", [False, True])
@pytest.mark.sampled(1)
def test_100_eager_calls_compile_once_and_leave_nothing_behind(mark, marked_anew):
    """jax#31319"""

    def make():
        return mark(lambda x: x * 3 + 1)

    x, marked = jnp.ones(3), make()

    def call_100_times():
        for _ in range(100):
            fun = make() if marked_anew else marked
            assert fun(x).tolist() == [4, 4, 4]

    marked(x)
    with compilations() as events:
        call_100_times()
        before = live_objects()
        call_100_times()
    assert events == []
    assert live_objects() - before < 100


@each_mark
@pytest.mark.parametrize("kind", [float, jnp.float32, lambda x: jnp.full(2, x)])
def test_a_marked_method_sees_an_attribute_change(mark, kind):
    class Model:
        @mark
        def apply(self, x):
            return self.scale * x

    model, x = Model(), jnp.ones(2)
    for scale in (1, 5):
        model.scale = kind(scale)
        assert model.apply(x).tolist() == [scale, scale]
        for jit in (jax.jit, placement.jit):
            assert jit(lambda x: model.apply(x))(x).tolist() == [scale, scale]


@each_mark
def test_a_marked_function_sees_a_change_of_the_function_that_it_calls(mark):
    settings = {}
    marked = mark(lambda x: settings["operation"](x, 2))
    for operation, expected in [(jnp.add, 5), (jnp.subtract, 1), (jnp.power, 9)]:
        settings["operation"] = operation
        assert marked(jnp.float32(3)) == expected
