"""The second pass: give each unit a side, and say which routes the host's units may take."""

import dataclasses
import itertools
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Literal

from placement import _jaxprs, _source
from placement._compat import context, equations, lowering
from placement._compat.tracing import Atom, Jaxpr
from placement._errors import PlacementError
from placement._passes import loops, rows, stream
from placement._passes.inline import Inliner, Survey, absorbs
from placement._passes.ir import Block, HostWork, Scope, Unit
from placement._passes.layers import Shardings, passed_in
from placement._primitives import Mark, python_call, python_p, region_p
from placement._targets import Target, lapack_call

# An equation of a host region, before the run that it is in has been joined and given a route.
_IN_REGION = HostWork()
# What a host region is cut inside of, if something in it has to stay on the device.
_CUT_INSIDE = (*equations.LOOPS, equations.COND, equations.REMAT, equations.SHARD_MAP)
_UNTRIED = "by LAPACK without Python, which has never run on GPU hardware"


class Placer:
    """Places the jaxprs of one program, and those of the control flow in it."""

    def __init__(self, target: Target, shardings: Shardings) -> None:
        self._target, self._survey, self._shardings = target, Survey(target), dict(shardings)
        self._inliner = Inliner(self._survey)

    def block(self, jaxpr: Jaxpr, scope: Scope, operands: Sequence[Atom] = ()) -> Block:
        """Place one jaxpr. Its host work holds the constants among `operands`."""
        literals = [atom if isinstance(atom, Literal) else None for atom in operands]
        block = self._placed(jaxpr, scope, literals, operands)
        pairs = zip(operands, block.invars)
        names = {id(atom.val): var for atom, var in pairs if _jaxprs.is_array_literal(atom)}
        return stream.chained(loops.reading_operands(block, names), self._shardings)

    def _placed(
        self, jaxpr: Jaxpr, scope: Scope, bound: Sequence[Atom | None], operands: Sequence[Atom]
    ) -> Block:
        block = self._inliner.block(jaxpr, scope, bound)
        self._shardings.update(passed_in(self._shardings, operands, block.invars))
        return block.with_units(self._joined(self._with_sides(block.units)))

    def _with_sides(self, units: Sequence[Unit]) -> list[Unit]:
        out: list[Unit] = []
        survey = self._survey
        for unit in rows.only_those_used(units, self._target, self._shardings):
            eqn, scope = unit.eqns[0], unit.scope
            if scope.mark is None and eqn.primitive in survey.ordinary:
                out.append(unit)
            elif eqn.primitive is region_p:
                work = self._with_sides(unit.blocks[0].units)
                out += self._joined(stream.in_parts(unit.blocks[0].with_units(work), self._target))
            elif eqn.primitive is python_p:
                _add_python(eqn, scope, out)
            elif scope.on_host and not _must_cut(eqn, scope):
                out.append(Unit(unit.eqns, scope, _IN_REGION))
            elif not scope.on_host and not survey.needs_work(eqn):
                out.append(unit)
            elif (scope.on_host and eqn.primitive.name in _CUT_INSIDE) or any(
                map(survey.holds_work, equations.subjaxprs(eqn))
            ):
                out += self._entered(eqn, scope)
            elif scope.on_host or not self._target.needs_host(eqn):
                out.append(unit)
            else:
                out.append(self._moved(eqn, scope))
        return out

    def _entered(self, eqn: JaxprEqn, scope: Scope) -> list[Unit]:
        name, inner = eqn.primitive.name, scope.inside(eqn)
        if name in equations.LOOPS:
            return self._loop(eqn, scope, inner)
        operands = eqn.invars[1:] if name == equations.COND else eqn.invars
        known = operands if name in (equations.COND, *equations.KEPT_CALLS) else ()
        with equations.inside(eqn):
            blocks = [self.block(body, inner, known) for body in equations.subjaxprs(eqn)]
        return [Unit((eqn,), scope, blocks=blocks)]

    def _loop(self, eqn: JaxprEqn, scope: Scope, inner: Scope) -> list[Unit]:
        fetches, eqn, stores = loops.with_whole_stacks(eqn, scope, self._target.like_tpu)
        view = equations.Loop(eqn)
        carry = view.split(eqn.invars)[2]
        if any(_jaxprs.in_host_memory(var.aval) for var in eqn.outvars[len(carry) :]):
            inner = dataclasses.replace(inner, stacks_on_host=True)
        pairs = zip(equations.subjaxprs(eqn), view.constants())
        blocks = [self._placed(body, inner, consts, [*consts, *carry]) for body, consts in pairs]
        if fetches or stores:
            blocks = [loops.without_round_trips(blocks[0])]
            if self._target.real == "tpu" and scope.devices > 1:
                loops.refuse_trips_across_remat(blocks[0], eqn, scope)
        loop = loops.optimize(Unit((eqn,), scope, blocks=blocks), self._target, self._shardings)
        return [*fetches, *loop, *stores]

    def _moved(self, eqn: JaxprEqn, scope: Scope) -> Unit:
        problem = require_movable(eqn, scope, self._target)
        mark = Mark(eqn.primitive.name, "host", line=scope.line_of(eqn))
        host = _routed([eqn], mark, scope, self._target)
        host = dataclasses.replace(host, reason=f"moved automatically: {mark.name} {problem}")
        return Unit((eqn,), dataclasses.replace(scope, mark=mark), host)

    def _joined(self, units: Sequence[Unit]) -> list[Unit]:
        """Join each run of a region's host equations into one unit, which is never split."""

        def region(unit: Unit) -> tuple[Mark | None, object] | None:
            return (unit.scope.mark, unit.part) if unit.host is _IN_REGION else None

        out: list[Unit] = []
        for key, group in itertools.groupby(units, region):
            run = list(group)
            if key is None or key[0] is None:
                out += run
            elif all(equations.is_annotation(unit.eqns[0]) for unit in run):
                out += [dataclasses.replace(unit, host=None) for unit in run]
            else:
                eqns, scope = [unit.eqns[0] for unit in run], run[0].scope
                host = _routed(eqns, key[0], scope, self._target)
                out.append(Unit(eqns, scope, host, notes=run[0].notes, part=run[0].part))
        return out


