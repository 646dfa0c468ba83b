"""What a user declares, or plainly intends, takes effect or gets a word."""

import inspect
import pickle
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.sparse.linalg import spsolve

import placement
from placement import PlacementError, on_device, on_host
from tests.support.processes import run_script
from tests.support.ways import UNREHEARSED, WAYS, both_jits, like_first, settled, three_ways


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("way", UNREHEARSED)
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_result_has_its_declared_sharding(kind, way):
    mesh = jax.make_mesh((4,), ("d",), (getattr(jax.sharding.AxisType, kind),))
    rows = jax.NamedSharding(mesh, jax.P("d"))
    returns = jax.ShapeDtypeStruct((16,), jnp.float32, sharding=rows)
    total = on_host.python(lambda x: x.sum(1), returns=returns, jacobian="finite_difference")
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones((16, 3)), rows)
        result = WAYS[way](total)(x)
        slope = WAYS[way](jax.grad(lambda x: total(x).sum()))(x)
    assert result.sharding.is_equivalent_to(rows, 1) and result.tolist() == [3] * 16
    np.testing.assert_allclose(slope, np.ones((16, 3)), rtol=1e-4)


@pytest.mark.isolated(devices=4)
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_declared_sharding_that_cannot_apply_gets_a_warning(kind):
    mesh = jax.make_mesh((4,), ("d",), (getattr(jax.sharding.AxisType, kind),))
    rows = jax.NamedSharding(mesh, jax.P("d"))
    f = on_host.python(np.copy, returns=lambda x: x.update(sharding=rows))
    with pytest.warns(UserWarning, match=r"`copy`.*not applied.*not on that mesh"):
        assert jax.jit(f)(jnp.ones(8)).tolist() == [1] * 8
    with pytest.warns(UserWarning, match="JAX refuses it"), jax.set_mesh(mesh):
        assert jax.jit(f)(jnp.ones(6)).tolist() == [1] * 6


def test_a_product_with_a_jacobian_keeps_the_width_that_it_was_traced_in():
    rule = lambda x: (np.sin(x), lambda g: (g * np.cos(x),))  # noqa: E731
    sin = like_first(np.sin, vjp=rule, jacobian=lambda x: np.diag(np.cos(x)))

    def slope(x):
        with jax.enable_x64(True):
            x = x.astype(np.float64)
            return jax.jvp(sin, (x,), (jnp.ones_like(x),))[1].astype(np.float32)

    np.testing.assert_allclose(placement.jit(slope)(jnp.arange(3.0)), np.cos([0, 1, 2]), 1e-6)


def test_numpy_integers_still_serve_where_an_int32_or_their_value_is_needed():
    count = on_host(lambda i, n: jax.lax.fori_loop(i, n, lambda _, x: x + 1, 0.0), x64=True)
    assert placement.jit(lambda i: count(i, np.int64(3)))(jnp.int32(1)) == 2
    span = on_host(lambda t: jnp.ones(int(t[1] - t[0])), x64=True)
    assert span(np.array([2**40, 2**40 + 3])).shape == (3,)


@pytest.mark.parametrize("mark", [on_host, on_device, on_host.python, on_host.effect], ids=repr)
def test_a_mark_can_be_pickled_and_be_the_attribute_of_a_class(mark):
    holder = type("Holder", (), {"mark": mark})()
    assert pickle.loads(pickle.dumps(mark)) is mark is holder.mark


def test_a_result_that_is_declared_in_host_memory_gets_a_warning():
    returns = placement.to_host(jax.ShapeDtypeStruct((2,), jnp.float32))
    with pytest.warns(UserWarning, match=r"`sin`.*host memory.*`to_host`") as caught:
        on_host.python(np.sin, returns=returns)(jnp.ones(2))
    assert caught[0].filename == __file__


def store(table, row):
    table[1] = row


@pytest.mark.isolated
@three_ways
def test_an_effect_that_writes_to_a_numpy_argument_is_told_that_this_is_lost(way):
    table = np.zeros((4, 2), np.float32)
    with pytest.warns(UserWarning, match=r"`store`.*gets a copy.*close over"):
        settled(way(lambda row: on_host.effect(store)(table, row)), jnp.ones(2))
    # These are not meant for the caller, or write nothing.
    settled(way(lambda row: on_host.effect(store)(jnp.asarray(table), row)), jnp.ones(2))
    settled(way(lambda row: on_host.effect(np.add)(table, row)), jnp.ones(2))


@pytest.mark.isolated(devices=4)
@both_jits
def test_a_type_without_a_zero_is_shared_between_devices(way):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("x",)), jax.P("x"))
    x = jax.device_put(np.exp2(np.arange(8.0)).astype(jnp.float8_e8m0fnu), rows)
    assert np.asarray(way(like_first(np.copy))(x)).tobytes() == np.asarray(x).tobytes()


