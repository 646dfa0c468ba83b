"""What a GPU's schedule for weights in host memory does, as its plan shows and as it runs."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_device, on_host, to_device, to_host
from tests.support import everything_is_large, scanned_programs
from tests.support.processes import ON_GPU

LAYER = 1024 * 1024 * 4
REHEARSE = None if ON_GPU else "gpu"


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def plan(fun, *args, target="gpu", **options):
    return placement.plan(placement.jit(fun, **options), target=target)(*args)


def reasons(of):
    return "; ".join(segment.reason for segment in of.segments)


def loss(weights, x, dtype=jnp.float32):
    layer = on_device(lambda x, w: (jnp.tanh(x @ w.astype(dtype)), None))
    return jax.lax.scan(jax.checkpoint(layer), x.astype(dtype), weights)[0].sum()


@pytest.mark.isolated(devices=4, timeout=300)
@pytest.mark.parametrize("number", range(int(os.environ.get("PLACEMENT_PROGRAMS", 60))))
@pytest.mark.sampled(2)
def test_a_generated_scan(number):
    scanned_programs.check(number)


@pytest.mark.slow
@pytest.mark.cpu
@pytest.mark.isolated(devices=4, timeout=300)
def test_the_generated_scans_reach_each_rewrite():
    missing = {"one step ahead", "one step behind", "writes only", "in pieces", "by layer"}
    for number in range(60):
        found = reasons(scanned_programs.check(number))
        missing = {sign for sign in missing if sign not in found}
        if not missing:
            break
    assert not missing


def test_the_plan_and_its_picture_show_the_overlap():
    found = plan(jax.grad(loss), to_host(f32(8, 1024, 1024)), f32(4, 1024))
    forward, backward = (segment.reason for segment in found.segments if segment.path)
    assert forward.endswith("fetches one step ahead")
    assert backward.endswith("fetches one step ahead; stores one step behind")
    assert (found.bytes_to_device, found.bytes_to_host) == (18 * LAYER, 9 * LAYER)
    picture = found.to_html().partition("<svg")[2].partition("</svg>")[0]
    assert picture.count(">fetches one step ahead</text>") == 2
    assert picture.count(">stores one step behind</text>") == 1


@pytest.mark.parametrize(("length", "target"), [(0, "gpu"), (1, "gpu"), (3, "gpu"), (8, "tpu")])
def test_a_short_scan_and_a_tpu_copy_each_step_once(length, target):
    found = plan(jax.grad(loss), to_host(f32(length, 1024, 1024)), f32(4, 1024), target=target)
    assert (found.bytes_to_device, found.bytes_to_host) == (2 * length * LAYER, length * LAYER)


def test_a_step_too_large_to_hold_twice_is_not_fetched_ahead():
    found = plan(loss, to_host(f32(4, 40_000, 40_000)), f32(4, 40_000))
    assert "copies do not overlap: one step has 6.0 GiB" in reasons(found)


def head(w, x):
    return jax.nn.logsumexp((x @ w.T).astype(jnp.float32), axis=1).mean()


def normalized(scale, x):
    wide = 2 * x
    return (wide / jnp.sqrt(jnp.square(wide).mean(-1, keepdims=True)) * scale).sum()


@pytest.mark.parametrize(("fun", "shape"), [(head, (65536, 4096)), (normalized, (4096,))])
def test_activations_stay_on_the_device(fun, shape):
    args = to_host(f32(*shape)), f32(8192, 4096)
    assert plan(jax.value_and_grad(on_device(fun), 1), *args).bytes_to_host == 0
    marked = plan(jax.grad(on_device(fun)), *args)
    assert marked.bytes_to_host == 4 * args[0].size


@pytest.mark.parametrize("write", [*scanned_programs.WRITES])
def test_writing_to_a_cache_sends_only_what_is_written(write):
    @on_device(outputs=("device", "host"))
    def attend(key, cache, positions):
        cache = scanned_programs.WRITES[write](cache, key, positions)
        return cache.sum(1, keepdims=True), cache

    def decode(cache, key, positions):
        return jax.lax.scan(lambda key, cache: attend(key, cache, positions), key, cache)

    cache, key = to_host(f32(8, 4, 4096, 128)), f32(4, 1, 128)
    found = plan(decode, cache, key, np.zeros(4, np.int32), donate_argnums=0)
    assert 8 * 4 * key.size <= found.bytes_to_host <= 2 * 8 * 4 * key.size
    assert found.bytes_to_device == pytest.approx(9 / 8 * 4 * cache.size, rel=0.001)


def test_the_advice_names_weights_that_are_fetched_only_to_be_cast():
    weights, x = to_host(f32(32, 1024, 1024)), f32(4, 1024)
    (advice,) = plan(jax.grad(lambda w, x: loss(w, x, jnp.bfloat16)), weights, x).advice
    assert advice.startswith("test_schedules.py:")
    assert "float32 weights are fetched only to be cast to bfloat16" in advice
    assert "128.0 MiB" in advice
    assert not plan(jax.grad(loss), weights, x).advice
    narrow = to_host(jax.ShapeDtypeStruct(weights.shape, jnp.bfloat16))
    assert not plan(jax.grad(loss), narrow, x).advice


def test_regions_in_a_row_are_streamed_as_one():
    double = on_host(lambda tree: [2 * leaf for leaf in tree], outputs="host")
    leaves = to_host([f32(8, 8192, 8192)] * 6)
    found = plan(lambda tree: double(double(tree)), leaves, donate_argnums=0)
    assert (found.crossings, found.bytes_to_device) == (6, 0)
    assert found.host_bytes == 7 * 4 * leaves[0].size
    assert plan(lambda tree: double(double(tree)), leaves).crossings == 1


def test_a_result_that_is_read_again_passes_through_the_device_by_layer():
    double, stack = on_host(lambda x: 2 * x, outputs="host"), to_host(f32(64, 1024, 1024))
    found = plan(lambda w, x: loss(double(w), x), stack, f32(4, 1024))
    assert found.bytes_to_host == pytest.approx(64 * LAYER, rel=0.001)
    assert found.device_bytes <= 4 * LAYER


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("background", [False, True])
def test_a_body_gets_large_arrays_in_pieces(background, count):
    mesh = jax.sharding.Mesh(jax.devices()[:count], ("x",))
    arrays = [np.arange(n * 28 * 8, dtype=np.float32).reshape(n, 28, 8) for n in (4, 12)]
    stored = to_host(jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("x"))))

    def weigh(arrays, fails):
        if fails:
            raise LookupError("asked to fail")
        return sum(array.ravel() @ np.arange(array.size) % 1009 for array in arrays)

    body = on_host.python(weigh, returns=jnp.float32(0), background=background)
    with everything_is_large(size=2048):
        f = placement.jit(lambda w, x: body(w, x < 0) + jnp.sin(x), rehearse=REHEARSE)
        assert "in pieces" in reasons(f.plan(stored, 0.0))
        with pytest.raises(LookupError, match="asked to fail"):
            f(stored, -1.0)
        assert f(stored, 0.0) == weigh(arrays, False)


@pytest.mark.isolated
@pytest.mark.slow
def test_pieces_that_cannot_be_held_fail_the_call_and_no_later_one():
    def no_room(*_):
        raise MemoryError("no room")

    seen = []
    save = on_host.effect(lambda w: seen.append(w.sum()))
    with everything_is_large(size=256):
        f, stored = placement.jit(save, rehearse=REHEARSE), to_host(jnp.ones((16, 64)))
        f(stored)
        with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError, match="no room"):
            patch.setattr(np, "empty", no_room)
            f(stored)
        f(stored)
    assert seen == [1024, 1024]


@pytest.mark.isolated
@pytest.mark.slow
def test_a_gradient_that_was_stored_behind_can_be_fetched_whole():
    def norm(weights, x):
        return jnp.linalg.norm(to_device(jax.grad(loss)(weights, x)))

    weights, x = jax.random.normal(jax.random.key(0), (5, 8, 8)) / 3, jnp.ones((2, 8))
    with everything_is_large(size=64), jax.default_matmul_precision("highest"):
        marked = placement.jit(norm, rehearse=REHEARSE)
        assert "one step behind" in reasons(marked.plan(to_host(weights), x))
        assert "HostExecute" not in marked.lower(to_host(weights), x).compile().as_text()
        np.testing.assert_allclose(marked(to_host(weights), x), norm(weights, x), rtol=1e-4)


@pytest.mark.isolated
def test_the_gradient_of_a_loop_on_the_host_runs_under_a_plain_jit():
    def loop(w, x):
        return jax.lax.scan(lambda c, _: (jnp.tanh(c * w), None), x, length=2)[0]

    def gradient(fun):
        return jax.jit(jax.value_and_grad(lambda w, x: fun(w, x).sum(), 1))

    w, x = jnp.arange(1.0, 5), jnp.linspace(0, 1, 4)
    np.testing.assert_allclose(gradient(on_host(loop))(w, x)[1], gradient(loop)(w, x)[1], rtol=1e-5)


@pytest.mark.isolated
@pytest.mark.parametrize("write", ["slice", "set", "add"])
@pytest.mark.parametrize("mark", [on_device, on_host], ids=["on_device", "on_host"])
def test_a_write_in_place_keeps_the_rest_of_an_array_that_was_just_stored(mark, write):
    def write_to_new(mark, store, new, at):
        cache = mark(lambda: jnp.full((4, 64, 8), 3.0))()
        return store(scanned_programs.WRITES[write])(cache, new, at)

    args = jnp.ones((4, 1, 8)), np.int32([5, 6, 7, 8])
    with everything_is_large(LEAST_TABLE=64, COST_OF_WINDOW=64):
        marks = mark(outputs="host"), on_device(outputs="host")
        marked = placement.jit(lambda *args: write_to_new(*marks, *args), rehearse=REHEARSE)
        assert "writes only" in reasons(marked.plan(*args)), marked.plan(*args)
        found = to_device(marked(*args))
    np.testing.assert_array_equal(found, write_to_new(lambda f: f, lambda f: f, *args))


@pytest.mark.isolated
@pytest.mark.slow
def test_the_gradient_of_a_scan_over_blocks_of_layers():
    def blocks(weights, x, mark):
        layer = mark(lambda x, w: (jnp.tanh(x @ w), None))
        block = jax.checkpoint(lambda x, weights: jax.lax.scan(layer, x, weights))
        return jax.lax.scan(block, x, weights)[0].sum()

    weights, x = jax.random.normal(jax.random.key(0), (4, 5, 8, 8)) / 2, jnp.ones((2, 8))
    with everything_is_large(size=64), jax.default_matmul_precision("highest"):
        gradient = jax.grad(lambda w: blocks(w, x, on_device))
        found = placement.jit(gradient, rehearse=REHEARSE)(to_host(weights))
        wanted = jax.grad(blocks)(weights, x, lambda f: f)
    assert found.sharding.memory_kind == "pinned_host"
    np.testing.assert_allclose(to_device(found), wanted, rtol=1e-3, atol=1e-6)


@pytest.mark.isolated(devices=4)
@pytest.mark.slow
def test_host_work_in_a_scan_reads_stacks_that_are_sharded_in_different_ways():
    def scanned(mark, stacks, x):
        mix, apply = mark(jnp.add), on_device(lambda x, w, c: (x * w + c, None))
        return jax.lax.scan(lambda x, s: apply(x, mix(s[0], s[1]), s[2]), x, stacks)[0]

    mesh, stack = jax.sharding.Mesh(jax.devices(), ("x",)), jnp.arange(128.0).reshape(4, 4, 8) / 99
    specs = jax.P("x"), jax.P(), jax.P()
    stacks = [jax.device_put(stack, jax.NamedSharding(mesh, spec)) for spec in specs]
    with everything_is_large(size=64):
        marked = placement.jit(lambda *args: scanned(on_host, *args), rehearse="gpu")
        assert "one step ahead" in reasons(marked.plan(to_host(stacks), stack[0]))


@pytest.mark.isolated(devices=4)
def test_donated_leaves_of_one_size_may_be_sharded_in_different_ways():
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Explicit,))
    shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P("x"), jax.P())]
    leaves = to_host(jax.device_put([np.ones((8, 64), np.float32)] * 2, shardings))
    double = on_host(lambda leaves: [2 * leaf for leaf in leaves], outputs="host")
    with everything_is_large(size=256):
        doubled = placement.jit(double, donate_argnums=0, rehearse=REHEARSE)(leaves)
    np.testing.assert_array_equal(to_device(doubled), 2)


@pytest.mark.parametrize("optimizer", ["adam", "lamb"])
@pytest.mark.parametrize("steps", [None, 3])
def test_an_update_of_small_stacks_sends_nothing_through_the_device(optimizer, steps):
    optax = pytest.importorskip("optax")
    chosen = getattr(optax, optimizer)(0.1)

    @on_host(outputs="host")
    def apply(weights, state, grads):
        updates, state = chosen.update(grads, state, weights)
        return optax.apply_updates(weights, updates), state

    def train(weights, state, grads):
        if steps is None:
            return apply(weights, state, grads)
        return jax.lax.fori_loop(0, steps, lambda _, run: apply(*run, grads), (weights, state))

    weights = [f32(32, 1024, 1024)] * 3
    stored = to_host((weights, jax.eval_shape(chosen.init, weights), weights))
    assert plan(train, *stored, donate_argnums=(0, 1)).bytes_to_device < 1000


@pytest.mark.gpu
@pytest.mark.isolated
def test_an_export_keeps_the_rest_of_an_array_that_it_writes_in_place():
    write = on_device(lambda cache, row: cache.at[5].set(row), outputs="host")
    f = jax.jit(lambda row: write(to_host(jnp.full((2048, 256), 7.0, jnp.float32)), row))
    row = jnp.ones(256)
    found = to_device(jax.jit(jax.export.export(f)(row).call)(row))
    np.testing.assert_array_equal(found, jnp.full((2048, 256), 7.0).at[5].set(1))
