"""Having a scan over stacks in host memory copy only what it must, beside its other work.

A scan hands its body one *step* of each stack, and the compiler then waits for each copy. Here the
body gets the whole stacks and the number of the step instead, and does this with them:

| What the body did | What it does now |
| --- | --- |
| fetched its step | It gets that in the carry, and fetches the next step beside its work. |
| stored a step of a result | It carries that on, and the next step stores it beside its work. |
| updated its step, and returned it | It writes those rows into the stack, in place. |
| gave its step to host work | The host slices the stack itself, so the step does not cross. |

The work itself runs once for each step, in its old order. The last step fetches its own values once
more, and the first stores a blank that the second overwrites. Leaving those two copies out would
take two more copies of the body.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Primitive, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom
from placement._passes.ir import Block, Scope, Shardings, Unit
from placement._passes.streaming import limits, pieces, steps
from placement._wording import AHEAD, BEHIND, human_bytes

# With fewer steps, the device would hold about as much as the whole stack.
_FEWEST_STEPS = 4


def has_host_stacks(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a scan that slices or stacks an array in host memory."""
    if eqn.primitive.name != equations.SCAN:
        return False
    return any(_jaxprs.in_host_memory(atom.aval) for atom in equations.Loop(eqn).stacks)


def pipelined(loop: Unit, of_steps: Shardings) -> list[Unit]:
    """The units that take the place of `loop`, whose block is closed.

    `of_steps` has the shardings of the steps whose stacks are known not to be split by step.
    """
    eqn = loop.eqns[0]
    if loop.host or not has_host_stacks(eqn):
        return [loop]
    length = equations.Loop(eqn).length
    if not isinstance(length, int) or length == 0:
        return steps.writing_whole(loop)
    body = steps.prepared(loop.blocks[0], eqn)
    units = _Pipeline(dataclasses.replace(loop, blocks=[body]), of_steps).units()
    return list(map(_not_unrolled, units))


def _not_unrolled(unit: Unit) -> Unit:
    """The compiler fails on an unrolled scan that still slices or stacks in host memory."""
    eqn = unit.eqns[0]
    if not has_host_stacks(eqn):
        return unit
    return dataclasses.replace(unit, eqns=(equations.Loop(eqn).not_unrolled(),))


def _is_update_of(step: Var, unit: Unit) -> bool:
    eqn = unit.eqns[0]
    return eqn.primitive is pieces.update_p and eqn.invars[0] is step


@dataclasses.dataclass
class _Carried:
    """One value of the new carry: before the loop, at each end of a step, and after the loop."""

    first: Atom
    before: Var
    after: Atom
    last: Var


