"""The ways to call a marked function, and small bodies that several files use."""

import contextlib
import functools
import time

import jax
import numpy as np
import pytest

import placement
from placement import on_host
from tests.support.processes import ON_GPU


def eagerly(fun):
    return fun


JITS = {
    "placement": placement.jit,
    "jax": jax.jit,
    "tpu": functools.partial(placement.jit, rehearse="tpu"),
}
WAYS = {"eager": eagerly, **JITS}


# A rehearsal differs in threads and buffers, not in tracing.
UNREHEARSED, BOTH_JITS = ("eager", "placement", "jax"), ("placement", "jax")
RAISING = "eager", "placement", "tpu"


def _over(names):
    return pytest.mark.parametrize("way", [WAYS[name] for name in names], ids=list(names))


every_way, three_ways = _over(WAYS), _over(UNREHEARSED)
both_jits, raising_ways = _over(BOTH_JITS), _over(RAISING)


# An accelerator's rules: those of the TPU's double, and those of a GPU or else of its double.
each_double = pytest.mark.parametrize(
    "double",
    [
        pytest.param(None, id="gpu") if ON_GPU else pytest.param("gpu", marks=pytest.mark.stand_in),
        pytest.param("tpu", marks=pytest.mark.cpu),
    ],
)


def settled(fun, *args, **kwargs):
    """The result of a call, once its effects have run too."""
    result = jax.block_until_ready(fun(*args, **kwargs))
    jax.effects_barrier()
    return result


def like_first(fun, **options):
    """`fun` as a Python body whose result has the type of its first argument."""
    return on_host.python(fun, returns=lambda x, *_, **__: x, **options)


def spin():
    """Run until an exception is raised in this thread."""
    while True:
        time.sleep(0.01)


def losing_a_stop(clean_up):
    """A body that drops the first exception that is sent to it, and cleans up after the second."""

    def stubborn(x):
        with contextlib.suppress(BaseException):
            spin()
        try:
            spin()
        finally:
            clean_up()

    return stubborn


def logger(**options):
    """A list, and an effect that appends its argument to it as plain Python values."""
    seen = []

    def log(x):
        seen.append(np.asarray(x).tolist())

    return seen, on_host.effect(log, **options)


def in_custom_vjp(f):
    g = jax.custom_vjp(f)
    g.defvjp(lambda x: (f(x), None), lambda _, cotangent: (cotangent,))
    return g


def in_custom_jvp(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, ts: (f(*xs), ts[0]))
    return g