@three_ways
@pytest.mark.parametrize("dtype", ["int64", "uint64", ">i8", ">f8", ">c16"])
def test_a_numpy_value_keeps_its_64_bits_however_it_is_stored(dtype, way):
    area = on_host(lambda n: (1.0 * (n * n)).sum().real, x64=True)
    for n in (np.array([100_000], dtype), np.array([[3_000_000_000, 0]], dtype).T):
        np.testing.assert_allclose(way(lambda n=n: area(n))(), float(n.real.max()) ** 2, rtol=1e-6)


def test_explicit_64_bit_arrays_stay_so():
    script = """
        import jax, jax.numpy as jnp, placement
        from placement import on_host
        jax.config.update("jax_explicit_x64_dtypes", "allow")
        with jax.enable_x64(True):
            x, double = jnp.array([1 + 1e-12]), lambda x: x + x
        marks = [on_host(double, **options) for options in ({"via": "callback"}, {"x64": True})]
        marks += [on_host.python(double, returns=it) for it in (lambda x: x, "probe", x)]
        for f in marks:
            for way in (f, jax.jit(f), placement.jit(f), placement.jit(f, rehearse="tpu")):
                assert way(x).tolist() == [2 + 2e-12], (f, way)
    """
    run_script(script, env={"PYTHONWARNINGS": "error::UserWarning"})


@pytest.mark.cpu
@pytest.mark.isolated
@three_ways
@pytest.mark.parametrize("via", ["auto", "callback"])
def test_one_of_jaxs_own_callbacks_works_in_a_64_bit_region(via, way):
    columns, starts = np.int32([0, 1, 1, 2]), np.int32([0, 2, 3, 4])
    solve = on_host(lambda data, b: spsolve(data, columns, starts, b), x64=True, via=via)
    found = way(solve)(jnp.array([2.0, 1, 4, 5]), jnp.array([1.0, 2, 3]))
    np.testing.assert_allclose(found, [0.25, 0.5, 0.6], rtol=1e-6)


def test_jit_refuses_a_generator_function_as_jax_does():
    def steps(x):
        yield x

    for jit in (jax.jit, placement.jit):
        with pytest.raises(TypeError, match="generator"):
            jit(steps)


def test_the_options_of_jit_may_be_iterators():
    log, x = on_host.effect(lambda x: None), jnp.ones(3)
    options = {"static_argnames": iter(["n"]), "donate_argnames": iter(["x"])}
    f = placement.jit(lambda x, n: log(x) or x * len(range(n)), **options)
    assert f(x, n=2).tolist() == [2] * 3 and x.is_deleted()


@pytest.mark.isolated
def test_an_option_may_be_any_number_that_passes_its_check():
    options = {"workers": np.int64(2), "pullbacks": np.int8(3), "timeout": Fraction(90, 2)}
    f = like_first(np.copy, vjp=lambda x: (x, lambda g: (g,)), argnums=np.int32(0), **options)
    assert placement.jit(jax.vmap(jax.grad(f)))(jnp.ones(2)).tolist() == [1, 1]


@pytest.mark.parametrize("mark", [on_host, on_device, on_host.python, on_host.effect])
def test_each_option_is_in_the_signature_and_the_help_and_no_other_is_taken(mark):
    first, *options = inspect.signature(mark).parameters
    assert first == "fun" and "name" in options
    assert all(f"\n    {option}: " in inspect.getdoc(mark) for option in options)
    with pytest.raises(TypeError, match=r"test_intentions.*'nmae'.*name") as caught:
        mark(nmae="x")
    assert isinstance(caught.value, PlacementError)


def test_a_folder_whose_name_ends_in_packages_is_still_the_users():
    names = {"placement": placement, "jnp": jnp}
    code = "plan = placement.plan(lambda x: placement.on_host(jnp.sin)(x))(jnp.ones(3))"
    exec(compile(code, "/home/ml-packages/train.py", "exec"), names)
    assert names["plan"].host_segments[0].source == "train.py:1"


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        *[(value, "float32") for value in (1.5, 2, True, np.float64(1e300), np.array(2, np.int64))],
        *[(value, "int8") for value in (-128, True, np.int8(3), np.int64(5))],
        (2**70, "float32"),
        (1 + 2j, "complex64"),
        (np.bool_(True), "bool"),
    ],
    ids=repr,
)
def test_a_result_is_cast_without_a_warning(given, dtype):
    with np.errstate(all="raise"):
        found = on_host.python(lambda: given, returns=np.dtype(dtype))()
    with np.errstate(over="ignore"):
        assert found.dtype == dtype and found == np.array(given).astype(dtype)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [(128, "int8"), (-1, "uint32"), (1.0, "int32"), (1, "bool"), (1j, "float32")],
)
def test_a_result_that_would_change_is_refused(given, dtype):
    with pytest.raises(PlacementError, match="declared"):
        on_host.python(lambda: given, returns=np.dtype(dtype))()
