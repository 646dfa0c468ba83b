"""Whole programs give the unmarked values under each accelerator's rules."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support import mixed_programs
from tests.support.examples import FOLDER, each_example
from tests.support.processes import DOUBLE, run_script
from tests.support.ways import UNREHEARSED, WAYS, each_double
from tools import corpus

pytestmark = [
    each_double,
    pytest.mark.skipif(bool(DOUBLE), reason="these tests choose their own doubles"),
]
on_four = pytest.mark.isolated(devices=4, timeout=300)
# `tests/gpu` and `tests/test_examples.py` run these there.
elsewhere_on_a_gpu = pytest.mark.cpu
_expected = functools.cache(corpus.expected)


@pytest.fixture
def expected(name):
    return _expected(name)


@on_four
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("name", corpus.PROGRAMS)
@pytest.mark.sampled(1)
@elsewhere_on_a_gpu
def test_the_corpus(name, count, expected, double):
    corpus.check(name, expected, jax.devices()[:count])


@on_four
@pytest.mark.parametrize("number", range(int(os.environ.get("PLACEMENT_PROGRAMS", 10))))
@pytest.mark.sampled(1)
@elsewhere_on_a_gpu
def test_generated_programs(number, double):
    # Each double gets programs of its own.
    mixed_programs.check(mixed_programs.generate(2 * number + (double == "tpu")))


# The other example starts processes of its own, whose CPU clients talk to each other.
@each_example("two_processes")
@pytest.mark.slow
@elsewhere_on_a_gpu
def test_examples_check_their_own_results(name, double):
    arguments = [1] * (name == "eig_loop")
    assert run_script(FOLDER / f"{name}.py", *arguments, double=double, timeout=240).stdout


@on_four
@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("kind", ["traced", "python"])
@pytest.mark.parametrize(
    "dtype", ["int2", "uint4", "float4_e2m1fn", "int64", "float64", "complex64", "complex128"]
)
@pytest.mark.sampled(7)
def test_every_bit_crosses(dtype, kind, count, double):
    values = {
        "i": [1, -2, -1],
        "f": [-0.0, np.inf, np.nan],
        "c": [complex(-0.0, np.inf), 1e-30j, 3],
    }
    x = np.array(values.get(np.dtype(dtype).kind, [1, 0, 1])).astype(dtype)
    if x.itemsize >= 8 and dtype != "complex64":
        x[2] = 2**62 + 1 if dtype == "int64" else 1 + 2.0**-50
    seen = []
    body = {
        "traced": on_host(lambda a, b: (a[::-1], b), via="callback"),
        "python": on_host.python(
            lambda a, b: (seen.append(a) or a[::-1], b), returns=lambda *xs: xs
        ),
    }[kind]
    everywhere = jax.NamedSharding(corpus.mesh_of(jax.devices()[:count]), jax.P())
    with jax.enable_x64(x.itemsize >= 8):
        flipped, scalar = placement.jit(body)(*jax.device_put((x, x[2]), everywhere))
    assert np.asarray(flipped).tobytes() == x[::-1].tobytes()
    assert np.asarray(scalar).tobytes() == x[2].tobytes()
    assert [a.tobytes() for a in seen] == [x.tobytes()] * (kind == "python")


@on_four
@pytest.mark.parametrize("jit", UNREHEARSED)
@pytest.mark.parametrize("kind", ["compute_on", "callback", "python", "explicit"])
def test_a_dot_algorithm_that_the_host_lacks_gives_full_float32(kind, jit, double):
    x = 1 + np.arange(16, dtype=np.float32).reshape(4, 4) * 2**-16
    marked = {
        "python": on_host.python(jnp.matmul, returns=lambda a, _: a),
        "explicit": on_host(functools.partial(jnp.matmul, precision="TF32_TF32_F32_X3")),
    }.get(kind) or on_host(jnp.matmul, via=kind)
    with jax.default_matmul_precision("TF32_TF32_F32"):
        np.testing.assert_allclose(WAYS[jit](marked)(x, x), x.astype(float) @ x, rtol=1e-6)
