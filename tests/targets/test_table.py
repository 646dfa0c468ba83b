"""The capability table, its page and its probes agree. No compiler is loaded."""

import types

import jax
import jax.extend.backend
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive, primitives
from packaging.version import Version

import placement
from placement._compat.releases import closest_version
from placement._targets import capabilities
from placement._targets.families import FAMILIES, family
from tools import compilers
from tools.capabilities.catalogue import UNPROBED, probes
from tools.capabilities.page import render
from tools.capabilities.screening import screen
from tools.capabilities.table import dumps
from tools.measure_capabilities import PAGE, TABLES, tables

DATA = tables()
# For each target, the releases of JAX whose compiler was measured, oldest first.
VERSIONS = {
    target: sorted((name[4:] for name in DATA if name.startswith(target)), key=Version)
    for target in compilers.TARGETS
}
LEFT_OUT = {name for names in UNPROBED.values() for name in names.split()}
PROBED = {probe.primitive for probe in probes().values()}

each_target = pytest.mark.parametrize("target", compilers.TARGETS)
each_table = pytest.mark.parametrize("table", DATA)


def pairs(listing):
    return {(primitive, name) for primitive, names in listing.items() for name in names}


def in_use(target):
    return f"{target}-{closest_version(VERSIONS[target])}"


def excluded(table):
    return set().union(*map(pairs, DATA[table]["why_not_compute_on"].values()))


def test_the_page_is_rendered_from_the_table():
    assert PAGE.read_text() == render(DATA)


@each_table
def test_the_table_is_as_the_tool_writes_it(table):
    assert (TABLES / f"{table}.json").read_text() == dumps(DATA[table]) + "\n"


def test_each_table_was_measured_with_the_compiler_of_its_release():
    for versions in VERSIONS.values():
        assert set(versions) >= {"0.10.2", "0.11.2", "0.12.1"}
    for version in VERSIONS["gpu"]:
        assert DATA[f"gpu-{version}"]["measured_with"]["jax-cuda13-plugin"] == version
    libtpus = {DATA[f"tpu-{v}"]["measured_with"]["libtpu"] for v in VERSIONS["tpu"]}
    assert len(libtpus) == len(VERSIONS["tpu"])


