"""What tests share."""

import contextlib
import importlib.util
import os
import re
import sys

import jax
import numpy as np
import pytest

import placement
from tests.support.processes import ON_GPU, ROOT

ROUTES = ("compute_on", "callback")
TARGETS = ("cpu", "gpu", "tpu")


def assert_same(actual, expected, tolerance=1e-5):
    """Two pytrees agree in structure, value, dtype and weak type."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        a, b = jax.typeof(got), jax.typeof(want)
        assert (a.shape, a.dtype, a.weak_type) == (b.shape, b.dtype, b.weak_type)
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            np.testing.assert_array_equal(jax.random.key_data(got), jax.random.key_data(want))
        elif jax.dtypes.issubdtype(a.dtype, np.inexact):
            wide = [np.asarray(x).astype(np.complex128) for x in (got, want)]
            np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance)
        elif a.dtype != jax.dtypes.float0:
            np.testing.assert_array_equal(got, want)


@contextlib.contextmanager
def program_fails(match):
    """A program that is not waited for fails: JAX raises, or the TPU's double ignores a raise."""
    doubles = sys.modules.get("tools.doubles")
    if doubles is None or doubles.installed != "tpu":
        # A call that JAX has cached reports a failed callback as a `ValueError`.
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=match):
            yield
        if ON_GPU:
            # As for JAX's own callbacks there, the next barrier raises the failure once more.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                placement.wait()
        return
    before = len(doubles.ignored)
    yield
    jax.effects_barrier()
    assert doubles.ignored[before:] and re.search(match, str(doubles.ignored[-1]))


@contextlib.contextmanager
def everything_is_large(size=8192, **more):
    """Lower the sizes from which regions are streamed, so that small models take those paths."""
    sizes = {"LARGE_VALUE": size, "LEAST_PART": size, "LEAST_LAYER": 1}
    sizes |= {"HUGE_VALUE": 4 * size, "HUGE_FOR_HOST": 4 * size, "COST_OF_WINDOW": 256}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (sizes | more).items():
            patch.setattr(f"placement._passes.streaming.limits.{name}", value)
        yield


def library(name):
    """Import an ecosystem library. Skips if it is not installed, or does not work on this JAX.

    With `PLACEMENT_LIBRARIES=all` neither is allowed. CI runs so on one JAX.
    """
    package = name.partition(".")[0]
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError) as error:
        if os.environ.get("PLACEMENT_LIBRARIES") == "all":
            raise
        reason = f"{package} is not installed"
        if importlib.util.find_spec(package):
            reason = f"{package} cannot be imported on JAX {jax.__version__}: {error}"
    pytest.skip(reason, allow_module_level=True)


def quoted_errors():
    """The words of JAX's own errors, as the page on errors quotes them."""
    page = (ROOT / "docs" / "errors.md").read_text(encoding="utf-8")
    section = page.partition("## JAX's own refusals")[2].partition("\n## ")[0]
    return re.findall(r'"([^"|]+)"', section)


def on_cpu(fun, *args, **kwargs):
    """A call on JAX's CPU backend, for an answer that the default backend may not have."""
    cpu = jax.devices("cpu")[0] if ON_GPU else jax.devices()[0]
    move = lambda x: jax.device_put(x, cpu) if isinstance(x, jax.Array) else x  # noqa: E731
    args, kwargs = jax.tree.map(move, (args, kwargs))
    with jax.default_device(cpu):
        return fun(*args, **kwargs)


def counted(fun, *args, **kwargs):
    """The result of a call, and how many callbacks it ran."""
    with placement.profile() as seen:
        result = jax.block_until_ready(fun(*args, **kwargs))
    return result, sum(segment.calls for segment in seen.segments)


def planned_callbacks(plan):
    return sum(segment.runs for segment in plan.host_segments if segment.route == "callback")
