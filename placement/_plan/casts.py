"""Advice on weights that are fetched from host memory only to be cast to a narrower type."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jax.extend.core import Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import array_type
from placement._passes.ir import Block, Unit
from placement._targets.platforms import Platform
from placement._wording import count, human_bytes

# Less than this for each call is not worth a second copy of the weights.
_LEAST_SAVING = 64 << 20


class _Cast(NamedTuple):
    """One fetch whose value is only cast. `saving` is for all its runs in a call."""

    line: str
    wide: str
    narrow: str
    saving: int


def advise(block: Block, platform: Platform) -> list[str]:
    if platform.slices_only_tiles:
        return []  # Narrower stacks are harder to slice there, and may have to move whole.
    by_types: dict[tuple[str, str], list[_Cast]] = collections.defaultdict(list)
    for cast in _casts(block, 1, {}):
        by_types[cast.wide, cast.narrow].append(cast)
    advice = []
    for (wide, narrow), casts in by_types.items():
        saving = sum(cast.saving for cast in casts)
        if saving >= _LEAST_SAVING:
            line = max(casts, key=lambda cast: cast.saving).line
            advice.append(
                f"{line}: {wide} weights are fetched only to be cast to {narrow}, in "
                f"{count(len(casts), 'place')}. Keep a {narrow} copy in host memory, and give that "
                f"to the model. That saves {human_bytes(saving)} per call."
            )
    return advice


def _casts(block: Block, runs: int, carried: dict[Var, Var]) -> Iterator[_Cast]:
    """The fetches at any depth of `block` that are only cast. The block has that many `runs`.

    `carried` has the input of the next step that each result of a scan's body becomes.
    """
    for unit in block.units:
        eqn = unit.eqns[0]
        if unit.blocks:
            yield from _casts_inside(unit, runs)
        elif _jaxprs.is_transfer(eqn) and _jaxprs.in_host_memory(eqn.invars[0].aval):
            value = eqn.outvars[0]
            readers = _readers(block, carried.get(value, value))
            cast = _as_cast(value, readers, runs)
            if cast is not None:
                yield cast


def _casts_inside(unit: Unit, runs: int) -> Iterator[_Cast]:
    eqn = unit.eqns[0]
    for body in unit.blocks:
        if eqn.primitive.name != equations.SCAN:
            yield from _casts(body, runs, {})
            continue
        scan = equations.Loop(eqn)
        _, _, carry, _ = scan.split(body.invars)
        carried = {new: old for new, old in zip(body.outvars, carry) if isinstance(new, Var)}
        if isinstance(scan.length, int):
            yield from _casts(body, runs * scan.length, carried)


def _readers(block: Block, value: Var) -> list[Unit]:
    """The units that read `value`. None if it is also a result, whose readers are not known."""
    if value in _jaxprs.variables(block.outvars):
        return []
    return [unit for unit in block.units if value in unit.inputs]


def _as_cast(value: Var, readers: list[Unit], runs: int) -> _Cast | None:
    if not readers or any(unit.eqns[0].primitive.name != equations.CAST for unit in readers):
        return None
    reader = max(readers, key=lambda unit: _jaxprs.total_bytes(unit.outputs))
    (result,) = reader.outputs
    saving = _jaxprs.nbytes(value.aval) - _jaxprs.nbytes(result.aval)
    if saving <= 0:
        return None
    line = reader.scope.line_of(reader.eqns[0])
    return _Cast(line, array_type(value).dtype.name, array_type(result).dtype.name, saving * runs)
