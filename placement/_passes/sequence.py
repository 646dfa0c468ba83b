"""The passes, in the order in which they run on each outermost mark.

A mark is first *placed*: each equation gets a side and its possible routes. It is then *assembled*:
its host work becomes segments. Both steps call themselves for the jaxprs of control flow.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Literal, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom, Jaxpr, array_type
from placement._passes import assemble, loops, overlap, packing, routes, schedule, sides
from placement._passes.inline import Inliner, WorkFinder
from placement._passes.ir import Block, Scope, Shardings, Unit, passed_in
from placement._passes.streaming import (
    chain,
    host_results,
    order,
    origins,
    parts,
    pipeline,
    rows,
    stacks,
    staging,
)
from placement._primitives.definitions import region_p
from placement._targets.target import Target


class Passes:
    """Runs the passes for one target, and keeps what they learn about shardings on the way.

    `donates` and `is_export` are those of the `Machine`.
    """

    def __init__(
        self, target: Target, shardings: Shardings, donates: bool, is_export: bool
    ) -> None:
        self._target = target
        self._shardings = dict(shardings)
        self._shardings_of_steps: dict[Var, jax.NamedSharding] = {}
        self._donates = donates
        self._is_export = is_export
        self._finder = WorkFinder(target)
        self._inliner = Inliner(self._finder)

    def run(self, jaxpr: Jaxpr, scope: Scope, operands: Sequence[Atom]) -> Block:
        block = self._placed(jaxpr, scope, operands)
        block = self._assembled(block, [True] * len(block.outvars))
        if self._target.streaming.copies_windows:
            block = origins.made_writable(block, self._is_export)
        packing.check_transfer_limit(block, self._target, scope.function)
        return block

    def _placed(self, jaxpr: Jaxpr, scope: Scope, operands: Sequence[Atom]) -> Block:
        """Place a jaxpr that is called once. Its host work holds the constants among `operands`."""
        literals = [atom if isinstance(atom, Literal) else None for atom in operands]
        block = self._inlined(jaxpr, scope, literals, operands)
        block = self._with_routes(block)
        block = loops.reading_operands(block, _jaxprs.inputs_for_literals(operands, block.invars))
        return self._chained(block)

    def _inlined(
        self, jaxpr: Jaxpr, scope: Scope, bound: Sequence[Atom | None], operands: Sequence[Atom]
    ) -> Block:
        block = self._inliner.block(jaxpr, scope, bound)
        self._shardings.update(passed_in(self._shardings, operands, block.invars))
        return block

    def _with_routes(self, block: Block) -> Block:
        units = self._with_sides(block.units)
        units = routes.join(units, self._target)
        return block.with_units(units)

    def _with_sides(self, units: Sequence[Unit]) -> list[Unit]:
        units = rows.only_those_used(units, self._target, self._shardings, self._shardings_of_steps)
        units = sides.assign(units, self._finder)
        out: list[Unit] = []
        for unit in units:
            if unit.is_unopened:
                out += self._control_flow(unit.eqns[0], unit.scope)
            elif unit.eqns[0].primitive is region_p:
                out += self._region(unit.blocks[0])
            else:
                out.append(unit)
        return out

    def _region(self, region: Block) -> list[Unit]:
        units = self._with_sides(region.units)
        units = parts.in_parts(region.with_units(units), self._target)
        return routes.join(units, self._target)

    def _control_flow(self, eqn: JaxprEqn, scope: Scope) -> list[Unit]:
        name = eqn.primitive.name
        if name in equations.LOOPS:
            return self._loop(eqn, scope)
        operands: Sequence[Atom] = ()
        if name == equations.COND:
            operands = eqn.invars[1:]
        elif name in equations.KEPT_CALLS:
            operands = eqn.invars
        inner = scope.inside(eqn)
        with equations.inside(eqn):
            blocks = [self._placed(body, inner, operands) for body in equations.subjaxprs(eqn)]
        return [Unit((eqn,), scope, blocks=blocks)]

    def _loop(self, eqn: JaxprEqn, scope: Scope) -> list[Unit]:
        fetches, eqn, stores = stacks.with_whole_stacks(eqn, scope, self._target.either)
        blocks = self._loop_bodies(eqn, scope)
        if fetches or stores:
            blocks = [stacks.without_round_trips(blocks[0])]
            if self._target.real.slices_only_tiles and scope.devices > 1:
                stacks.refuse_trips_across_remat(blocks[0], eqn, scope)
        units = loops.optimize(Unit((eqn,), scope, blocks=blocks), self._target, self._chained)
        if self._target.streaming.copies_windows:
            units[-1:] = pipeline.pipelined(units[-1], self._shardings_of_steps)
        return [*fetches, *units, *stores]

    def _loop_bodies(self, eqn: JaxprEqn, scope: Scope) -> list[Block]:
        """The placed jaxprs of a loop.

        They read the loop's constants as the outer atoms, so that work can be hoisted out of them.
        """
        loop = equations.Loop(eqn)
        _, _, carry, sliced = loop.split(eqn.invars)
        inner = self._inside_loop(eqn, scope, eqn.outvars[len(carry) :])
        blocks = []
        for body, constants in zip(equations.subjaxprs(eqn), loop.constants()):
            block = self._inlined(body, inner, constants, [*constants, *carry])
            steps = block.invars[len(block.invars) - len(sliced) :]
            for step, whole in passed_in(self._shardings, sliced, steps).items():
                if not any(whole.spec[:1]):
                    self._shardings_of_steps[step] = whole.update(spec=jax.P(*whole.spec[1:]))
            blocks.append(self._with_routes(block))
        return blocks

    def _inside_loop(self, eqn: JaxprEqn, scope: Scope, stacked: Sequence[Var]) -> Scope:
        inner = scope.inside(eqn)
        stored = [array_type(var) for var in stacked if _jaxprs.in_host_memory(var.aval)]
        if self._target.streaming.copies_windows and pipeline.has_host_stacks(eqn):
            steps = inner.stacked_steps.union(aval.shape[1:] for aval in stored)
            return dataclasses.replace(inner, stacks_on_host=True, stacked_steps=steps)
        if stored:
            return dataclasses.replace(inner, stacks_on_host=True)
        return inner

    def _chained(self, block: Block) -> Block:
        return chain.chained(block, self._shardings, self._target.streaming)

    def _assembled(self, block: Block, is_returned: Sequence[bool]) -> Block:
        """Assemble a block. `is_returned` says which of its results are those of the program."""
        platform = self._target.streaming
        block = assemble.without_dead_work(block)
        if platform.copies_windows:
            block = order.writes_after_reads(block)
            block = staging.without_fetches(block, self._shardings)
            block = assemble.without_dead_work(block)
        groups = schedule.schedule(block, self._target)
        returned: set[Var] = set()
        if platform.detours_results:
            returned = host_results.returned_by(block, is_returned)
            split = host_results.in_parts(block, groups, self._target, returned, self._donates)
            if split is not None:
                block = assemble.without_dead_work(self._chained(split))
                groups = schedule.schedule(block, self._target)
        units = assemble.segments(groups, block.outvars, self._target, self._shardings)
        units = [self._with_assembled_blocks(unit, returned) for unit in units]
        return overlap.overlapped(block.with_units(units))

    def _with_assembled_blocks(self, unit: Unit, returned: set[Var]) -> Unit:
        if not unit.blocks:
            return unit
        passed_on = host_results.passed_on(unit, returned)
        blocks = [self._assembled(block, passed_on) for block in unit.blocks]
        unit = dataclasses.replace(unit, blocks=blocks)
        assemble.refuse_if_in_kernel(unit)
        return unit
