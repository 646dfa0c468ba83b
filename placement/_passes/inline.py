"""Copying one jaxpr into units, and inlining the calls that hide work for the host.

Afterwards no variable is defined twice in the whole program, so later passes can move an equation
from one jaxpr to another. Constants have become literals, which a host segment can hold.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.extend.source_info_util import SourceInfo

from placement import _jaxprs
from placement._compat import effects, equations, tracing
from placement._compat.search import Search
from placement._compat.tracing import Atom, Jaxpr
from placement._passes.ir import Block, Scope, Unit, joined
from placement._passes.streaming import parts
from placement._primitives import dense
from placement._primitives.contents import contents_of_equation
from placement._primitives.definitions import MARKS, Mark, program_p, progress_p, python_p, region_p
from placement._primitives.wide import wide_p
from placement._targets.target import Target


class WorkFinder:
    """Finds which equations the passes have to look into, and remembers it.

    Attributes:
        ordinary: Primitives that the device always runs and that hold no jaxpr. Most equations
            have one, so the passes test this set before anything else.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.ordinary: set[Primitive] = set()
        self._search = Search(False, self._is_work, self._inside)

    def needs_work(self, eqn: JaxprEqn) -> bool:
        """Whether the passes have anything to do for `eqn`.

        They do for a mark, for an operation that the device lacks, and for an equation that holds
        either of those or a transfer. A transfer by itself needs no work.
        """
        if eqn.primitive in self.ordinary:
            return False
        if eqn.primitive in MARKS:
            return True
        return self._search.in_equation(eqn) and not _jaxprs.is_transfer(eqn)

    def holds_work(self, jaxpr: Jaxpr) -> bool:
        return self._search.in_jaxpr(jaxpr)

    def _is_work(self, eqn: JaxprEqn) -> bool:
        if _jaxprs.is_transfer(eqn):
            return True
        if eqn.primitive in self.ordinary:
            return False
        if eqn.primitive is program_p:
            # A `placement.jit` with nothing to place stays a call, so that it is lowered only once.
            return eqn.params["program"].rehearse is not None
        if eqn.primitive in MARKS:
            return True
        if eqn.primitive.name == equations.COMPUTE_ON:
            return contents_of_equation(eqn).marks
        if equations.depends_on_platform(eqn) and not effects.OURS.isdisjoint(eqn.effects):
            # JAX drops the branches for other platforms, and fails if only those have a token.
            return True
        if not equations.subjaxprs(eqn) and self.target.always_runs(eqn.primitive):
            self.ordinary.add(eqn.primitive)
        return self.target.needs_host(eqn)

    def _inside(self, eqn: JaxprEqn) -> Sequence[Jaxpr]:
        if eqn.primitive in self.ordinary or eqn.primitive.name == equations.COMPUTE_ON:
            return ()
        inside = equations.bodies(eqn, self.target.asked.jax_name)
        if equations.depends_on_platform(eqn):
            # Left alone, it would take the real platform's branch, and the plan would miss it.
            inside += equations.bodies(eqn, self.target.real.jax_name)
        return inside


