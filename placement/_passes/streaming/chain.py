"""Making each part of a streamed region wait for the part before it.

A barrier ties the inputs of one part to the outputs of the one before. Unmarked work that only one
part needs, such as the gradient of its weights, joins that part, so that it is freed with it.
"""

import collections
import dataclasses
import heapq
import itertools
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import array_type
from placement._passes.ir import Block, Part, Shardings, Unit, inputs_of
from placement._passes.streaming import layers, limits
from placement._targets.platforms import Platform

# Units that follow each other, with the part that they make up. Work between parts has `None`.
_Run = tuple[Part | None, list[Unit]]


def chained(block: Block, shardings: Shardings, platform: Platform) -> Block:
    """`block` with barriers between the parts of its streamed regions."""
    regions: dict[object, list[Unit]] = {}
    for unit in block.units:
        if unit.part:
            regions.setdefault(unit.part.region, []).append(unit)
    if not regions:
        return block
    graph = _Graph(block)
    runs = {members[0]: graph.claim(members) for members in regions.values()}
    units: list[Unit] = []
    delayed: _jaxprs.Names = {}
    for unit in block.units:
        if unit in runs:
            units += _with_barriers(runs[unit], graph, delayed, shardings, platform)
        elif unit in graph.claimed:
            continue
        elif delayed:
            units.append(unit.renamed(delayed))
        else:
            units.append(unit)
    return Block(block.invars, [_jaxprs.read(atom, delayed) for atom in block.outvars], units)


def _is_cheap(unit: Unit) -> bool:
    size = unit.largest_value
    return not unit.host and size >= limits.LARGE_VALUE and unit.is_glue(size)


def _grows(unit: Unit) -> bool:
    """Whether delaying an unmarked operation frees memory, as for a weight's gradient."""
    eqn: JaxprEqn = unit.eqns[0]
    if unit.host or unit.scope.mark or equations.subjaxprs(eqn) or eqn.effects:
        return False
    size = _jaxprs.total_bytes(eqn.outvars)
    return size >= _jaxprs.total_bytes(eqn.invars) and size >= limits.LARGE_VALUE


class _Graph:
    """Who reads what in a block, and which units the streamed regions have claimed."""

    def __init__(self, block: Block) -> None:
        self._units = block.units
        self._before = block.dependencies
        self.index = {unit: i for i, unit in enumerate(block.units)}
        self.results = set(_jaxprs.variables(block.outvars))
        self.readers: dict[Var, list[Unit]] = collections.defaultdict(list)
        for unit in block.units:
            for var in unit.inputs:
                self.readers[var].append(unit)
        self.claimed: dict[Unit, Part | None] = {}

    def claim(self, members: Sequence[Unit]) -> list[_Run]:
        """The work of one region in order, each part with the neighbours that only it needs."""
        start, end = self.index[members[0]], self.index[members[-1]]
        span = [unit for unit in self._units[start : end + 1] if unit not in self.claimed]
        self.claimed.update((unit, unit.part) for unit in span)
        runs = [(part, list(run)) for part, run in itertools.groupby(span, lambda unit: unit.part)]
        # These are the same lists as in `runs`, so a unit that joins a part joins its run too.
        parts = {part: run for part, run in runs if part}
        self._claim_producers(members, parts)
        self._claim_consumers(members, parts)
        for run in parts.values():
            run.sort(key=self.index.__getitem__)

        # The parts of a phase run in the order in which their large inputs are ready. A backward
        # pass yields the last layer's gradient first, and that gradient can then be freed.
        ordered: list[_Run] = []
        for _, phase in itertools.groupby(runs, _phase_of):
            ordered += sorted(phase, key=self._ready_at)
        return ordered

    def _claim_producers(self, members: Sequence[Unit], parts: dict[Part, list[Unit]]) -> None:
        """Add to each part the work whose results only that part reads."""
        # The indices in this heap are negated, so that the latest unit comes first.
        waiting = [-self.index[other] for unit in members for other in self._before[unit]]
        heapq.heapify(waiting)
        while waiting:
            unit = self._units[-heapq.heappop(waiting)]
            if unit in self.claimed or unit.part or not self.results.isdisjoint(unit.outputs):
                continue
            if not (_is_cheap(unit) or _grows(unit)):
                continue
            if self._joins(unit, self._readers_of(unit), parts):
                for other in self._before[unit]:
                    heapq.heappush(waiting, -self.index[other])

    def _claim_consumers(self, members: Sequence[Unit], parts: dict[Part, list[Unit]]) -> None:
        """Add to each part the cheap work that waits only for that part, such as an update."""
        start = self.index[members[0]]
        # In this heap the earliest unit comes first.
        waiting = [self.index[reader] for unit in members for reader in self._readers_of(unit)]
        heapq.heapify(waiting)
        while waiting:
            unit = self._units[heapq.heappop(waiting)]
            if unit in self.claimed or unit.part or not _is_cheap(unit):
                continue
            makers = [other for other in self._before[unit] if self.index[other] >= start]
            if self._joins(unit, makers, parts):
                for reader in self._readers_of(unit):
                    heapq.heappush(waiting, self.index[reader])

    def _readers_of(self, unit: Unit) -> list[Unit]:
        return [reader for var in unit.outputs for reader in self.readers[var]]

    def _joins(self, unit: Unit, neighbours: Iterable[Unit], parts: dict[Part, list[Unit]]) -> bool:
        """If all `neighbours` of `unit` are in one of `parts`, put it there too and return True."""
        owners = {self.claimed.get(neighbour) for neighbour in neighbours}
        if len(owners) != 1:
            return False
        (owner,) = owners
        if owner is None or owner not in parts:
            return False
        self.claimed[unit] = owner
        parts[owner].append(unit)
        return True

    def _ready_at(self, run: _Run) -> int:
        """The index of the last large work outside `run` that it depends on, or -1."""
        _, units = run
        last = -1
        for unit in units:
            for other in self._before[unit]:
                if other not in units and other.largest_value >= limits.LARGE_VALUE:
                    last = max(last, self.index[other])
        return last


