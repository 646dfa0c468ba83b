"""Compiling for devices that are not there, and holding the result against the plan."""

import collections
import functools
import itertools
import re

import jax
import numpy as np
import pytest

import placement
from placement import _calls
from placement._plan.segment import is_awaited_later
from tools import compilers

only_tpu = pytest.mark.parametrize("machine", ["v5e"])
only_cuda = pytest.mark.parametrize("machine", ["a100", "h100"])
each_count = pytest.mark.parametrize("count", [1, 4])
devices = functools.cache(compilers.devices)

_REGION = re.compile(r'-start\(.*async_execution_thread="host"')
_TRANSFER = re.compile(r' (send|recv)\(.*_xla_host_transfer_rendezvous="(\d+)"')
_GPU_CALLBACK = 'custom_call_target="xla_ffi_python_gpu_callback"'


def abstract(array, sharding):
    """The shape of `array`, as if it had been put on `sharding`."""
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


def shaped(like, machine, count=1, host=False):
    """A shape on `count` devices, split between them if it can be, in the memory that it is in."""
    aval = jax.typeof(like)
    mesh = jax.sharding.Mesh(devices(machine)[:count], ("device",))
    spec = jax.P("device") if count > 1 and aval.shape and not aval.shape[0] % count else jax.P()
    shape = abstract(like, jax.NamedSharding(mesh, spec))
    return placement.to_host(shape) if host or aval.memory_space == jax.memory.Space.Host else shape


def on_target(tree, machine, count=1):
    def move(leaf):
        return shaped(leaf, machine, count) if isinstance(leaf, jax.Array | np.ndarray) else leaf

    return jax.tree.map(move, tree)


def found_in(text):
    """How many host regions and callbacks compiled text holds, by route."""
    # On a TPU a callback numbers its sends and then its receives, and has at least one of each.
    transfers = sorted({(int(number), kind) for kind, number in _TRANSFER.findall(text)})
    turns = list(itertools.pairwise(kind for _, kind in transfers))
    callbacks = turns.count(("send", "recv")) + text.count(_GPU_CALLBACK)
    return +collections.Counter(compute_on=len(_REGION.findall(text)), callback=callbacks)


def host_code(text):
    return "".join(part for part in text.split("\n\n") if part.endswith('execution_thread="host"'))


def promised_by(plan):
    return collections.Counter(segment.route for segment in plan.host_segments)


def _callbacks_in_the_text(plan, args):
    """The least and the most that a plan allows."""
    callbacks = [segment for segment in plan.host_segments if segment.route == "callback"]
    # One that runs in the background has a start and a wait.
    split = list(filter(is_awaited_later, callbacks))
    paths = [segment.path for segment in (*callbacks, *split)]
    several = any(
        x.sharding.num_devices > 1 for x in jax.tree.leaves(args) if hasattr(x, "sharding")
    )
    # The test of a `while` may stand in two places.
    doubled = sum(2 ** path.count(".test") for path in paths)
    copies = any(s.side == "device" and (s.bytes_in or s.bytes_out) for s in plan.segments)
    is_unsafe = several or split or copies or promised_by(plan)["compute_on"]
    if not paths or not (is_unsafe or plan.target == "tpu"):
        return len(paths), doubled
    # The program carries a failure to its end, where one more callback raises it.
    return doubled + 1, doubled + 1


def compile_as_planned(
    fun, args, machine, count=1, jit=placement.jit, by_name=False, as_called=False
):
    """Compile `fun` whole, and check that it has what its plan promises. Returns the plan.

    If `jit` is `None`, `fun` is jitted already. The target is given to neither lowering nor
    planning: both must take it from the arguments.

    XLA may join host regions, or add one to copy a buffer. So with `by_name`, regions are not
    counted: each must show among the host's computations by the name of one of its functions.

    With `as_called`, it is the form without JAX's token, which a GPU runs for a call that waits.
    """
    jitted = fun if jit is None or hasattr(fun, "plan") else jit(fun)
    args = on_target(args, machine, count)
    plan = placement.plan(jitted)(*args)
    assert plan.target == compilers.MACHINES[machine]
    if as_called and plan.blocks and plan.target == "gpu":
        jitted = jitted._calls.forms.with_last_result(_calls.with_hidden_effects)
    text = jitted.lower(*args).compile().as_text()
    found, promised = found_in(text), promised_by(plan)
    least, most = _callbacks_in_the_text(plan, args)
    promised["callback"] = min(max(found["callback"], least), most)
    if by_name:
        regions = [s.name for s in plan.host_segments if s.route == "compute_on"]
        seen = host_code(text)
        missing = [name for name in regions if not any(part in seen for part in name.split("+"))]
        assert not missing, f"{missing} did not go to the host, but the plan is\n{plan}"
        del found["compute_on"], promised["compute_on"]
    assert found == promised, f"the compiled program has {dict(found)}, but the plan is\n{plan}"
    return plan


def gigabytes(sizes):
    """The memory of one device, by a compiled program's `memory_analysis()`."""
    held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return (held + sizes.temp_size_in_bytes) / 1e9
