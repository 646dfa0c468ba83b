"""Crossing once for a loop, instead of once for each of its steps."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax.extend.core import Literal, Var

from placement import _jaxprs
from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Atom, Equation
from placement._partition import stream, units
from placement._partition.ir import Block, Kind, Unit
from placement._targets.target import Target


def _while_parts(eqn: Equation) -> tuple[dict[str, Sequence[Atom]], Sequence[Atom]]:
    """The constants of `cond` and `body`, in the order of the equation's jaxprs, and the carry."""
    test, body = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    consts = {"cond": eqn.invars[:test], "body": eqn.invars[test : test + body]}
    order = [name.removesuffix("_jaxpr") for name in eqn.params if name.endswith("_jaxpr")]
    return {name: consts[name] for name in order}, eqn.invars[test + body :]


def predicate_index(eqn: Equation) -> int:
    """Which of the jaxprs of a `while` is its predicate."""
    return list(_while_parts(eqn)[0]).index("cond")


def constants(eqn: Equation) -> list[Sequence[Atom]]:
    """For each jaxpr of a loop, the operands that are the same in every step."""
    if eqn.primitive.name == "scan":
        return [eqn.invars[: compat.scan_counts(eqn)[0]]]
    return list(_while_parts(eqn)[0].values())


def optimize(loop: Unit, target: Target) -> list[Unit]:
    """Move a loop to the host whole, or else hoist what does not depend on it.

    The blocks of `loop` read its constants as the outer atoms. In the result they are closed.
    """
    eqn = loop.eqns[0]
    repeats = eqn.params.get("length", 2) not in (0, 1)
    hoisted: list[Unit] = []
    blocks, consts = [], []
    for block, bound in zip(loop.blocks, constants(eqn)):
        invars = block.invars[len(bound) :]
        steps = _hoist(block.steps, invars, eqn, hoisted) if repeats else block.steps
        arrays = {id(atom.val): atom for atom in bound if _jaxprs.is_array_literal(atom)}
        names = {key: Var(atom.aval) for key, atom in arrays.items()}
        block = stream.chained(units.reading_operands(Block(invars, block.outvars, steps), names))
        free = _jaxprs.free_variables((e for unit in block.steps for e in unit.eqns), block.outvars)
        local, sources = set(invars), {names[key]: atom for key, atom in arrays.items()}
        closed_over = [var for var in free if var not in local]
        consts.append([sources.get(var, var) for var in closed_over])
        blocks.append(Block([*closed_over, *invars], block.outvars, block.steps))
    if repeats and any(_host_units(blocks)) and (whole := _on_host_whole(loop, target)):
        return [whole]
    return [*hoisted, Unit(Kind.DEVICE, [_with_constants(eqn, consts)], loop.scope, blocks)]


def _with_constants(eqn: Equation, consts: Sequence[Sequence[Atom]]) -> Equation:
    if eqn.primitive.name == "scan":
        before, carry = compat.scan_counts(eqn)
        params = compat.scan_params(eqn, len(consts[0]), carry)
        return eqn.replace(invars=[*consts[0], *eqn.invars[before:]], params=params)
    names, carry = _while_parts(eqn)
    new = dict(zip(names, consts))
    params = {**eqn.params, "cond_nconsts": len(new["cond"]), "body_nconsts": len(new["body"])}
    return eqn.replace(invars=[*new["cond"], *new["body"], *carry], params=params)


def _hoist(
    steps: Sequence[Unit], varying: Sequence[Atom], loop: Equation, out: list[Unit]
) -> list[Unit]:
    """Move invariant traced units to `out`, with what they need. Returns the units that stay."""
    changing, invariant = set(varying), []
    for unit in steps:
        stays = any(eqn.effects for eqn in unit.eqns) or unit.kind is Kind.PYTHON or unit.blocks
        if stays or not changing.isdisjoint(units.inputs(unit)):
            changing.update(units.outputs(unit))
        else:
            invariant.append(unit)
    needed: set[Atom] = set()
    moved = set()
    for unit in reversed(invariant):
        if unit.kind is Kind.TRACED or not needed.isdisjoint(units.outputs(unit)):
            needed.update(units.inputs(unit))
            moved.add(unit)
    note = f"hoisted out of a {loop.primitive.name}"
    out += [dataclasses.replace(u, notes=(*u.notes, note)) for u in invariant if u in moved]
    return [unit for unit in steps if unit not in moved]


def _leaves(blocks: Sequence[Block]) -> Iterator[Unit]:
    for block in blocks:
        for unit in block.steps:
            if unit.blocks and unit.eqns[0].primitive.name in ("cond", "scan", "remat2"):
                yield from _leaves(unit.blocks)
            else:
                yield unit


def _host_units(blocks: Sequence[Block]) -> list[Unit]:
    return [unit for unit in _leaves(blocks) if unit.kind is not Kind.DEVICE]


def _on_host_whole(loop: Unit, target: Target) -> Unit | None:
    work = _host_units(loop.blocks)
    if any(unit.kind is Kind.PYTHON for unit in work) or loop.eqns[0].effects:
        return None
    if loop.scope.mark is not None and not loop.scope.on_host:
        return None
    scale = max(units.largest_value(unit.eqns) for unit in work)
    if not all(u.kind is Kind.TRACED or units.is_glue(u, scale) for u in _leaves(loop.blocks)):
        return None
    if any(
        type(atom) is not Literal and _jaxprs.in_host_memory(atom.aval)
        for atom in loop.eqns[0].invars
    ):
        return None
    fixed = {unit.route: unit for unit in reversed(work) if unit.route}
    found = None if "callback" in fixed else target.obstacle(loop.eqns, loop.scope.devices > 1)
    if "compute_on" in fixed and ("callback" in fixed or found):
        return None
    names = tuple(dict.fromkeys(name for unit in work for name in unit.names))
    note = f"the whole {loop.eqns[0].primitive.name} runs on the host"
    model = next(iter(fixed.values()), work[0])
    whole = dataclasses.replace(
        model, eqns=loop.eqns, scope=loop.scope, names=names, notes=(note,), part=None
    )
    if found:
        whole.route, (whole.obstacle, whole.reason) = "callback", found
    return whole
