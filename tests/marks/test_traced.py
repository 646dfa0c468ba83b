"""`on_host` and `on_device` as wrappers: what they accept, and where they take effect."""

import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import PlacementError, on_device, on_host
from tests.support import ROUTES, assert_same, counted
from tests.support.ways import three_ways

X = jnp.arange(4.0)


@dataclasses.dataclass
class Scaler:
    """Unhashable, as a dataclass with equality is."""

    scale: float

    def __call__(self, x):
        return x * self.scale

    @on_host(via="callback")
    def method(self, x):
        return x * self.scale


@three_ways
@pytest.mark.parametrize(
    "fun",
    [
        on_host(lambda x: x * 3, via="callback"),
        on_host(functools.partial(jnp.multiply, 3), via="callback"),
        on_host(Scaler(3), via="callback"),
        Scaler(3).method,
    ],
    ids=["lambda", "partial", "object", "method"],
)
def test_any_callable_runs_on_the_host_under_any_jit(fun, way):
    result, callbacks = counted(way(lambda x: fun(x)), X)
    assert_same(result, X * 3)
    assert callbacks == 1


@pytest.mark.parametrize("mark", [on_host, on_device, on_host(name="other"), placement.jit])
def test_name_docstring_and_signature_are_kept(mark):
    def solve(a: jax.Array, *, steps: int = 3) -> jax.Array:
        """Solves."""
        return a

    marked = mark(solve)
    assert (marked.__name__, marked.__doc__) == ("solve", "Solves.")
    assert inspect.signature(marked) == inspect.signature(solve)


@pytest.mark.parametrize("via", ROUTES)
def test_leaves_that_are_not_arrays_pass_as_they_are(via):
    token = object()

    def body(tree, *, fun, k):
        assert (tree["mode"], tree["token"], type(k)) == ("top", token, int)
        return {"best": fun(tree["x"], k)[0], "k": k, "token": token, "nothing": None}

    result = on_host(body, via=via)({"x": X, "mode": "top", "token": token}, fun=jax.lax.top_k, k=2)
    assert result["best"].tolist() == [3, 2]
    assert (result["k"], result["token"], result["nothing"]) == (2, token, None)


def test_a_mark_adds_no_staleness():
    scaler, table = Scaler(1), np.ones(4, np.float32)
    marked = on_host(lambda x: jax.lax.map(lambda y: y * table[0] + table.sum(), x) + table)
    assert_same(scaler.method(X), X)
    assert_same(marked(X), X + 5)
    scaler.scale, table[:] = 5, 2
    assert_same(scaler.method(X), X * 5)
    assert_same(jax.jit(lambda x: scaler.method(x))(X), X * 5)
    assert_same(marked(X), X * 2 + 10)


@pytest.mark.parametrize("via", ROUTES)
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["call", "grad"])
@pytest.mark.sampled(1)
def test_repeated_eager_calls_compile_once(via, transform, caplog):
    def body(x, rate):
        x = jax.lax.fori_loop(0, 3, lambda _, y: jax.nn.softplus(y), x)
        return jnp.sum(jax.nn.relu(x) * rate)

    marked = transform(on_host(body, via=via))
    with jax.log_compiles():
        marked(X, 0.25)
        assert "Compiling" in caplog.text
        caplog.clear()
        results = [marked(X, rate) for rate in (0.5, 1.5, 2.5)]
    assert "Compiling" not in caplog.text
    assert_same(results, [transform(body)(X, rate) for rate in (0.5, 1.5, 2.5)])


VALUES = {
    "int": jnp.arange(3),
    "int8": jnp.arange(3, dtype=jnp.int8),
    "int4": jnp.arange(3, dtype=jnp.int4),
    "bool": jnp.array([True, False]),
    "complex": jnp.array([1j, 2]),
    "bfloat16": jnp.ones(3, jnp.bfloat16),
    "float8": jnp.ones(3, jnp.float8_e4m3fn),
    "zero size": jnp.zeros((0, 3)),
    "weak": jnp.asarray(2.0),
    "key": jax.random.split(jax.random.key(0)),
    "rbg key": jax.random.key(0, impl="rbg"),
}


@pytest.mark.parametrize("via", ROUTES)
@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("copies", [1, 3], ids=["alone", "packed"])
@pytest.mark.sampled(9)
@pytest.mark.insists
def test_every_kind_of_array_crosses_both_ways(kind, via, copies):
    constant = VALUES[kind]

    def body(xs):
        return [jnp.stack([x, constant]) for x in xs], X * 2

    xs = [VALUES[kind]] * copies
    assert_same(placement.jit(on_host(body, via=via))(xs), jax.jit(body)(xs))


