"""After a body fails, nothing runs on its values, loops end, and the caller gets its exception."""

import concurrent.futures
import contextlib
import logging
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental import io_callback

import placement
from placement import on_host
from placement._host import programs
from tests.support import program_fails
from tests.support.processes import DOUBLE, run_script
from tests.support.ways import BOTH_JITS, JITS, each_double
from tools import corpus, doubles

pytestmark = pytest.mark.skipif(bool(DOUBLE), reason="these tests choose their own doubles")
on_four = pytest.mark.isolated(devices=4, timeout=60)
each_count = pytest.mark.parametrize("count", [1, 4])
FOREVER = 2**31 - 1


class Negative(Exception):
    pass


def check(x):
    if (x < 0).any():
        raise Negative(f"{x.min():g} is negative")
    return x


checked = on_host.python(check, returns=lambda x: x)


def spread(value, count):
    mesh = corpus.mesh_of(jax.devices()[:count])
    return jax.device_put(np.full(4, value, np.float32), jax.NamedSharding(mesh, P("data")))


def per_shard(fun, count):
    mesh = corpus.mesh_of(jax.devices()[:count])
    return jax.shard_map(fun, mesh=mesh, in_specs=P("data"), out_specs=P("data"))


def assert_fails(jit, f, x):
    with pytest.raises(Negative) if jit == "placement" else program_fails("-1 is negative"):
        jax.block_until_ready(f(x))


def doubling(x):
    """A loop that would never end on the zeros, or the garbage, that a failed body leaves."""
    return lax.while_loop(lambda y: y.sum() < 64, lambda y: 2 * y, x)


# Each maps an array of ones to an array of ones. A body in it fails on negative numbers.
PLACES = {
    "alone": checked,
    "scan": lambda x: lax.fori_loop(0, 3, lambda _, y: checked(y), x),
    "unrolled scan": lambda x: lax.fori_loop(0, 5, lambda _, y: checked(y), x, unroll=2),
    "cond": lambda x: lax.cond(x[0] < 9, checked, jnp.sin, x),
    "while": lambda x: lax.while_loop(lambda y: y[0] < 4, lambda y: 2 * checked(y), x) / 4,
    "test of a while": lambda x: (
        lax.while_loop(lambda y: checked(y)[0] < 4, lambda y: 2 * y, x) / 4
    ),
    "batched while": lambda x: jax.vmap(PLACES["while"])(x[:, None])[:, 0],
    "remat": jax.grad(
        lambda x: jax.checkpoint(lambda y: y * checked(lax.stop_gradient(y)))(x).sum()
    ),
    "custom_jvp": jax.custom_jvp(checked),
    "linear solve": lambda x: lax.custom_linear_solve(lambda v: v, x, lambda _, b: checked(b)),
    "inner jit": jax.jit(checked),
    "inner placement.jit": placement.jit(checked),
}
PLACES["custom_jvp"].defjvp(lambda xs, ts: (xs[0], ts[0]))


@on_four
@each_double
@pytest.mark.parametrize("jit", BOTH_JITS)
@pytest.mark.parametrize("layout", ["one device", "whole arrays", "shard_map"])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.sampled(2)
def test_no_effect_runs_and_no_loop_goes_on_after_a_failure(place, layout, jit, double):
    saved, count = [], 1 if layout == "one device" else 4
    save = on_host.effect(saved.append)
    inner = per_shard(PLACES[place], count) if layout == "shard_map" else PLACES[place]

    @JITS[jit]
    def f(x):
        # Nothing makes the body wait for this region.
        beside = on_host(jnp.cos)(x)
        y = doubling(inner(x))
        save(y)
        return y, beside

    assert_fails(jit, f, spread(-1, count))
    assert not saved
    assert f(spread(1, count))[0].tolist() == [16] * 4
    jax.effects_barrier()
    assert [x.tolist() for x in saved] == [[16] * 4]


