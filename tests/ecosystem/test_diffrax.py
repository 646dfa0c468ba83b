"""An adaptive ODE solve and its adjoints, with the vector field or the whole solve on the host."""

import jax
import jax.numpy as jnp
import pytest

import placement
from tests.ecosystem.comparison import assert_mark_changes_nothing, at_least
from tests.support import library

diffrax = library("diffrax")


def pendulum(t, y, damping):
    return jnp.stack([y[1], -jnp.sin(y[0]) - damping * y[1]])


def solve(field, damping, adjoint="RecursiveCheckpointAdjoint"):
    """The final angle, and how many steps the solver chose."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Heun(),
        t0=0.0,
        t1=2.0,
        dt0=0.1,
        y0=jnp.array([1.0, 0.0]),
        args=damping,
        stepsize_controller=diffrax.PIDController(rtol=1e-3, atol=1e-3),
        adjoint=getattr(diffrax, adjoint)(),
        max_steps=128,
    )
    return solution.ys[-1, 0], solution.stats["num_steps"]


@pytest.mark.parametrize("adjoint", ["RecursiveCheckpointAdjoint", "BacksolveAdjoint"])
@pytest.mark.slow
def test_a_marked_vector_field_gives_the_same_steps_solution_and_gradient(adjoint):
    def run(mark):
        gradient = jax.value_and_grad(lambda c: solve(mark(pendulum), c, adjoint), has_aux=True)
        (angle, steps), slope = jax.jit(gradient)(0.3)
        assert steps >= 10
        return angle, steps, slope

    # Each of the steps evaluates the field twice, forwards and again backwards.
    assert_mark_changes_nothing(run, at_least(40), tolerance=1e-4)


@pytest.mark.insists
def test_a_whole_solve_keeps_its_loop_on_the_host():
    # diffrax's final error check is a callback, which stays on the device and may cut the region.
    assert_mark_changes_nothing(
        lambda mark: placement.jit(mark(lambda c: solve(pendulum, c)))(0.3), [1, 2], tolerance=1e-4
    )


@pytest.mark.slow
@pytest.mark.insists
def test_the_adjoint_of_a_whole_solve_runs_on_the_host_too():
    def run(mark):
        return placement.jit(jax.grad(mark(lambda c: solve(pendulum, c)[0])))(0.3)

    assert_mark_changes_nothing(run, [1, 2], tolerance=1e-4)


@pytest.mark.slow
def test_a_solve_inside_when_calls_its_field_only_for_the_chosen_elements():
    def decay(rate):
        assert rate > 0
        return rate

    def end(rate_of, rate):
        term = diffrax.ODETerm(lambda t, y, rate: -rate_of(rate) * y)
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.25, 1.0, rate).ys[0]

    body = placement.on_host.python(decay, returns=float, jacobian=lambda _: 1.0)
    chosen = jax.grad(lambda rate: placement.when(rate > 0, end)(body, rate))
    found = placement.jit(jax.vmap(chosen))(jnp.array([2.0, -1.0]))
    assert found.tolist() == pytest.approx([-0.125, 0])
