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
from placement._passes.ir import Block, HostSegment, Route, Unit, eqns_of, segment_p
from placement._primitives.definitions import python_call
from placement._targets.precision import precision_on_host
from placement._targets.target import Target


def segments(
    groups: Sequence[schedule.Group], results: Sequence[Atom], target: Target
) -> list[Unit]:
    """The units of a block with these `results`, in which all host work is in segments."""
    shared = _read_by_others(groups, results)
    units: list[Unit] = []
    for group in groups:
        if group.route is None:
            units += group.units
        else:
            units += _crossing(group.units, group.route, shared, target)
    return units


def refuse_if_in_kernel(unit: Unit) -> None:
    """XLA compiles the function of a `reduce` into a kernel, and aborts if that needs the host."""
    if not equations.is_combining(eqn := unit.eqns[0]):
        return
    for segment in (segment for block in unit.blocks for segment in block.segments()):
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
    live, units = set(kept), []
    for unit in block.units:
        if live.issuperset(unit.eqns):
            units.append(unit)
        elif some := [eqn for eqn in unit.eqns if eqn in live]:
            units.append(dataclasses.replace(unit, eqns=some))
    return block.with_units(units)


def _read_by_others(groups: Sequence[schedule.Group], results: Sequence[Atom]) -> set[Var]:
    """Of the values that a host group defines, at least those that it must hand on."""
    shared = set(_jaxprs.variables(results))
    for group in groups:
        eqns = eqns_of(group.units)
        if group.route is None:
            shared.update(_jaxprs.variables([atom for eqn in eqns for atom in eqn.invars]))
        else:
            shared.update(_jaxprs.free_variables(eqns))
    return shared


def _crossing(work: list[Unit], route: Route, shared: set[Var], target: Target) -> list[Unit]:
    """A segment, between the device equations that hand its operands and results over."""
    eqns = eqns_of(work)
    before, after = _passed_through(eqns, shared), []
    passed = {var for eqn in before for var in eqn.outvars}
    outvars = [v for eqn in eqns for v in eqn.outvars if v in shared and v not in passed]
    body, invars = _host_program(eqns, outvars, offloaded=route == "compute_on")
    if route == "callback":
        # A callback reads and writes device memory only, so other values take a transfer.
        stored = (var for var in (*invars, *outvars) if _jaxprs.in_host_memory(var.aval))
        copies = {var: _jaxprs.on_device(var) for var in stored}
        before += [equations.transfer(v, copies[v], eqns[0]) for v in invars if v in copies]
        after += [equations.transfer(copies[v], v, eqns[0]) for v in outvars if v in copies]
        invars, outvars = ([copies.get(v, v) for v in side] for side in (invars, outvars))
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
    )
    first = next(unit for unit in work if unit.host).eqns[0]
    source = first.source_info.replace(name_stack=first.source_info.name_stack.extend(segment.name))
    params = {"segment": segment}
    eqn = first.replace(list(invars), outvars, segment_p, params, body.effects, source)
    scope = dataclasses.replace(work[0].scope, mark=None)
    steps = [*before, *([eqn] if outvars or body.effects else []), *after]
    return [Unit((step,), scope) for step in steps]


def _passed_through(eqns: Sequence[JaxprEqn], shared: set[Var]) -> list[JaxprEqn]:
    """The annotations of inputs that later work reads. Those values need not cross."""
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
    invars, out = _bare_variables(reads), []
    results = _for_cpu(tracing.build(reads, outvars, eqns), invars, out, offloaded, None)
    if offloaded and out and results:
        # The TPU and CUDA compilers abort if a result is an operand, or simplifies to one.
        held = _jaxprs.fresh(results)
        out.append(equations.barrier(results, held, out[-1]))
        results = held
    used = set(_jaxprs.variables([*results, *(atom for eqn in out for atom in eqn.invars)]))
    out = [_without_unused_handle(eqn, used) for eqn in out]
    body = _jaxprs.with_constants([var for var in invars if var in used], results, out)
    return body, [outer for outer, inner in zip(reads, invars) if inner in used]


def _bare_variables(atoms: Sequence[Atom]) -> list[Var]:
    return [Var(tracing.bare(atom.aval)) for atom in atoms]


def _for_cpu(
    jaxpr: Jaxpr, args: Sequence[Atom], out: list[JaxprEqn], offloaded: bool, site: NameStack | None
) -> list[Atom]:
    """Inline `jaxpr` into `out`, with all calls in it. `site` has the names of those around it."""

    def bare(atoms: Sequence[Atom]) -> list[Atom]:
        return [Literal(a.val, tracing.bare(a.aval)) if type(a) is Literal else a for a in atoms]

    def nested(inner: Jaxpr) -> Jaxpr:
        invars, eqns = _bare_variables(inner.invars), []
        outvars = _for_cpu(inner, invars, eqns, offloaded, None)
        return tracing.build(invars, outvars, eqns, like=inner)

    def visit(eqn: JaxprEqn, operands: list[Atom]) -> Sequence[Atom]:
        if equations.is_annotation(eqn):
            return operands
        source = eqn.source_info
        source = source if site is None else source.replace(name_stack=site + source.name_stack)
        if call := equations.callee(eqn.replace(operands), "cpu"):
            return _for_cpu(*call, out, offloaded, source.name_stack)
        params = {name: _unsharded(value) for name, value in eqn.params.items()}
        params = equations.with_precision(params, precision_on_host)
        ctx, results = context.for_host(eqn.ctx, offloaded), _bare_variables(eqn.outvars)
        eqn = eqn.replace(bare(operands), results, params=params, source_info=source, ctx=ctx)
        inside = list(map(nested, equations.subjaxprs(eqn)))
        out.append(equations.with_subjaxprs(eqn, inside) if inside else eqn)
        return results

    return bare(_jaxprs.replay(jaxpr, args, visit))


def _unsharded(value: object) -> object:
    items = value if type(value) is tuple else (value,)
    return None if any(isinstance(item, jax.NamedSharding) for item in items) else value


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
    rest = len(distinct) - most
    return separator.join(distinct[:most]) + (f"{separator}{rest} more" if rest > 0 else "")


def _reason(work: Sequence[Unit], route: Route, target: Target) -> str:
    def operations(units: Sequence[Unit]) -> list[JaxprEqn]:
        return [e for e in _jaxprs.walk(eqns_of(units), "cpu") if not equations.callee(e, "cpu")]

    hosts = [unit.host for unit in work if unit.host]
    causes = [host.reason for host in hosts if host.reason and host.route in (route, None)]
    if not causes and not target.asked.is_accelerator:
        causes = ["on a cpu, compute_on runs everything inline"]
    elif not causes:
        names = [e.primitive.name for e in operations(work) if not equations.is_annotation(e)]
        names.sort(key=lambda name: name in equations.CHEAP)
        causes = [f"{target.asked.name} supports {_few(names, ', ', 3)} under compute_on"]
    notes = [note for unit in work if unit.host for note in unit.notes]
    if glue := [eqn.primitive.name for eqn in operations([u for u in work if not u.host])]:
        notes.append(f"moved here to save a crossing: {_few(glue, ', ')}")
    return "; ".join([_few(causes, "; ", 2), *dict.fromkeys(notes)])
