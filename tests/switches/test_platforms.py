"""No route needs JAX's own "cpu" backend, which `JAX_PLATFORMS=cuda` or `tpu` takes away.

A machine without an accelerator has only that backend. So it is registered a second time under
another name, and `JAX_PLATFORMS` names only that one. Asking JAX for "cpu" then fails as it does
on such a machine. The stand-in still reports its platform as "cpu", so this says nothing about
code that runs only when the default backend is an accelerator.
"""

from tests.support.processes import run_script

SCRIPT = """
    import jax, jax.extend.backend, jax.numpy as jnp, numpy as np
    from jaxlib import xla_client
    import placement
    from placement import on_host

    jax.extend.backend.register_backend_factory("standin", xla_client.make_cpu_client)
    assert list(jax.extend.backend.backends()) == ["standin"]

    def outcome(fun, *args):
        try:
            return np.asarray(fun(*args)).tolist()
        except (RuntimeError, ValueError) as error:
            return "no cpu" if "cpu" in str(error).lower() else repr(error)

    x = jnp.array([1.0, 2.0])
    print(outcome(jax.devices, "cpu"))
    print(outcome(jax.jit(lambda x: jax.pure_callback(np.negative, x, x)), x))

    python = on_host.python(returns=lambda x: x)
    for fun in (
        on_host(jnp.negative, via="compute_on"),
        on_host(jnp.negative, via="callback"),
        on_host(lambda x: -jnp.linalg.eigvals(jnp.diag(x)).real),
        python(np.negative),
        python(lambda y: jnp.subtract(y, 2 * x)),
        python(placement.jit(python(np.negative))),
        on_host.effect(np.negative, returns=x, timeout=60),
        lambda x: -placement.to_device(placement.to_host(x)),
    ):
        for jitted in (fun, jax.jit(fun), placement.jit(fun, rehearse="tpu")):
            print(outcome(jitted, x))
"""


def test_every_route_runs_where_jaxs_own_callback_finds_no_cpu_backend():
    lines = run_script(SCRIPT, env={"JAX_PLATFORMS": "standin"}).stdout.splitlines()
    assert lines == ["no cpu"] * 2 + ["[-1.0, -2.0]"] * 24
