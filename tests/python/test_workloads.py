"""The examples of Python bodies, checked more closely than they check themselves."""

import threading
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

import placement
from examples import logging_and_environments as effects
from examples import many_devices, sampler, scipy_schur, sparse_solve
from placement import on_host
from tests.support import assert_same
from tests.support.processes import DOUBLE
from tests.support.ways import both_jits, every_way, settled, three_ways

LOGITS = np.linspace(0, 1, sampler.VOCABULARY, dtype=np.float32)[None]


@three_ways
@pytest.mark.parametrize("schur", [scipy_schur.declared, scipy_schur.probed])
def test_schur_returns_scipys_factors(way, schur):
    batch = np.stack([scipy_schur.A, scipy_schur.A.T])
    factors = [scipy.linalg.schur(a) for a in batch]
    assert_same(way(schur)(batch[0]), factors[0], tolerance=0)
    assert_same(way(jax.vmap(schur))(batch), tuple(map(np.stack, zip(*factors))), tolerance=0)


@every_way
def test_the_sampler_follows_topk_without_a_new_trace(way):
    key, traces = jax.random.key(0), []
    model = sampler.Sampler(0, key)
    decode = way(
        lambda logits: traces.append(isinstance(logits, jax.core.Tracer)) or model.sample(logits)
    )
    assert_same(decode(LOGITS), jax.random.categorical(key, LOGITS))
    model.topk = 50
    assert_same(decode(LOGITS), 31_999 - jax.random.categorical(key, LOGITS[:, :-51:-1]))
    assert sum(traces) <= 1


def test_the_samplers_error_reaches_the_caller_and_the_next_call_works():
    model = sampler.Sampler(-1, jax.random.key(0))
    decode = sampler.decoder(model)
    with pytest.raises(ValueError, match="topk must be 0 or more, not -1") as caught:
        decode(LOGITS)
    assert traceback.extract_tb(caught.tb)[-1].name == "sample"
    model.topk = 1
    assert decode(LOGITS).tolist() == [31_999]


@pytest.mark.skipif(bool(DOUBLE), reason="`jax.debug.callback` needs JAX's own CPU backend")
def test_for_a_tpu_the_key_is_not_read_on_the_callbacks_thread():
    callbacks, readers = set(), set()

    class Watched(sampler.Sampler):
        key = property(lambda self: readers.add(threading.get_ident()) or key, lambda *_: None)

    key = jax.random.key(0)
    model = Watched(50, key)

    def decode(logits):
        jax.debug.callback(lambda: callbacks.add(threading.get_ident()))
        return model.sample(logits)

    rehearsed = placement.jit(decode, rehearse="tpu")
    for _ in range(30):
        settled(rehearsed, LOGITS)
    workers = {t.ident for t in threading.enumerate() if t.name == "placement-body"}
    assert readers
    assert readers <= workers - callbacks


def test_training_factorises_once_in_each_step(monkeypatch):
    calls, factorise = [], sparse_solve.factorise
    monkeypatch.setattr(sparse_solve, "factorise", lambda d: calls.append(d) or factorise(d))
    ((step, (d, state, b, wanted)),) = sparse_solve.programs()
    losses = []
    for _ in range(10):
        d, state, loss = step(d, state, b, wanted / 2)
        losses.append(float(loss))
    assert len(calls) == 10
    assert (np.diff(losses) < 0).all()


@three_ways
@pytest.mark.parametrize("phase", [1, 1 + 0.5j], ids=["real", "complex"])
def test_the_solves_rules_match_finite_differences(way, phase):
    with jax.enable_x64():
        args = phase * jnp.linspace(1, 2, 5), jnp.arange(5.0) / phase
        check_grads(way(sparse_solve.solve), args, order=1, modes=("fwd", "rev"))


@three_ways
@pytest.mark.sampled(1)
def test_the_solve_has_a_right_hessian_inside_custom_linear_solve(way):
    def dense(d, b):
        return jnp.linalg.solve(jnp.diag(2 + d) - jnp.eye(4, k=1) - jnp.eye(4, k=-1), b)

    def hessian(solve):
        return jax.hessian(lambda d: jnp.sum(solve(d, jnp.arange(4.0)) ** 2))

    d = np.float32([1, 2, 3, 4])
    assert_same(way(hessian(sparse_solve.implicit_solve))(d), jax.jit(hessian(dense))(d))


@both_jits
@pytest.mark.parametrize("transform", [None, jax.grad, jax.vmap], ids=["plain", "grad", "vmap"])
@pytest.mark.sampled(2)
def test_a_long_scan_logs_every_step_once_and_in_order_across_calls(way, transform):
    history = []
    log = on_host.effect(history.append)
    f = way((transform or (lambda f: f))(lambda x: effects.decay(x, log)))
    start = np.float32([1, 2]) if transform is jax.vmap else np.float32(1)
    f(start)
    settled(f, 3 * start)
    steps, values = map(np.array, zip(*history))
    indices = np.arange(effects.STEPS)
    np.testing.assert_array_equal(steps, np.tile(indices.repeat(start.size), 2))
    once = np.outer(0.9999**indices, start).ravel()
    np.testing.assert_allclose(values, np.concatenate([once, 3 * once]), rtol=1e-3)


def test_an_environment_keeps_its_state_from_one_rollout_to_the_next():
    start = np.float32([8, -4, 2])
    walkers = effects.Walkers(start)
    rollout = effects.rollout(walkers, 3)
    rewards = np.hstack([rollout(start), rollout(start / 8)])
    np.testing.assert_array_equal(rewards, -np.outer(abs(start), 0.5 ** np.arange(1, 7)))
    assert walkers.steps == 6


@pytest.mark.isolated(devices=4)
def test_an_identity_body_returns_its_input_on_several_devices():
    spread = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("i",)), jax.P("i"))
    identity = many_devices.identity
    for fun in (identity, jax.jit(identity), placement.jit(identity)):
        for where in (None, jax.devices()[3], spread):
            x = jax.device_put(jnp.ones(4), where)
            result = fun(x)
            assert (result.tolist(), result.devices()) == ([1, 1, 1, 1], x.devices())
