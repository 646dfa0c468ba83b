"""In any nesting and under any derivative, an effect runs as often as in Python, or is refused.

`PLACEMENT_PROGRAMS=500` tries that many nestings in place of the usual share.
"""

import functools
import math
import os
import random

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.extend.core import Primitive

import placement
from placement import PlacementError, on_host
from tests.support.ways import in_custom_jvp, in_custom_vjp


def _while(f):
    return lambda x: lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, f(s[1])), (0, x))[1]


def _solve(f):
    """Only the primal solver calls `f`, though JAX calls that one for a tangent too."""

    def solve(x):
        b = lax.stop_gradient(x)
        return x + lax.custom_linear_solve(lambda v: v, b, lambda _, b: f(b), symmetric=True)

    return solve


def _root(f):
    return lambda x: lax.custom_root(lambda z: z - x, x, lambda _, z: f(z), lambda _, y: y)


def _linear_call(f):
    call = functools.partial(jax.custom_derivatives.linear_call, lambda r, x: (f(r), x)[1])
    return lambda x: call(lambda _, x: x, lax.stop_gradient(x), x)


def _reduce(f):
    return lambda x: lax.reduce(x[None], 0.0, lambda a, b: f(a) + b, [0])


def _shard_map(f):
    def mapped(x):
        if jax.sharding.get_abstract_mesh().manual_axes:
            return f(x)
        mesh = jax.sharding.Mesh(jax.devices()[:1], ["i"])
        return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(x)

    return mapped


def _in_test(f):
    going = lambda s: (f(s[1]), s[0] < 2)[1]  # noqa: E731
    return lambda x: lax.while_loop(going, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]


