"""Turning each scheduled group of host units into a segment, a program for one CPU."""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn, Literal, Var
from jax.extend.source_info_util import NameStack

from placement import _jaxprs, _source
from placement._compat import context, equations, tracing
from placement._compat.tracing import Atom, Jaxpr
from placement._errors import PlacementError
from placement._passes import schedule
from placement._passes.ir import Block, HostSegment, Route, Shardings, Unit, eqns_of, segment_p
from placement._passes.streaming import staging
from placement._primitives.definitions import python_call
from placement._targets.precision import precision_on_host
from placement._targets.target import Target


def segments(
    groups: Sequence[schedule.Group], results: Sequence[Atom], target: Target, shardings: Shardings
) -> list[Unit]:
    """The units of a block with these `results`, in which all host work is in segments."""
    shared = _read_by_others(groups, results)
    units: list[Unit] = []
    for group in groups:
        if group.route is None:
            units += group.units
        else:
            units += _crossing(group.units, group.route, shared, target, shardings)
    return units


def refuse_if_in_kernel(unit: Unit) -> None:
    """XLA compiles the function of a `reduce` into a kernel, and aborts if that needs the host."""
    eqn = unit.eqns[0]
    if not equations.is_combining(eqn):
        return
    segments_inside = (segment for block in unit.blocks for segment in block.segments())
    for segment in segments_inside:
        if segment.route == "callback" or segment.target.real.is_accelerator:
            raise PlacementError(
                f"{_source.describe(segment.name, segment.line)} is to run on the host, but "
                f"`{eqn.primitive.name}` applies it inside a kernel, which cannot reach the host. "
                "Mark the whole operation instead."
            )


def without_dead_work(block: Block) -> Block:
    eqns = eqns_of(block.units)
    kept = _jaxprs.live(eqns, block.outvars, equations.has_side_effect)
    if len(kept) == len(eqns):
        return block
    live = set(kept)
    units = []
    for unit in block.units:
        if live.issuperset(unit.eqns):
            units.append(unit)
        elif not live.isdisjoint(unit.eqns):
            remaining = [eqn for eqn in unit.eqns if eqn in live]
            units.append(dataclasses.replace(unit, eqns=remaining))
    return block.with_units(units)


def _read_by_others(groups: Sequence[schedule.Group], results: Sequence[Atom]) -> set[Var]:
    """A set that has every value that a host group must hand on to other work or to `results`."""
    shared = set(_jaxprs.variables(results))
    for group in groups:
        eqns = eqns_of(group.units)
        if group.route is None:
            shared.update(_jaxprs.variables([atom for eqn in eqns for atom in eqn.invars]))
        else:
            shared.update(_jaxprs.free_variables(eqns))
    return shared


def _crossing(
    work: list[Unit], route: Route, shared: set[Var], target: Target, shardings: Shardings
) -> list[Unit]:
    """A segment, between the device equations that hand its operands and results over."""
    eqns = eqns_of(work)
    before = _passed_through(eqns, shared)
    after: list[JaxprEqn] = []
    passed = {var for eqn in before for var in eqn.outvars}
    outvars = [v for eqn in eqns for v in eqn.outvars if v in shared and v not in passed]
    body, invars = _host_program(eqns, outvars, offloaded=route == "compute_on")
    staged: dict[Var, int] = {}
    if route == "callback":
        if target.streaming.copies_windows:
            staged = staging.axes(invars, shardings, work[0].scope.devices)
        # A callback reads and writes device memory only, so other values take a transfer.
        whole = [var for var in (*invars, *outvars) if var not in staged]
        stored = (var for var in whole if _jaxprs.in_host_memory(var.aval))
        copies = {var: _jaxprs.on_device(var) for var in stored}
        before += [equations.transfer(v, copies[v], eqns[0]) for v in invars if v in copies]
        after += [equations.transfer(copies[v], v, eqns[0]) for v in outvars if v in copies]
        invars = [copies.get(var, var) for var in invars]
        outvars = [copies.get(var, var) for var in outvars]
    hosts = [unit.host for unit in work if unit.host]
    segment = HostSegment(
        name=_few([name for host in hosts for name in host.names], "+"),
        target=target,
        route=route,
        reason=_reason(work, route, target),
        line=hosts[0].line,
        invars=invars,
        outvars=outvars,
        body=body,
        units=work,
        staged={invars.index(var): axis for var, axis in staged.items()},
    )
    steps = [*before, *after]
    if outvars or body.effects:
        steps = [*before, _equation_of(segment), *after]
    scope = dataclasses.replace(work[0].scope, mark=None)
    return [Unit((step,), scope) for step in steps]


def _equation_of(segment: HostSegment) -> JaxprEqn:
    """The equation that runs `segment`. It has the source of the segment's first host equation."""
    first = next(unit for unit in segment.units if unit.host).eqns[0]
    name_stack = first.source_info.name_stack.extend(segment.name)
    return first.replace(
        invars=list(segment.invars),
        outvars=list(segment.outvars),
        primitive=segment_p,
        params={"segment": segment},
        effects=segment.body.effects,
        source_info=first.source_info.replace(name_stack=name_stack),
    )


def _passed_through(eqns: Sequence[JaxprEqn], shared: set[Var]) -> list[JaxprEqn]:
    """The equations that only annotate an input, and whose results later work reads.

    They can run on the device, so that their results need not cross.
    """
    computed: set[Var] = set()
    annotations = []
    for eqn in eqns:
        if equations.is_annotation(eqn) and computed.isdisjoint(_jaxprs.variables(eqn.invars)):
            annotations.append(eqn)
        else:
            computed.update(eqn.outvars)
    return _jaxprs.live(annotations, (), lambda eqn: not shared.isdisjoint(eqn.outvars))