LATER_LOOPS = {
    "its own scan": lambda x: lax.fori_loop(0, FOREVER, lambda _, y: checked(y), x),
    "in a jit": lambda x: jax.jit(doubling)(checked(x)),
    "in a scan": lambda x: lax.map(doubling, checked(x)[None])[0],
    "under vmap": lambda x: jax.vmap(doubling)(checked(x)),
    "in a host region": lambda x: on_host(doubling)(placement.on_device(jnp.abs)(checked(x))),
    "in the test of another": lambda x: lax.while_loop(
        lambda y: doubling(y)[0] < 0, jnp.sin, checked(x)
    ),
    "with a bar": placement.progress(lambda x: doubling(checked(x)), disable=True),
}


@on_four
@each_double
@each_count
@pytest.mark.parametrize("jit", BOTH_JITS)
@pytest.mark.parametrize("loop", LATER_LOOPS)
@pytest.mark.sampled(4)
def test_a_loop_ends_wherever_it_is(loop, jit, count, double):
    f = JITS[jit](lambda x: (LATER_LOOPS[loop](x), on_host(jnp.cos)(x)))
    assert_fails(jit, f, spread(-1, count))


@pytest.mark.isolated(devices=4, timeout=60)
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.sampled(1)
def test_jaxs_own_callbacks_are_skipped_too(count, ordered):
    seen = []

    @placement.jit(rehearse="tpu")
    def f(x):
        y = checked(x)
        jax.debug.callback(seen.append, y)
        io_callback(seen.append, None, y, ordered=ordered)
        return jax.pure_callback(lambda y: seen.append(y) or y, y, y)

    assert_fails("placement", f, spread(-1, count))
    assert not seen
    assert f(spread(1, count)).tolist() == [1] * 4
    jax.effects_barrier()
    assert len(seen) == 3


@on_four
@each_double
def test_each_of_many_threads_gets_its_own_outcome(double):
    f = placement.jit(lambda x: checked(x) + on_host(jnp.sin)(0 * x))

    def outcome(i):
        try:
            return int(f(np.float32(i if i % 2 else -i)))
        except Negative as error:
            return int(str(error).split()[0])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(outcome, range(1, 100))) == [i if i % 2 else -i for i in range(1, 100)]


@pytest.mark.cpu
@pytest.mark.isolated(devices=4, double="tpu")
def test_a_blocking_call_on_a_tpu_keeps_jits_options_and_traces_once():
    traces, before = [], len(doubles.ignored)
    everywhere = jax.NamedSharding(corpus.mesh_of(jax.devices()), P())

    @placement.jit(static_argnames="power", donate_argnames="x", out_shardings=everywhere)
    def f(x, power):
        traces.append(power)
        return checked(x) ** power

    x = jax.device_put(np.full(4, 3, np.float32), everywhere)
    assert f(x, 2).tolist() == [9] * 4 and x.is_deleted() and traces == [2]
    with pytest.raises(Negative):
        f(jax.device_put(np.full(4, -1, np.float32), everywhere), 2)
    assert len(doubles.ignored) == before, "no callback needs to raise"


@pytest.mark.cpu
@pytest.mark.isolated(devices=4, double="tpu")
@pytest.mark.parametrize("way", ["plain jit", "backward pass of an eager grad"])
def test_a_failure_that_a_tpu_hides_is_logged_and_gives_nan(way):
    rule = on_host.python(abs, returns=lambda x: x, vjp=lambda x: (x, lambda _: (check(x),)))
    f = jax.jit(checked) if way == "plain jit" else jax.grad(placement.jit(rule))
    reports, handler = [], logging.Handler()
    handler.emit = lambda record: reports.append(record.getMessage())
    with contextlib.ExitStack() as stack:
        logging.getLogger("placement").addHandler(handler)
        stack.callback(logging.getLogger("placement").removeHandler, handler)
        assert np.isnan(f(jnp.float32(-1)))
    (report,) = reports
    assert "results are undefined" in report and "Negative: -1 is negative" in report


