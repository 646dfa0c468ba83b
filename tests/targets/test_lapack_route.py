"""Which marks may call LAPACK under `compute_on`, as far as plans and lowering show it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement
from placement import PlacementError, on_host
from placement._compat import plugins
from tests.support.processes import run_script

A = np.diag(np.float32([1, 4]))


def test_only_a_mark_that_insists_takes_it_and_both_plans_say_so():
    for via, route in (("auto", "callback"), ("compute_on", "compute_on")):
        f = placement.jit(on_host(jax.scipy.linalg.sqrtm, via=via), rehearse="gpu")
        (segment,) = f.plan(A).host_segments
        assert (
            segment.route == route and "LAPACK" in segment.reason and "never run" in segment.reason
        )
        np.testing.assert_allclose(f(A), np.sqrt(A), atol=1e-6)


def test_a_tpu_does_not_take_it():
    with pytest.raises(PlacementError, match="cholesky is not supported under compute_on on tpu"):
        placement.plan(on_host(jnp.linalg.cholesky, via="compute_on"), target="tpu")(A)
    assert "LAPACK" not in str(placement.plan(on_host(jnp.linalg.cholesky), target="tpu")(A))


def test_without_the_plugin_lowering_for_cuda_is_refused():
    done = run_script(
        """
        import sys, jax, numpy as np, placement
        traced = jax.jit(placement.on_host(jax.numpy.linalg.qr, via="compute_on")).trace(np.eye(2))
        jax.devices()
        for name in [name for name in sys.modules if name.startswith("jax_plugins.")]:
            del sys.modules[name]
        traced.lower(lowering_platforms=("cuda",))
        """,
        check=False,
    )
    assert "PlacementError: `qr`" in done.stderr and "has not loaded its CUDA plugin" in done.stderr


def test_a_plugin_of_another_version_is_not_given_the_kernels(monkeypatch):
    # Its address is never read, since the version is checked first.
    monkeypatch.setattr(plugins, "_loaded_plugins", lambda: [(1, "0.9.9")])
    traced = jax.jit(on_host(jnp.linalg.cholesky, via="compute_on")).trace(A)
    with pytest.raises(PlacementError, match=r"`cholesky`.*may refuse.*0\.9\.9.*via=\"auto\""):
        traced.lower(lowering_platforms=("cuda",))
    assert 1 not in plugins._registered
