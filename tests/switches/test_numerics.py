"""Settings that change results hold on the host, though its code compiles on another thread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support import ROUTES, assert_same
from tests.support.ways import three_ways

MARKS = {
    **{via: lambda fun, via=via: on_host(fun, via=via) for via in ROUTES},
    "python": lambda fun: on_host.python(
        fun, returns=lambda x: jax.eval_shape(lambda y: fun(y), x)
    ),
    "python with a timeout": lambda fun: on_host.python(
        fun, returns=lambda x: jax.eval_shape(lambda y: fun(y), x), timeout=60
    ),
}
each_mark = pytest.mark.parametrize("mark", MARKS.values(), ids=MARKS)


def assert_follows(setting, values, marked, fun, x):
    """One marked function equals the unmarked one as a setting changes, and changes back."""
    answers = []
    for value in (*values, values[0]):
        with setting(value):
            answers.append(fun(x))
            assert_same(marked(x), answers[-1], tolerance=0)
    assert answers[0].tolist() != answers[1].tolist()


@each_mark
@three_ways
def test_enable_x64_widens_what_a_body_computes(mark, way):
    def residue(x):
        return jnp.asarray(x, float) + jnp.asarray(2.0**-40, float)

    assert_follows(jax.enable_x64, (False, True), way(mark(residue)), residue, np.ones(2, "f"))


@each_mark
@three_ways
@pytest.mark.sampled(4)
def test_threefry_partitionable_chooses_the_random_bits(mark, way):
    def draw(key):
        return jax.random.bits(key, (4,))

    key = jax.random.key(0)
    assert_follows(jax.threefry_partitionable, (True, False), way(mark(draw)), draw, key)


@each_mark
@three_ways
@pytest.mark.cpu
def test_default_matmul_precision_chooses_the_algorithm(mark, way):
    def square(x):
        # A CPU rounds the operands for a named algorithm, but not on JAX 0.10. The second term
        # shows there too which setting the body ran under.
        return jnp.matmul(x, x) + (jax.config.jax_default_matmul_precision == "highest")

    precisions, x = ("highest", "BF16_BF16_F32"), np.eye(2, dtype="f") * (1 + 2.0**-10)
    assert_follows(jax.default_matmul_precision, precisions, way(mark(square)), square, x)


def test_a_global_enable_x64_holds_on_every_route():
    def tiny(x):
        return x + 2.0**-40

    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    try:
        for mark in MARKS.values():
            assert_same(placement.jit(mark(tiny))(np.ones(2)), tiny(np.ones(2)), tolerance=0)
    finally:
        jax.config.update("jax_enable_x64", before)


@pytest.mark.parametrize("via", ROUTES)
def test_strict_promotion_is_enforced_in_a_body_and_not_broken_by_the_route(via):
    add = placement.jit(on_host(lambda *xs: (sum(xs), xs[0] > 0), via=via))
    x, row, count = jnp.ones((2, 2)), jnp.ones(2), jnp.ones((2, 2), int)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert add(x, x + 1, x + 2)[0].tolist() == [[6, 6], [6, 6]]
        with pytest.raises(ValueError, match="rank_promotion"):
            add(x, row)
        with pytest.raises(ValueError, match="no available implicit dtype promotion"):
            add(x, count)
