"""Whichever body fails, exactly the effects that are written before it run.

`PLACEMENT_PROGRAMS=500` tries that many programs in place of the usual share.
"""

import contextlib
import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import placement
from placement import on_host
from tests.support import program_fails
from tests.support.processes import DOUBLE
from tests.support.ways import BOTH_JITS, JITS, like_first, logger, settled

pytestmark = pytest.mark.isolated
X = np.float32([[3, 1, 2], [0, 5, 4], [2, 2, 1]])
LEAVES = ["effect", "body", "body", "background body", "region", "background region", "device"]
CONSTRUCTS = {
    "scan": (lambda f, xs: lax.scan(lambda xs, _: (f(xs), None), xs, length=2)[0], 2),
    "cond": (lambda f, xs: lax.cond(xs[0][0] > -99, f, list, xs), 1),
    "while": (
        lambda f, xs: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, xs))[1],
        2,
    ),
}


def generate(rng, numbers, depth=0):
    """Steps, each with its kind, a number of its own, what it reads and writes, and inner steps."""
    steps = []
    for _ in range(rng.randint(1, 3) if depth else rng.randint(5, 12)):
        kind = rng.choice([*LEAVES, "effect", *(CONSTRUCTS if depth < 2 else ())])
        inner = generate(rng, numbers, depth + 1) if kind in CONSTRUCTS else None
        steps.append((kind, next(numbers), rng.randrange(3), rng.randrange(3), inner))
    return steps


def in_order(steps, path=()):
    """The kind and number of each step as Python would run them, and the constructs around it."""
    for kind, number, _, _, inner in steps:
        if inner is None:
            yield kind, number, path
        else:
            yield from [*in_order(inner, (*path, number))] * CONSTRUCTS[kind][1]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PLACEMENT_PROGRAMS", 24))))
@pytest.mark.sampled(3)
def test_generated_programs(seed):
    rng, seen, failing = random.Random(seed), [], [None]
    steps, way = generate(rng, itertools.count()), rng.choice(list(JITS))

    def body(x, number):
        if number == failing[0]:
            raise LookupError("refused")
        return np.sin(x)

    log = on_host.effect(lambda x, number: seen.append(int(number)))
    marks = {
        "body": like_first(body, workers=rng.choice([1, 2])),
        "background body": like_first(body, background=True, workers=rng.choice([1, 2])),
        "region": on_host(lambda x, _: jnp.cos(x)),
        "background region": on_host(lambda x, _: jnp.cos(x), background=True),
        "device": lambda x, _: jnp.sort(x),
    }

    def run(steps, xs):
        xs = list(xs)
        for kind, number, i, j, inner in steps:
            if inner:
                xs = CONSTRUCTS[kind][0](lambda xs, inner=inner: run(inner, xs), xs)
            elif kind == "effect":
                log(xs[i], number)
            else:
                xs[j] = (xs[j] + marks[kind](xs[i], number)) / 2
        return xs

    f, order = JITS[way](lambda xs: run(steps, xs)), list(in_order(steps))
    bodies = {number: (kind, path) for kind, number, path in order if kind.endswith("body")}
    for failing[0] in [*rng.sample(sorted(bodies), min(5, len(bodies))), None]:
        seen.clear()
        fails = program_fails("refused") if way == "jax" else pytest.raises(LookupError)
        with contextlib.nullcontext() if failing[0] is None else fails:
            settled(f, list(X))
        before = itertools.takewhile(lambda step: step[1] != failing[0], order)
        expected = [number for kind, number, _ in before if kind == "effect"]
        assert seen[: len(expected)] == expected, (steps, way, failing)
        # Only an effect in a loop or a branch beside a background body does not wait for it.
        kind, path = bodies.get(failing[0], ("", ()))
        beside = {n for _, n, other in order if other != path[: len(other)]}
        assert {*seen[len(expected) :]} <= (beside if kind == "background body" else set())


@pytest.mark.parametrize("background", [False, True])
def test_an_effect_before_a_failing_derivative_runs(background):
    seen, log = logger()
    solve = like_first(np.sin, vjp=lambda x: 1 // 0, background=background)
    with pytest.raises(ZeroDivisionError):
        placement.jit(lambda x: (log(x), jax.grad(solve)(x))[1])(2.0)
    assert seen == [2]


@pytest.mark.skipif(bool(DOUBLE), reason="an accelerator may have to finish such a loop")
@pytest.mark.parametrize("way", BOTH_JITS)
def test_on_one_cpu_device_a_failure_does_not_wait_for_a_later_loop(way):
    (seen, log), failing = logger(), like_first(lambda x: 1 // 0)

    def f(x):
        log(lax.scan(lambda x, _: (jnp.tanh(x @ x), None), failing(x), length=2**31 - 1)[0])

    with program_fails("by zero") if way == "jax" else pytest.raises(ZeroDivisionError):
        settled(JITS[way](f), jnp.eye(200))
    assert not seen


def test_an_effect_between_more_bodies_than_may_run_at_once():
    seen, log = logger()

    def f(x):
        found = []
        for i in range(20):
            body = like_first(lambda x, i=i: x + 1 // (i - 13), background=True)
            found += [body(x), log(i), x @ x]
        return found

    with pytest.raises(ZeroDivisionError):
        placement.jit(f)(X)
    assert seen == list(range(13))
