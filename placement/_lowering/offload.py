"""Lowering one segment to `compute_on`."""

from jax.extend.core import Primitive
from jax.interpreters import mlir

from placement import _jaxprs
from placement._compat import equations, lowering
from placement._compat.jaxprs import Equation
from placement._partition.ir import HostSegment

_unannotated_p = Primitive("placement_compute_on")
_unannotated_p.multiple_results = True
_unannotated_p.def_abstract_eval(lambda *_, body: body.out_avals)
mlir.register_lowering(_unannotated_p, lowering.lower_on_host, cacheable=False)


def compute_on(segment: HostSegment, near: Equation, platform: str) -> Equation:
    """The equation that runs `segment`.

    JAX's `compute_on` says in which memory each result lies. Two cases must go without that: on
    a CPU it gives a result in host memory a layout that `device_put` refuses, and the shape of a
    result cannot be refined through it when an export with symbolic shapes is called.
    """
    avals = [var.aval for var in segment.outvars]
    symbolic = not all(isinstance(size, int) for aval in avals for size in aval.shape)
    if platform == "cpu" or (symbolic and not any(map(_jaxprs.in_host_memory, avals))):
        ins, outs = list(segment.invars), list(segment.outvars)
        return near.replace(ins, outs, _unannotated_p, {"body": segment.body}, frozenset())
    return equations.compute_on_eqn(segment.body, segment.invars, segment.outvars, near)
