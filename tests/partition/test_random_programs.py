"""Generated programs equal the unmarked program, and run the callbacks that their plans count."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import placement
from tests.support import TARGETS, assert_same, counted, planned_callbacks
from tests.support.programs import build, matrix, programs

TRANSFORMS = {
    "plain": lambda f: f,
    "grad": lambda f: jax.grad(lambda x: jnp.sum(f(x) ** 2)),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x.T])),
    "vmap of grad": lambda f: TRANSFORMS["vmap"](TRANSFORMS["grad"](f)),
}
seeded = settings(
    max_examples=20,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.mark.parametrize("transform", TRANSFORMS)
@seeded
@given(data=st.data(), target=st.sampled_from(TARGETS))
@pytest.mark.slow
def test_values_equal_the_unmarked_programs(transform, data, target):
    loops = () if "grad" in transform else ("while",)
    program = data.draw(programs(control=("scan", "cond", "switch", *loops)))
    apply, x = TRANSFORMS[transform], matrix()
    placed = placement.jit(apply(build(program)), rehearse=target)
    result, callbacks = counted(placed, x)
    assert_same(result, jax.jit(apply(build(program, marked=False)))(x), 1e-4)
    plan = placed.plan(x)
    if plan.exact:
        assert callbacks == planned_callbacks(plan)


@pytest.mark.parametrize("transform", ["plain", "grad", "vmap"])
@seeded
@given(program=programs(control=("scan",)), target=st.sampled_from(TARGETS))
@pytest.mark.sampled(1)
def test_plans_count_the_callbacks_that_run_under_an_outer_transform(transform, program, target):
    placed = jax.jit(TRANSFORMS[transform](placement.jit(build(program), rehearse=target)))
    plan = placement.plan(placed)(matrix())
    assert plan.exact
    assert counted(placed, matrix())[1] == planned_callbacks(plan)


@seeded
@given(program=programs(vias=("auto", "compute_on", "callback")))
def test_marks_work_without_placement_jit(program):
    expected = jax.jit(build(program, marked=False))(matrix())
    assert_same(jax.jit(build(program))(matrix()), expected, 1e-4)
    assert_same(build(program)(matrix()), expected, 1e-4)
