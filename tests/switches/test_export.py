"""`jax.export` takes `compute_on` segments, and refuses callbacks with a reason."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export

import placement
from placement import PlacementError, on_host
from tests.support import assert_same, on_cpu
from tests.support.processes import ON_GPU, run_script
from tests.support.ways import both_jits

X = np.float32([3, 1, 2])
MATRIX = np.outer(X, X + 1)
PLATFORMS = [("cpu",), ("tpu",), ("cuda",), ("cpu", "cuda", "tpu")]
each_platform = pytest.mark.parametrize("platforms", PLATFORMS, ids="+".join)


def program(mark):
    return lambda x: mark(lambda x: jnp.sin(x) * x.shape[0])(x + 1) * 2


unmarked = program(lambda fun: fun)


def called(exported, x):
    """On the GPU if there is one and the export is for it, and otherwise on a CPU."""
    return exported.call(x) if "cuda" in exported.platforms else on_cpu(exported.call, x)


@both_jits
@each_platform
@pytest.mark.parametrize("x", [X, MATRIX], ids=["vector", "matrix"])
def test_a_compute_on_segment_is_exported_as_host_code(way, platforms, x):
    exported = export.export(way(program(on_host)), platforms=platforms)(x)
    assert exported.platforms == platforms
    if platforms != ("cpu",):
        assert '_xla_compute_type = "host"' in exported.mlir_module()
    if "cpu" in platforms or (ON_GPU and "cuda" in platforms):
        assert_same(called(exported, x), unmarked(x))


@both_jits
@pytest.mark.parametrize("platforms", [PLATFORMS[0], PLATFORMS[-1]], ids="+".join)
def test_a_symbolic_shape_reaches_the_body(way, platforms):
    shape = jax.ShapeDtypeStruct(export.symbolic_shape("n"), jnp.float32)
    exported = export.export(way(program(on_host)), platforms=platforms)(shape)
    for x in (X, np.tile(X, 3)):
        assert_same(called(exported, x), unmarked(x))


@both_jits
def test_an_exported_function_has_its_derivative(way):
    exported = export.export(way(program(on_host)))(X)
    assert_same(jax.vjp(exported.call, X)[1](X), jax.vjp(unmarked, X)[1](X))


def test_a_serialized_function_runs_in_a_process_without_placement(tmp_path):
    pytest.importorskip("flatbuffers")
    path = tmp_path / "program"
    path.write_bytes(export.export(placement.jit(program(on_host)))(X).serialize())
    script = """
        import pathlib, sys, jax, numpy as np
        sys.modules["placement"] = None
        exported = jax.export.deserialize(bytearray(pathlib.Path(sys.argv[1]).read_bytes()))
        print(*exported.call(np.float32([3, 1, 2])).tolist())
    """
    assert_same(np.float32(run_script(script, path).stdout.split()), unmarked(X))


def negate(x):
    return -x


CALLBACKS = {
    "traced": on_host(negate, via="callback"),
    "python": on_host.python(negate, returns=lambda x: x),
    "effect": on_host.effect(negate, returns=lambda x: x),
}


@both_jits
@each_platform
@pytest.mark.parametrize("fun", CALLBACKS.values(), ids=CALLBACKS)
@pytest.mark.parametrize("shape", ["3", "n"])
def test_a_callback_is_refused_by_name_with_a_reason(way, platforms, fun, shape):
    x = jax.ShapeDtypeStruct(export.symbolic_shape(shape), jnp.float32)
    with pytest.raises(
        PlacementError, match=r"`negate`.*cannot be exported.*lives in this process"
    ):
        export.export(way(fun), platforms=platforms)(x)


def test_a_refusal_names_the_operation_that_needs_the_callback():
    spectrum = placement.jit(on_host(lambda x: jnp.linalg.eigvals(jnp.diag(x)).real, name="f"))
    assert called(export.export(spectrum, platforms=["cpu"])(X), X).tolist() == X.tolist()
    with pytest.raises(PlacementError, match=r"eig .*tpu.*cannot be exported"):
        export.export(spectrum, platforms=["cpu", "tpu"])(X)