@pytest.mark.parametrize("via", ROUTES)
@pytest.mark.parametrize("target", ["cpu", "tpu"])
def test_64_bit_types_keep_their_bits(via, target):
    if (via, target) == ("compute_on", "tpu"):
        via = "auto"
    with jax.enable_x64(True):
        f = placement.jit(on_host(lambda x, n: (x * 2, n + 1), via=via), rehearse=target)
        x, n = f(jnp.array([1 + 1e-12]), jnp.array(2**40))
        assert (x.dtype, x.tolist(), n.tolist()) == (np.float64, [2 + 2e-12], 2**40 + 1)


@pytest.mark.parametrize("via", ROUTES)
def test_a_body_may_write_to_a_ref(via):
    def f(x):
        total = jax.new_ref(x)
        on_host(lambda y: total.__setitem__(..., total[...] + jnp.sin(y)), via=via)(x)
        return total[...]

    result, callbacks = counted(placement.jit(f), X)
    assert_same(result, X + jnp.sin(X))
    assert callbacks == (via == "callback") and placement.plan(f)(X).crossings == 1


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: on_host(jnp.sin, via="fast"), ["`sin`", "via='fast'", '"callback"']),
        (lambda: on_device(jnp.sin, outputs="disk"), ["`sin`", "outputs='disk'", '"host"']),
        (lambda: on_host(jnp.sin, name=3), ["`sin`", "name=3", "a string"]),
        (lambda: on_host("callback"), ["`on_host`", "'callback'", "by keyword"]),
        (lambda: on_host(None), ["`on_host`", "None", "needs a function"]),
        (lambda: placement.jit(3), ["`placement.jit`", "needs a function"]),
        (lambda: placement.jit(jnp.sin, rehearse="cuda"), ["`sin`", "rehearse='cuda'", '"gpu"']),
        (lambda: placement.jit(jnp.sin, auto="no"), ["`sin`", "auto='no'", "True or False"]),
        (lambda: placement.plan(jnp.sin, target="npu"), ["`sin`", "target='npu'", '"tpu"']),
        (lambda: on_host(jnp.sin, outputs=("host", "host"))(X), ["`sin`", "not a prefix"]),
    ],
)
def test_bad_options_name_the_function_the_line_and_the_fix(make, words):
    with pytest.raises(PlacementError) as caught:
        make()
    for word in [*words, f"test_traced.py:{make.__code__.co_firstlineno}"]:
        assert word in str(caught.value)


@three_ways
@pytest.mark.parametrize("use", [np.sort, lambda x: float(x[0])], ids=["numpy", "float"])
def test_handing_a_tracer_to_numpy_points_to_the_line(way, use):
    @on_host
    def median(x):
        return use(x)

    line = getattr(use, "__code__", None)
    line = line.co_firstlineno if line else median.__wrapped__.__code__.co_firstlineno + 2
    with pytest.raises(PlacementError, match=rf"`median`.*test_traced.py:{line}.*on_host.python"):
        way(median)(X)


@pytest.mark.parametrize("target", ["gpu", "tpu"])
def test_compute_on_is_refused_where_it_is_unsupported(target):
    def factor(a):
        return operation(a)

    line = factor.__code__.co_firstlineno + 1
    f = placement.jit(on_host(factor, via="compute_on"), rehearse=target)
    operation, dtype = {"tpu": (jnp.linalg.cholesky, "float32"), "gpu": (jax.lax.neg, "int4")}[
        target
    ]
    message = rf'`factor`.*{operation.__name__}.*{target} \(test_traced.py:{line}\).*via="auto"'
    for attempt in (f, f.plan):
        with pytest.raises(PlacementError, match=message):
            attempt(jnp.eye(2, dtype=dtype))


@three_ways
@pytest.mark.parametrize("returns_wide", [True, False])
def test_a_body_may_turn_on_64_bit_types_for_itself(way, returns_wide):
    @on_host(via="callback")
    def nudged(x):
        with jax.enable_x64(True):
            wide = x.astype(jnp.float64)
            change = ((wide + 1e-12) - wide) * 1e12
            return change if returns_wide else change.astype(jnp.float32)

    np.testing.assert_allclose(way(nudged)(X), 1, atol=1e-2)
