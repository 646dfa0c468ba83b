"""Marks in programs on two devices."""

import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import placement
from placement import on_host

pytestmark = pytest.mark.isolated(devices=2)

MARKS = {
    "python": on_host.python(returns=lambda x: x),
    "callback": on_host(via="callback"),
    "auto": on_host,
}


def split_in_two(axis_type):
    mesh = jax.make_mesh((2,), ("i",), axis_types=(AxisType[axis_type],))
    return mesh, jax.device_put(np.arange(4, dtype=np.int32), jax.NamedSharding(mesh, jax.P("i")))


@pytest.mark.parametrize("jitted", [True, False])
@pytest.mark.parametrize(
    ("mark", "axis_type"), [*((mark, "Auto") for mark in MARKS), ("python", "Explicit")]
)
def test_a_result_combines_with_a_sharded_input_and_is_sharded_like_it(mark, axis_type, jitted):
    """jax#38164"""
    _, x = split_in_two(axis_type)

    def program(x):
        return MARKS[mark](lambda x: x.cumsum())(x) + x

    result = placement.jit(program)(x) if jitted else program(x)
    assert result.tolist() == [0, 2, 5, 9]
    assert result.sharding.is_equivalent_to(x.sharding, 1)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.parametrize("mark", ["python", "effect", "traced"])
def test_a_sum_of_one_shard_is_not_taken_for_replicated(mark, axis_type):
    """jax#30619"""
    mesh, x = split_in_two(axis_type)
    options = {"via": "callback"} if mark == "traced" else {"returns": jnp.int32(0)}
    total = getattr(on_host, mark, on_host)(lambda x: x.sum(), **options)

    def replicated(fun):
        return placement.jit(jax.shard_map(fun, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P()))

    for fun in (jnp.sum, total):
        with pytest.raises(ValueError, match="require replication"):
            replicated(fun)(x)
    assert replicated(lambda x: jax.lax.psum(total(x), "i"))(x) == 6


@pytest.mark.parametrize("bar_is_inside", [True, False])
def test_a_loop_in_shard_map_has_one_progress_bar(bar_is_inside):
    """jax-tqdm#31"""
    pytest.importorskip("tqdm")
    mesh, x = split_in_two("Auto")
    screen = io.StringIO()
    bar = placement.progress(file=screen, bar_format="{n}/{total}")
    shard = jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))

    def count(x):
        return jax.lax.fori_loop(0, 50, lambda _, x: x + 1, x)

    program = shard(bar(count)) if bar_is_inside else bar(shard(count))
    assert placement.jit(program)(x).tolist() == [50, 51, 52, 53]
    # tqdm redraws a bar after a carriage return, and ends it with a newline.
    finished = [line.split("\r")[-1].strip() for line in screen.getvalue().split("\n")]
    assert finished == ["50/50", ""]
