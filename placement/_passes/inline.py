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
        """Whether `eqn` is or holds a mark or work that the device lacks, or holds a transfer."""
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
            return True  # JAX cannot lower it if only a branch that it drops has a token.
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
        args = [*(atom or var for atom, var in zip(bound, invars)), *invars[len(bound) :]]
        units: list[Unit] = []
        return Block(invars, self._inline(jaxpr, args, scope, units, None), units)

    def _inline(
        self,
        jaxpr: Jaxpr,
        args: Sequence[Atom],
        scope: Scope,
        out: list[Unit],
        site: SourceInfo | None,
    ) -> list[Atom]:
        """Append the units of `jaxpr` to `out`. `site` is the source of the call, if it has one."""
        defined, ordinary = self._defined, self._finder.ordinary

        def visit(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
            # Copying costs as much as all else in partitioning, so most equations are kept.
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
        """If `eqn` is a region or a call to inline, do that and return its results."""
        if eqn.primitive is region_p:
            return self._region(eqn, scope, out)
        if eqn.primitive is python_p and eqn.params["call"].multiplies_by_jacobian:
            return self._inline(_as_product(eqn, scope), eqn.invars, scope, out, _site(eqn, None))
        if scope.on_host_memory and (selecting := parts.without_branches(eqn, scope)):
            return self._inline(selecting, eqn.invars, scope, out, _site(eqn, None))
        # In `on_device` too a `jit` is inlined, since it would tie a streamed region's parts.
        is_open = scope.on_host or (scope.mark and eqn.primitive.name == equations.JIT)
        if not (self._finder.needs_work(eqn) or is_open) or not (call := self._callee(eqn, scope)):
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
        if equations.is_recomputation(eqn) or (equations.pins_shardings(eqn) and not scope.on_host):
            return None
        return equations.callee(eqn, "cpu" if scope.on_host else self._finder.target.asked.jax_name)

    def _region(self, eqn: JaxprEqn, scope: Scope, out: list[Unit]) -> list[Atom]:
        mark, body = eqn.params["mark"], eqn.params["call_jaxpr"]
        if absorbs(scope.mark, mark):
            return self._inline(body, eqn.invars, scope, out, _site(eqn, mark.name))
        background = mark.background or (mark.side == "host" and scope.in_background)
        mark = dataclasses.replace(mark, line=scope.line_of(eqn, mark.line), background=background)
        uses = any(_jaxprs.in_host_memory(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
        inner = dataclasses.replace(scope, mark=mark, on_host_memory=uses, line=mark.line)
        units: list[Unit] = []
        results = self._inline(body, eqn.invars, inner, units, _site(eqn, mark.name))
        out.append(Unit((eqn,), scope, blocks=[Block((), results, units)]))
        return results


def _as_product(eqn: JaxprEqn, scope: Scope) -> Jaxpr:
    """A linear call of a Python body that has no rule for it, as JAX code around its Jacobian."""
    call = eqn.params["call"]
    call.require_rule(scope.line_of(eqn, call.body.line))
    product = functools.partial(dense.in_jax, call)
    with eqn.ctx.manager:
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
    return source.replace(name_stack=source.name_stack.extend(name)) if name else source
