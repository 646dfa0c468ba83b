"""Compiling for devices that are not there, and holding the result against the plan."""

import collections
import functools
import itertools
import re

import jax
import numpy as np
import pytest
from jax.extend.core import Var, jaxpr_as_fun

import placement
from placement import _partition
from placement._compat import equations, stages
from placement._compat import jaxprs as compat
from placement._partition.ir import Scope
from placement._targets.target import Target
from tools import compilers

only_tpu = pytest.mark.parametrize("target", ["tpu"])
devices = functools.cache(compilers.devices)

_REGION = re.compile(r'-start\(.*async_execution_thread="host"')
_TRANSFER = re.compile(r' (send|recv)\(.*_xla_host_transfer_rendezvous="(\d+)"')
# These call cuSolver or cuBLAS on the device, and cannot be lowered without a GPU.
_NEED_A_GPU = {"cholesky", "eig", "eigh", "geqrf", "lu", "qr", "svd", "triangular_solve"}


def shaped(aval, target):
    """A shape on the target's first device, in the memory that `aval` is in."""
    kind = "pinned_host" if aval.memory_space == jax.memory.Space.Host else "device"
    mesh = jax.sharding.Mesh(devices(target)[:1], ("device",))
    sharding = jax.NamedSharding(mesh, jax.P(), memory_kind=kind)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def on_target(tree, target):
    def move(leaf):
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        return shaped(jax.typeof(leaf), target) if is_array else leaf

    return jax.tree.map(move, tree)


def found_in(text):
    """How many host regions and callbacks compiled text holds, by route."""
    # A callback numbers its sends and then its receives, and has at least one of each.
    transfers = sorted({(int(number), kind) for kind, number in _TRANSFER.findall(text)})
    turns = list(itertools.pairwise(kind for _, kind in transfers))
    return +collections.Counter(
        compute_on=len(_REGION.findall(text)), callback=turns.count(("send", "recv"))
    )


def promised_by(plan):
    return collections.Counter(segment.route for segment in plan.host_segments)


def compile_as_planned(fun, args, target, checks=0, jit=placement.jit):
    """Compile `fun`, and check that it has what its plan promises. Returns the plan.

    The target is given to neither lowering nor planning: both must take it from the arguments.
    `checks` counts the callbacks that run only after a failure, which a plan leaves out.
    """
    jitted = fun if hasattr(fun, "plan") else jit(fun)
    args = on_target(args, target)
    plan = placement.plan(jitted)(*args)
    traced, promised = jitted.trace(*args), promised_by(plan)
    promised += collections.Counter(callback=checks)
    on_device = {name for s in plan.segments if s.side == "device" for name in s.primitives}
    if target == "gpu" and (promised["callback"] or on_device & _NEED_A_GPU):
        found = sum(map(_compile_alone, _regions_for_gpu(traced)), collections.Counter())
        del promised["callback"]
    else:
        found = found_in(traced.lower().compile().as_text())
    assert found == promised, f"the compiled program has {dict(found)}, but the plan is\n{plan}"
    return plan


def _regions_for_gpu(traced):
    jaxpr = stages.as_lowered(traced)
    target = Target.resolve("gpu", _partition.rehearsal(jaxpr))
    block = _partition.partition(jaxpr, target, Scope(function="program"))
    return [segment for segment in block.segments() if segment.route == "compute_on"]


def _compile_alone(segment):
    ins, outs = ([Var(v.aval) for v in side] for side in (segment.invars, segment.outvars))
    eqn = equations.compute_on_eqn(segment.body, ins, outs, segment.units[0].eqns[0])
    region = jaxpr_as_fun(compat.build(ins, outs, [eqn]))
    results = [shaped(var.aval, "gpu").sharding for var in outs]
    lowered = jax.jit(region, out_shardings=results).lower(*(shaped(v.aval, "gpu") for v in ins))
    return found_in(lowered.compile().as_text())
