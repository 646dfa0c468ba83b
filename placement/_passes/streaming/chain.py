"""Making each part of a streamed region wait for the part before it.

A barrier ties the inputs of one part to the outputs of the last. Unmarked work that only one part
needs, such as the gradient of its weights, joins that part, so that it is freed with it.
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
from placement._passes.ir import (
    Block,
    Part,
    Shardings,
    Unit,
    inputs_of,
)
from placement._passes.streaming import layers, limits


def chained(block: Block, shardings: Shardings) -> Block:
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
            units += _with_barriers(runs[unit], graph, delayed, shardings)
        elif unit not in graph.claimed:
            units.append(unit.renamed(delayed) if delayed else unit)
    return Block(block.invars, [_jaxprs.read(atom, delayed) for atom in block.outvars], units)


def _is_cheap(unit: Unit) -> bool:
    size = unit.largest_value
    return not unit.host and size >= limits.LARGE_VALUE and unit.is_glue(size)


def _grows(unit: Unit) -> bool:
    """Whether delaying an unmarked operation frees memory, as for a weight's gradient."""
    eqn: JaxprEqn = unit.eqns[0]
    if unit.host or unit.scope.mark or equations.subjaxprs(eqn) or eqn.effects:
        return False
    return _jaxprs.total_bytes(eqn.outvars) >= max(
        _jaxprs.total_bytes(eqn.invars), limits.LARGE_VALUE
    )


class _Graph:
    """Who reads what in a block, and which units the streamed regions have claimed."""

    def __init__(self, block: Block) -> None:
        self._units, self._before = block.units, block.dependencies
        self.index = {unit: i for i, unit in enumerate(block.units)}
        self.results = set(_jaxprs.variables(block.outvars))
        self.readers: dict[Var, list[Unit]] = collections.defaultdict(list)
        for unit in block.units:
            for var in unit.inputs:
                self.readers[var].append(unit)
        self.claimed: dict[Unit, Part | None] = {}

    def claim(self, members: Sequence[Unit]) -> list[tuple[Part | None, list[Unit]]]:
        """The work of one region in order, each part with the neighbours that only it needs."""
        start, end = self.index[members[0]], self.index[members[-1]]
        span = [unit for unit in self._units[start : end + 1] if unit not in self.claimed]
        self.claimed.update((unit, unit.part) for unit in span)
        runs = [(key, list(run)) for key, run in itertools.groupby(span, lambda unit: unit.part)]
        parts = {key: run for key, run in runs if key}

        # Producers, latest first: work whose results only one part reads.
        waiting = [-self.index[other] for unit in members for other in self._before[unit]]
        heapq.heapify(waiting)
        while waiting:
            unit = self._units[-heapq.heappop(waiting)]
            if unit in self.claimed or unit.part or not self.results.isdisjoint(unit.outputs):
                continue
            if _is_cheap(unit) or _grows(unit):
                readers = (reader for var in unit.outputs for reader in self.readers[var])
                if self._joins(unit, readers, parts):
                    for other in self._before[unit]:
                        heapq.heappush(waiting, -self.index[other])

        # Consumers, earliest first: cheap work that waits only for one part, such as an update.
        waiting = sorted(self.index[r] for u in members for v in u.outputs for r in self.readers[v])
        while waiting:
            unit = self._units[heapq.heappop(waiting)]
            if unit not in self.claimed and not unit.part and _is_cheap(unit):
                makers = (other for other in self._before[unit] if self.index[other] >= start)
                if self._joins(unit, makers, parts):
                    for reader in (r for var in unit.outputs for r in self.readers[var]):
                        heapq.heappush(waiting, self.index[reader])

        # A backward pass yields the last layer's gradient first, and that one can then be freed.
        def ready(run: list[Unit]) -> int:
            makers = (other for unit in run for other in self._before[unit] if other not in run)
            return max(
                (self.index[u] for u in makers if u.largest_value >= limits.LARGE_VALUE), default=-1
            )

        for run in parts.values():
            run.sort(key=self.index.__getitem__)
        phases = itertools.groupby(runs, lambda run: run[0] and run[0].phase + 1)
        return [run for _, phase in phases for run in sorted(phase, key=lambda run: ready(run[1]))]

    def _joins(self, unit: Unit, neighbours: Iterable[Unit], parts: dict[Part, list[Unit]]) -> bool:
        """Put `unit` in a part, if all of its `neighbours` are in that one."""
        owners = {self.claimed.get(neighbour) for neighbour in neighbours}
        if len(owners) != 1 or (owner := owners.pop()) is None or owner not in parts:
            return False
        self.claimed[unit] = owner
        parts[owner].append(unit)
        return True


def _with_barriers(
    runs: Sequence[tuple[Part | None, list[Unit]]],
    graph: _Graph,
    delayed: _jaxprs.Names,
    shardings: Shardings,
) -> list[Unit]:
    """The runs in a chain. `delayed` gets the new names of results that have passed a barrier."""
    chain: list[Unit] = []
    done: list[Var] = []
    count = sum(part is not None for part, _ in runs)
    order = {unit: number for number, (_, run) in enumerate(runs) for unit in run}
    end = max(graph.index[unit] for unit in order if unit.part)
    for number, (part, run) in enumerate(runs):
        if part is None:
            chain += [unit.renamed(delayed) for unit in run]
            continue

        def is_read_later(var: Var, number: int = number) -> bool:
            readers = graph.readers[var]
            later = (order[r] > number if r in order else graph.index[r] > end for r in readers)
            return var in graph.results or any(later)

        wanted = [var for unit in run for var in unit.outputs if is_read_later(var)]
        spent = [var for var in inputs_of(run) if not is_read_later(var)]
        run = layers.by_layer(run, wanted, spent, shardings)
        # Scalars, such as a step count, are shared by all parts, and so would tie them together.
        reads = [var for var in inputs_of(run) if array_type(var).shape] or inputs_of(run)
        names = {var: delayed[var] for var in inputs_of(run) if var in delayed}
        if done and reads:
            held = list(dict.fromkeys((*done, *reads)))
            sources, released = [delayed.get(var, var) for var in held], _jaxprs.fresh(held)
            barrier = equations.barrier(sources, released, run[0].eqns[0])
            chain.append(Unit((barrier,), dataclasses.replace(run[0].scope, mark=None)))
            names.update(zip(held, released))
            delayed.update((var, names[var]) for var in done)
        run = [dataclasses.replace(unit.renamed(names), part=None) for unit in run]
        chain += [unit.noting(f"streamed in {count} parts") for unit in run] if count > 1 else run
        done = wanted
    return chain