WITHOUT_THE_FLAG = """
    import jax, jax.numpy as jnp, placement
    from placement._lower import flag

    flag.carried = lambda jaxpr, *_: jaxpr
    fail = placement.on_host.python(lambda x: 1 // 0, returns=lambda x: x)
    save = placement.on_host.effect(lambda x: print("saved", x))
    step = lambda x: (save(placement.on_device(abs)(fail(x))), placement.on_host(jnp.sin)(x))
    placement.jit(step)(1.0)
"""


@pytest.mark.cpu
@pytest.mark.isolated(devices=4, double="tpu")
def test_under_the_tpus_double_a_call_returns_before_its_body_runs():
    returned, answers = threading.Event(), []
    body = on_host.python(lambda x: answers.append(returned.wait(20)) or x, returns=lambda x: x)
    result = jax.jit(body)(jnp.ones(3))
    returned.set()
    assert result.tolist() == [1] * 3 and answers == [True]
    assert programs.must_return_flag()


@pytest.mark.cpu
def test_without_the_flag_the_tpus_double_saves_garbage():
    assert run_script(WITHOUT_THE_FLAG, double="tpu").stdout == "saved 77.0\n"


@pytest.mark.cpu
def test_without_the_flag_the_gpus_double_aborts():
    done = run_script(WITHOUT_THE_FLAG, double="gpu", check=False)
    assert done.returncode < 0 and "while a host region may be running" in done.stderr


@pytest.mark.cpu
@pytest.mark.parametrize("double", doubles.KINDS)
@pytest.mark.sampled(1)
def test_a_double_has_no_cpu_backend_and_calls_back_on_its_own_kind_of_thread(double):
    script = """
        import threading, jax, pytest
        from jax.extend.core import Primitive
        from jax.interpreters import mlir

        def body(x):
            print(threading.current_thread().name)
            pytest.raises(ValueError, x.setflags, True)
            print(x.astype(int).tolist())
            return (x,)

        call = Primitive("call")
        call.def_abstract_eval(lambda x: x)
        emit = lambda ctx, x: mlir.emit_python_callback(
            ctx, body, None, [x], ctx.avals_in, ctx.avals_out, has_side_effect=True)[0]
        mlir.register_lowering(call, emit, cacheable=False)
        pytest.raises(RuntimeError, jax.devices, "cpu")
        jax.jit(call.bind)(jax.numpy.ones(3, DTYPE)).block_until_ready()
    """.replace("DTYPE", "'int4'" if double == "gpu" else "'int8'")
    expected = ["MainThread", "[1, 1, 0]"] if double == "gpu" else ["tpu-runtime", "[1, 1, 1]"]
    assert run_script(script, double=double).stdout.splitlines() == expected


@pytest.mark.isolated(devices=4, timeout=60)
@pytest.mark.parametrize("jit", BOTH_JITS)
def test_a_bar_around_a_body_in_shard_map(jit):
    loop = placement.progress(
        lambda x: lax.fori_loop(0, 20, lambda _, y: checked(y) + 1, x), disable=True
    )
    f = JITS[jit](per_shard(loop, 4))
    assert_fails(jit, f, spread(-1, 4))
    assert f(spread(1, 4)).tolist() == [21] * 4


@pytest.mark.isolated(devices=4, timeout=60)
@pytest.mark.parametrize("jit", BOTH_JITS)
def test_a_batched_loop_after_a_body_in_an_explicit_mesh(jit):
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
    f = JITS[jit](lambda x: jax.vmap(doubling)(checked(x)))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.ones((2, 4), np.float32), P("a", "b"))
        assert_fails(jit, f, -x)
        assert np.asarray(f(x)).tolist() == [[16] * 4] * 2


@pytest.mark.isolated(devices=4, timeout=60)
def test_jaxs_own_effect_in_the_test_of_a_later_loop():
    seen = []

    def going(y):
        io_callback(seen.append, None, y, ordered=True)
        return y[0] < 4

    f = placement.jit(lambda x: lax.while_loop(going, lambda y: 2 * checked(y), checked(x)))
    assert_fails("placement", f, spread(-1, 4))
    assert f(spread(1, 4)).tolist() == [4] * 4
    jax.effects_barrier()
    assert [y[0] for y in seen] == [1, 2, 4]
