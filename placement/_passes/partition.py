"""`partition`: a jaxpr and a machine in, segments with routes and reasons out.

Plans and lowering both call it, and it needs no device. It leaves unmarked code as it is, and runs
the passes of `sequence` on each outermost mark.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.extend.core import JaxprEqn, Var
from jax.extend.source_info_util import new_name_stack

from placement import _jaxprs
from placement._compat import context, equations
from placement._compat.search import Search
from placement._compat.tracing import Atom, Jaxpr
from placement._host.programs import ProgramRuntime
from placement._passes import assemble
from placement._passes.ir import Block, Scope, Shardings, Unit, passed_in
from placement._passes.sequence import Passes
from placement._passes.streaming import stacks
from placement._primitives import counting
from placement._primitives.contents import contents
from placement._primitives.definitions import MARKS, Program, inlined, name_in, program_p
from placement._targets import platforms
from placement._targets.target import Target


@dataclass(frozen=True)
class Machine:
    """What a jaxpr is partitioned for.

    Attributes:
        platform: JAX's name for the platform that it is lowered for.
        devices: How many devices the compiler partitions it over.
        target: The target that a plan names, if any. It holds for every mark, even for one that
            rehearses another.
        arguments: The shardings of the jaxpr's last inputs, as far as they are known.
        donates: Whether some arguments in host memory are donated.
        is_export: Whether it is lowered for `jax.export`.
    """

    platform: str
    devices: int = 1
    target: Target | None = None
    arguments: Sequence[jax.sharding.Sharding | None] = ()
    donates: bool = False
    is_export: bool = False

    def shardings_of(self, invars: Sequence[Var]) -> Shardings:
        pairs = zip(reversed(invars), reversed(self.arguments))
        return {var: x for var, x in pairs if isinstance(x, jax.NamedSharding)}

    def target_of(self, jaxpr: Jaxpr) -> Target:
        return self.target or Target.resolve(self.platform, contents(jaxpr).rehearsal)


def partition(jaxpr: Jaxpr, machine: Machine) -> Block:
    """Split `jaxpr` into device work and host segments."""
    counting.check(jaxpr.eqns)
    if _is_placed_whole(jaxpr, machine):
        program = Program("jax.jit", auto=False, rehearse=None, block=False)
        for outermost in contents(jaxpr).programs[:1]:
            # A blocking call looks for its failures in the runtime of its own program.
            program = dataclasses.replace(program, runtime=outermost.runtime)
        jaxpr = _jaxprs.as_one_equation(jaxpr, program_p, program=program)
    scope = Scope(function="", runtime=ProgramRuntime(), devices=machine.devices)
    with context.standard_promotion():
        return _AroundMarks(machine, machine.shardings_of(jaxpr.invars)).block(jaxpr, scope)


def _is_placed_whole(jaxpr: Jaxpr, machine: Machine) -> bool:
    """Whether the code around the marks must be placed together with them, as one program.

    The work that runs beside a background mark is outside that mark. So are the scan that fetches
    a mark's weights ahead, and the readers that decide where its results go.
    """
    inside = contents(jaxpr)
    if inside.overlaps:
        return True
    if not inside.marks or not machine.target_of(jaxpr).streaming.copies_windows:
        return False
    if [eqn.primitive for eqn in jaxpr.eqns] == [program_p]:
        return False
    return _uses_host_memory(jaxpr)


def _touches_host_memory(eqn: JaxprEqn) -> bool:
    return any(_jaxprs.in_host_memory(atom.aval) for atom in (*eqn.invars, *eqn.outvars))


_uses_host_memory = Search(False, _touches_host_memory).in_jaxpr


def donates_host_memory(jaxpr: Jaxpr, donated: Sequence[bool]) -> bool:
    """`Machine.donates`, given which of the last inputs of `jaxpr` are donated."""
    pairs = zip(reversed(jaxpr.invars), reversed(donated))
    return any(is_donated and _jaxprs.in_host_memory(var.aval) for var, is_donated in pairs)


def check_around_marks(jaxpr: Jaxpr, machine: Machine) -> bool:
    """Raise what `partition` would for code outside the marks. True if it would change that code.

    A mark under a plain `jax.jit` is lowered alone, and cannot see what is around it.
    """
    counting.check(jaxpr.eqns)
    eqns = list(_jaxprs.walk(jaxpr.eqns, machine.platform))
    for eqn in filter(equations.is_combining, eqns):
        if any(contents(inner).marks for inner in equations.subjaxprs(eqn)):
            partition(_jaxprs.only(eqn), machine)
    platform = platforms.named(machine.platform)
    moves_stacks = platform.slices_only_tiles and any(map(stacks.has_whole_stacks, eqns))
    return moves_stacks or _is_placed_whole(jaxpr, machine)


class _AroundMarks:
    """Walks the code that is outside every mark, and runs the passes on each mark that it meets."""

    def __init__(self, machine: Machine, shardings: Shardings) -> None:
        self._machine = machine
        self._shardings = dict(shardings)
        # A jitted function that is called many times stays one function.
        self._blocks: dict[tuple[Jaxpr, int], Block] = {}

    def block(self, jaxpr: Jaxpr, scope: Scope) -> Block:
        units: list[Unit] = []
        platform = platforms.named(self._machine.platform)

        def visit(eqn: JaxprEqn, operands: list[Atom]) -> list[Atom]:
            fetches, copy, stores = stacks.with_whole_stacks(eqn.replace(operands), scope, platform)
            units.extend([*fetches, self._unit(copy, scope), *stores])
            return list(eqn.outvars)

        key = (jaxpr, scope.devices)
        if key not in self._blocks:
            outvars = _jaxprs.replay(jaxpr, jaxpr.invars, visit)
            self._blocks[key] = Block(jaxpr.invars, outvars, units)
        return self._blocks[key]

    def _unit(self, eqn: JaxprEqn, scope: Scope) -> Unit:
        if eqn.primitive in MARKS:
            return self._mark(eqn, scope)
        name = eqn.primitive.name
        platform = self._machine.platform
        inside = equations.bodies(eqn, platform)
        holds_marks = any(contents(body).marks for body in inside)
        # Plans count the moves between memories, but not those in a `compute_on` written by hand.
        counts_moves = name != equations.COMPUTE_ON
        if not holds_marks and not (counts_moves and _holds_moves(inside, platform)):
            return Unit((eqn,), scope)
        if name == equations.JIT:
            self._shardings.update(passed_in(self._shardings, eqn.invars, inside[0].invars))
        with equations.inside(eqn):
            blocks = [self.block(body, scope.inside(eqn)) for body in inside]
        if name not in equations.KEPT_CALLS:
            call = equations.callee(eqn, platform)
            if call is not None:
                eqn = inlined(eqn, *call)
        unit = Unit((eqn,), scope, blocks=blocks)
        assemble.refuse_if_in_kernel(unit)
        return unit

    def _mark(self, eqn: JaxprEqn, scope: Scope) -> Unit:
        # The equation that replaces the mark has its name stack already.
        source = eqn.source_info.replace(name_stack=new_name_stack())
        jaxpr = _jaxprs.only(eqn.replace(source_info=source))
        target = self._machine.target_of(jaxpr)
        inner = dataclasses.replace(scope, function=name_in(eqn.params))
        if eqn.primitive is program_p:
            inner = dataclasses.replace(inner, runtime=eqn.params["program"].runtime)
        variables = [x if isinstance(x, Var) else var for x, var in zip(eqn.invars, jaxpr.invars)]
        with eqn.ctx.manager:
            passes = Passes(target, self._shardings, self._machine.donates, self._machine.is_export)
            block = passes.run(jaxpr, inner, variables)
        return Unit((inlined(eqn, jaxpr, eqn.invars),), scope, blocks=[block])


def _holds_moves(bodies: Sequence[Jaxpr], platform: str) -> bool:
    """Whether anything in `bodies`, at any depth, moves a value between the memories."""
    eqns = (eqn for body in bodies for eqn in body.eqns)
    for eqn in _jaxprs.walk(eqns, platform):
        if _jaxprs.is_transfer(eqn) or stacks.has_whole_stacks(eqn):
            return True
    return False
