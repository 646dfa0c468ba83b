"""What must hold on a real GPU. Each scenario takes a GPU's routes on the default device.

The answers come from NumPy and SciPy, since a process with `JAX_PLATFORMS=cuda` has no CPU backend.
"""

import functools
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import placement
from placement import on_device, on_host, to_device, to_host
from tests.support import ROUTES, counted

A = np.random.default_rng(0).uniform(-1, 1, (8, 8)).astype(np.float32)
SCENARIOS = {}

jit = functools.partial(placement.jit, rehearse="gpu")
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def scenario(fun):
    SCENARIOS[fun.__name__] = fun
    return fun


def run(name, platform):
    assert jax.default_backend() == platform
    # A GPU would otherwise multiply matrices in TensorFloat-32.
    with jax.default_matmul_precision("highest"):
        SCENARIOS[name]()


def routes(program, *args):
    return [segment.route for segment in program.plan(*args).host_segments]


@scenario
def each_route_in_a_loop():
    expected = functools.reduce(lambda x, _: np.sort(np.sin(x)) @ A, range(3), A)
    for route in ROUTES:
        body = on_host(lambda x: jnp.sort(jnp.sin(x)), via=route)
        program = jit(lambda x, f=body: lax.fori_loop(0, 3, lambda _, x: f(x) @ A, x))
        result, callbacks = counted(program, A)
        assert_close(result, expected)
        assert result.devices() == {jax.devices()[0]}
        assert (routes(program, A), callbacks) == ([route], 3 * (route == "callback"))


@scenario
def marks_eagerly_and_under_jit_grad_and_vmap():
    for route in ROUTES:
        total = on_host(lambda x: jnp.sin(x).sum(), via=route)
        for wrap in (lambda f: f, jax.jit, jit):
            assert_close(wrap(jax.vmap(jax.grad(total)))(jnp.asarray(A)), np.cos(A))


@scenario
def on_device_inside_a_host_region():
    program = jit(on_host(lambda x: jnp.cos(on_device(jnp.matmul)(jnp.sin(x), x))))
    assert_close(program(A), np.cos(np.sin(A) @ A))
    assert routes(program, A) == ["compute_on", "compute_on"]


@scenario
def lapack_takes_the_callback():
    program = jit(lambda a: on_host(jnp.linalg.cholesky)(a @ a.T + jnp.eye(8)))
    assert_close(program(A), np.linalg.cholesky(A @ A.T + np.eye(8)))
    assert routes(program, A) == ["callback"]


@scenario
def unmarked_sqrtm_moves_to_the_host():
    program = jit(lambda a: jax.scipy.linalg.sqrtm(a @ a.T + jnp.eye(8)))
    assert_close(program(A), scipy.linalg.sqrtm(A @ A.T + np.eye(8)))
    assert routes(program, A) == ["callback"]


@scenario
def python_body_with_a_pullback():
    body = on_host.python(
        np.sin, returns=lambda x: x, vjp=lambda x: (np.sin(x), lambda g: (g * np.cos(x),))
    )
    assert_close(jit(jax.grad(lambda x: body(2 * x).sum()))(A), 2 * np.cos(2 * A))


@scenario
def jax_in_a_python_body_runs_on_the_cpu_behind_queued_work():
    weights, platforms = jnp.asarray(A), set()

    def body(x):
        product = jax.jit(jnp.tanh)(x) @ weights
        platforms.update(device.platform for device in product.devices())
        return product

    program = jit(on_host.python(body, returns=lambda x: x), block=False)
    square = jax.jit(lambda x: x @ x)
    for result in [program(square(A)) for _ in range(40)]:
        assert_close(result, np.tanh(A @ A) @ A)
    assert platforms == {"cpu"}


@scenario
def effects_run_once_and_in_order():
    seen = []
    log = on_host.effect(lambda i: seen.append(int(i)))

    def loop(x):
        return lax.scan(lambda x, i: (jnp.sin(x), log(i)), x, jnp.arange(20))[0].sum()

    jit(jax.grad(loop))(A)
    assert seen == list(range(20))


@scenario
def an_exception_arrives_as_itself_and_the_next_call_works():
    for mark in (on_host.python, on_host.effect):
        program = jit(mark(np.linalg.inv, returns=lambda a: a))
        with pytest.raises(np.linalg.LinAlgError, match="Singular"):
            program(0 * A)
        assert_close(program(A), np.linalg.inv(A))


@scenario
def a_stuck_body_times_out():
    release = threading.Event()
    program = jit(on_host.effect(lambda: release.wait() and None, timeout=0.2))
    try:
        with pytest.raises(placement.HostTimeout):
            program()
    finally:
        release.set()


@scenario
def state_stays_in_host_memory():
    for mark in (on_host, on_device):
        update = mark(lambda g, total: (total * g, total + g), outputs=("device", "host"))
        step, total = jit(update, donate_argnums=1), to_host(jnp.zeros_like(A))
        for _ in range(3):
            product, total = step(A, total)
        kinds = [x.sharding.memory_kind for x in (product, total)]
        assert kinds == ["device", "pinned_host"]
        assert_close(product, 2 * A * A)
        assert_close(to_device(total), 3 * A)


@scenario
def float64_crosses_exactly():
    x = np.array([1 + 2.0**-50, 1e300])
    with jax.enable_x64(True):
        bodies = [on_host(jnp.negative, via=route) for route in ROUTES]
        for body in [*bodies, on_host.python(np.negative, returns=lambda x: x)]:
            np.testing.assert_array_equal(jit(body)(x), -x)


@scenario
def random_bits_are_the_devices():
    key = jax.random.key(0)
    for route in ROUTES:
        draw = on_host(lambda key: jax.random.bits(key, (16,)), via=route)
        np.testing.assert_array_equal(jit(draw)(key), jax.random.bits(key, (16,)))


@scenario
def threads_share_a_program():
    program = jit(lambda x: on_host.python(np.sin, returns=lambda x: x)(x + 1) * 2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(program, [A + i for i in range(32)]))
    assert_close(results, [2 * np.sin(A + i + 1) for i in range(32)])


@scenario
def a_progress_bar_reaches_the_end():
    bar = io.StringIO()
    count = placement.progress(lambda x: lax.fori_loop(0, 500, lambda _, x: x + 1, x), file=bar)
    assert jit(count)(0) == 500
    jax.effects_barrier()
    assert "500/500" in bar.getvalue()
