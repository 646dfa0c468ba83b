"""What a plan says of a GPU's runtime. `tests/gpu` runs such programs there."""

import jax
import jax.numpy as jnp
import numpy as np

import placement
from placement import on_host
from tests.support.ways import like_first

X = jax.ShapeDtypeStruct((1 << 20,), np.float32)


def summary(f, target):
    first_paragraph = str(placement.plan(f, target=target)(X)).partition("\n\n")[0]
    return " ".join(first_paragraph.split())


def test_a_call_with_host_work_is_not_called_async():
    assert summary(on_host(jnp.sin), "gpu").endswith("; blocks until its last crossing")
    assert summary(on_host(jnp.sin), "tpu").endswith("; async")
    assert summary(placement.to_host, "gpu").endswith("; async")
    assert summary(like_first(np.sin), "gpu").endswith("; blocks")


def test_each_region_pins_buffers_of_its_own():
    def twelve_regions(x):
        for _ in range(12):
            x = placement.on_device(jnp.cos)(on_host(jnp.sin)(x))
        return x

    on_gpu, on_tpu = (placement.plan(twelve_regions, target=t)(X) for t in ("gpu", "tpu"))
    assert (on_gpu.host_bytes, on_tpu.host_bytes) == (12 * 8 << 20, 8 << 20)


def test_a_complex_power_takes_compute_on_only_if_its_mark_insists():
    z = jax.ShapeDtypeStruct((4,), np.complex64)
    for via, route in (("auto", "callback"), ("compute_on", "compute_on")):
        plan = placement.plan(on_host(jax.lax.pow, via=via), target="gpu")(z, z)
        (segment,) = plan.host_segments
        assert segment.route == route
        assert ("loses NaN" in segment.reason) == (via == "auto")