@pytest.mark.parametrize(
    ("running", "expected"),
    [
        ((0, 10, 2), "0.10.2"),
        ((0, 11, 0), "0.10.2"),
        ((0, 11, 2), "0.11.2"),
        ((99, 0, 0), VERSIONS["tpu"][-1]),
    ],
)
def test_a_jax_takes_the_newest_table_that_is_not_newer_than_it(running, expected, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", running)
    assert capabilities.table.__wrapped__("tpu") == DATA[f"tpu-{expected}"]


@pytest.mark.parametrize("target", [None, "gpu"])
@pytest.mark.parametrize(("vendor", "route"), [("cuda", "compute_on"), ("rocm", "callback")])
def test_the_plan_for_a_gpu_follows_its_vendor(vendor, route, target, monkeypatch):
    client = types.SimpleNamespace(platform="gpu", platform_version=f"PJRT C API\n{vendor} 13000")
    monkeypatch.setattr(jax.extend.backend, "get_backend", lambda: client)
    plan = placement.plan(placement.on_host(jnp.sin), target=target)(
        jax.ShapeDtypeStruct((2,), "f")
    )
    assert (plan.target, [segment.route for segment in plan.host_segments]) == ("gpu", [route])


def test_lowering_for_rocm_takes_the_callback():
    traced = jax.jit(placement.on_host(jnp.sin)).trace(jnp.ones(2))
    with pytest.raises(placement.PlacementError, match=r"takes the callback route.* on rocm"):
        traced.lower(lowering_platforms=("rocm",))


def test_every_public_primitive_is_probed_or_left_out_for_a_reason():
    public = {
        value.name
        for module in (primitives, jax.lax, jax.lax.linalg, jax.random)
        for value in vars(module).values()
        if isinstance(value, Primitive)
    }
    assert public - PROBED - LEFT_OUT == set()
    assert not PROBED & LEFT_OUT


@each_table
def test_every_probed_primitive_has_one_verdict_per_family(table):
    passed = pairs(DATA[table]["compute_on"])
    assert not passed & excluded(table)
    judged = {primitive for primitive, _ in passed | excluded(table)}
    # An older JAX lacks some primitives.
    assert judged == PROBED if table.endswith(VERSIONS[table[:3]][-1]) else judged <= PROBED
    assert {name for _, name in passed} <= set(FAMILIES) - {"other"}


@each_table
def test_everyday_operations_take_compute_on(table):
    for primitive in ("add", "exp", "dot_general", "reduce_sum", "sort", "gather", "cond"):
        assert {"float32", "bfloat16"} <= set(DATA[table]["compute_on"][primitive])
    assert "key" in DATA[table]["compute_on"]["random_bits"]


@each_table
def test_lapack_never_takes_compute_on(table):
    assert not {"eig", "eigh", "qr", "cholesky", "schur", "svd"} & set(DATA[table]["compute_on"])


@each_table
def test_only_what_the_device_lacks_is_moved(table):
    moved = DATA[table]["not_on_device"]
    assert "float32" in moved["schur"]
    assert ("eig" in moved) == table.startswith("tpu")
    for primitive in ("add", "cholesky", "conv_general_dilated", "dot_general", "lu", "svd"):
        assert "float32" not in moved.get(primitive, ())


@each_target
@pytest.mark.sampled(1)
def test_nothing_allowed_in_compute_on_calls_lapack_in_this_jax(target):
    allowed = pairs(DATA[in_use(target)]["compute_on"])
    for probe in probes().values():
        if probe.dtype == "float32" and (screening := screen(probe, target)):
            calls = [call for call in screening.cpu_calls if "ffi" in call]
            assert not calls or (probe.primitive, screening.family) not in allowed, probe.name


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        (["bool"], "bool"),
        (["uint32", "bool"], "int32"),
        (["uint8", "int32"], "small_int"),
        (["float32", "int32"], "float32"),
        (["float32", "int64"], "int64"),
        ([jnp.bfloat16, jnp.float32], "bfloat16"),
        (["float32", "complex64"], "complex64"),
        (["float64", "complex64"], "float64"),
        ([jnp.float8_e5m2, "float64"], "float8"),
        ([jnp.int4, "float32"], "other"),
        ([jax.dtypes.float0], "other"),
        ([None, "float32"], "other"),
        ([], "other"),
    ],
)
def test_the_most_exotic_dtype_names_the_family(dtypes, expected):
    assert family(dtypes) == family(reversed(dtypes)) == expected


@pytest.mark.parametrize(
    ("impl", "expected"), [("threefry2x32", "key"), ("rbg", "rbg_key"), ("unsafe_rbg", "rbg_key")]
)
def test_keys_are_told_apart_by_their_generator(impl, expected):
    assert family([jax.random.key(0, impl=impl).dtype, "uint32"]) == expected


@each_target
def test_a_compiler_is_not_loaded_without_its_environment(target, monkeypatch):
    monkeypatch.setattr("jax.experimental.topologies.get_topology_desc", None)
    for name in compilers.environment(target):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(RuntimeError, match="Start this process with"):
        compilers.devices(compilers.REFERENCE[target])


@pytest.mark.parametrize("version", sorted({*VERSIONS["gpu"]} & {*VERSIONS["tpu"]}))
def test_loops_and_double_precision_take_compute_on_only_on_a_gpu(version):
    for pair in (("scan", "float32"), ("while", "float32"), ("mul", "float64")):
        assert pair in pairs(DATA[f"gpu-{version}"]["compute_on"])
        assert pair in excluded(f"tpu-{version}")