class Inliner:
    """Makes a unit of each equation. A region becomes a unit whose one block is its work."""

    def __init__(self, finder: WorkFinder) -> None:
        self._finder = finder
        self._defined: set[Var] = set()

    def block(self, jaxpr: Jaxpr, scope: Scope, bound: Sequence[Atom | None]) -> Block:
        """The block of `jaxpr`. It reads the atoms in `bound` in place of its first inputs."""
        invars = _jaxprs.fresh(jaxpr.invars)
        args: list[Atom] = list(invars)
        for index, atom in enumerate(bound[: len(invars)]):
            if atom is not None:
                args[index] = atom
        units: list[Unit] = []
        outvars = self._inline(jaxpr, args, scope, units, None)
        return Block(invars, outvars, units)

    def _inline(
        self,
        jaxpr: Jaxpr,
        args: Sequence[Atom],
        scope: Scope,
        out: list[Unit],
        site: SourceInfo | None,
    ) -> list[Atom]:
        """Append the units of `jaxpr` to `out`. `site` is the source of the call, if it has one."""
        defined = self._defined
        ordinary = self._finder.ordinary

        def visit(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
            # Copying every equation would cost as much as all the rest of partitioning, so an
            # equation is copied only if it has to change.
            if site is not None or not defined.isdisjoint(eqn.outvars):
                source = _called_at(eqn.source_info, site)
                eqn = eqn.replace(operands, _jaxprs.fresh(eqn.outvars), source_info=source)
            elif operands != eqn.invars:
                eqn = eqn.replace(operands)
            defined.update(eqn.outvars)
            if eqn.primitive is jax.lax.device_put_p:
                # Later passes treat each transfer by itself.
                out.extend(Unit((move,), scope) for move in equations.one_for_each_value(eqn))
                return eqn.outvars
            if eqn.primitive not in ordinary:
                results = self._expand(eqn, scope, out)
                if results is not None:
                    return results
            out.append(Unit((eqn,), scope))
            return eqn.outvars

        return _jaxprs.replay(jaxpr, args, visit)

    def _expand(self, eqn: JaxprEqn, scope: Scope, out: list[Unit]) -> list[Atom] | None:
        """If `eqn` is a region or a call to inline, append its units and return its results."""
        if eqn.primitive is region_p:
            return self._region(eqn, scope, out)
        if eqn.primitive is python_p and eqn.params["call"].multiplies_by_jacobian:
            return self._inline(_as_product(eqn, scope), eqn.invars, scope, out, _site(eqn, None))
        if scope.on_host_memory:
            selecting = parts.without_branches(eqn, scope)
            if selecting is not None:
                return self._inline(selecting, eqn.invars, scope, out, _site(eqn, None))
        # A `jit` is inlined inside `on_device` too. Left as one equation, it would tie the parts of
        # a streamed region together.
        is_marked_jit = scope.mark is not None and eqn.primitive.name == equations.JIT
        if not (self._finder.needs_work(eqn) or scope.on_host or is_marked_jit):
            return None
        call = self._callee(eqn, scope)
        if call is None:
            return None
        if eqn.primitive is program_p:
            program = eqn.params["program"]
            line = program.line or scope.line
            scope = dataclasses.replace(scope, function=program.name, auto=program.auto, line=line)
            if not eqn.source_info.name_stack.stack:
                return self._inline(*call, scope.inside(eqn), out, None)
        return self._inline(*call, scope, out, _site(eqn, equations.call_name(eqn)))

    def _callee(self, eqn: JaxprEqn, scope: Scope) -> tuple[Jaxpr, Sequence[Atom]] | None:
        if eqn.primitive is progress_p and eqn.params["add_bars"]:
            with eqn.ctx.manager:
                return eqn.params["add_bars"](eqn.params["call_jaxpr"]), eqn.invars
        if eqn.primitive is wide_p:
            return None  # No pass may cut it, so only `assemble` opens it.
        if equations.is_recomputation(eqn):
            return None
        if scope.on_host:
            return equations.callee(eqn, "cpu")
        if equations.pins_shardings(eqn):
            return None
        return equations.callee(eqn, self._finder.target.asked.jax_name)

    def _region(self, eqn: JaxprEqn, scope: Scope, out: list[Unit]) -> list[Atom]:
        mark = eqn.params["mark"]
        body = eqn.params["call_jaxpr"]
        if absorbs(scope.mark, mark):
            return self._inline(body, eqn.invars, scope, out, _site(eqn, mark.name))
        background = mark.background or (mark.side == "host" and scope.in_background)
        mark = dataclasses.replace(mark, line=scope.line_of(eqn, mark.line), background=background)
        atoms = (*eqn.invars, *eqn.outvars)
        on_host_memory = any(_jaxprs.in_host_memory(atom.aval) for atom in atoms)
        inner = dataclasses.replace(scope, mark=mark, on_host_memory=on_host_memory, line=mark.line)
        units: list[Unit] = []
        results = self._inline(body, eqn.invars, inner, units, _site(eqn, mark.name))
        out.append(Unit((eqn,), scope, blocks=[Block((), results, units)]))
        return results


def _as_product(eqn: JaxprEqn, scope: Scope) -> Jaxpr:
    """A linear call of a Python body that has no rule for it, as JAX code around its Jacobian."""
    call = eqn.params["call"]
    call.require_rule(scope.line_of(eqn, call.body.line))
    product = functools.partial(dense.in_jax, call)
    # This runs at lowering, when the user's `enable_x64` block may have ended.
    with eqn.ctx.manager, jax.enable_x64(call.settings.x64 or _jaxprs.needs_x64([eqn])):
        return tracing.trace(product, [atom.aval for atom in eqn.invars])


def absorbs(outer: Mark | None, inner: Mark) -> bool:
    """Whether `inner` asks for nothing that `outer` does not already give."""
    if outer is None or outer.side != inner.side:
        return False
    return inner.via in ("auto", outer.via) and (outer.background or not inner.background)


def _called_at(source: SourceInfo, site: SourceInfo | None) -> SourceInfo:
    if site is None:
        return source
    return SourceInfo(joined(source.traceback, site.traceback), site.name_stack + source.name_stack)


def _site(eqn: JaxprEqn, name: str | None) -> SourceInfo:
    source = eqn.source_info
    if not name:
        return source
    return source.replace(name_stack=source.name_stack.extend(name))
