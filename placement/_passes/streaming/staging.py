"""Choosing the arrays in host memory that reach a callback a piece at a time.

A callback reads device memory only, so such an array must pass through the device. Sent whole, a
model that is in host memory because it does not fit there could never be saved.
`_lower/in_pieces.py` sends the pieces.
"""

import math
from collections.abc import Sequence

from jax.core import ShapedArray
from jax.extend.core import Var

from placement import _jaxprs
from placement._compat.tracing import array_type
from placement._passes.ir import Block, Shardings, Unit, specs_of_shape
from placement._passes.streaming import limits


def without_fetches(block: Block, shardings: Shardings) -> Block:
    """`block`, with Python bodies reading large arrays in host memory in place of their fetches."""
    if not any(unit.is_python for unit in block.units):
        return block
    sources: dict[Var, Var] = {}
    units: list[Unit] = []
    for unit in block.units:
        eqn = unit.eqns[0]
        if unit.is_transfer and isinstance(eqn.invars[0], Var):
            sources[eqn.outvars[0]] = eqn.invars[0]
        if unit.is_python:
            fetched = {var: sources[var] for var in unit.inputs if var in sources}
            staged = axes(list(fetched.values()), shardings, unit.scope.devices)
            unit = unit.renamed({var: array for var, array in fetched.items() if array in staged})
        units.append(unit)
    return block.with_units(units)


def axes(operands: Sequence[Var], shardings: Shardings, devices: int) -> dict[Var, int]:
    """The operands of a callback that go in pieces, each with the axis along which it is cut."""
    chosen = {}
    for var in operands:
        if not _jaxprs.in_host_memory(var.aval) or _jaxprs.nbytes(var.aval) < limits.LARGE_VALUE:
            continue
        if limits.first_unknown_type([var], limits.VALUE_TYPES):
            continue
        free = _free_axes(var, shardings, devices)
        if free:
            chosen[var] = free[0]
    if _jaxprs.total_bytes(chosen) < limits.HUGE_VALUE:
        return {}
    return chosen


def pieces_of(aval: ShapedArray, axis: int, least: int = 1) -> tuple[int, int]:
    """How many pieces an array goes in, and their size along `axis`. The last two may overlap."""
    length = aval.shape[axis]
    rows = max(1, limits.LEAST_PART * length // _jaxprs.nbytes(aval))
    count = max(least, math.ceil(length / rows))
    return count, math.ceil(length / count)


def _free_axes(array: Var, shardings: Shardings, devices: int) -> list[int]:
    """The axes along which `array` can be cut, since they are not likely to be sharded.

    The first axis that gives pieces below `HUGE_VALUE` comes first, or else the longest.
    """
    shape = array_type(array).shape
    if array in shardings:
        specs = [shardings[array].spec]
    else:
        specs = specs_of_shape(shardings, shape)
    if (devices > 1 and not specs) or not all(isinstance(size, int) for size in shape):
        return []
    split = set()
    if devices > 1:
        split = {axis for spec in specs for axis, entry in enumerate(spec) if entry}
    free = [axis for axis in range(len(shape)) if axis not in split]
    size = _jaxprs.nbytes(array.aval)
    return sorted(free, key=lambda axis: max(size // shape[axis], limits.HUGE_VALUE))