class _Pipeline:
    """Rewrites one scan."""

    def __init__(self, loop: Unit, of_steps: Shardings) -> None:
        (body,) = loop.blocks
        self._loop = loop
        self._of_steps = of_steps
        self._eqn = loop.eqns[0]
        self._scan = equations.Loop(self._eqn)
        self._body = body
        self._readers: dict[Var, list[Unit]] = collections.defaultdict(list)
        for unit in body.units:
            for var in dict.fromkeys(unit.inputs):
                self._readers[var].append(unit)

        _, consts, carry, stacks = self._scan.split(self._eqn.invars)
        _, const_names, carry_names, step_names = self._scan.split(body.invars)
        # The loop's constants, stacks and stacked results, by their names in the body.
        self._consts = dict(zip(const_names, consts))
        self._stacks = dict(zip(step_names, stacks))
        self._stacked = list(zip(body.outvars, self._eqn.outvars))[len(carry) :]
        self._carry = list(map(_Carried, carry, carry_names, body.outvars, self._eqn.outvars))
        self._count = Var(pieces.INDEX)

        self._before: list[Unit] = []  # Before the loop.
        self._first: list[Unit] = []  # At the start of each step.
        self._after: list[Unit] = []  # After the loop.
        self._replaced: dict[Unit, list[Unit]] = {}
        self._names: _jaxprs.Names = {}
        self._indices: dict[int, Var] = {}

    def units(self) -> list[Unit]:
        versions = [
            steps.versions_of(step, self._body) for step in self._stacks if self._is_known(step)
        ]
        fetches = [u for first, *_ in versions for u in self._readers[first] if u.is_transfer]
        stores = [unit for unit in self._body.units if self._is_last_store(unit)]
        moved = {unit.eqns[0].invars[0] for unit in (*fetches, *stores)}
        size = _jaxprs.total_bytes(moved) // self._loop.scope.devices
        is_worth_it = size >= limits.LEAST_LAYER and self._scan.length >= _FEWEST_STEPS
        overlaps = is_worth_it and size <= limits.LARGEST_STEP

        for found in versions:
            has_host_work = any(self._can_slice(u, found[0]) for u in self._readers[found[0]])
            if overlaps or has_host_work or len(found) > 1:
                self._take_whole(found, overlaps)
        if overlaps:
            for store in stores:
                self._store_behind(store)
        if self._indices:
            return [*self._before, self._rebuilt(), *self._after]
        if is_worth_it:
            return [self._noting(f"copies do not overlap: one step has {human_bytes(size)}")]
        return [self._loop]

    def _noting(self, note: str) -> Unit:
        (block,) = self._loop.blocks
        units = [block.units[0].noting(note), *block.units[1:]]
        return dataclasses.replace(self._loop, blocks=[block.with_units(units)])

    def _is_known(self, step: Var) -> bool:
        """Whether `step` is in host memory, and all its uses can be adapted to the whole stack."""
        is_returned = step in _jaxprs.variables(self._body.outvars)
        return _jaxprs.in_host_memory(step.aval) and bool(self._readers[step]) and not is_returned

    def _can_slice(self, unit: Unit, step: Var) -> bool:
        """Whether `unit` is host work that can read the whole stack of `step` where it is."""
        if not unit.is_traced or unit.route == "callback":
            return False
        return unit.scope.devices == 1 or step in self._of_steps

    def _is_stacked(self, var: Var) -> bool:
        return any(atom is var for atom, _ in self._stacked)

    def _is_last_store(self, unit: Unit) -> bool:
        """Whether `unit` stores a step of one result, which the body at most fetches again."""
        if not unit.is_transfer:
            return False
        (stored,) = unit.outputs
        if not _jaxprs.in_host_memory(stored.aval) or not self._is_stacked(stored):
            return False
        is_once = _jaxprs.variables(self._body.outvars).count(stored) == 1
        is_computed = isinstance(unit.eqns[0].invars[0], Var)
        return is_once and is_computed and all(u.is_transfer for u in self._readers[stored])

    def _unstack(self, var: Var) -> Var:
        """Take `var` out of the stacked results, and return the stack that the loop made of it."""
        (stack,) = [outer for atom, outer in self._stacked if atom is var]
        self._stacked = [pair for pair in self._stacked if pair[0] is not var]
        return stack

    def _take_whole(self, versions: Sequence[Var], ahead: bool) -> None:
        """Give the body the stack in place of its step, and adapt all that reads the step."""
        stack = self._stacks.pop(versions[0])
        wholes = _jaxprs.fresh([stack] * len(versions))
        if len(versions) == 1:
            self._consts[wholes[0]] = stack
        else:
            self._carry.append(_Carried(stack, wholes[0], wholes[-1], self._unstack(versions[-1])))
        for number, (version, whole) in enumerate(zip(versions, wholes)):
            fetches = [unit for unit in self._readers[version] if unit.is_transfer]
            if ahead and number == 0 and fetches:
                self._fetch_ahead(fetches, stack, whole)
            for unit in self._readers[version]:
                if _is_update_of(version, unit):
                    self._update_in_place(unit, whole, wholes[number + 1])
                elif not (ahead and number == 0 and unit in fetches):
                    self._slice_for(unit, version, whole, self._can_slice(unit, versions[0]))

    def _update_in_place(self, unit: Unit, whole: Var, updated: Var) -> None:
        (eqn,) = unit.eqns
        eqn = eqn.replace([whole, *eqn.invars[1:], self._index(0)], [updated])
        self._replaced[unit] = [dataclasses.replace(unit, eqns=(eqn,))]

    def _slice_for(self, reader: Unit, step: Var, whole: Var, on_host: bool) -> None:
        """Have `reader` take its own step from the stack, perhaps as part of its host work."""
        *earlier, unit = self._replaced.get(reader, [reader])
        (own,) = _jaxprs.fresh([step])
        operands = [whole, self._index(0)]
        read = equations.make(pieces.step_p, operands, [own], unit.eqns[0], aval=own.aval)
        unit = unit.renamed({step: own})
        if not on_host or unit.host is None:
            self._replaced[reader] = [*earlier, Unit((read,), unit.scope), unit]
            return
        # A callback would fetch the whole stack.
        host = dataclasses.replace(unit.host, route="compute_on")
        unit = dataclasses.replace(unit, eqns=[read, *unit.eqns], host=host)
        self._replaced[reader] = [*earlier, unit]

    def _fetch_ahead(self, fetches: Sequence[Unit], stack: Atom, whole: Var) -> None:
        fetch = fetches[0]
        (move,) = fetch.eqns
        first, current, following, last = _jaxprs.fresh(list(move.outvars) * 4)

        def fetched(source: Atom, index: Atom, result: Var) -> list[Unit]:
            (step,) = _jaxprs.fresh(move.invars)
            read = equations.make(pieces.step_p, [source, index], [step], move, aval=step.aval)
            return [
                Unit((read,), fetch.scope),
                Unit((move.replace([step], [result]),), fetch.scope),
            ]

        self._before += fetched(stack, self._constant_index(0), first)
        self._first += [unit.noting(AHEAD) for unit in fetched(whole, self._index(1), following)]
        self._carry.append(_Carried(first, current, following, last))
        for unit in fetches:
            self._replaced[unit] = []
            self._names[unit.outputs[0]] = current

    def _store_behind(self, store: Unit) -> None:
        (move,) = store.eqns
        (value,), (stored,) = move.invars, move.outvars
        result = self._unstack(stored)
        empty, whole, updated, almost = _jaxprs.fresh([result] * 4)
        blank, previous, last = _jaxprs.fresh([value] * 3)

        for var in (empty, blank):
            self._before.append(self._unit(store.scope, pieces.blank_p, [], var, aval=var.aval))
        operands = [whole, stored, self._index(-1)]
        storing = dataclasses.replace(store, eqns=(move.replace([previous]),))
        self._first.append(storing.noting(BEHIND))
        self._first.append(self._unit(store.scope, pieces.with_step_p, operands, updated))
        operands = [almost, last, self._constant_index(self._scan.length - 1)]
        self._after.append(self._unit(store.scope, pieces.with_step_p, operands, result))
        self._carry.append(_Carried(empty, whole, updated, almost))
        self._carry.append(_Carried(blank, previous, value, last))
        self._replaced[store] = []
        for fetch in self._readers[stored]:
            self._replaced[fetch] = []
            self._names[fetch.outputs[0]] = value

    def _place(self, count: int) -> int:
        """The index in the stacks of the step that runs after `count` others."""
        if self._scan.reverse:
            return self._scan.length - 1 - count
        return count

    def _constant_index(self, count: int) -> Literal:
        return Literal(np.int32(self._place(count)), pieces.INDEX)

    def _index(self, later: int) -> Var:
        """The index of the step that runs `later` steps after the current one.

        It is not clamped here: only if it is linear in the count does the compiler use a copy
        engine, and not a kernel.
        """
        if later not in self._indices:
            index = self._indices[later] = Var(pieces.INDEX)
            line = {"scale": self._place(1) - self._place(0), "offset": self._place(later)}
            unit = self._unit(self._loop.scope, pieces.index_p, [self._count], index, **line)
            self._first.insert(0, unit)
        return self._indices[later]

    def _unit(
        self, scope: Scope, primitive: Primitive, operands: Sequence[Atom], out: Var, **params: Any
    ) -> Unit:
        return Unit((equations.make(primitive, operands, [out], self._eqn, **params),), scope)

    def _read(self, atom: Atom) -> Atom:
        """The new name of `atom`. A value that is fetched and stored again has had two."""
        while isinstance(atom, Var) and atom in self._names:
            atom = self._names[atom]
        return atom

    def _rebuilt(self) -> Unit:
        counted, total = Var(pieces.INDEX), Var(pieces.INDEX)
        scope = self._loop.scope
        counting = self._unit(scope, pieces.index_p, [self._count], counted, scale=1, offset=1)
        zero = Literal(np.int32(0), pieces.INDEX)
        carry = [*self._carry, _Carried(zero, self._count, counted, total)]

        names = {var: self._read(var) for var in self._names}
        work = [new for unit in self._body.units for new in self._replaced.get(unit, [unit])]
        units = [*self._first, *(unit.renamed(names) for unit in work), counting]
        invars = [*self._consts, *(one.before for one in carry), *self._stacks]
        outvars = [*(one.after for one in carry), *(atom for atom, _ in self._stacked)]
        block = Block(invars, list(map(self._read, outvars)), units)

        operands = [*self._consts.values(), *(one.first for one in carry), *self._stacks.values()]
        results = [*(one.last for one in carry), *(stack for _, stack in self._stacked)]
        counts = len(self._consts), len(carry), len(self._stacks), len(self._stacked)
        eqn = self._eqn.replace(operands, results, params=self._scan.scan_params(*counts))
        return dataclasses.replace(self._loop, eqns=(eqn,), blocks=[block])
