"""Finding regions at any depth, cutting them, and choosing their routes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import placement
from placement import PlacementError, on_device, on_host
from tests.support import TARGETS, assert_same, counted, on_cpu

A = jnp.array([[2.0, 0.5], [0.25, 1.0]])
sine = on_host(jnp.sin, via="callback")


def step(x, f=sine):
    return f(x) @ A / 4


NESTS = {
    "jit": (lambda f: jax.jit(lambda x: step(x, f)), ""),
    "remat": (lambda f: jax.checkpoint(lambda x: step(x, f)), ""),
    "scan": (lambda f: lambda x: lax.fori_loop(0, 3, lambda _, y: step(y, f), x), "scan[0]"),
    "while": (
        lambda f: lambda x: lax.while_loop(lambda y: y[0, 0] > 0.1, lambda y: step(y, f), x),
        "while[0]",
    ),
    "predicate": (
        lambda f: lambda x: lax.while_loop(lambda y: f(y)[0, 0] > 0.1, lambda y: y @ A / 4, x),
        "while[0].test",
    ),
    "switch": (lambda f: lambda x: lax.switch(x[0, 0].astype(int), [abs, abs, f], x), "cond[2]"),
    "cond in scan": (
        lambda f: lambda x: lax.map(lambda y: lax.cond(y[0] > 1, f, abs, y @ A), x),
        "scan[0]/cond[1]",
    ),
    "linear solve": (
        lambda f: lambda x: lax.custom_linear_solve(lambda y: y, x, lambda _, b: f(b)),
        "",
    ),
}


@pytest.mark.parametrize("nest", NESTS)
def test_a_region_is_found_at_any_depth(nest):
    wrap, path = NESTS[nest]
    f = placement.jit(wrap(sine))
    result, callbacks = counted(f, A)
    assert_same(result, wrap(jnp.sin)(A))
    assert callbacks and [segment.path for segment in f.plan(A).host_segments] == [path]


def sides(plan):
    return [(segment.side, segment.primitives) for segment in plan.segments]


def test_on_device_cuts_a_host_region():
    @on_host(via="callback")
    def f(x):
        return jnp.cos(on_device(jnp.negative)(jnp.sin(x)))

    assert sides(placement.plan(f)(A)) == [
        ("host", ("sin",)),
        ("device", ("neg",)),
        ("host", ("cos",)),
    ]
    for runner in (placement.jit, jax.jit, lambda f: f):
        result, callbacks = counted(runner(f), A)
        assert_same(result, jnp.cos(-jnp.sin(A)))
        assert callbacks == 2


def test_on_device_cuts_inside_the_regions_own_loop():
    def loop(pin):
        return lambda x: lax.fori_loop(0, 5, lambda _, y: pin(jnp.negative)(jnp.sin(y)), x)

    f = placement.jit(on_host(loop(on_device), via="callback"))
    result, callbacks = counted(f, A)
    assert_same(result, loop(lambda f: f)(A))
    assert callbacks == f.plan(A).crossings == 5


def test_the_innermost_mark_wins():
    f = on_host(lambda x: on_device(lambda y: on_host(jnp.sin)(-y))(x))
    assert sides(placement.plan(f)(A)) == [("device", ("neg",)), ("host", ("sin",))]


def test_an_effect_is_cut_out_and_keeps_its_place():
    seen = []

    @on_host(via="callback")
    def f(x):
        for value in (jnp.sin(x), jnp.cos(x)):
            jax.debug.callback(lambda y: seen.append(float(y)), value, ordered=True)
        return value

    placed = placement.jit(f)
    assert counted(placed, 0.0)[1] == 1
    jax.effects_barrier()
    assert seen == [0.0, 1.0]
    assert "debug_callback cannot run on the host" in placed.plan(0.0).segments[-1].reason


@pytest.mark.parametrize("target", TARGETS)
def test_auto_takes_compute_on_only_where_it_is_known_to_work(target):
    def segment(body):
        (found,) = placement.plan(on_host(body), target=target)(A).host_segments
        return found

    assert segment(lambda a: jnp.sort(a @ a)).route == "compute_on"
    lapack = segment(jnp.linalg.eigvals)
    assert lapack.route == ("compute_on" if target == "cpu" else "callback")
    assert target == "cpu" or lapack.reason.startswith("eig ")


def test_an_unknown_primitive_takes_the_callback():
    double = jax.extend.core.Primitive("double")
    double.def_abstract_eval(lambda x: x)
    jax.interpreters.mlir.register_lowering(
        double, jax.interpreters.mlir.lower_fun(lambda x: 2 * x, multiple_results=False)
    )
    f = placement.jit(on_host(double.bind, name="twice"), rehearse="gpu")
    result, callbacks = counted(f, A)
    assert_same(result, 2 * A)
    assert callbacks == 1 and f.plan(A).host_segments[0].reason.startswith("double ")


def test_a_platform_dependent_body_takes_its_cpu_branch():
    f = on_host(lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos))
    (segment,) = placement.plan(f, target="tpu")(A).host_segments
    assert segment.primitives == ("sin",)


CPU_ONLY = {
    "schur": (jax.scipy.linalg.schur, "schur"),
    "hessenberg": (jax.scipy.linalg.hessenberg, "hessenberg"),
    "sqrtm": (jax.scipy.linalg.sqrtm, "schur"),
    "funm": (lambda a: jax.scipy.linalg.funm(a, jnp.exp), "schur"),
    "eig": (jnp.linalg.eig, "eig"),
    "pivoted qr": (lambda a: jax.scipy.linalg.qr(a, pivoting=True), "qr"),
    "vmap": (lambda a: jax.vmap(jnp.linalg.eigvals)(jnp.stack([a, a.T])), "eig"),
    "grad": (jax.grad(lambda a: jnp.abs(jnp.linalg.eigvals(a)).max()), "eig"),
    "scan": (lambda a: lax.map(lambda s: jnp.linalg.eigvals(a @ a * s), a[0]), "eig"),
}


@pytest.mark.parametrize("name", CPU_ONLY)
@pytest.mark.sampled(2)
def test_only_what_the_target_cannot_run_moves(name):
    fun, primitive = CPU_ONLY[name]
    f = placement.jit(fun, rehearse="tpu")
    result, callbacks = counted(f, A)
    assert_same(result, on_cpu(jax.jit(fun), A))
    segment = f.plan(A).host_segments[0]
    assert callbacks and primitive in segment.primitives
    assert name == "scan" or segment.primitives == (primitive,)
    assert f"{primitive} cannot run on a tpu" in segment.reason


def test_eig_stays_on_a_gpu():
    assert not placement.plan(jnp.linalg.eig, target="gpu")(A).host_segments


def test_an_operation_that_only_a_derivative_rule_adds_is_moved():
    @jax.custom_vjp
    def f(a):
        return a.sum()

    f.defvjp(lambda a: (a.sum(), a), lambda a, g: (g * jax.scipy.linalg.schur(a)[0],))
    placed = placement.jit(f, rehearse="gpu")
    assert counted(placed, A)[1] == 0
    result, callbacks = counted(jax.grad(placed), A)
    assert_same(result, on_cpu(jax.grad(f), A))
    assert callbacks == 1


def test_a_library_places_its_own_operations_under_its_callers_jit():
    library = placement.jit(jax.scipy.linalg.schur)
    for caller in (jax.jit, placement.jit(auto=False)):
        assert placement.plan(caller(lambda a: library(a @ a)), target="tpu")(A).crossings == 1


def triangular(a):
    return jax.scipy.linalg.schur(a)[0]


@pytest.mark.parametrize(
    ("f", "fix"),
    [
        (placement.jit(triangular, auto=False, rehearse="tpu"), "auto=True"),
        (placement.jit(on_device(triangular), rehearse="tpu"), "drop `on_device`"),
    ],
)
def test_an_operation_that_may_not_move_is_named_with_its_line(f, fix):
    line = triangular.__code__.co_firstlineno + 1
    for attempt in (f, f.plan):
        with pytest.raises(PlacementError, match=rf"`schur` \(test_segments.py:{line}\).*{fix}"):
            attempt(A)
