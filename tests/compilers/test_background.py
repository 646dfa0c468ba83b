"""In the compiled schedule, independent work lies between a background segment's start and wait."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import _calls, on_host, to_host
from tests.compilers.compiling import compile_as_planned, each_count, found_in, on_target, only_cuda
from tests.support.background import BACKGROUND_MARKS, training_step

pytestmark = pytest.mark.compiler

A = np.ones((512, 512), np.float32)
_STEPS = {
    "host": r"-(start|done)\(|python_gpu_callback|_xla_host_transfer_rendezvous",
    "work": r" (fusion|custom-call|while)\(.*op_name=\"[^\"]*independent",
}


def schedules(text):
    """For each computation of the device, its steps that reach the host or are the other work."""
    for computation in text.split("\n\n"):
        lines = computation.splitlines()
        yield [kind for line in lines for kind, it in _STEPS.items() if re.search(it, line)]


@pytest.mark.parametrize("route", ["compute_on", "callback", "python"])
@pytest.mark.parametrize("how", ["placement.jit", "jax.jit", "in a scan"])
def test_independent_work_lies_between_the_start_and_the_wait(route, how, machine):
    def step(x, y):
        with jax.named_scope("independent"):
            y = jnp.cumsum(jnp.tanh(y).T * y, 0).sum(0) * y
        return BACKGROUND_MARKS[route](jnp.sin)(2 * x) + 1, y

    def loop(x, y):
        return lax.scan(lambda pair, _: (step(*pair), None), (x, y), length=4)[0]

    jitted = jax.jit(step) if how == "jax.jit" else placement.jit(loop if "scan" in how else step)
    text = jitted.lower(*on_target((A, A), machine)).compile().as_text()
    (steps,) = (steps for steps in schedules(text) if set(steps) == set(_STEPS))
    assert steps[0] == steps[-1] == "host" and steps.count("host") >= 2


@each_count
@pytest.mark.parametrize("route", BACKGROUND_MARKS)
def test_a_training_step_compiles_as_planned(route, count, machine):
    log = on_host.effect(print, background=True)
    step, args = training_step(BACKGROUND_MARKS[route], lambda x, w: jnp.cumsum(x, 1) * w[0])

    def logged(*args):
        weights, loss = step(*args)
        return log(loss) or weights

    plan = compile_as_planned(logged, args, machine, count, by_name=True)
    assert any("runs beside" in segment.reason for segment in plan.segments)


@each_count
def test_an_offloaded_update_runs_beside_the_next_batch(count, machine):
    update = on_host(lambda m, g: 0.9 * m + g, outputs="host", background=True, name="update")
    args = to_host(jnp.asarray(A)), A, A
    compile_as_planned(
        lambda m, g, x: (update(m, g), jnp.cumsum(x, 1)), args, machine, count, by_name=True
    )


@only_cuda
@each_count
def test_the_form_that_a_blocking_call_runs_has_the_same_crossings(count, machine):
    log, update = on_host.effect(print), on_host(jnp.add, outputs="host")

    @placement.jit(donate_argnums=0)
    def step(state, x):
        x = lax.scan(lambda x, _: (log(x[0]) or jnp.sin(x), None), x, length=3)[0]
        jax.debug.print("{}", x[0, 0], ordered=count == 1)
        return update(state, x)

    args = on_target((to_host(jnp.asarray(A)), A), machine, count)
    plain, sealed = (
        f.lower(*args)
        for f in (step, step._calls.forms.with_last_result(_calls.with_hidden_effects))
    )
    assert found_in(sealed.compile().as_text()) == found_in(plain.compile().as_text())
    for pattern in ("aliasing_output|buffer_donor", 'memory_kind = "pinned_host"'):
        found = [re.findall(pattern, lowered.as_text()) for lowered in (plain, sealed)]
        assert found[0] and found[0] == found[1]
