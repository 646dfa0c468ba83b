"""A body that fails on one shard fails the call, leaves no device waiting, and spoils nothing."""

import jax
import numpy as np
import pytest
from jax import lax

from placement import on_host
from tests.devices.meshes import DATA, eight_devices, mesh_of, per_shard, split
from tests.support import program_fails
from tests.support.ways import BOTH_JITS, WAYS

pytestmark = eight_devices

BAD = np.where(DATA == 15, -100, DATA)


class Refusal(Exception):
    pass


def picky(x):
    if (x < 0).any():
        raise Refusal("negative input")
    return x


def then_sum(x):
    return x + lax.psum(x, "i")


def in_scan(body, x):
    return lax.scan(lambda c, _: (then_sum(body(c)), None), x, length=3)[0]


def in_cond(body, x):
    return lax.cond(lax.axis_index("i") > 3, body, lambda x: x, x)


def in_while(body, x):
    # The body's result drives the loop, so a failed shard that went on with zeros would not end.
    return lax.while_loop(lambda c: c[0] < 20, lambda c: body(c) + 3, x)


AGREEING = {"before a collective": lambda body, x: then_sum(body(x)), "in a scan": in_scan}
DIVERGING = {
    "in a cond": in_cond,
    "in a while": in_while,
    "in a cond in a scan": lambda body, x: lax.fori_loop(0, 3, lambda _, c: in_cond(body, c), x),
}


def assert_fails_and_recovers(make, kind, jit, mesh):
    """`make(body)` is a program. Its unmarked twin gives the values expected after a failure."""
    program = WAYS[jit](make(getattr(on_host, kind)(picky, returns=lambda x: x)))
    expected = jax.jit(make(lambda x: x))(split(mesh))
    for _ in range(2):
        with (
            pytest.raises(Refusal, match="negative input")
            if jit == "placement"
            else program_fails("negative input")
        ):
            program(split(mesh, BAD)).block_until_ready()
        np.testing.assert_array_equal(program(split(mesh)), expected)


each_body = pytest.mark.parametrize("kind", ["python", "effect"])
each_jit = pytest.mark.parametrize("jit", BOTH_JITS)
each_check = pytest.mark.parametrize("check_vma", [True, False])


@each_body
@each_jit
@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
@pytest.mark.sampled(1)
def test_failure_on_the_whole_array(axis_type, kind, jit):
    mesh = mesh_of(axis_type)
    assert_fails_and_recovers(lambda body: lambda x: (body(x) * x).sum(), kind, jit, mesh)


@each_body
@each_jit
@each_check
@pytest.mark.parametrize("where", AGREEING)
@pytest.mark.sampled(1)
def test_failure_on_one_shard(where, check_vma, kind, jit):
    def make(body):
        return per_shard(lambda x: AGREEING[where](body, x), mesh_of(), check_vma=check_vma)

    assert_fails_and_recovers(make, kind, jit, mesh_of())


@each_body
@each_jit
@each_check
@pytest.mark.parametrize("where", DIVERGING)
@pytest.mark.sampled(2)
def test_failure_under_control_flow_that_differs_between_shards(where, check_vma, kind, jit):
    def make(body):
        return per_shard(
            lambda x: then_sum(DIVERGING[where](body, x)), mesh_of(), check_vma=check_vma
        )

    assert_fails_and_recovers(make, kind, jit, mesh_of())


@each_jit
def test_failure_in_a_partly_manual_shard_map(jit):
    mesh = mesh_of(i=4, j=2)

    def make(body):
        return per_shard(lambda x: then_sum(body(x)), mesh, axis_names={"i"})

    assert_fails_and_recovers(make, "python", jit, mesh)


@pytest.mark.parametrize("exact", [True, False])
def test_failure_of_an_effect_that_returns_nothing(exact):
    def check(x):
        picky(x)

    def make(_):
        effect = on_host.effect(check, exact=exact)
        return per_shard(lambda x: (effect(x), then_sum(x))[1], mesh_of())

    assert_fails_and_recovers(make, "effect", "placement", mesh_of())
