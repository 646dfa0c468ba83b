"""Lowering the background segments of a block, so that the compiler keeps their overlap.

XLA orders work by its data alone. So one barrier ties the inputs of the work beside a segment to
that segment's start, and another ties its outputs to the wait. The CPU compiler drops barriers
before it orders anything, so there the ties are real data: the ticket goes into one operand of the
work, and one element of each of its results goes into the wait.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var
from jax.extend.mlir import ir

from placement import _jaxprs
from placement._compat import equations, lowering
from placement._compat.tracing import Atom
from placement._host.tickets import TICKET
from placement._lower import operations
from placement._lower.callback import CallbackPair, callback_p
from placement._lower.compute_on import compute_on_p
from placement._passes.ir import HostSegment, await_p, segment_p


def lowerable(
    eqns: Sequence[JaxprEqn], outvars: Sequence[Atom]
) -> tuple[list[JaxprEqn], list[Atom]]:
    """The equations and results of a block, with a lowerable form for each segment and wait."""
    rewriter = _Rewriter(eqns, outvars)
    if not rewriter.ends:
        return [_whole(eqn) for eqn in eqns], list(outvars)
    for place, eqn in enumerate(eqns):
        if eqn.primitive is await_p:
            rewriter.wait(place, eqn)
        elif eqn.primitive is segment_p and eqn.params["segment"] in rewriter.ends:
            rewriter.start(place, eqn)
        else:
            rewriter.add(_whole(eqn))
    return rewriter.out, [rewriter.read(atom) for atom in outvars]


def _whole(eqn: JaxprEqn, is_awaited_later: bool = False) -> JaxprEqn:
    """A segment as one equation on its route. Any other equation stays as it is."""
    if eqn.primitive is not segment_p:
        return eqn
    segment = eqn.params["segment"]
    if segment.route == "callback":
        params = {"segment": segment, "shards": None, "half": None}
        return eqn.replace(primitive=callback_p, params=params)
    params = {**eqn.params, "body": segment.body, "background": is_awaited_later}
    return eqn.replace(primitive=compute_on_p, params=params)


def _can_tie(atom: Atom) -> TypeGuard[Var]:
    """Whether `atom` may go through a barrier.

    A value in host memory may not, since the compiler could then hold it on the device.
    """
    is_plain = type(atom) is Var and not _jaxprs.in_host_memory(atom.aval)
    return is_plain and bool(_jaxprs.nbytes(atom.aval))


class _Started(NamedTuple):
    """A background segment that has not been awaited yet. `place` is that of its start."""

    place: int
    ticket: Var
    pair: CallbackPair


class _Rewriter:
    """Copies equations in order. A value that has been tied is read by its new name from then on.

    Attributes:
        ends: For each segment that is awaited later, the place of its wait.
    """

    def __init__(self, eqns: Sequence[JaxprEqn], outvars: Sequence[Atom]) -> None:
        self.ends = {e.params["segment"]: i for i, e in enumerate(eqns) if e.primitive is await_p}
        self.out: list[JaxprEqn] = []
        self._eqns = eqns
        self._names = _jaxprs.Names()
        self._in_flight: dict[HostSegment, _Started] = {}
        self._last_read: dict[Var, int] = {}
        if self.ends:
            operands = [eqn.invars for eqn in eqns]
            for place, atoms in enumerate([*operands, outvars]):
                self._last_read.update(dict.fromkeys(_jaxprs.variables(atoms), place))

    def read(self, atom: Atom) -> Atom:
        return _jaxprs.read(atom, self._names)

    def add(self, eqn: JaxprEqn) -> None:
        self.out.append(_jaxprs.substitute(eqn, self._names))

    def _through(self, values: Iterable[Var], beside: JaxprEqn) -> None:
        """Pass `values` through one barrier."""
        values = list(dict.fromkeys(values))
        if values:
            tied = _jaxprs.fresh(values)
            self.add(equations.make(barrier_p, values, tied, beside))
            self._names.update(zip(values, tied))

    def start(self, place: int, eqn: JaxprEqn) -> None:
        """Add the start of a segment, and tie the inputs of the work beside it to that start."""
        segment: HostSegment = eqn.params["segment"]
        work = self._eqns[place + 1 : self.ends[segment]]
        early = {var for other in work if other.primitive is await_p for var in other.invars}
        inputs = [var for var in _jaxprs.free_variables(work) if _can_tie(var) and var not in early]
        ticket = Var(TICKET)
        pair = CallbackPair()
        if segment.route == "compute_on":
            self._through([*filter(_can_tie, eqn.invars), *inputs], eqn)
            self.add(_whole(eqn, is_awaited_later=True))
        else:
            params = {"segment": segment, "shards": None, "half": pair.start}
            operands = [*eqn.invars, *self._rivals(segment)]
            self.add(eqn.replace(operands, [ticket], callback_p, params))
            if segment.target.real.is_accelerator:
                self._through([ticket, *inputs], eqn)
            else:
                for var in _roots(work, set(inputs)):
                    tied = Var(var.aval)
                    self.add(equations.make(_after_p, [ticket, var], [tied], eqn))
                    self._names[var] = tied
        self._in_flight[segment] = _Started(place, ticket, pair)

    def _rivals(self, segment: HostSegment) -> list[Var]:
        """The tickets of the runs in flight with which `segment` shares the workers of a body."""
        in_flight = self._in_flight.items()
        return [started.ticket for other, started in in_flight if other.bodies & segment.bodies]

    def wait(self, place: int, eqn: JaxprEqn) -> None:
        """Add the wait for a segment, and tie the outputs of the work beside it to that wait."""
        segment: HostSegment = eqn.params["segment"]
        first, ticket, pair = self._in_flight.pop(segment)
        work = self._eqns[first + 1 : place]
        early = {v for other in self._in_flight for v in self._eqns[self.ends[other]].invars}
        made = (var for other in work for var in other.outvars if var not in early)
        outputs = [var for var in made if _can_tie(var) and self._last_read.get(var, 0) > place]
        if segment.route == "compute_on":
            self._through([*filter(_can_tie, eqn.invars), *outputs], eqn)
            self.add(equations.make(arrived_p, eqn.invars, eqn.outvars, eqn))
            return
        operands = [ticket]
        if segment.target.real.is_accelerator:
            self._through([ticket, *outputs], eqn)
        elif outputs:
            sample = Var(ShapedArray((), np.bool_))
            operands.append(sample)
            self.add(equations.make(_sample_p, outputs, [sample], eqn))
        params = {"segment": segment, "shards": None, "half": pair.wait}
        self.add(eqn.replace(list(operands), primitive=callback_p, params=params))


def _roots(work: Sequence[JaxprEqn], inputs: set[Var]) -> list[Var]:
    """Small inputs, such that all the costly equations of `work` depend on one of them."""
    roots: list[Var] = []
    reached: set[Var] = set()
    source = {var: var for var in inputs}
    for eqn in work:
        reads = _jaxprs.variables(eqn.invars)
        sources = [source[var] for var in reads if var in source]
        if not reached.isdisjoint([*reads, *sources]):
            reached.update(eqn.outvars)
        elif sources:
            smallest = min(sources, key=lambda var: _jaxprs.nbytes(var.aval))
            source.update(dict.fromkeys(eqn.outvars, smallest))
            if eqn.primitive.name not in equations.CHEAP:
                roots.append(smallest)
                reached.update([smallest, *eqn.outvars])
    return roots


def _lower_after(ctx: lowering.Context, *args: ir.Value) -> lowering.Values:
    def after(ticket: jax.Array, x: jax.Array) -> list[jax.Array]:
        return [jax.lax.select(ticket >= 0, x, jnp.zeros_like(x))]  # No ticket is negative.

    return lowering.lower_untyped(ctx, after, args)


def _lower_sample(ctx: lowering.Context, *args: ir.Value) -> lowering.Values:
    def sample(*values: jax.Array) -> list[jax.Array]:
        firsts = [x[(0,) * x.ndim] for x in values]
        return [jnp.stack([x == jnp.zeros_like(x) for x in firsts]).any()]

    return lowering.lower_untyped(ctx, sample, args)


barrier_p = _jaxprs.primitive(
    "barrier", lambda _, *args: operations.behind_barrier(args), lambda *avals: avals
)
_after_p = _jaxprs.primitive("after", _lower_after, lambda _, aval: [aval])
_sample_p = _jaxprs.primitive("sample", _lower_sample, lambda *_: [ShapedArray((), np.bool_)])
# It passes on the results of a background host region, at the place where the program first needs
# them.
arrived_p = _jaxprs.primitive("arrived", lambda _, *args: args, lambda *avals: avals)
