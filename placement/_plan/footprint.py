"""Estimating the peak memory of a partitioned program, on one device and in host memory.

The estimate follows the program in order. It takes a buffer to live from its equation to its last
reader, and imitates three things that the compiler does: it fuses cheap operations into their
readers, it updates a buffer in place, and it builds results in donated arguments.
"""

import collections
import itertools
import math
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom, Jaxpr
from placement._passes.ir import Block, HostSegment, Unit, await_p
from placement._passes.streaming import layers

# The bytes on one device, and those in host memory for it.
Peak = tuple[int, int]


def estimate(
    block: Block,
    arguments: Sequence[jax.sharding.Sharding | None],
    donated: Sequence[bool],
) -> Peak:
    """The arguments, the results that do not reuse one of those, and the most temporaries."""
    shards = {}
    for var, sharding in zip(reversed(block.invars), reversed(arguments)):
        if sharding is not None and (shape := getattr(var.aval, "shape", ())):
            shards[var] = math.prod(shape) // max(math.prod(sharding.shard_shape(shape)), 1) or 1
    estimator = _Estimator(shards)
    temporaries = estimator.peak(block.invars, block.outvars, block.units, free_results=True)
    given = zip(reversed(block.invars), reversed(donated))
    reusable = collections.Counter(estimator.size(var) for var, is_donated in given if is_donated)
    results = collections.Counter(map(estimator.size, block.outvars)) - reusable
    pinned = [estimator.pinned_by(segment) for segment in block.segments()]
    return _total([temporaries, *pinned, *map(estimator.size, block.invars), *results.elements()])


def _total(sizes: Sequence[Peak]) -> Peak:
    return sum(size[0] for size in sizes), sum(size[1] for size in sizes)


def _most(sizes: Sequence[Peak]) -> Peak:
    return max((size[0] for size in sizes), default=0), max((size[1] for size in sizes), default=0)


class _Estimator:
    """Finds the peaks of the blocks of one program.

    Args:
        shards: Into how many pieces each argument is split. The compiler chooses for all else, so a
            value is taken to be split like an argument of its shape, or else like its operands.
    """

    def __init__(self, shards: dict[Var, int], in_loop: bool = False) -> None:
        self._shards, self._in_loop = shards, in_loop
        self._by_shape = {var.aval.shape: count for var, count in shards.items()}  # pyright: ignore
        self._peaks: dict[tuple[object, ...], Peak] = {}

    def size(self, atom: Atom) -> Peak:
        size = _jaxprs.nbytes(atom.aval) // self._split(atom)
        return (0, size) if _jaxprs.in_host_memory(atom.aval) else (size, 0)

    def pinned_by(self, segment: HostSegment) -> Peak:
        """The host memory that a segment keeps for as long as its program is loaded."""
        return self._copies_for(segment) if _keeps_buffers(segment) else (0, 0)

    def _copies_for(self, segment: HostSegment) -> Peak:
        """A host region gets a copy of each operand and result that is in device memory."""
        return 0, _total([self.size(var) for var in (*segment.invars, *segment.outvars)])[0]

    def _split(self, atom: Atom) -> int:
        return self._shards.get(atom, 1) if isinstance(atom, Var) else 1

    def peak(
        self,
        invars: Sequence[Var],
        outvars: Sequence[Atom],
        steps: Sequence[Unit | JaxprEqn],
        free_results: bool,
    ) -> Peak:
        """The most that the temporaries take. With `free_results`, the caller holds the results."""
        eqns = [step.eqns[0] if isinstance(step, Unit) else step for step in steps]
        inner = [self._inside(step, eqn) for step, eqn in zip(steps, eqns)]
        results = set(_jaxprs.variables(outvars))
        # A value that only fusing operations read has no buffer, and keeps its operands alive.
        stored, end = set(results), dict.fromkeys(results, len(eqns))
        fused = set()
        for time, eqn in reversed(list(enumerate(eqns))):
            if _is_identity(eqn) and results.issuperset(eqn.outvars):
                results.update(_jaxprs.variables(eqn.invars))
            if _is_fusible(eqn) and stored.isdisjoint(eqn.outvars):
                fused.update(eqn.outvars)
                time = max((end.get(var, time) for var in eqn.outvars), default=time)
            for var in _jaxprs.variables(eqn.invars):
                end[var] = max(end.get(var, time), time)
                if not _fuses_operands(eqn):
                    stored.add(var)

        # Each buffer is named by its first variable, and later ones may take it over.
        buffer = {var: var for var in invars}
        spans: dict[Var, list[int]] = {}
        handed_over: dict[Var, int] = {}
        dying: dict[int, list[Var]] = collections.defaultdict(list)
        for time, eqn in enumerate(eqns):
            for index, var in enumerate(eqn.outvars):
                if var in fused:
                    continue
                old = _overwritten(eqn, index, dying[time], end, time)
                buffer[var] = buffer.get(old or var, var)
                span = spans.setdefault(buffer[var], [time, time])
                span[1] = max(span[1], end.get(var, time))
                if free_results and var in results:
                    # From the moment that it holds a result, the buffer is the caller's.
                    handed_over.setdefault(buffer[var], time)
                dying[end.get(var, time)].append(var)
        if self._in_loop:
            # The compiler starts the fetches of a step early, and finishes its stores late.
            for eqn in filter(_jaxprs.is_transfer, eqns):
                for var in _jaxprs.variables([*eqn.invars, *eqn.outvars]):
                    spans.get(buffer.get(var, var), [])[:] = 0, len(eqns)

        held = set(invars)
        changes = [[0, 0] for _ in range(len(eqns) + 2)]
        for var, (first, last) in spans.items():
            for memory, size in enumerate(self.size(var) if var not in held else ()):
                changes[first][memory] += size
                changes[handed_over.get(var, last + 1)][memory] -= size
        live = itertools.accumulate(changes, lambda a, b: [a[0] + b[0], a[1] + b[1]])
        return _most([(a[0] + b[0], a[1] + b[1]) for a, b in zip(live, inner)])

    def _inside(self, step: Unit | JaxprEqn, eqn: JaxprEqn) -> Peak:
        """The temporaries of one equation. It also works out how its results are split."""
        split = max(map(self._split, eqn.invars), default=1) if self._shards else 1
        for var in eqn.outvars if self._shards else ():
            shape = getattr(var.aval, "shape", ())
            self._shards[var] = self._by_shape.get(shape, split) if shape else 1
        if eqn.primitive.name == equations.SHARD_MAP:
            for var, shard in zip(eqn.outvars, equations.subjaxprs(eqn)[0].outvars):
                self._shards[var] = (
                    _jaxprs.nbytes(var.aval) // max(_jaxprs.nbytes(shard.aval), 1) or 1
                )
        if isinstance(step, Unit) and (segment := step.segment):
            if segment.route == "compute_on":
                return (0, 0) if _keeps_buffers(segment) else self._copies_for(segment)
            # A callback gets whole arrays.
            values = [v for v in (*eqn.invars, *eqn.outvars) if not _jaxprs.in_host_memory(v.aval)]
            whole = _jaxprs.total_bytes(values)
            return whole if step.scope.devices > 1 else 0, whole
        blocks = step.blocks if isinstance(step, Unit) else ()
        if not blocks and (not eqn.params or equations.is_combining(eqn)):
            return 0, 0
        bodies = blocks or equations.subjaxprs(eqn)
        peak = _most([self._body(body, eqn) for body in bodies])
        if self._shards and eqn.primitive.name in equations.CALLS:
            self._shards.update(zip(eqn.outvars, map(self._split, bodies[0].outvars)))
        return peak

    def _body(self, body: Block | Jaxpr, eqn: JaxprEqn) -> Peak:
        name = eqn.primitive.name
        splits = [self._split(atom) for atom in eqn.invars[::-1]]
        key = body, name, self._in_loop, *splits
        if key not in self._peaks:
            steps = body.units if isinstance(body, Block) else body.eqns
            # Inside a `shard_map`, shapes are those of one shard.
            inner = _Estimator({}, self._in_loop) if name == equations.SHARD_MAP else self
            if inner._shards:
                self._shards.update(zip(reversed(body.invars), splits))
            outer, inner._in_loop = inner._in_loop, inner._in_loop or name in equations.LOOPS
            self._peaks[key] = inner.peak(body.invars, body.outvars, steps, name != equations.SCAN)
            inner._in_loop = outer
        return self._peaks[key]


