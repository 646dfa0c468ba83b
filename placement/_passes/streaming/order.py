"""Making a write in place wait for the reads of the array that come before it.

The compiler orders work by its data alone. If a read might still be running when the write starts,
it copies the whole array first.
"""

import collections
import dataclasses

from jax.extend.core import Var

from placement import _jaxprs
from placement._compat import equations
from placement._passes.ir import Block, Unit
from placement._passes.streaming import pieces


def writes_after_reads(block: Block) -> Block:
    """`block`, with a barrier between each write in place and the earlier reads of its array."""
    if not any(unit.eqns[0].primitive is pieces.update_p for unit in block.units):
        return block
    used = set(_jaxprs.variables(block.outvars))
    used.update(var for unit in block.units for var in unit.inputs)
    # For each array in host memory, what has been read from it into device memory.
    fetched: dict[Var, list[Var]] = collections.defaultdict(list)
    stack_of: dict[Var, Var] = {}
    units: list[Unit] = []
    for unit in block.units:
        eqn = unit.eqns[0]
        arrays = [var for var in unit.inputs if _jaxprs.in_host_memory(var.aval)]
        if arrays and eqn.primitive is pieces.update_p and fetched[arrays[0]]:
            units += _held_back(unit, fetched[arrays[0]])
            continue
        if arrays and eqn.primitive is pieces.step_p and not unit.host:
            stack_of[eqn.outvars[0]] = arrays[0]
        results = [var for var in unit.outputs if not _jaxprs.in_host_memory(var.aval)]
        for array in arrays:
            fetched[stack_of.get(array, array)] += [var for var in results if var in used]
        units.append(unit)
    return block.with_units(units)


def _held_back(write: Unit, reads: list[Var]) -> list[Unit]:
    """A barrier over the array of `write` and `reads`, and then `write`."""
    (eqn,) = write.eqns
    held = [eqn.invars[0], *reads]
    released = _jaxprs.fresh(held)
    barrier = Unit((equations.barrier(held, released, eqn),), write.scope)
    return [
        barrier,
        dataclasses.replace(write, eqns=(eqn.replace([released[0], *eqn.invars[1:]]),)),
    ]