def _host_program(
    eqns: Sequence[JaxprEqn], outvars: Sequence[Var], offloaded: bool
) -> tuple[Jaxpr, list[Var]]:
    """`eqns` as a closed jaxpr without marks, meshes or memory spaces, and the values it reads."""
    reads = _jaxprs.free_variables(eqns)
    invars = _bare_variables(reads)
    out: list[JaxprEqn] = []
    results = _for_cpu(tracing.build(reads, outvars, eqns), invars, out, offloaded, None)
    if offloaded and out and results:
        # The TPU and CUDA compilers abort if a result is an operand, or simplifies to one.
        held = _jaxprs.fresh(results)
        out.append(equations.barrier(results, held, out[-1]))
        results = held
    operands = [atom for eqn in out for atom in eqn.invars]
    used = set(_jaxprs.variables([*results, *operands]))
    out = [_without_unused_handle(eqn, used) for eqn in out]
    body = _jaxprs.with_constants([var for var in invars if var in used], results, out)
    return body, [outer for outer, inner in zip(reads, invars) if inner in used]


def _bare_variables(atoms: Sequence[Atom]) -> list[Var]:
    return [Var(tracing.bare(atom.aval)) for atom in atoms]


def _bare_if_literal(atom: Atom) -> Atom:
    if type(atom) is Literal:
        return Literal(atom.val, tracing.bare(atom.aval))
    return atom


def _for_cpu(
    jaxpr: Jaxpr, args: Sequence[Atom], out: list[JaxprEqn], offloaded: bool, site: NameStack | None
) -> list[Atom]:
    """Inline `jaxpr` and all calls in it into `out`. `site` names the calls around `jaxpr`."""

    def nested(inner: Jaxpr) -> Jaxpr:
        invars = _bare_variables(inner.invars)
        eqns: list[JaxprEqn] = []
        outvars = _for_cpu(inner, invars, eqns, offloaded, None)
        return tracing.build(invars, outvars, eqns, like=inner)

    def visit(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        if equations.is_annotation(eqn):
            return operands
        source = eqn.source_info
        if site is not None:
            source = source.replace(name_stack=site + source.name_stack)
        call = equations.callee(eqn.replace(operands), "cpu")
        if call is not None:
            return _for_cpu(*call, out, offloaded, source.name_stack)
        params = {name: _unsharded(value) for name, value in eqn.params.items()}
        params = equations.with_precision(params, precision_on_host)
        ctx = context.for_host(eqn.ctx, offloaded)
        operands = [_bare_if_literal(atom) for atom in operands]
        results = _bare_variables(eqn.outvars)
        eqn = eqn.replace(operands, results, params=params, source_info=source, ctx=ctx)
        inside = [nested(inner) for inner in equations.subjaxprs(eqn)]
        if inside:
            eqn = equations.with_subjaxprs(eqn, inside)
        out.append(eqn)
        return results

    return [_bare_if_literal(atom) for atom in _jaxprs.replay(jaxpr, args, visit)]


def _unsharded(value: object) -> object:
    """`None` in place of a parameter that is a sharding, or a tuple with a sharding in it."""
    if isinstance(value, jax.NamedSharding):
        return None
    if type(value) is tuple and any(isinstance(item, jax.NamedSharding) for item in value):
        return None
    return value


def _without_unused_handle(eqn: JaxprEqn, used: set[Var]) -> JaxprEqn:
    """Run a Python body itself, and not its `vjp`, where nothing will ask for the pullback."""
    call = python_call(eqn)
    if not call or call.kind != "value" or not call.handle or eqn.outvars[-1] in used:
        return eqn
    plain = dataclasses.replace(call, handle=False, active_in=())
    return eqn.replace(outvars=eqn.outvars[:-1], params={"call": plain})


def _few(words: Sequence[str], separator: str, most: int = 4) -> str:
    """The first of the distinct `words`, and how many more there are."""
    distinct = list(dict.fromkeys(words))
    shown = distinct[:most]
    if len(distinct) > most:
        shown.append(f"{len(distinct) - most} more")
    return separator.join(shown)


def _operations(units: Sequence[Unit]) -> list[JaxprEqn]:
    """The equations of `units` at every depth, except for the calls."""
    eqns = _jaxprs.walk(eqns_of(units), "cpu")
    return [eqn for eqn in eqns if not equations.callee(eqn, "cpu")]


def _reason(work: Sequence[Unit], route: Route, target: Target) -> str:
    """What a plan says about why a segment takes `route`, and what the passes did to its work."""
    hosts = [unit.host for unit in work if unit.host]
    causes = [host.reason for host in hosts if host.reason and host.route in (route, None)]
    if not causes:
        causes = [_reason_for_compute_on(work, target)]
    notes = [note for unit in work if unit.host for note in unit.notes]
    glue = _operations([unit for unit in work if not unit.host])
    if glue:
        names = [eqn.primitive.name for eqn in glue]
        notes.append(f"moved here to save a crossing: {_few(names, ', ')}")
    return "; ".join([_few(causes, "; ", 2), *dict.fromkeys(notes)])


def _reason_for_compute_on(work: Sequence[Unit], target: Target) -> str:
    if not target.asked.is_accelerator:
        return "on a cpu, compute_on runs everything inline"
    names = [eqn.primitive.name for eqn in _operations(work) if not equations.is_annotation(eqn)]
    names.sort(key=lambda name: name in equations.CHEAP)
    return f"{target.asked.name} supports {_few(names, ', ', 3)} under compute_on"