def _keeps_buffers(segment: HostSegment) -> bool:
    """On a GPU, each host region has pinned buffers of its own, which it never frees."""
    return segment.route == "compute_on" and segment.target.either.pins_region_buffers


def _is_cheap(eqn: JaxprEqn) -> bool:
    """Whether it is one pass over its data. Much of `jax.numpy` calls a few such operations."""
    if eqn.primitive.name != equations.JIT:
        return eqn.primitive.name in equations.CHEAP
    return all(map(_is_cheap, equations.subjaxprs(eqn)[0].eqns))


def _is_fusible(eqn: JaxprEqn) -> bool:
    is_slice = eqn.primitive is layers.layer_p
    return is_slice or (_is_cheap(eqn) and eqn.primitive.name not in equations.REDUCTIONS)


def _fuses_operands(eqn: JaxprEqn) -> bool:
    is_fetch = _jaxprs.is_transfer(eqn) and _jaxprs.in_host_memory(eqn.invars[0].aval)
    return _is_cheap(eqn) or eqn.primitive.name == equations.DOT or is_fetch


def _is_identity(eqn: JaxprEqn) -> bool:
    return equations.is_annotation(eqn) and not _jaxprs.is_transfer(eqn)


def _overwritten(
    eqn: JaxprEqn, index: int, dying: list[Var], end: dict[Var, int], time: int
) -> Var | None:
    """The variable whose buffer result number `index` takes. `dying` are those read last here."""
    name, result = eqn.primitive.name, eqn.outvars[index]
    if _is_identity(eqn) or eqn.primitive in (jax.lax.optimization_barrier_p, await_p):
        return next(iter(_jaxprs.variables(eqn.invars[index : index + 1])), None)
    if name in equations.LOOPS:
        start = _jaxprs.variables(equations.Loop(eqn).split(eqn.invars)[2][index : index + 1])
        return start[0] if start and end[start[0]] == time else None
    if eqn.primitive is layers.with_layer_p or equations.is_update(eqn):
        return next((var for var in _jaxprs.variables(eqn.invars[:1]) if end[var] == time), None)
    if _is_cheap(eqn) or equations.collective_axes(eqn):
        size = _jaxprs.nbytes(result.aval)
        for var in (var for var in dying if _jaxprs.nbytes(var.aval) == size):
            if _jaxprs.in_host_memory(var.aval) == _jaxprs.in_host_memory(result.aval):
                dying.remove(var)
                return var
    return None
