"""The capability table, its page and its probes agree. No compiler is loaded."""

import json

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import Primitive, primitives

from placement._targets.families import FAMILIES, family
from tools import compilers
from tools.capabilities.catalogue import UNPROBED, probes
from tools.capabilities.page import render
from tools.capabilities.screening import screen
from tools.capabilities.table import dumps
from tools.measure_capabilities import PAGE, TABLE

DATA = json.loads(TABLE.read_text())
LEFT_OUT = {name for names in UNPROBED.values() for name in names.split()}
PROBED = {probe.primitive for probe in probes().values()}

each_target = pytest.mark.parametrize("target", compilers.TARGETS)


def pairs(listing):
    return {(primitive, name) for primitive, names in listing.items() for name in names}


def excluded(target):
    return set().union(*map(pairs, DATA[target]["why_not_compute_on"].values()))


def test_the_page_is_rendered_from_the_table():
    assert PAGE.read_text() == render(DATA)


def test_the_table_is_as_the_tool_writes_it():
    assert TABLE.read_text() == dumps(DATA) + "\n"


def test_every_public_primitive_is_probed_or_left_out_for_a_reason():
    public = {
        value.name
        for module in (primitives, jax.lax, jax.lax.linalg, jax.random)
        for value in vars(module).values()
        if isinstance(value, Primitive)
    }
    assert public - PROBED - LEFT_OUT == set()
    assert not PROBED & LEFT_OUT


@each_target
def test_every_probed_primitive_has_one_verdict_per_family(target):
    passed = pairs(DATA[target]["compute_on"])
    assert not passed & excluded(target)
    assert {primitive for primitive, _ in passed | excluded(target)} == PROBED
    assert {name for _, name in passed} <= set(FAMILIES) - {"other"}


@each_target
def test_everyday_operations_take_compute_on(target):
    for primitive in ("add", "exp", "dot_general", "reduce_sum", "sort", "gather", "cond"):
        assert {"float32", "bfloat16"} <= set(DATA[target]["compute_on"][primitive])
    assert "key" in DATA[target]["compute_on"]["random_bits"]


@each_target
def test_lapack_never_takes_compute_on(target):
    assert not {"eig", "eigh", "qr", "cholesky", "schur", "svd"} & set(DATA[target]["compute_on"])


@each_target
def test_only_what_the_device_lacks_is_moved(target):
    moved = DATA[target]["not_on_device"]
    assert "float32" in moved["schur"]
    assert ("eig" in moved) == (target == "tpu")
    for primitive in ("add", "cholesky", "conv_general_dilated", "dot_general", "lu", "svd"):
        assert "float32" not in moved.get(primitive, ())


@each_target
def test_nothing_allowed_in_compute_on_calls_lapack_in_this_jax(target):
    allowed = pairs(DATA[target]["compute_on"])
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
        compilers.devices(target)


def test_loops_and_double_precision_take_compute_on_only_on_a_gpu():
    for pair in (("scan", "float32"), ("while", "float32"), ("mul", "float64")):
        assert pair in pairs(DATA["gpu"]["compute_on"])
        assert pair in excluded("tpu")
