"""A Python body when several devices are visible: eagerly, under jit, and on a sharded input."""

import os

import jax
import jax.numpy as jnp
import numpy as np

import placement
from placement import on_host


@on_host.python(returns=lambda x: x)
def identity(x):
    return x


def programs():
    return [(identity, (jnp.ones(4),))]


def main():
    devices = jax.devices()[: np.gcd(4, jax.device_count())]
    spread = jax.NamedSharding(jax.sharding.Mesh(devices, ("i",)), jax.P("i"))
    inputs = {"one device": jnp.ones(4), "sharded": jax.device_put(jnp.ones(4), spread)}
    ways = {"eager": identity, "jax.jit": jax.jit(identity), "placement": placement.jit(identity)}
    print(f"{jax.device_count()} devices are visible")
    for way, fun in ways.items():
        for layout, x in inputs.items():
            result = fun(x)
            np.testing.assert_array_equal(result, np.ones(4))
            print(f"{way:10} {layout:11} {result} on {len(result.devices())} of them")


if __name__ == "__main__":
    # JAX reads this when it first needs a device, and the last value of a flag wins.
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} --xla_force_host_platform_device_count=4"
    )
    main()
