"""What differs between releases of JAX.

Most of it is learnt by tracing a tiny function, which needs no backend. A release number decides
only what cannot be asked: how XLA's compilers behave.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import JaxprEqn, find_top_trace

SCALAR = jax.ShapeDtypeStruct((), np.float32)

# Before 0.11.2, XLA aborts on an effect token inside nested `shard_map`s.
TOKENS_CAN_NEST = jax.__version_info__ >= (0, 11, 2)
# The compiler of 0.10.2 gathers a sharded array to constrain its layout.
# The compiler of 0.11.2 is the first that is known to leave the array sharded.
LAYOUTS_CAN_BE_SHARDED = jax.__version_info__ >= (0, 11, 2)
# In a host region on CUDA, a complex `abs` loses NaN on 0.11.2. It does not on 0.12.1.
HOST_MAGNITUDES_KEEP_NAN = jax.__version_info__ >= (0, 12, 1)


def closest_version(versions: list[str]) -> str:
    """The newest of `versions` that is no newer than this JAX, or else the oldest."""
    numbered = {tuple(map(int, version.split("."))): version for version in versions}
    reached = [numbers for numbers in numbered if numbers <= jax.__version_info__]
    return numbered[max(reached, default=min(numbered))]


def equations_of(fun: Callable[[Any], object]) -> list[JaxprEqn]:
    """The equations of a function of one scalar, traced apart from whatever the caller traces."""
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.core.eval_context(), jax.disable_jit(False), no_mesh:
        return jax.make_jaxpr(fun)(SCALAR).eqns


def trace_under(transformation: Callable[[Callable[[Any], Any]], Callable[[Any], Any]]) -> Any:
    """A sample of the trace that is current in a transformed function."""
    seen = []

    def note(x: Any) -> Any:
        seen.append(find_top_trace(()))
        return x

    with jax.check_tracer_leaks(False):
        equations_of(transformation(note))
    return seen[0]


def _scan_with_invariant_work(w: jax.Array) -> jax.Array:
    return jax.lax.scan(lambda x, _: (jax.lax.mul(x, jax.lax.sin(w)), None), w, length=2)[0]


def _hoists_from_scans() -> bool:
    outermost = [eqn.primitive for eqn in equations_of(jax.grad(_scan_with_invariant_work))]
    return jax.lax.sin_p in outermost


# Whether `grad` moves the work that is the same in every step out of a scan.
HOISTS_FROM_SCANS = _hoists_from_scans()
# Whether a scan counts its constants and its carry, or else describes them by trees.
SCANS_HAVE_COUNTS = "num_carry" in equations_of(_scan_with_invariant_work)[-1].params
