"""Uses the library on a JAX that seems to lack some hooks, and prints which uses were refused.

    python -m tests.support.without_hooks plain|all HOOK...

A use must give the right answer, or raise a `PlacementError` that names a hidden hook.
"""

import importlib
import importlib.util
import io
import json
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify

X = np.float32([1, 2])
PLAIN, OTHERS = {}, {}


def import_without(hidden):
    """Import `placement`, but first replace the function that looks up its hooks."""
    spec = importlib.util.find_spec("placement")
    package = sys.modules["placement"] = importlib.util.module_from_spec(spec)
    hooks = importlib.import_module("placement._compat.hooks")
    look_up = hooks.look_up

    def hiding(name, *rest):
        if name in hidden:
            raise AttributeError(name)
        return look_up(name, *rest)

    hooks.look_up = hiding
    spec.loader.exec_module(package)
    return package


def plain(use):
    PLAIN[use.__name__] = use


def other(use):
    OTHERS[use.__name__] = use


def same(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=1e-5)


def sine(**options):
    return on_host.python(np.sin, returns=lambda x: x, **options)


def logger(**options):
    seen = []
    return seen, on_host.effect(lambda x: seen.append(np.asarray(x).tolist()), **options)


def mesh(kind=jax.sharding.AxisType.Auto):
    return jax.make_mesh((2,), ("x",), axis_types=(kind,))


def every_way(fun):
    return [way(fun)(jnp.asarray(X)) for way in (placement.jit, jax.jit, lambda fun: fun)]


@plain
def body():
    same(every_way(sine()), [np.sin(X)] * 3)


@plain
def region():
    same(every_way(on_host(jnp.sin)), [np.sin(X)] * 3)


@plain
def effect():
    seen, log = logger()
    every_way(log)
    jax.effects_barrier()
    same(seen, [X] * 3)


@other
def accelerator():
    program = placement.jit(lambda x: on_host(jnp.cos)(2 * sine()(x)), rehearse="tpu")
    same(program(X), np.cos(2 * np.sin(X)))


@other
def static_arguments():
    seen, log = logger()
    program = placement.jit(lambda x, logs: log(x) if logs else x, static_argnums=1)
    program(X, False), program(X, True), program.clear_cache(), program(X, True)
    same(seen, [X] * 2)


@other
def gradient():
    rule = sine(vjp=lambda x: (np.sin(x), lambda g: (g * np.cos(x),)))
    loss = placement.jit(lambda x: on_host(jnp.sum)(rule(x)))
    same(placement.jit(jax.grad(loss))(X), np.cos(X))
    same(jax.grad(loss)(X), np.cos(X))


@other
def batch():
    same(jax.vmap(placement.jit(lambda x: on_host(jnp.abs)(sine()(x))))(X), np.sin(X))


@other
def named_batch():
    same(jax.vmap(sine(), axis_name="i")(X), np.sin(X))


@other
def effect_in_a_scan():
    seen, log = logger()

    def loss(w):
        return lax.scan(lambda x, _: (log(w) or x * w, None), w, length=3)[0]

    same(placement.jit(jax.grad(loss))(2.0), 32)
    same(seen, [2] * 3)


@other
def uncountable_effect():
    seen, log = logger()
    for program in (
        jax.vmap(lambda x: lax.cond(x > 1, log, lambda _: None, x)),
        lambda x: (lax.reduce(x, 0.0, lambda a, b: log(a) or a + b, [0]), x)[1],
    ):
        try:
            placement.jit(program)(X)
        except placement.PlacementError as error:
            if "cannot run" not in str(error):
                raise
        else:
            raise AssertionError(f"it was not refused, and saw {seen}")


