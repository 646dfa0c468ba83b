"""An array in host memory is known as such however it was made, and a step on it compiles once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import placement
from placement import on_device, on_host, to_device, to_host
from tests.support import assert_same
from tests.support.stored import (
    MAKERS,
    WAYS_TO_MAKE,
    compilations,
    kinds,
    needs,
    needs_unpinned,
    orbax,
)

STACK = np.linspace(-1, 1, 3 * 8 * 8, dtype=np.float32).reshape(3, 8, 8)
X = jnp.ones((2, 8))
each_way_to_make = pytest.mark.parametrize("made", WAYS_TO_MAKE)


def loss(weights, x, mark=on_device):
    layer = jax.checkpoint(mark(lambda x, w: (jnp.tanh(x @ w), None)))
    return jax.lax.scan(layer, x, weights)[0].sum()


def unmarked(fun, **_):
    return fun


def figures(plan):
    return plan.bytes_to_host, plan.bytes_to_device, plan.device_bytes, plan.host_bytes


# What else a program can hold. Each is called through another form of `placement.jit`.
EXTRAS = {
    "nothing": lambda x: x,
    "python": on_host.python(np.abs, returns=lambda x: x),
    "effect": on_host.effect(np.abs, returns=lambda x: x),
    "background": lambda x: (on_host.effect(len, background=True)([x]), x)[1],
}


@each_way_to_make
def test_moves_go_by_the_memory_that_it_is_in(made):
    array = MAKERS[made](STACK)
    with compilations() as compiled:
        stored = to_host((array, X))[0]
    fetched = to_device(array)
    assert (kinds(stored), kinds(fetched), compiled) == ({"pinned_host"}, {"device"}, [])
    assert jax.typeof(stored) == jax.typeof(to_host(STACK))
    assert_same(fetched * jnp.ones(8), STACK)


@pytest.mark.cpu
def test_an_array_that_only_has_the_wrong_type_is_not_copied():
    array = MAKERS["shards"](STACK)
    assert to_host(array).unsafe_buffer_pointer() == array.unsafe_buffer_pointer()
    assert jax.typeof(array).memory_space == jax.memory.Space.Device


def test_a_device_array_with_the_type_of_host_memory_is_stored():
    fetched = jax.jit(lambda x: x, out_shardings=X.sharding)(to_host(X))
    assert kinds(to_host(fetched)) == kinds(placement.jit(to_host)(fetched)) == {"pinned_host"}
    assert_same(placement.jit(jnp.add)(fetched, X), 2 * X)


@each_way_to_make
@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.sampled(2)
def test_weights_are_streamed_in_every_call(made, extra):
    gradient = placement.jit(lambda tree, x: jax.grad(loss)(tree["w"], EXTRAS[extra](x)))
    expected = jax.grad(loss)(STACK, X, unmarked)
    for weights in (MAKERS[made](STACK), MAKERS[made](STACK), to_host(STACK), MAKERS[made](STACK)):
        got = gradient({"w": weights}, x=X)
        assert kinds(got) == {"pinned_host"}
        assert_same(to_device(got), expected)
    placement.wait()


@each_way_to_make
@pytest.mark.sampled(2)
def test_plans_traces_and_lowerings_are_those_of_the_original(made):
    array, original = MAKERS[made](STACK), to_host(STACK)
    shape = jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=array.sharding)
    jitted = placement.jit(jax.grad(loss))
    for weights in (array, shape):
        for fun in (jax.grad(loss), jitted):
            plan = placement.plan(fun, target="gpu")
            assert figures(plan(weights, X)) == figures(plan(original, X))
        assert jitted.trace(weights, X).jaxpr.in_avals[0] == jax.typeof(original)
        assert kinds(jitted.eval_shape(weights, X)) == {"pinned_host"}
        assert kinds(jitted.lower(weights, X).compile()(original, X)) == {"pinned_host"}


@each_way_to_make
@pytest.mark.parametrize("mark", [on_host, on_device, on_host.python(returns=lambda w, _: w)])
@pytest.mark.sampled(2)
def test_an_eager_mark_takes_it(made, mark):
    assert_same(mark(lambda w, x: w * x)(MAKERS[made](STACK), X[0]), STACK)


@needs_unpinned
def test_a_key_in_unpinned_memory():
    key = jax.random.key(0)
    stored = jax.device_put(key, key.sharding.with_memory_kind("unpinned_host"))
    assert (kinds(to_host(stored)), kinds(to_device(stored))) == ({"pinned_host"}, {"device"})
    assert_same(placement.jit(on_device(jax.random.uniform))(stored), jax.random.uniform(key))


def test_donation_deletes_the_array_that_the_caller_has():
    weights, x = MAKERS["shards"](STACK), X + 1
    step = on_host(lambda w, x: (w + 1, x + 1), outputs=("host", "device"))
    placement.jit(step, donate_argnums=(0, 1))(weights, x)
    assert weights.is_deleted() and x.is_deleted()


def test_unmarked_code_can_use_it_if_it_can_under_jax_jit():
    weights = MAKERS["shards"](STACK)
    assert_same(placement.jit(jnp.multiply)(weights, X[0]), STACK)
    assert placement.plan(jnp.multiply)(weights, X[0]).crossings == 0


def test_static_arguments_stay_the_same_objects():
    given, seen = (1, (2, 3)), []
    f = placement.jit(lambda w, static: (seen.append(static), w)[1], static_argnums=1)
    f(MAKERS["shards"](STACK), given)
    assert len(seen) == 1 and seen[0] is given


def momentum(params, state):
    state = 0.5 * state + params
    return params - state, state


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("first", [jnp.array, np.array], ids=["jax", "numpy"])
@pytest.mark.sampled(2)
def test_a_step_that_is_given_its_own_results_compiles_once(first, extra):
    @placement.jit
    def step(params, state, key):
        update = on_host(momentum, outputs=("device", "host"))
        return *update(EXTRAS[extra](params), state), jax.random.split(key)[0]

    args = first(STACK), to_host(STACK), jax.random.key(0)
    with compilations() as compiled:
        for _ in range(3):
            args = step(*args)
    placement.wait()
    assert compiled.count("jit(step)") == 1


def test_an_eager_mark_that_is_given_its_own_results_compiles_once():
    update = on_host(momentum, outputs=("device", "host"), name="eager_update")
    args = jnp.array(STACK), to_host(STACK)
    with compilations() as compiled:
        update(*update(*args))
    assert compiled == ["jit(eager_update)"]


def test_a_call_finds_what_was_compiled_ahead_of_it():
    step = placement.jit(on_host(momentum, outputs=("device", "host")))
    args = jnp.array(STACK), MAKERS["shards"](STACK)
    step.lower(*args).compile()
    with compilations() as compiled:
        step(*step(*args))
    assert compiled == []


def start(key, constrain=lambda x: x):
    draw = on_device(lambda key: constrain(jax.random.normal(key, (8, 8))), outputs="host")
    weights = jax.lax.map(draw, jax.random.split(key, 3))
    moments = on_device(lambda w: 0 * w, outputs="host")(weights)
    return {"weights": weights, "moments": moments, "count": jnp.int32(0), "key": key}


def shardings(tree):
    return jax.tree.map(lambda leaf: leaf.sharding, tree)


def test_eval_shape_gives_the_shardings_of_the_results_and_compiles_nothing():
    init, key = placement.jit(start), jax.random.key(0)
    with compilations() as compiled:
        shapes = init.eval_shape(key)
    assert compiled == []
    assert shardings(shapes) == shardings(init(key))
    assert jax.typeof(shapes["weights"]) == jax.typeof(init(key)["weights"])


def test_eval_shape_without_host_memory_is_that_of_jax():
    assert placement.jit(jnp.sin).eval_shape(X) == jax.jit(jnp.sin).eval_shape(X)


def test_a_stored_shape_is_like_a_stored_array():
    shape, array = to_host(jax.eval_shape(lambda: X)), to_host(X)
    assert (shape.sharding, jax.typeof(shape)) == (array.sharding, jax.typeof(array))
    assert jax.typeof(to_device(shape)) == jax.typeof(X)


def make_step():
    @placement.jit(donate_argnums=0)
    def step(run, x):
        key, used = jax.random.split(run["key"])
        grads = jax.grad(loss)(run["weights"], x * jax.random.uniform(used))
        update = on_host(lambda w, m, g: (w - 0.1 * (m + g), 0.5 * m + g), outputs="host")
        weights, moments = update(run["weights"], run["moments"], grads)
        return {"weights": weights, "moments": moments, "count": run["count"] + 1, "key": key}

    return step


def check_resuming(run, shapes, folder):
    """A restored run goes on like the one that was saved, in the program that is compiled."""
    step = make_step()
    with compilations() as compiled, orbax() as ocp, ocp.StandardCheckpointer() as checkpointer:
        run = jax.block_until_ready(step(step(run, X), X))
        checkpointer.save(folder / "run", run)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(folder / "run", shapes)
        assert figures(step.plan(restored, X)) == figures(step.plan(run, X))
        resumed, went_on = step(restored, X), step(run, X)
    assert compiled.count("jit(step)") == 1
    assert kinds(resumed["weights"]) == {"pinned_host"}
    assert_same(to_device(resumed), to_device(went_on), 0)


@pytest.mark.slow
@needs("orbax")
@pytest.mark.parametrize("shapes_from", ["eval_shape", "to_host", "arrays"])
def test_orbax_resumes_a_run(shapes_from, tmp_path):
    init, key = placement.jit(start), jax.random.key(0)
    shapes = init.eval_shape(key)
    if shapes_from == "to_host":
        plain = jax.eval_shape(start, key)
        shapes |= to_host({name: plain[name] for name in ("weights", "moments")})
    if shapes_from == "arrays":
        shapes = init(key)
    check_resuming(init(key), shapes, tmp_path)


@pytest.mark.slow
@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_eval_shape_gives_the_shardings_on_a_mesh(axis_type):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType[axis_type],))
    x = jax.device_put(STACK, jax.NamedSharding(mesh, P(None, "i")))
    init = placement.jit(lambda x: (on_host(jnp.sin, outputs="host")(x), x + 1, x.sum()))
    with compilations() as compiled:
        shapes = init.eval_shape(x)
        assert len(compiled) == (axis_type == "Auto")
        results = init(x)
    assert len(compiled) == 1
    for shape, result in zip(shapes, results, strict=True):
        assert shape.sharding.is_equivalent_to(result.sharding, result.ndim)
        assert shape.sharding.memory_kind == result.sharding.memory_kind
    assert not shapes[0].sharding.is_fully_replicated


@pytest.mark.slow
@needs("orbax")
@pytest.mark.isolated(devices=4)
def test_orbax_resumes_a_run_on_a_mesh(tmp_path):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    by_rows = jax.NamedSharding(mesh, P("i"))
    constrain = functools.partial(jax.lax.with_sharding_constraint, shardings=by_rows)
    init, key = placement.jit(lambda key: start(key, constrain)), jax.random.key(0)
    check_resuming(init(key), init.eval_shape(key), tmp_path)


@pytest.mark.slow
@needs_unpinned
@pytest.mark.isolated(devices=4)
def test_a_sharded_array_in_unpinned_memory():
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    sharding = jax.NamedSharding(mesh, P(None, "i"), memory_kind="unpinned_host")
    weights = jax.device_put(STACK, sharding)
    assert to_host(weights).sharding == sharding.with_memory_kind("pinned_host")
    gradient = placement.jit(jax.grad(loss))
    for _ in range(2):
        got = gradient(weights, X)
        assert kinds(got) == {"pinned_host"}
        assert_same(to_device(got), jax.grad(loss)(STACK, X, unmarked))


@pytest.mark.gpu
def test_a_plain_jit_warns_that_it_fetches_a_large_array_whole():
    weights = MAKERS["shards"](np.zeros((8, 1024, 1024), np.float32))
    with pytest.warns(UserWarning, match=r"test_stored_arrays.py.*whole.*`placement.to_host`"):
        jax.jit(loss).lower(weights, jnp.ones((2, 1024)))
    jax.jit(loss).lower(to_host(weights), jnp.ones((2, 1024)))