def _phase_of(run: _Run) -> int | None:
    part, _ = run
    if part is None:
        return None
    return part.phase


def _with_barriers(
    runs: Sequence[_Run],
    graph: _Graph,
    delayed: _jaxprs.Names,
    shardings: Shardings,
    platform: Platform,
) -> list[Unit]:
    """The runs in a chain. `delayed` gets the new names of results that have passed a barrier."""
    count = sum(part is not None for part, _ in runs)
    run_number = {unit: number for number, (_, run) in enumerate(runs) for unit in run}
    end = max(graph.index[unit] for unit in run_number if unit.part)

    def is_read_after(number: int, var: Var) -> bool:
        """Whether `var` is still needed once the run with this number is done."""
        if var in graph.results:
            return True
        for reader in graph.readers[var]:
            if reader in run_number:
                if run_number[reader] > number:
                    return True
            elif graph.index[reader] > end:
                return True
        return False

    chain: list[Unit] = []
    done: list[Var] = []
    for number, (part, run) in enumerate(runs):
        if part is None:
            chain += [unit.renamed(delayed) for unit in run]
            continue
        wanted = [var for unit in run for var in unit.outputs if is_read_after(number, var)]
        spent = [var for var in inputs_of(run) if not is_read_after(number, var)]
        if layers.is_worth_a_loop(run, part.loop_from):
            # Only work on host memory alone sets its own limit. A stack in device memory may have
            # any layout, and the CUDA compiler can then fail to slice one of another shape.
            any_shape = part.loop_from is not None
            run = layers.by_layer(run, wanted, spent, shardings, platform, any_shape)
        if count > 1:
            run = [unit.noting(f"streamed in {count} parts") for unit in run]
        chain += _behind_barrier(run, done, delayed)
        done = wanted
    return chain


def _behind_barrier(run: Sequence[Unit], done: Sequence[Var], delayed: _jaxprs.Names) -> list[Unit]:
    """The units of a part, after a barrier that holds its inputs until `done` has been computed.

    `done` has the results of the part before. `delayed` gets their names after the barrier.
    """
    inputs = inputs_of(run)
    # Scalars, such as a step count, are shared by all parts, and so would tie them together.
    reads = [var for var in inputs if array_type(var).shape]
    if not reads:
        reads = inputs
    names = {var: delayed[var] for var in inputs if var in delayed}
    units: list[Unit] = []
    if done and reads:
        held = list(dict.fromkeys((*done, *reads)))
        sources = [delayed.get(var, var) for var in held]
        released = _jaxprs.fresh(held)
        barrier = equations.barrier(sources, released, run[0].eqns[0])
        units.append(Unit((barrier,), dataclasses.replace(run[0].scope, mark=None)))
        names.update(zip(held, released))
        delayed.update((var, names[var]) for var in done)
    units += [dataclasses.replace(unit.renamed(names), part=None) for unit in run]
    return units
