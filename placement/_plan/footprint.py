"""Estimating the peak memory of a partitioned program, on one device and in host memory.

The estimate follows the program in order. It assumes that a buffer lives from the equation that
writes it to the last one that reads it. It also imitates three things that the compiler does:
fusing cheap operations into their readers, updating a buffer in place, and building results in
donated arguments. A *time* is the index of an equation in its block.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat.tracing import Atom, Jaxpr, array_type
from placement._passes.ir import Block, HostSegment, Unit, await_p
from placement._passes.streaming import pieces, staging
from placement._plan import detours

# The bytes on one device, and the bytes that host memory holds for that device.
Peak = tuple[int, int]

_IN_PLACE = pieces.with_layer_p, pieces.with_step_p, pieces.update_p


def estimate(
    block: Block,
    arguments: Sequence[jax.sharding.Sharding | None],
    donated: Sequence[bool],
) -> Peak:
    """The sum of the arguments, the results, the pinned buffers and the peak of the temporaries.

    A result that can reuse a donated argument is not counted.
    """
    shards = {}
    for var, sharding in zip(reversed(block.invars), reversed(arguments)):
        shape = getattr(var.aval, "shape", ())
        if sharding is not None and shape:
            shards[var] = _pieces(math.prod(shape), math.prod(sharding.shard_shape(shape)))
    estimator = _Estimator(shards)
    temporaries = estimator.peak(block.invars, block.outvars, block.units, free_results=True)
    given = list(zip(reversed(block.invars), reversed(donated)))
    reusable = collections.Counter(estimator.size(var) for var, is_donated in given if is_donated)
    results = collections.Counter(map(estimator.size, block.outvars)) - reusable
    pinned = [estimator.pinned_by(segment) for segment in block.segments()]
    donors = {estimator.size(var) for var, is_donated in given if is_donated}
    waiting = map(estimator.size, detours.waiting_for_donations(block))
    pinned += [size for size in waiting if size in donors]
    return _total([temporaries, *pinned, *map(estimator.size, block.invars), *results.elements()])


def _pieces(whole: int, piece: int) -> int:
    """How many shards of size `piece` make up `whole`. An empty array has one."""
    return max(whole // max(piece, 1), 1)


def _total(sizes: Sequence[Peak]) -> Peak:
    return sum(size[0] for size in sizes), sum(size[1] for size in sizes)


def _most(sizes: Sequence[Peak]) -> Peak:
    device = max((size[0] for size in sizes), default=0)
    host = max((size[1] for size in sizes), default=0)
    return device, host


class _Uses(NamedTuple):
    """How the variables of a block are used.

    Attributes:
        last_read: The time until which each variable that is read has to stay alive.
        fused: The variables that have no buffer, because they are computed inside their readers.
        results: The block's results, and the variables that become those by annotation alone.
    """

    last_read: dict[Var, int]
    fused: set[Var]
    results: set[Var]


def _find_uses(eqns: Sequence[JaxprEqn], outvars: Sequence[Atom]) -> _Uses:
    results = set(_jaxprs.variables(outvars))
    last_read = dict.fromkeys(results, len(eqns))
    needs_buffer = set(results)
    fused: set[Var] = set()
    for time, eqn in reversed(list(enumerate(eqns))):
        operands = _jaxprs.variables(eqn.invars)
        if _is_identity(eqn) and results.issuperset(eqn.outvars):
            results.update(operands)
        if eqn.primitive is jax.lax.optimization_barrier_p:
            passed = [x for x, y in zip(eqn.invars, eqn.outvars) if y in results]
            results.update(x for x in _jaxprs.variables(passed) if _jaxprs.in_host_memory(x.aval))
        read_at = time
        if _is_fusible(eqn) and needs_buffer.isdisjoint(eqn.outvars):
            # The equation runs inside its readers, so its operands live until the last of those.
            fused.update(eqn.outvars)
            read_at = max((last_read.get(var, time) for var in eqn.outvars), default=time)
        for var in operands:
            last_read[var] = max(last_read.get(var, read_at), read_at)
        if not _fuses_operands(eqn):
            needs_buffer.update(operands)
    return _Uses(last_read, fused, results)


class _Buffers:
    """The buffers of a block. Each is named by its first variable, and later ones may take it over.

    Attributes:
        spans: The first and the last time at which each buffer is in use.
        holds_result_from: The time from which a buffer holds a result of the block, if it does.
    """

    def __init__(self, invars: Sequence[Var], eqns: Sequence[JaxprEqn], uses: _Uses) -> None:
        self.spans: dict[Var, tuple[int, int]] = {}
        self.holds_result_from: dict[Var, int] = {}
        self._buffer_of = {var: var for var in invars}
        dying: dict[int, list[Var]] = collections.defaultdict(list)
        blanks = {eqn.outvars[0] for eqn in eqns if eqn.primitive is pieces.blank_p}
        for time, eqn in enumerate(eqns):
            for index, var in enumerate(eqn.outvars):
                if var in uses.fused:
                    continue
                old = _overwritten(eqn, index, dying[time], uses.last_read, time)
                buffer = var
                if old is not None and old in self._buffer_of:
                    buffer = self._buffer_of[old]
                self._buffer_of[var] = buffer

                last_read = uses.last_read.get(var, time)
                first, last = self.spans.get(buffer, (time, time))
                self.spans[buffer] = first, max(last, last_read)
                if var in uses.results and buffer in blanks:
                    self.holds_result_from[buffer] = first
                elif var in uses.results:
                    self.holds_result_from.setdefault(buffer, time)
                dying[last_read].append(var)

    def hold_transfers_throughout(self, eqns: Sequence[JaxprEqn]) -> None:
        """Keep the buffers at both ends of each transfer for the whole block."""
        for eqn in filter(_jaxprs.is_transfer, eqns):
            for var in _jaxprs.variables([*eqn.invars, *eqn.outvars]):
                buffer = self._buffer_of.get(var, var)
                if buffer in self.spans:
                    self.spans[buffer] = 0, len(eqns)


class _Estimator:
    """Finds the peaks of the blocks of one program.

    Args:
        shards: Into how many pieces each argument is split. The compiler chooses how to split every
            other value. The estimate assumes that such a value is split like an argument of the
            same shape, or else like its operands.
        in_loop: Whether the blocks are inside a loop.
    """

    def __init__(self, shards: dict[Var, int], in_loop: bool = False) -> None:
        self._shards = shards
        self._in_loop = in_loop
        # The same for one step of each stack in host memory.
        self._steps: dict[tuple[int, ...], int] = {}
        self._by_shape: dict[tuple[int, ...], int] = {}
        for var, count in shards.items():
            shape = array_type(var).shape
            self._by_shape[shape] = count
            if _jaxprs.in_host_memory(var.aval):
                self._steps.setdefault(shape[1:], count)
        self._peaks: dict[tuple[object, ...], Peak] = {}

    def size(self, atom: Atom) -> Peak:
        size = _jaxprs.nbytes(atom.aval) // self._split(atom)
        if _jaxprs.in_host_memory(atom.aval):
            return 0, size
        return size, 0

    def pinned_by(self, segment: HostSegment) -> Peak:
        """The host memory that a segment keeps for as long as its program is loaded."""
        if _keeps_buffers(segment):
            return self._copies_for(segment)
        return 0, 0

    def _copies_for(self, segment: HostSegment) -> Peak:
        """A host region gets a copy of each operand and result that is in device memory."""
        on_device, _ = _total([self.size(var) for var in (*segment.invars, *segment.outvars)])
        return 0, on_device

    def _split(self, atom: Atom) -> int:
        if isinstance(atom, Var):
            return self._shards.get(atom, 1)
        return 1

    def peak(
        self,
        invars: Sequence[Var],
        outvars: Sequence[Atom],
        steps: Sequence[Unit | JaxprEqn],
        free_results: bool,
    ) -> Peak:
        """The most memory that the temporaries of a block take at one time.

        With `free_results`, the results are not counted, because the caller counts them.
        """
        eqns = [_equation_of(step) for step in steps]
        inner = []
        for step, eqn in zip(steps, eqns):
            self._split_results(eqn)
            inner.append(self._inside(step, eqn))

        buffers = _Buffers(invars, eqns, _find_uses(eqns, outvars))
        if self._in_loop:
            # The compiler starts the fetches of a step early, and finishes its stores late.
            buffers.hold_transfers_throughout(eqns)

        # By how much the memory in use changes at each time.
        device_changes = [0] * (len(eqns) + 2)
        host_changes = [0] * (len(eqns) + 2)
        arguments = set(invars)
        for buffer, (first, last) in buffers.spans.items():
            if buffer in arguments:
                continue
            freed = last + 1
            if free_results:
                # From the moment that it holds a result, the buffer is the caller's.
                freed = buffers.holds_result_from.get(buffer, freed)
            for changes, size in zip((device_changes, host_changes), self.size(buffer)):
                changes[first] += size
                changes[freed] -= size

        device = host = 0
        in_use = []
        for time, (inner_device, inner_host) in enumerate(inner):
            device += device_changes[time]
            host += host_changes[time]
            in_use.append((device + inner_device, host + inner_host))
        return _most(in_use)

    def _split_results(self, eqn: JaxprEqn) -> None:
        """Record into how many pieces each result of `eqn` is split."""
        if self._shards:
            like_operands = max(map(self._split, eqn.invars), default=1)
            if eqn.primitive is pieces.blank_p:
                like_operands = self._steps.get(array_type(eqn.outvars[0]).shape, 1)
            for var in eqn.outvars:
                shape = getattr(var.aval, "shape", ())
                if shape:
                    self._shards[var] = self._by_shape.get(shape, like_operands)
                else:
                    self._shards[var] = 1
        if eqn.primitive.name == equations.SHARD_MAP:
            for var, shard in zip(eqn.outvars, equations.subjaxprs(eqn)[0].outvars):
                self._shards[var] = _pieces(_jaxprs.nbytes(var.aval), _jaxprs.nbytes(shard.aval))

    def _inside(self, step: Unit | JaxprEqn, eqn: JaxprEqn) -> Peak:
        """The temporaries that exist only while one equation runs."""
        blocks: Sequence[Block] = ()
        if isinstance(step, Unit):
            if step.segment:
                return self._inside_segment(step.segment, eqn, step.scope.devices)
            blocks = step.blocks
        if not blocks and (not eqn.params or equations.is_combining(eqn)):
            return 0, 0
        bodies = blocks or equations.subjaxprs(eqn)
        peak = _most([self._body(body, eqn) for body in bodies])
        if self._shards and eqn.primitive.name in equations.CALLS:
            # The results of a call are split like those of its body, which are known by now.
            self._shards.update(zip(eqn.outvars, map(self._split, bodies[0].outvars)))
        return peak

    def _inside_segment(self, segment: HostSegment, eqn: JaxprEqn, devices: int) -> Peak:
        if _keeps_buffers(segment):
            return 0, 0  # `pinned_by` counts its copies.
        if segment.route == "compute_on":
            return self._copies_for(segment)
        # A callback gets whole arrays. With several devices, they are first gathered on one.
        values = [v for v in (*eqn.invars, *eqn.outvars) if not _jaxprs.in_host_memory(v.aval)]
        whole = _jaxprs.total_bytes(values)
        # What comes in pieces is put together once, for all devices.
        staged = _jaxprs.total_bytes(eqn.invars[index] for index in segment.staged) // devices
        piece = 0
        for index, axis in segment.staged.items():
            aval = array_type(eqn.invars[index])
            piece = max(piece, _jaxprs.nbytes(aval) // staging.pieces_of(aval, axis)[0])
        if devices > 1:
            return whole + 2 * piece, whole + staged  # Gathering a piece takes a second buffer.
        return piece, whole + staged

    def _body(self, body: Block | Jaxpr, eqn: JaxprEqn) -> Peak:
        name = eqn.primitive.name
        splits = [self._split(atom) for atom in reversed(eqn.invars)]
        key = body, name, self._in_loop, *splits
        if key in self._peaks:
            return self._peaks[key]

        steps = body.units if isinstance(body, Block) else body.eqns
        inner = self
        if name == equations.SHARD_MAP:
            # Inside a `shard_map`, shapes are those of one shard, so nothing is split further.
            inner = _Estimator({}, self._in_loop)
        elif self._shards:
            self._shards.update(zip(reversed(body.invars), splits))

        was_in_loop = inner._in_loop
        inner._in_loop = was_in_loop or name in equations.LOOPS
        peak = inner.peak(body.invars, body.outvars, steps, free_results=name != equations.SCAN)
        inner._in_loop = was_in_loop
        self._peaks[key] = peak
        return peak


def _equation_of(step: Unit | JaxprEqn) -> JaxprEqn:
    if isinstance(step, Unit):
        return step.eqns[0]
    return step


def _keeps_buffers(segment: HostSegment) -> bool:
    """On a GPU, each host region has pinned buffers of its own, which it never frees."""
    return segment.route == "compute_on" and segment.target.either.pins_region_buffers


def _is_cheap(eqn: JaxprEqn) -> bool:
    """Whether `eqn` makes one pass over its data, or is a jitted call of only such operations.

    Much of `jax.numpy` consists of such calls.
    """
    if eqn.primitive.name != equations.JIT:
        return eqn.primitive.name in equations.CHEAP
    return all(map(_is_cheap, equations.subjaxprs(eqn)[0].eqns))


def _is_fusible(eqn: JaxprEqn) -> bool:
    is_slice = eqn.primitive in (pieces.layer_p, pieces.step_p)
    return is_slice or (_is_cheap(eqn) and eqn.primitive.name not in equations.REDUCTIONS)


def _fuses_operands(eqn: JaxprEqn) -> bool:
    is_fetch = _jaxprs.is_transfer(eqn) and _jaxprs.in_host_memory(eqn.invars[0].aval)
    return _is_cheap(eqn) or eqn.primitive.name == equations.DOT or is_fetch


def _is_identity(eqn: JaxprEqn) -> bool:
    return equations.is_annotation(eqn) and not _jaxprs.is_transfer(eqn)


def _overwritten(
    eqn: JaxprEqn, index: int, dying: list[Var], last_read: dict[Var, int], time: int
) -> Var | None:
    """The variable whose buffer is reused for result number `index` of `eqn`, if there is one.

    `dying` lists the variables that are last read at this `time`. One that is chosen for its size
    is removed from the list, so that no other result takes it too.
    """
    if _is_identity(eqn) or eqn.primitive in (jax.lax.optimization_barrier_p, await_p):
        return _variable_at(eqn.invars, index)
    if eqn.primitive.name in equations.LOOPS:
        _, _, carry, _ = equations.Loop(eqn).split(eqn.invars)
        updated = _variable_at(carry, index)
    elif eqn.primitive in _IN_PLACE or equations.is_update(eqn):
        updated = _variable_at(eqn.invars, 0)
    elif _is_cheap(eqn) or equations.collective_axes(eqn):
        return _take_same_size(dying, eqn.outvars[index])
    else:
        return None
    # An operand can be updated in place only if nothing reads it later.
    if updated is not None and last_read[updated] == time:
        return updated
    return None


def _variable_at(atoms: Sequence[Atom], index: int) -> Var | None:
    """`atoms[index]`, or `None` if that is a literal or does not exist."""
    return next(iter(_jaxprs.variables(atoms[index : index + 1])), None)


def _take_same_size(candidates: list[Var], result: Var) -> Var | None:
    """Remove and return the first candidate that has the size and the memory of `result`."""
    size = _jaxprs.nbytes(result.aval)
    on_host = _jaxprs.in_host_memory(result.aval)
    for var in candidates:
        if _jaxprs.nbytes(var.aval) == size and _jaxprs.in_host_memory(var.aval) == on_host:
            candidates.remove(var)
            return var
    return None
