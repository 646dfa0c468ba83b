"""Runs probes in a host region on special values, and compares them with the device's results.

It needs a GPU as the default backend.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import placement
from tools.capabilities.probe import Probe

# These have no one result, or they loop for as long as their operands say.
LEFT_OUT = {"approx_top_k", "empty", "empty2", "random_gamma", "random_poisson", "while"}


def _specials(dtype: Any) -> np.ndarray:
    """The values at which implementations differ. Denormals are left out, and documented."""
    if dtype == np.bool_:
        return np.array([False, True])
    if jnp.issubdtype(dtype, jnp.integer):
        info = jnp.iinfo(dtype)
        return np.array([0, 1, 2, info.max, info.min, info.max - 1, max(info.min, -1)], dtype)
    reals = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -2.0, 0.5])
    if jnp.issubdtype(dtype, jnp.complexfloating):
        return np.array([complex(*pair) for pair in itertools.product(reals, reals)], dtype)
    return reals.astype(dtype)


def _argument(like: jax.ShapeDtypeStruct, rng: np.random.Generator, trial: int) -> Any:
    if jax.dtypes.issubdtype(like.dtype, jax.dtypes.prng_key):
        return jax.random.split(jax.random.key(trial, dtype=like.dtype), like.shape)
    values = _specials(like.dtype)
    # NaN would hide everything else in a reduction, so each trial draws from only a few.
    return np.asarray(rng.choice(rng.choice(values, 3), like.shape))


def _plain(result: Any) -> np.ndarray:
    if jax.dtypes.issubdtype(result.dtype, jax.dtypes.prng_key):
        result = jax.random.key_data(result)
    return np.asarray(result)


@np.errstate(invalid="ignore")  # Widening a signalling NaN is no error here.
def _agree(got: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Which elements are equal up to rounding, with the same NaN, infinity or sign of zero."""
    if not jnp.issubdtype(got.dtype, jnp.inexact):
        return got == wanted
    if jnp.issubdtype(got.dtype, jnp.complexfloating):
        by_parts = _agree(got.real, wanted.real) & _agree(got.imag, wanted.imag)
        return by_parts | (np.isnan(got) & np.isnan(wanted))
    tolerance = min(16 * float(jnp.finfo(got.dtype).eps), 0.3)
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    both_zero = (got == 0) & (wanted == 0)
    is_close = np.isclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
    return is_close & ~(both_zero & (np.signbit(got) != np.signbit(wanted)))


def differences(batch: Sequence[Probe], trials: int) -> dict[str, str]:
    """By name, an example for each probe whose results in a host region are its own.

    A result is not its own if the device gives it too. Nor is it if JAX's CPU backend does, since
    the callback would then do no better. All of `batch` must have one precision.
    """

    def program(*arguments: Any) -> list[Any]:
        return [probe.fun(*args) for probe, args in zip(batch, arguments)]

    in_region, plain = jax.jit(placement.on_host(program, via="compute_on")), jax.jit(program)
    found: dict[str, str] = {}
    with batch[0].precision():
        for trial in range(trials):
            rng = np.random.default_rng(trial)
            arguments = [[_argument(x, rng, trial) for x in probe.arguments()] for probe in batch]
            on_cpu = plain(*jax.device_put(arguments, jax.devices("cpu")[0]))
            for probe, args, host, cpu in zip(batch, arguments, in_region(*arguments), on_cpu):
                if _example(host, cpu) and (example := _example(host, jax.jit(probe.fun)(*args))):
                    found.setdefault(probe.name, f"{example}, for {args}")
    return found


def _example(host: Any, other: Any) -> str:
    for got, wanted in zip(*(map(_plain, jax.tree.leaves(x)) for x in (host, other))):
        same = np.asarray(_agree(got, wanted))
        if not same.all():
            at = tuple(map(int, np.argwhere(~same)[0]))
            return f"at {at} the host has {got[at]} and the device {wanted[at]}"
    return ""
