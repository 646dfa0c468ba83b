"""`placement.plan`: trace a function, and partition it as lowering would."""

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend.backend
from jax.extend.core import JaxprEqn

from placement import _arguments, _jaxprs, _pytrees
from placement._compat import equations, lowering, tracing
from placement._compat.tracing import Jaxpr
from placement._errors import PlacementError
from placement._host.programs import ProgramRuntime
from placement._passes import sides
from placement._passes.ir import Scope
from placement._passes.partition import Machine, donates_host_memory, partition
from placement._plan import casts, detours, footprint
from placement._plan.advice import Position, advise
from placement._plan.plan import Plan
from placement._plan.summary import Summary
from placement._primitives.contents import contents
from placement._primitives.definitions import MARKS, Program, program_p
from placement._targets.platforms import CHOICES, Name
from placement._targets.target import Target
from placement._user_function import UserFunction

_NUMBERS = (int, float, complex)


def plan(fun: Callable[..., Any], *, target: Name | None = None) -> Callable[..., Plan]:
    """A function with the arguments of `fun` that returns its `Plan`.

    Shapes are enough: planning compiles nothing, and needs no accelerator. A jitted function
    with marks is planned as it will run, and so is one that only wraps `placement.jit` functions,
    such as `jax.grad(f)`. Any other is planned as `placement.jit(fun)`.

    Args:
        fun: Any function that JAX can trace.
        target: `"cpu"`, `"gpu"` or `"tpu"`. By default, the one that `fun` rehearses, or else the
            platform of the arguments.

    Examples:
        >>> import jax, jax.numpy as jnp, placement
        >>> a = jax.ShapeDtypeStruct((8, 8), jnp.float32)
        >>> plan = placement.plan(jnp.linalg.eigvals, target="tpu")(a)
        >>> plan.crossings, plan.bytes_to_host
        (1, 256)
    """
    user_fun = UserFunction("placement.plan", fun)
    tracing.PLANS.require()
    user_fun.require_choice("target", target, CHOICES)
    bound: tuple[Any, ...] = ()
    if isinstance(fun, types.MethodType) and isinstance(fun.__func__, jax.stages.Wrapped):
        bound = (fun.__self__,)
        fun = fun.__func__

    def planned(*args: Any, **kwargs: Any) -> Plan:
        with jax.disable_jit(False):
            if isinstance(fun, jax.stages.Wrapped):
                traced = fun.trace(*bound, *args, **kwargs)
                is_ours = hasattr(type(fun), "plan")
                return _plan_of(traced, user_fun.name, target, plain_jit=not is_ours)
            trace = functools.partial(_trace, fun)
            args, kwargs = _arguments.for_jit(trace, (args, kwargs), commit=False, runs=False)
            return _plan_of(trace(*args, **kwargs), user_fun.name, target, plain_jit=False)

    return planned


def _trace(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
    """Trace `fun`. Python numbers are traced too, as under `jit`, unless it needs their values."""
    found, tree = jax.tree.flatten((args, kwargs))

    def attempt(kinds: tuple[type, ...]) -> jax.stages.Traced:
        dynamic = {
            i: x for i, x in enumerate(found) if _pytrees.is_array(x) or isinstance(x, kinds)
        }

        def flat(traced: dict[int, Any]) -> list[Any]:
            args, kwargs = tree.unflatten([traced.get(i, x) for i, x in enumerate(found)])
            return _pytrees.split(fun(*args, **kwargs))[0]

        return jax.jit(flat).trace(dynamic)

    try:
        return attempt((jax.ShapeDtypeStruct, *_NUMBERS))
    except (TypeError, ValueError, IndexError, PlacementError):
        if not any(isinstance(leaf, _NUMBERS) for leaf in found):
            raise
    return attempt((jax.ShapeDtypeStruct,))


def _plan_of(traced: jax.stages.Traced, name: str, target: Name | None, plain_jit: bool) -> Plan:
    lowered = tracing.AsLowered(traced, lambda j: any(map(equations.is_on_ref, j.effects)))
    jaxpr = lowered.jaxpr
    platform = _platform(lowered.shardings)
    named = None
    real_platform = platform
    if target:
        named = Target.named(target, platform)
        real_platform = named.real.jax_name
    donates = donates_host_memory(jaxpr, lowered.donated)
    machine = Machine(real_platform, lowered.device_count(), named, lowered.shardings, donates)
    chosen = machine.target_of(jaxpr)
    scope = Scope(function=name, runtime=ProgramRuntime())
    outside = list(_outside_marks(jaxpr, scope, chosen.asked.jax_name))
    # A function under plain `jax.jit` is planned as it will run only if it has marks. Much of
    # `jax.numpy` is jitted and has none, and there the user wants to see automatic placement.
    if plain_jit and contents(jaxpr).marks:
        real = named or Target.resolve(platform)
        for eqn, where in outside:
            if real.needs_host(eqn):
                sides.require_movable(eqn, where, real)
    elif any(eqn.primitive in MARKS or chosen.needs_host(eqn) for eqn, _ in outside):
        program = Program(name, auto=True, rehearse=None, block=True)
        jaxpr = _jaxprs.as_one_equation(jaxpr, program_p, program=program)
    block = detours.made_visible(partition(jaxpr, machine))

    sharded = set()
    for var, sharding in zip(block.invars, lowered.shardings):
        if sharding is not None and not sharding.is_fully_replicated:
            sharded.add(var)
    summary = Summary(sharded)
    crossings, to_host, to_device = summary.add(block, Position(), set())
    inside = contents(jaxpr)
    device_bytes, host_bytes = footprint.estimate(block, lowered.shardings, lowered.donated)
    names = {name for segment in summary.segments for name in segment.primitives}
    return Plan(
        target=chosen.asked.name,
        segments=tuple(summary.segments),
        crossings=crossings,
        bytes_to_host=to_host,
        bytes_to_device=to_device,
        exact=summary.exact,
        blocks=inside.blocks and not plain_jit and all(p.block for p in inside.programs[:1]),
        advice=(*advise(summary.occurrences), *casts.advise(block, chosen.asked)),
        device_bytes=device_bytes,
        host_bytes=host_bytes,
        _function=name,
        _waits_for_crossings=chosen.asked.calls_back_from_caller,
        _other_crossings=tuple(name for name in equations.OTHER_CROSSINGS if name in names),
    )


def _platform(shardings: Sequence[jax.sharding.Sharding | None]) -> str:
    for sharding in filter(None, shardings):
        if not isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
            return lowering.platform_of_client(next(iter(sharding.device_set)).client)
    return lowering.platform_of_client(jax.extend.backend.get_backend())


def _outside_marks(jaxpr: Jaxpr, scope: Scope, platform: str) -> Iterator[tuple[JaxprEqn, Scope]]:
    """The equations that are not inside a mark or a `compute_on`, each with its scope.

    The equation of a mark is itself included, but that of a `placement.jit` program is not.
    """
    waiting = [(jaxpr, scope)]
    seen = {jaxpr}
    for jaxpr, scope in waiting:  # The list grows as the loop finds inner jaxprs.
        for eqn in jaxpr.eqns:
            if eqn.primitive is program_p:
                continue
            yield eqn, scope
            if eqn.primitive not in MARKS and eqn.primitive.name != equations.COMPUTE_ON:
                inside = [body for body in equations.bodies(eqn, platform) if body not in seen]
                waiting += [(body, scope.inside(eqn)) for body in inside]
                seen.update(inside)
