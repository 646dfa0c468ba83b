"""An exception in a Python body reaches the caller, and the process carries on."""

import concurrent.futures
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_host
from tests.support import program_fails
from tests.support.ways import both_jits, like_first, logger, raising_ways, settled


class Negative(Exception):
    """Cannot be rebuilt from its message."""

    def __init__(self, value, unit):
        super().__init__(f"{value} {unit} is négative")
        self.value = value


def check(x):
    if x < 0:
        raise Negative(int(x), "m") from KeyError("cause")
    return x


checked = like_first(check)
PROGRAMS = {
    "alone": checked,
    "timed": like_first(check, timeout=60),
    "fused": lambda x: like_first(np.copy)(checked(on_host(jnp.round)(x))),
    "scan": lambda x: lax.map(checked, jnp.stack([1.0, x]))[1],
    "cond": lambda x: lax.cond(x < 9, checked, jnp.sin, x),
    "while": lambda x: lax.while_loop(lambda y: checked(y) < 2, lambda y: y + 1, x),
    "vmap": lambda x: jax.vmap(checked)(jnp.stack([1.0, x]))[1],
    "inner jit": lambda x: placement.jit(checked)(x),
    "inside a body": like_first(placement.jit(checked)),
    "pullback": lambda x: jax.vjp(like_first(abs, vjp=lambda y: (y, lambda g: (check(g),))), x)[1](
        x
    )[0],
    "effect": lambda x: (on_host.effect(check)(x), x)[1],
    "unread effect": lambda x: (on_host.effect(check, returns=np.float32(0))(x), x)[1],
    "inexact effect": lambda x: (on_host.effect(check, exact=False)(x), x)[1],
}
# Called eagerly, `lax` control flow is a plain `jax.jit`.
CASES = [(name, "jit") for name in PROGRAMS]
CASES += [(name, "tpu") for name in PROGRAMS]
CASES += [(name, "eager") for name in PROGRAMS if name not in ("scan", "cond", "while")]


@pytest.mark.parametrize(("name", "how"), CASES)
@pytest.mark.sampled(19)
def test_the_call_raises_the_exception_itself_and_the_next_call_works(name, how):
    f = PROGRAMS[name]
    if how != "eager":
        f = placement.jit(f, rehearse="tpu" if how == "tpu" else None)
    for _ in range(2):
        with pytest.raises(Negative, match="-3 m is négative") as caught:
            f(jnp.float32(-3))
        assert caught.value.value == -3
        assert traceback.extract_tb(caught.tb)[-1].name == "check"
        assert f(jnp.float32(2)) == 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_plain_jit_quotes_the_message_and_the_traceback(name):
    f = jax.jit(PROGRAMS[name])
    for _ in range(2):
        with program_fails(r"(?s)in check\n.*Negative: -3 m is négative"):
            settled(f, jnp.float32(-3))
        assert settled(f, jnp.float32(2)) == 2


@raising_ways
def test_the_exception_keeps_its_cause_and_gains_the_segments_name_and_the_call_site(way):
    lines = []
    marked = like_first(check, name="depth")

    def f(x):
        lines.append(sys._getframe().f_lineno + 1)
        return marked(x)

    with pytest.raises(Negative) as caught:
        way(f)(-1.0)
    assert isinstance(caught.value.__cause__, KeyError)
    (note,) = caught.value.__notes__
    assert "`depth`" in note
    assert f"test_exceptions.py:{lines[0]}" in note


@raising_ways
@pytest.mark.parametrize("kind", [StopIteration, SystemExit, KeyboardInterrupt, TimeoutError])
@pytest.mark.parametrize("batching", [lambda f: f, jax.vmap], ids=["alone", "vmap"])
def test_exceptions_that_python_treats_specially_are_not_swallowed(way, kind, batching):
    error = kind("special")

    def body(x):
        raise error

    with pytest.raises(kind) as caught:
        way(batching(like_first(body)))(jnp.ones(2))
    assert caught.value is error


@pytest.mark.parametrize("transform", [jax.vmap, lambda f: jax.vmap(jax.grad(f))])
def test_eager_transformations_of_a_placement_jit_raise_it_too(transform):
    f = placement.jit(lambda x: x * checked(lax.stop_gradient(x)))
    with pytest.raises(Negative):
        transform(f)(jnp.array([1.0, -1.0]))


@both_jits
@pytest.mark.parametrize("failing", [checked, on_host.effect(check, returns=lambda x: x)])
def test_no_later_effect_runs_on_made_up_values(way, failing):
    seen, log = logger()
    f = way(lambda xs: lax.map(lambda x: (log(x), log(10 * failing(x))), xs))
    with pytest.raises(Negative) if way is placement.jit else program_fails("négative"):
        settled(f, jnp.array([1, -2, 3]))
    assert seen in ([1, 10, -2], [1, 10]) if failing is checked else seen == [1, 10, -2]
    seen.clear()
    settled(f, jnp.array([4, 5, 6]))
    assert seen == [4, 40, 5, 50, 6, 60]


@pytest.mark.isolated
def test_each_thread_gets_its_own_exception():
    f = placement.jit(lambda x: (on_host.effect(check)(x), x)[1])

    def outcome(i):
        try:
            return int(f(np.float32(i if i % 2 else -i)))
        except Negative as error:
            return error.value

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        outcomes = list(pool.map(outcome, range(200), timeout=60))
    assert outcomes == [i if i % 2 else -i for i in range(200)]
