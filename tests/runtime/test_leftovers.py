"""What one call leaves behind does not trouble the next, or hold its memory."""

import dataclasses
import gc
import io
import multiprocessing
import os
import warnings
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support import program_fails
from tests.support.processes import DOUBLE, run_script
from tests.support.ways import like_first, settled

needs_cpu_backend = pytest.mark.skipif(bool(DOUBLE), reason="needs JAX's own CPU backend")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@dataclasses.dataclass(eq=False)
class NoNotes(Exception):
    def add_note(self, note):
        raise AttributeError


AWKWARD = {
    "surrogate": lambda: ValueError(os.fsdecode(b"caf\xe9.npy")),
    "nul": lambda: ValueError("a\0b"),
    "unprintable": Unprintable,
    "takes no note": NoNotes,
}


@pytest.mark.isolated
@pytest.mark.parametrize("name", AWKWARD)
def test_an_exception_of_any_class_with_any_text_reaches_the_caller(name):
    error = AWKWARD[name]()

    def body(x):
        raise error

    with pytest.raises(type(error)) as caught:
        placement.jit(on_host.effect(body))(1.0)
    assert caught.value is error


def test_failures_that_nobody_can_claim_keep_no_operands():
    operands = []
    f = jax.jit(like_first(lambda x: operands.append(weakref.ref(x)) or 1 // 0))
    for _ in range(5):
        with program_fails("ZeroDivisionError"):
            settled(f, jnp.ones(1 << 12))
    gc.collect()
    assert sum(ref() is not None for ref in operands) <= 1


def test_clearing_jaxs_caches_frees_the_constants_of_eager_calls():
    constant = jnp.ones(1000)
    gone = weakref.ref(constant)
    on_host(jax.jit(lambda x, c=constant: (c * x).sum()))(jnp.float32(2)).block_until_ready()
    del constant
    jax.clear_caches()
    gc.collect()
    assert gone() is None


@needs_cpu_backend
def test_the_failure_of_another_callback_is_not_raised_by_our_call():
    script = """
        import contextlib, os, time, jax, jax.numpy as jnp, placement
        from jax.experimental import io_callback

        armed, slow = [], jax.jit(lambda x: (x @ x @ x @ x)[0, 0])
        fail = lambda _: armed and 1 // 0 or None
        theirs = jax.jit(lambda x: io_callback(fail, None, x, ordered=True))
        ours = placement.jit(placement.on_host.python(lambda x: x + 1, returns=lambda x: x))
        theirs(slow(jnp.eye(700))), ours(1), jax.effects_barrier(), armed.append(True)
        with contextlib.suppress(Exception):
            theirs(slow(jnp.eye(700)))
        print(ours(1), flush=True)
        os._exit(0)  # JAX would report their failure at exit.
    """
    assert run_script(script).stdout == "2\n"


@needs_cpu_backend
@pytest.mark.isolated
@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.cpu
def test_a_forked_child_does_not_wait_for_its_parents_workers():
    f, x = like_first(np.sin, timeout=20), jnp.ones(2)
    f(x)
    child = multiprocessing.get_context("fork").Process(target=lambda: f(x).block_until_ready())
    with warnings.catch_warnings(action="ignore"):
        child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@needs_cpu_backend
@pytest.mark.isolated(cores=1)
@pytest.mark.parametrize("how", ["default_device", "device_put", "shard_map"])
@pytest.mark.sampled(1)
def test_a_body_that_names_devices_does_not_deadlock(how):
    slow, sine = jax.jit(lambda x: x @ x @ x @ x @ x @ x), jax.jit(jnp.sin)

    def body(x):
        if how == "shard_map":
            mesh = jax.sharding.Mesh(list(jnp.asarray(x).devices()), ("d",))
            return jax.shard_map(sine, mesh=mesh, in_specs=jax.P(), out_specs=jax.P())(
                jnp.asarray(x)
            )
        if how == "device_put":
            return sine(jax.device_put(x, jax.devices("cpu")[0]))
        with jax.default_device(jax.devices("cpu")[0]):
            return sine(x)

    f, x = jax.jit(lambda x: like_first(body)(x[:2, :2] * 2)), jnp.full((600, 600), 1 / 600)
    settled(f, slow(x))
    np.testing.assert_allclose([f(slow(x)) for _ in range(40)], np.sin(2 / 600), rtol=1e-4)


def test_a_signature_without_python_does_not_block_because_another_does(monkeypatch):
    waits = []
    monkeypatch.setattr("placement._host.programs._wait_for", lambda *_: waits.append(1))
    body = on_host.python(abs, returns=lambda x: x)
    f = placement.jit(lambda x, logs: body(x) if logs else -x, static_argnums=1)
    for logs in (True, False, False, True, False):
        before = len(waits)
        jax.block_until_ready(f(1.0, logs))
        assert len(waits) - before == logs


def test_each_element_of_a_batch_starts_isolated():
    seen, left_open = [], []

    def careless(x):
        seen.append(jax.enable_x64.value)
        left_open.append(setting := jax.enable_x64(True))
        setting.__enter__()
        return x

    placement.jit(jax.vmap(on_host.python(careless, returns=lambda x: x)))(jnp.ones(3))
    assert seen == [False] * 3 and not jax.enable_x64.value


@pytest.mark.isolated
def test_a_failure_leaves_the_bars_of_other_programs_open():
    screen = io.StringIO()
    fail = placement.jit(on_host.python(lambda x: 1 // 0, returns=lambda x: x))

    def survive_a_failure(x):
        with pytest.raises(ZeroDivisionError):
            fail(x)
        return x

    step = on_host.python(survive_a_failure, returns=lambda x: x)
    loop = lambda x: jax.lax.fori_loop(0, 5, lambda _, y: step(y), x)  # noqa: E731
    placement.progress(loop, file=screen)(jnp.float32(1))
    assert "5/5" in screen.getvalue()


def test_the_failure_of_a_call_that_did_not_block_is_logged_by_the_next_that_does(caplog):
    fail = placement.jit(on_host.effect(lambda x: 1 // 0, exact=False), block=False)
    fine = placement.jit(on_host.effect(lambda x: None, exact=False))
    slow = jax.jit(lambda x: (x @ x @ x).sum())
    fine(slow(jnp.eye(2)))
    try:
        fail(slow(jnp.eye(500)))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        reported = str(error)  # This JAX ran the program at once.
    else:
        fine(slow(jnp.eye(2)))
        reported = caplog.text
    jax.effects_barrier()
    assert "ZeroDivisionError" in reported