@other
def failure():
    program = placement.jit(on_host.effect(lambda x: 1 // int(x), returns=int))
    with np.testing.assert_raises(ZeroDivisionError):
        program(0)
    same(program(1), 1)


@other
def background():
    seen, log = logger(background=True)
    same(placement.jit(lambda x: log(x) or sine(background=True)(x) + x)(X), np.sin(X) + X)
    placement.wait()
    same(seen, [X])


@other
def jax_in_a_body():
    weak = jnp.full(2, 3.0)

    def fun(x):
        assert not jax.enable_x64.value
        result = jnp.asarray(x, jnp.float16) * weak
        assert result.dtype == jnp.float16 and result.devices() != weak.devices()
        jax.enable_x64(True).__enter__()  # Neither the next element nor the caller may see it.
        return result.sum()

    same(placement.jit(jax.vmap(on_host.python(fun, returns=float)))(X), 6 * X)
    assert not jax.enable_x64.value


@other
def key():
    draw = on_host(jax.random.uniform, via="callback")
    same(placement.jit(draw)(jax.random.key(0)), jax.random.uniform(jax.random.key(0)))


@other
def float64():
    excess = on_host(lambda x: (x + 2.0**-40 - x) * 2.0**40, x64=True)
    same(placement.jit(excess)(X), [1, 1])


@other
def host_memory():
    result = placement.jit(on_host(jnp.sin, outputs="host"))(placement.to_host(X))
    assert result.sharding.memory_kind == "pinned_host"
    same(placement.to_device(result), np.sin(X))


@other
def several_devices():
    doubled = on_host.python(lambda x: np.asarray(2 * jnp.asarray(x)), returns=lambda x: x)
    with jax.set_mesh(mesh(jax.sharding.AxisType.Explicit)):
        x = jax.device_put(X, jax.P("x"))
        same(placement.jit(doubled)(x), 2 * X)
        same(doubled(x), 2 * X)


@other
def shards():
    def total(x):
        return lax.psum(on_host(jnp.abs)(sine()(x)), "x")

    mapped = jax.shard_map(total, mesh=mesh(), in_specs=jax.P("x"), out_specs=jax.P())
    same(placement.jit(mapped)(X), [np.sin(X).sum()])


@other
def ref():
    def write(x):
        cell = jax.new_ref(x)
        placement.on_device(lambda: cell.__setitem__(..., 2 * x))()
        return on_host(jnp.sin)(cell[...])

    same(placement.jit(write)(X), np.sin(2 * X))
    assert placement.plan(write, target="tpu")(X).crossings == 1


@other
def root():
    def solve(x):
        return lax.custom_root(lambda z: z - x, x, lambda _, z: z, lambda _, y: y)

    same(placement.jit(on_host(solve, via="callback"))(X), X)


@other
def checked():
    error, _ = checkify.checkify(on_host(jnp.log), checkify.float_checks)(-X)
    assert "nan" in error.get()


@other
def plan():
    assert placement.plan(jnp.linalg.eigvals, target="tpu")(np.eye(2)).crossings == 1


@other
def progress():
    screen = io.StringIO()
    count = placement.progress(lambda: lax.fori_loop(0, 9, lambda _, x: x + 1, 0), file=screen)
    assert count() == 9 and "9/9" in screen.getvalue()


@other
def export():
    exported = jax.export.export(jax.jit(on_host(jnp.sin)), platforms=("cpu", "cuda"))(X)
    same(exported.call(X), np.sin(X))


@other
def unmarked():
    same(jax.grad(lambda x: lax.scan(lambda c, _: (c * x, None), x, length=2)[0])(1.0), 3)


def refused_among(uses, hidden):
    for name, use in uses.items():
        try:
            use()
        except placement.PlacementError as error:
            says_why = any(hook in str(error) for hook in hidden)
            if not says_why or f"JAX {jax.__version__}" not in str(error):
                raise
            yield name


if __name__ == "__main__":
    warnings.simplefilter("error")
    which, *hidden = sys.argv[1:]
    placement = import_without(hidden)
    on_host = placement.on_host
    uses = PLAIN if which == "plain" else PLAIN | OTHERS
    print(json.dumps(list(refused_among(uses, hidden))))
