"""The frozen values that the passes work on: `Unit`s of equations, in `Block`s."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, Self, TypeVar

import jax
from jax.extend import core
from jax.extend.core import JaxprEqn, Var

from placement import _jaxprs, _source
from placement._compat import effects, equations
from placement._compat.tracing import Atom, Jaxpr, Traceback, array_type
from placement._host.bodies import Body
from placement._host.programs import ProgramRuntime
from placement._primitives.contents import contents, contents_of_equation
from placement._primitives.definitions import Mark, python_call
from placement._targets.target import Target

T = TypeVar("T")
Route = Literal["compute_on", "callback"]
# How the values of a program are sharded, as far as that is known.
Shardings = Mapping[Var, jax.NamedSharding]

# An equation of this primitive runs the `HostSegment` in its parameter `segment`.
segment_p = _jaxprs.primitive("segment")
# An equation of this one waits for the results of the background segment in that same parameter.
await_p = _jaxprs.primitive("await")

# Glue may handle values of up to this many bytes,
_SMALL_GLUE = 64 * 1024
# or of up to this many times the size of the largest value in the host work next to it.
_GLUE_GROWTH = 4


@dataclass(frozen=True, kw_only=True)
class Scope:
    """Where in the program an equation stands.

    Attributes:
        function: The name of the innermost program, for messages.
        runtime: The runtime of the outermost program.
        devices: How many devices the compiler partitions over. One inside `shard_map`.
        auto: Whether unmarked operations may move to the host.
        mark: The innermost mark.
        on_host_memory: Whether the region of that mark reads or writes host memory.
        stacks_on_host: Whether a scan around it stacks results in host memory, or may fetch its
            steps ahead. A barrier before such a store would make the compiler hold the whole stack
            on the device, and one before such a fetch would hold that back.
        stacked_steps: On CUDA, the shapes of the steps that scans around it stack in host memory.
        in_loop: Whether it is inside a loop.
        trace: The JAX traceback of the enclosing equations.
        line: The user's line to give if that traceback has none.
    """

    function: str
    runtime: ProgramRuntime
    devices: int = 1
    auto: bool = False
    mark: Mark | None = None
    on_host_memory: bool = False
    stacks_on_host: bool = False
    stacked_steps: frozenset[tuple[int, ...]] = frozenset()
    in_loop: bool = False
    trace: Traceback = None
    line: str = ""

    @property
    def on_host(self) -> bool:
        return self.mark is not None and self.mark.side == "host"

    @property
    def in_background(self) -> bool:
        return self.mark is not None and self.mark.background

    def line_of(self, eqn: JaxprEqn, default: str | None = None) -> str:
        found = _source.line_of(eqn.source_info.traceback) or _source.line_of(self.trace)
        if found:
            return found
        if default is not None:
            return default
        return self.line

    def inside(self, eqn: JaxprEqn) -> Self:
        """The scope of the jaxprs of `eqn`."""
        devices = self.devices
        if eqn.primitive.name == equations.SHARD_MAP:
            devices = equations.ShardMap(eqn).automatic_devices
        trace = joined(eqn.source_info.traceback, self.trace)
        in_loop = self.in_loop or eqn.primitive.name in equations.LOOPS
        return dataclasses.replace(self, devices=devices, trace=trace, in_loop=in_loop)


def passed_in(shardings: Shardings, operands: Sequence[Atom], invars: Sequence[Var]) -> Shardings:
    """The known shardings of the inputs of a jaxpr that is called on `operands`."""
    if not shardings:
        return {}
    pairs = zip(operands, invars)
    return {var: shardings[x] for x, var in pairs if isinstance(x, Var) and x in shardings}


def specs_of_shape(shardings: Shardings, shape: tuple[object, ...]) -> list[jax.P]:
    """How the arrays of that shape are sharded, as far as that is known."""
    return [x.spec for var, x in shardings.items() if array_type(var).shape == shape]


def joined(inner: Traceback, outer: Traceback) -> Traceback:
    if inner is None:
        return outer
    if outer is None:
        return inner
    return inner + outer


@dataclass(frozen=True, kw_only=True)
class HostWork:
    """What is known about a unit that runs on the host.

    Attributes:
        names: The functions that it came from.
        line: The user's line that called them.
        route: `None` if either route will do.
        reason: Why it has that route.
        obstacle: The operation that rules out `compute_on`.
        background: Whether device work may run beside it. False for a background effect, which only
            puts a call in a queue.
    """

    is_python: bool = False
    names: tuple[str, ...] = ()
    line: str = ""
    route: Route | None = None
    reason: str = ""
    obstacle: JaxprEqn | None = None
    background: bool = False


@dataclass(frozen=True)
class Part:
    """The piece of a streamed region that is on the device at one time.

    `loop_from` is the size of a stack on each device from which it runs by layer, if that is not
    the usual limit.
    """

    region: object
    phase: int
    number: int
    loop_from: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Unit:
    """Equations that are scheduled as one: a device equation, or a run of host equations.

    Attributes:
        host: `None` for work on the device.
        blocks: One block for each jaxpr of its equation, if the passes have looked inside them.
        notes: What the passes did to it, for the plan.
        part: The part that it belongs to, if its region is streamed.
        is_unopened: Whether it is control flow with work inside that is still to be placed.
    """

    eqns: Sequence[JaxprEqn]
    scope: Scope
    host: HostWork | None = None
    blocks: Sequence["Block"] = ()
    notes: tuple[str, ...] = ()
    part: Part | None = None
    is_unopened: bool = False

    @property
    def inputs(self) -> list[Var]:
        if len(self.eqns) == 1:
            return _jaxprs.variables(self.eqns[0].invars)
        return _jaxprs.free_variables(self.eqns)

    @property
    def outputs(self) -> list[Var]:
        return [var for eqn in self.eqns for var in eqn.outvars]

    @property
    def is_python(self) -> bool:
        return self.host is not None and self.host.is_python

    @property
    def is_traced(self) -> bool:
        """Whether it is JAX code for the host."""
        return self.host is not None and not self.host.is_python

    @property
    def is_transfer(self) -> bool:
        """Whether it is a fetch or a store that the device makes."""
        return self.host is None and _jaxprs.is_transfer(self.eqns[0])

    @property
    def has_exact_effect(self) -> bool:
        return any(effects.ORDERED in eqn.effects for eqn in self.eqns)

    @property
    def may_fail(self) -> bool:
        """Whether it is, or holds, a Python body that no token keeps in order."""
        if self.segment is not None:
            return contents(self.segment.body).may_fail
        if self.is_python or self.blocks:
            return contents_of_equation(self.eqns[0]).may_fail
        return False

    @property
    def route(self) -> Route | None:
        if self.host is None:
            return None
        return self.host.route

    @property
    def segment(self) -> "HostSegment | None":
        eqn = self.eqns[0]
        if eqn.primitive is not segment_p:
            return None
        return eqn.params["segment"]

    @property
    def largest_value(self) -> int:
        return _largest_value(self.eqns)

    def is_glue(self, scale: int) -> bool:
        """Whether it is *glue*: unmarked work that is cheap beside host work on `scale` bytes."""
        if self.scope.mark is not None or self.blocks:
            return False
        eqns = list(_jaxprs.walk(self.eqns, "cpu"))
        for eqn in eqns:
            is_free = eqn.primitive.name in _FREE or equations.callee(eqn, "cpu")
            if not is_free or equations.is_bound_to_device(eqn):
                return False
        return _largest_value(eqns) <= max(_SMALL_GLUE, _GLUE_GROWTH * scale)

    def renamed(self, names: _jaxprs.Names) -> Self:
        return dataclasses.replace(self, eqns=[_jaxprs.substitute(e, names) for e in self.eqns])

    def noting(self, note: str) -> Self:
        return dataclasses.replace(self, notes=(*self.notes, note))


_FREE = equations.CHEAP | {equations.COND, equations.PVARY}


def _largest_value(eqns: Sequence[JaxprEqn]) -> int:
    atoms = (atom for eqn in eqns for atom in (*eqn.invars, *eqn.outvars))
    return max((_jaxprs.nbytes(atom.aval) for atom in atoms), default=0)


def eqns_of(units: Iterable[Unit]) -> list[JaxprEqn]:
    return [eqn for unit in units for eqn in unit.eqns]


def inputs_of(units: Iterable[Unit]) -> list[Var]:
    """What `units` read and do not define."""
    return _jaxprs.free_variables(eqns_of(units))


@dataclass(frozen=True, eq=False, kw_only=True)
class HostSegment:
    """The work of one crossing.

    Attributes:
        body: The jaxpr from `invars` to `outvars`. It has no marks or shardings, and it holds its
            own constants.
        units: The units that were fused into it. Those without `host` are glue.
        staged: For each operand that a callback takes from host memory in pieces, its index and the
            axis along which it is cut.
    """

    name: str
    target: Target
    route: Route
    reason: str
    line: str
    invars: Sequence[Var]
    outvars: Sequence[Var]
    body: Jaxpr
    units: Sequence[Unit]
    staged: Mapping[int, int]

    @property
    def work(self) -> Sequence[JaxprEqn]:
        """The equations of `body`, without the barrier that ends a `compute_on`."""
        if self.route == "compute_on":
            return self.body.eqns[:-1]
        return self.body.eqns

    @property
    def bodies(self) -> set[Body]:
        return {call.body for call in map(python_call, self.body.eqns) if call}

    @property
    def background(self) -> bool:
        return any(unit.host and unit.host.background for unit in self.units)

    @property
    def can_overlap(self) -> bool:
        runs_inline = self.route == "compute_on" and not self.target.either.is_accelerator
        return self.background and not runs_inline

    @property
    def is_progress_bar(self) -> bool:
        return all(call and call.body.close_bars for call in map(python_call, self.body.eqns))


@dataclass(frozen=True, eq=False)
class Block:
    """The work of one jaxpr, in an order in which it can run."""

    invars: Sequence[Var]
    outvars: Sequence[Atom]
    units: Sequence[Unit]

    @functools.cached_property
    def dependencies(self) -> Mapping[Unit, Sequence[Unit]]:
        """For each unit, those whose results it reads, and the effect that it must follow."""
        maker: dict[object, Unit] = {}
        before: dict[Unit, list[Unit]] = {}
        last_effect: list[Unit] = []
        for unit in self.units:
            if unit.host:
                reads = unit.inputs
            else:
                reads = unit.eqns[0].invars
            before[unit] = [maker[v] for v in reads if type(v) is not core.Literal and v in maker]
            for eqn in unit.eqns:
                for var in eqn.outvars:
                    maker[var] = unit
            eqn = unit.eqns[0]
            if eqn.effects and equations.has_side_effect(eqn) and eqn.effects != effects.INEXACT:
                before[unit] += last_effect
                last_effect = [unit]
        return before

    def ordered_pairs(self) -> Iterator[tuple[Unit, Unit]]:
        """Pairs of a Python body and an exact effect that must keep their order, earlier one first.

        If the body fails, the effects before it have then run, and those after it do not.
        """
        if not any(unit.may_fail for unit in self.units):
            return
        last_effect: Unit | None = None
        bodies_since: list[Unit] = []
        for unit in self.units:
            if unit.has_exact_effect:
                for body in bodies_since:
                    yield body, unit
                last_effect = unit
                bodies_since = []
            elif unit.may_fail:
                bodies_since.append(unit)
                if last_effect is not None:
                    yield last_effect, unit

    def with_units(self, units: Sequence[Unit]) -> Self:
        return dataclasses.replace(self, units=units)

    def segments(self) -> Iterator[HostSegment]:
        """The host segments at every depth."""
        for unit in self.units:
            segment = unit.segment
            if segment is not None:
                yield segment
            for block in unit.blocks:
                yield from block.segments()


class DisjointSets(Generic[T]):
    """Items that start out alone, and are joined in pairs."""

    def __init__(self) -> None:
        self._parent: dict[T, T] = {}

    def root(self, item: T) -> T:
        """The item that stands for the group of `item`, until that is joined to another."""
        parent = self._parent
        while item in parent:
            parent[item] = parent.get(parent[item], parent[item])
            item = parent[item]
        return item

    def join(self, first: T, second: T) -> None:
        first, second = self.root(first), self.root(second)
        if first != second:
            self._parent[first] = second

    def split(self, items: Iterable[T]) -> list[list[T]]:
        """`items` by group. Groups and their members keep the given order."""
        members: dict[T, list[T]] = {}
        for item in items:
            members.setdefault(self.root(item), []).append(item)
        return list(members.values())
