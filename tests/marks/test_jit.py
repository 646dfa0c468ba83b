"""`placement.jit` stands in for `jax.jit`."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest

import placement
from placement import on_host
from tests.support import assert_same, counted

X = jnp.arange(4.0)
sine = on_host(jnp.sin, via="callback")


def test_static_arguments_stay_static_and_untouched():
    option, seen = ("a", 1), []

    @placement.jit(static_argnums=1, static_argnames="repeat")
    def f(x, given, *, repeat):
        seen.append(given)
        return jnp.tile(sine(x), repeat)

    for repeat in (2, 2, 3):
        assert f(X, option, repeat=repeat).shape == (4 * repeat,)
    assert len(seen) == 2 and all(given is option for given in seen)


def test_donated_arguments_are_reused():
    x = X + 0
    result = placement.jit(lambda x: sine(x) + x, donate_argnames="x")(x)
    assert_same(result, jnp.sin(X) + X)
    assert x.is_deleted()


def test_the_stages_of_jax_jit():
    f = placement.jit(lambda x, *, shift: {"y": sine(x) + shift})
    assert f.eval_shape(X, shift=1.0)["y"].shape == (4,)
    assert isinstance(f.trace(X, shift=1.0), jax.stages.Traced)
    compiled = f.lower(jax.ShapeDtypeStruct((4,), jnp.float32), shift=1.0).compile()
    result, callbacks = counted(compiled, X, shift=2.0)
    assert_same(result, {"y": jnp.sin(X) + 2})
    assert callbacks == 1


def test_a_function_is_traced_once_until_its_cache_is_cleared():
    traces = []
    f = placement.jit(lambda x: traces.append(1) or sine(x))
    f(X), f(X), f.plan(X)
    assert len(traces) == 1
    f.clear_cache()
    f(X)
    assert len(traces) == 2


def test_methods():
    class Model:
        scale = 2.0

        @placement.jit(static_argnums=0)
        def apply(self, x):
            return sine(x) * self.scale

    model = Model()
    assert_same(model.apply(X), jnp.sin(X) * 2)
    assert placement.plan(model.apply)(X) == Model.apply.plan(model, X)


def test_python_numbers_and_arguments_come_back_as_jax_jit_returns_them():
    def f(x, y):
        return x, 1.5, y + 1, None

    assert_same(placement.jit(f)(X, 2), jax.jit(f)(X, 2))


def test_a_tracing_error_names_the_users_argument():
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument flag"):
        placement.jit(lambda x, flag: x if flag else -x)(X, True)


def test_an_unknown_option_is_refused():
    with pytest.raises(TypeError, match="static_argnum"):
        placement.jit(jnp.sin, static_argnum=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
def test_copies_keep_their_options(duplicate):
    f = duplicate(placement.jit(jax.scipy.linalg.schur, rehearse="tpu"))
    assert f.plan(jnp.eye(2)).target == "tpu"


def test_the_outermost_program_fuses_the_ones_inside_it():
    inner = placement.jit(sine)
    assert counted(jax.jit(lambda x: inner(inner(x))), X)[1] == 2
    assert counted(placement.jit(lambda x: inner(inner(x))), X)[1] == 1


def test_only_python_bodies_make_a_call_block():
    log = on_host.effect(lambda x: None)
    assert not placement.jit(sine).plan(X).blocks
    assert placement.jit(log).plan(X).blocks
    assert not placement.jit(log, block=False).plan(X).blocks
    assert not placement.plan(jax.jit(log))(X).blocks


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("jit", [placement.jit, jax.jit])
def test_compute_on_reaches_the_module_lowered_for_an_accelerator(jit, platform):
    def lowered(f):
        return jit(lambda x: f(x * 2) + 1).trace(X).lower(lowering_platforms=(platform,)).as_text()

    annotated = [line for line in lowered(on_host(jnp.sin)).splitlines() if '= "host"' in line]
    assert any("stablehlo.sine" in line for line in annotated)
    assert any("call @" in line for line in annotated)
    assert not any("multiply" in line or "stablehlo.add" in line for line in annotated)
    assert "_xla_compute_type" not in lowered(jnp.sin)


def test_a_callback_cannot_be_lowered_without_the_platforms_client():
    with pytest.raises(placement.PlacementError, match=r"`sin`.*for tpu.*placement.plan"):
        placement.jit(sine).trace(X).lower(lowering_platforms=("tpu",))


@pytest.mark.parametrize("via", ["compute_on", "callback"])
def test_names_and_source_lines_reach_the_module(via):
    @on_host(via=via)
    def wave(x):
        return jnp.sin(x)

    def f(x):
        with jax.named_scope("encoder"):
            return wave(x)

    text = placement.jit(f).lower(X).as_text(debug_info=True)
    assert "encoder/wave" in text
    assert f'test_jit.py":{wave.__wrapped__.__code__.co_firstlineno + 2}' in text