# Each wraps a function of a scalar, and says how many times it calls that function.
CONSTRUCTS = {
    "scan": (lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=3)[0], 3),
    "empty scan": (lambda f: lambda x: lax.scan(lambda c, _: (f(c), None), x, length=0)[0], 0),
    "while": (_while, 2),
    "while of a constant": (lambda f: lambda x: x + _while(f)(lax.stop_gradient(x)), 2),
    "stopped while": (lambda f: lambda x: x + lax.stop_gradient(_while(f)(x)), 2),
    "cond": (lambda f: lambda x: lax.cond(x > -99, f, jnp.sin, x), 1),
    "branch not taken": (lambda f: lambda x: lax.cond(x < -99, f, jnp.sin, x), 0),
    "jit": (lambda f: jax.jit(lambda x: f(x)), 1),
    "placement.jit": (placement.jit, 1),
    "region": (on_host, 1),
    "remat": (jax.checkpoint, 1),
    "custom_jvp": (in_custom_jvp, 1),
    "custom_vjp": (in_custom_vjp, 1),
    "switch": (lambda f: lambda x: lax.switch(2, [jnp.sin, jnp.cos, f], x), 1),
    "map": (lambda f: lambda x: lax.map(f, jnp.stack([x, x])).sum(), 2),
    "test of a while": (_in_test, 3),
    "platform": (lambda f: lambda x: lax.platform_dependent(x, rocm=jnp.cos, default=f), 1),
    "other platform": (lambda f: lambda x: lax.platform_dependent(x, rocm=f, default=jnp.cos), 0),
    "shard_map": (_shard_map, 1),
    "custom_vmap": (jax.custom_batching.sequential_vmap, 1),
    "custom_linear_solve": (_solve, 1),
    "custom_root": (_root, 1),
    "linear_call": (_linear_call, 1),
    "reduce": (_reduce, 1),
    "invariant": (lambda f: lambda x: x * f(jnp.float32(1)), 1),
    "unused": (lambda f: lambda x: (f(x), x + 1)[1], 1),
}
TRANSFORMS = {
    "value": lambda f: f,
    "grad": jax.grad,
    "grad of grad": lambda f: jax.grad(jax.grad(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "vmap": lambda f: lambda x: jax.vmap(f)(jnp.stack([x, x / 2])),
    "grad of remat": lambda f: jax.grad(jax.checkpoint(f)),
}


# No effect may be in these, even without a transformation.
REFUSED = {"linear_call", "reduce"}
# For each transformation, the constructs in which the manual lets it refuse an effect.
_SPLIT = {"while", "stopped while", "test of a while", "while of a constant", "remat"}
MAY_REFUSE = {
    **dict.fromkeys(["grad", "grad of grad", "linearize"], _SPLIT),
    "vmap": {"cond", "branch not taken", "switch", "platform", "other platform"},
    "grad of remat": set(CONSTRUCTS),
}


@pytest.mark.isolated
@pytest.mark.parametrize("seed", range(int(os.environ.get("PLACEMENT_PROGRAMS", 25))))
@pytest.mark.sampled(2)
def test_an_effect_runs_as_often_as_in_python_or_is_refused_while_tracing(seed):
    rng = random.Random(seed)
    names = rng.choices(list(CONSTRUCTS), k=rng.randint(1, 3))
    assert_counted(["scan", "invariant"] * (seed % 2) + names)


@pytest.mark.parametrize("name", CONSTRUCTS)
@pytest.mark.sampled(2)
def test_each_construct_where_it_is_the_same_in_every_step_of_a_scan(name):
    assert_counted(["scan", "invariant", name])


@pytest.mark.parametrize("outer", ["while", "test of a while", "cond", "shard_map", "region"])
def test_control_flow_whose_only_effect_is_for_another_platform(outer):
    assert_counted([outer, "other platform"])


@pytest.mark.isolated
@pytest.mark.parametrize("outer", [[], ["jit"]])
def test_a_function_whose_only_argument_is_the_token_does_not_abort_the_compiler(outer):
    assert_counted([*outer, "scan", "invariant", "region", "map"])


@pytest.mark.parametrize("jit", [jax.jit, placement.jit])
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("name", sorted(REFUSED))
def test_an_effect_that_jax_would_drop_as_dead_code_is_refused(name, exact, jit):
    log = on_host.effect(print, exact=exact)
    unused = CONSTRUCTS["unused"][0](CONSTRUCTS[name][0](lambda x: (log(x), x)[1]))
    with pytest.raises(PlacementError, match=rf"`print` .* `{name}` .* before or after"):
        jit(unused)(jnp.float32(1))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_no_transformation_hides_an_effect_in_a_reduction(name):
    with pytest.raises(PlacementError, match=r"`print` .* `reduce` .* before or after"):
        placement.jit(TRANSFORMS[name](_nested(["reduce"], on_host.effect(print))))(jnp.float32(1))


def test_an_effect_in_a_primitive_that_is_unknown_to_us_is_refused():
    unknown_p = Primitive("somebody_elses_call")
    unknown_p.def_effectful_abstract_eval(lambda x, *, inner: (x, inner.effects))
    inner = jax.make_jaxpr(on_host.effect(print))(1.0)
    with pytest.raises(PlacementError, match="`somebody_elses_call` "):
        placement.jit(lambda x: unknown_p.bind(x, inner=inner)).trace(1.0)


@pytest.mark.parametrize("name", ["cond", "while", "jit", "custom_jvp", "custom_vjp", "scan"])
def test_an_inexact_effect_is_not_moved_out_of_a_rematerialised_scan(name):
    calls, names = [], ["scan", "invariant", name]
    f = _nested(names, on_host.effect(calls.append, exact=False))
    placement.jit(jax.grad(jax.checkpoint(f)))(jnp.float32(1))
    assert len(calls) >= math.prod(CONSTRUCTS[name][1] for name in names)


def _nested(names, log):
    leaf = lambda x: (log(x), jnp.sin(x))[1]  # noqa: E731
    return functools.reduce(lambda f, name: CONSTRUCTS[name][0](f), reversed(names), leaf)


def assert_counted(names):
    expected = math.prod(CONSTRUCTS[name][1] for name in names)
    nested = functools.partial(_nested, names)
    calls, counts = [], {}
    for name, transform in TRANSFORMS.items():
        f, x = placement.jit(transform(nested(on_host.effect(calls.append)))), jnp.float32(1)
        try:
            f.trace(x)
        except PlacementError as error:
            allowed = MAY_REFUSE.get(name, set()) & {*names} and "exact=False" in str(error)
            assert allowed or REFUSED & {*names}, (name, names)
            continue
        except Exception as error:
            if "Effects not supported" in str(error):
                continue  # JAX itself refuses any effect there.
            # JAX cannot transform this nesting, with or without the effect.
            with pytest.raises(type(error)):
                jax.jit(transform(nested(lambda _: None))).lower(x)
            continue
        try:
            f(x)
        except PlacementError:
            # A newer JAX shows the code in a `custom_root` only at lowering.
            assert "custom_root" in names and REFUSED & {*names} and not calls
            continue
        except TypeError:
            with pytest.raises(TypeError, match="custom_vjp"):
                jax.jit(transform(nested(lambda _: None))).lower(x)
            continue
        counts[name], calls[:] = len(calls), []
    # An effect runs for each element of a batch only if an argument of it is batched.
    elements = {"vmap": 1 if "invariant" in names else 2}
    assert counts == {name: expected * elements.get(name, 1) for name in counts}, names
