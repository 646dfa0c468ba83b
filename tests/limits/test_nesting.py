"""Python bodies nest 16 deep, and past that the error says so."""

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import PlacementError, on_host
from tests.support.ways import RAISING, WAYS

pytestmark = pytest.mark.isolated(timeout=120)

LIMIT = 16
each_caller = pytest.mark.parametrize("caller", RAISING)
each_mark = pytest.mark.parametrize("mark", ["python", "effect"])


def nested(depth, mark, caller):
    """A function that adds 1 in each of `depth` bodies, one inside the other."""
    inner = nested(depth - 1, mark, caller) if depth > 1 else jnp.asarray
    return WAYS[caller](getattr(on_host, mark)(lambda x: inner(x) + 1, returns=lambda x: x))


@each_caller
@each_mark
@pytest.mark.sampled(2)
def test_bodies_nest_up_to_the_limit(mark, caller):
    assert nested(LIMIT, mark, caller)(jnp.zeros(2)).tolist() == [LIMIT, LIMIT]


@each_caller
@pytest.mark.sampled(1)
def test_one_more_is_refused_by_naming_the_limit(caller):
    with pytest.raises(PlacementError, match=f"inside {LIMIT} other Python bodies.*limit"):
        nested(LIMIT + 1, "python", caller)(jnp.zeros(2))


@each_caller
@each_mark
@pytest.mark.parametrize("timeout", [None, 100])
@pytest.mark.sampled(1)
def test_a_body_that_calls_itself_without_end_is_an_error_and_can_be_called_again(
    mark, caller, timeout
):
    entered = []

    @WAYS[caller]
    @getattr(on_host, mark)(returns=lambda n: n, timeout=timeout)
    def countdown(n):
        entered.append(n)
        return n if n == 0 else countdown(n - 1)

    with pytest.raises(PlacementError, match=rf"`countdown`.*{LIMIT}.*calls itself"):
        countdown(jnp.int32(-1))
    assert len(entered) == LIMIT
    assert countdown(jnp.int32(3)) == 0


def test_endless_recursion_through_plain_jit_carries_the_same_message():
    @jax.jit
    @on_host.python(returns=lambda x: x)
    def forever(x):
        return forever(x)

    with pytest.raises(jax.errors.JaxRuntimeError, match=f"inside {LIMIT} other Python bodies"):
        forever(jnp.zeros(2)).block_until_ready()


@each_caller
def test_a_traced_body_that_calls_itself_without_end_is_a_recursion_error(caller):
    @on_host
    def forever(x):
        return forever(x + 1)

    with pytest.raises(RecursionError):
        WAYS[caller](forever)(jnp.zeros(2))


def test_traced_bodies_do_not_count_towards_the_limit():
    fun = jnp.negative
    for _ in range(2 * LIMIT):
        fun = on_host(fun, via="callback")
    assert placement.jit(fun)(jnp.ones(2)).tolist() == [-1, -1]
