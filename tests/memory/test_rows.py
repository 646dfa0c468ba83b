"""Of an array in host memory, only the rows that are used cross."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import PlacementError, on_device, on_host, to_device, to_host

pytest.importorskip("optax")
from tests.support.large_programs import ACCESSES, f32

MARKS = {"on_host": on_host, "on_device": on_device}
SPECS = {"one device": None, "rows": ("a",), "both axes": ("a", "b"), "replicated": ()}
SPECS |= {"rows twice": (("a", "b"),)}


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("mark", MARKS)
@pytest.mark.parametrize("spec", SPECS)
@pytest.mark.sampled(1)
def test_each_access_gives_the_unmarked_values_and_moves_little(spec, mark):
    rng = np.random.default_rng(0)
    table, rows = (rng.normal(size=(n, 256)).astype(np.float32) for n in (2048, 32))
    # The first index starts a slice that spans two shards. Others are repeated, or out of bounds.
    ids = np.array([1010, 5, 5, -1, 2047, 4000, *rng.integers(2048, size=26)], np.int32)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("a", "b"))
    where = None if SPECS[spec] is None else jax.NamedSharding(mesh, jax.P(*SPECS[spec]))
    stored = to_host(jax.device_put(table, where))
    for number, (name, (access, outputs)) in enumerate(ACCESSES.items()):
        marked = placement.jit(MARKS[mark](access, outputs=outputs), rehearse="tpu")
        f = jax.jit(lambda *args, f=marked: f(*args)) if number % 2 else marked
        plan = placement.plan(f)(stored, ids, rows)
        assert plan.bytes_to_host + plan.bytes_to_device < table.nbytes / 4, (name, plan)
        found = np.asarray(to_device(f(stored, ids, rows)))
        np.testing.assert_allclose(found, jax.jit(access)(table, ids, rows), 1e-6, err_msg=name)


def test_an_array_that_is_updated_and_then_read_whole_crosses_once():
    def attend(cache, position, new):
        cache = jax.lax.dynamic_update_slice(cache, new, (0, position, 0))
        return cache.sum(1), cache

    cache, new = jnp.ones((2, 1024, 256)), jnp.zeros((2, 1, 256))
    f = placement.jit(on_device(attend, outputs=("device", "host")), rehearse="tpu")
    plan = f.plan(to_host(cache), 3, new)
    assert plan.bytes_to_device == cache.nbytes and plan.bytes_to_host < 2 * new.nbytes
    total, updated = to_device(f(to_host(cache), 3, new))
    np.testing.assert_array_equal(total, 1023)
    np.testing.assert_array_equal(updated, attend(cache, 3, new)[1])


def test_a_shape_moves_between_the_memories_and_lowers_there():
    stored = to_host(jax.eval_shape(lambda: {"w": jnp.zeros((1 << 20, 1 << 20))}))["w"]
    assert jax.typeof(stored).memory_space == jax.memory.Space.Host
    assert jax.typeof(to_device(stored)).memory_space == jax.memory.Space.Device
    f = placement.jit(on_device(lambda w: w[0]))
    assert "pinned_host" in f.lower(stored).as_text()
    assert f.plan(stored).host_bytes >= 4 << 40 > 1000 * f.plan(stored).device_bytes


def test_a_ref_cannot_move():
    with pytest.raises(
        PlacementError, match=r"`to_host` \(test_rows.py:\d+\) got a `Ref`.*ref\[...\]"
    ):
        to_host(jax.new_ref(jnp.ones(2)))


def test_a_plan_checks_and_shows_its_memory():
    plan = placement.jit(lambda x: (x @ x).sum()).plan(f32(1024, 1024))
    assert plan.device_bytes == (8 << 20) + 4 and plan.host_bytes == 0
    assert all("per device: 8.0 MiB" in text for text in (str(plan), plan.to_html()))
    assert f'"device_bytes": {plan.device_bytes}' in plan.to_json()
    plan.check(max_device_bytes=9e6)
    with pytest.raises(PlacementError, match=r"max_device_bytes=8000000, .*8.0 MiB"):
        plan.check(max_device_bytes=8e6)


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("start", [np.uint8(200), np.int8(100), np.uint32(2**32 - 1)])
def test_an_index_of_any_type_finds_its_rows_in_a_sharded_table(start):
    table = np.arange(4096 * 128, dtype=np.float32).reshape(4096, 128)
    where = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("a",)), jax.P("a"))
    rows = lambda t, i: jax.lax.dynamic_slice_in_dim(t, i, 128, allow_negative_indices=False)  # noqa: E731
    found = placement.jit(on_device(rows))(to_host(jax.device_put(table, where)), start)
    np.testing.assert_array_equal(found, jax.jit(rows)(table, start))


@pytest.mark.isolated(devices=4)
def test_a_data_parallel_lookup_on_an_explicit_mesh():
    table, ids = np.arange(4096 * 128.0).reshape(4096, 128), np.arange(0, 4096, 128)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,))):
        stored, split = to_host(jax.device_put(table, jax.P("a"))), jax.device_put(ids, jax.P("a"))
        lookup = placement.jit(on_device(lambda t, i: t.at[i].get(out_sharding=jax.P("a"))))
        # Before 0.12, JAX itself replicates the table before such a gather.
        if jax.__version_info__ >= (0, 12):
            assert lookup.plan(stored, split).bytes_to_device < 4 * table.size / 8
        np.testing.assert_array_equal(lookup(stored, split), table[ids])


def test_a_key_that_a_jitted_function_closes_over_can_move():
    key = jax.random.key(3)
    moved = jax.jit(lambda: to_device(to_host(key)))()
    np.testing.assert_array_equal(jax.random.key_data(moved), jax.random.key_data(key))