def require_movable(eqn: JaxprEqn, scope: Scope, target: Target) -> str:
    """Raise unless an operation that the device lacks may move. Returns a phrase for the lack."""
    where = _source.describe(eqn.primitive.name, scope.line_of(eqn))
    problem = f"cannot run on a {target.name}{target.lacking_for(eqn)}"
    if scope.mark is not None:
        raise PlacementError(
            f"{where} {problem}, but it is inside the `on_device` function `{scope.mark.name}`. "
            "Mark that step `on_host`, or drop `on_device`."
        )
    if not scope.auto:
        raise PlacementError(
            f"{where} {problem}, and nothing in `{scope.function}` moves unless it is marked. Mark "
            "that step `on_host`, or use `placement.jit` with `auto=True`."
        )
    return problem


def _must_cut(eqn: JaxprEqn, scope: Scope) -> bool:
    """Whether something in an equation of a host region cannot run in that region."""
    for inner in _jaxprs.walk([eqn], "cpu"):
        if inner.primitive is region_p and not absorbs(scope.mark, inner.params["mark"]):
            return True
        if inner.params.get("add_bars") or equations.is_bound_to_device(inner):
            return True
        if not lowering.has_lowering(inner.primitive, "cpu") and not equations.subjaxprs(inner):
            return True
    return False


def _routed(eqns: Sequence[JaxprEqn], mark: Mark, scope: Scope, target: Target) -> HostWork:
    """Decide which routes a run of equations of the host region `mark` may take."""
    work = HostWork(names=(mark.name,), line=mark.line, background=mark.background)
    sharded, insists = scope.devices > 1, mark.via == "compute_on"
    found = None if mark.via == "callback" else target.obstacle(eqns, sharded, insists)
    if found and insists:
        raise PlacementError(
            f'{_source.describe(mark.name, mark.line)} is marked `via="compute_on"`, but '
            f'{found[1]} ({scope.line_of(found[0])}). Use `via="auto"` or `via="callback"`.'
        )
    if found:
        could = target.like_gpu and not target.obstacle(eqns, sharded, insists=True)
        could = could and lapack_call(eqns) is not None
        reason = found[1] + f' (via="compute_on" takes it there, {_UNTRIED})' * could
        return dataclasses.replace(work, route="callback", obstacle=found[0], reason=reason)
    if mark.via != "auto":
        call = lapack_call(eqns) if insists and target.like_gpu else None
        note = f"; {call.primitive.name} runs {_UNTRIED}" if call else ""
        return dataclasses.replace(work, route=mark.via, reason=f'marked via="{mark.via}"{note}')
    if context.COMPUTE_ON.missing:
        reason = f"JAX {jax.__version__} lacks {context.COMPUTE_ON.missing[0]} for compute_on"
        return dataclasses.replace(work, route="callback", reason=reason)
    if mark.background and target.is_cpu:
        reason = "on a cpu, only a callback can run in the background"
        return dataclasses.replace(work, route="callback", reason=reason)
    return work


def _add_python(eqn: JaxprEqn, scope: Scope, out: list[Unit]) -> None:
    call = eqn.params["call"]
    name, line = call.body.name, scope.line_of(eqn, call.body.line)
    call.require_rule(line)
    if call.kind == "tangent" and call.body.jvp:
        eqn = _as_forward_mode(eqn, out)
    role = "effect" if call.body.effect else "body" if call.kind == "value" else "derivative rule"
    reason = f"{name} is a {'background' if call.body.is_queued else 'Python'} {role}"
    background = not call.body.effect and (call.body.background or scope.in_background)
    host = HostWork(
        is_python=True,
        names=(name,),
        line=line,
        route="callback",
        reason=reason,
        background=background,
    )
    out.append(Unit((eqn,), scope, host))


def _as_forward_mode(eqn: JaxprEqn, out: list[Unit]) -> JaxprEqn:
    """A `tangent` call that was not transposed needs no pullback, and can yield the value too."""
    call = eqn.params["call"]
    primals, handle, tangents = call.split(eqn.invars)
    sources = [*range(len(primals)), *range(len(primals) + len(handle), len(eqn.invars))]
    call, outvars = call.with_operands(sources, handle=False), eqn.outvars
    if out and out[-1].is_python:
        before = out[-1].eqns[0]
        value = call.with_operands(range(len(primals)), kind="value", active_in=(), active_out=())
        is_its_value = python_call(before) == value and before.invars == primals
        if is_its_value and set(before.outvars).isdisjoint(_jaxprs.variables(tangents)):
            out.pop()
            call, outvars = dataclasses.replace(call, kind="joint"), [*before.outvars, *outvars]
    return eqn.replace(invars=[*primals, *tangents], outvars=outvars, params={"call": call})
