"""Turning assembled blocks back into jaxprs, with one equation for each host segment."""

from collections.abc import Sequence

from jax.extend.core import Literal, Var

from placement import _jaxprs
from placement._compat import equations
from placement._compat import jaxprs as compat
from placement._compat.jaxprs import Atom, Equation, Jaxpr
from placement._lowering import agreement, offload
from placement._lowering.agreement import CLEAR, FLAG, Failing
from placement._lowering.callback import Setting, callback_p
from placement._partition import loops
from placement._partition.ir import Block, HostSegment, Unit


class Emitter:
    """Emits one program. `near` lends its source line to equations that have none of their own.

    Methods take `failing`, which says what a failed Python body does there, and `flag`, the
    failure so far if it is being carried out of control flow that differs between shards.
    """

    def __init__(self, setting: Setting, near: Equation) -> None:
        self.setting, self.near = setting, near

    def program(self, block: Block, failing: Failing) -> Jaxpr:
        eqns, _ = self._steps(block, failing, None)
        return _jaxprs.with_constants(block.invars, block.outvars, eqns)

    def _steps(self, block: Block, failing: Failing, flag: Atom) -> tuple[list[Equation], Atom]:
        eqns: list[Equation] = []
        for step in block.steps:
            if isinstance(step, HostSegment):
                flag = self._segment(step, failing, flag, eqns)
            elif step.blocks:
                flag = self._control_flow(step, failing, flag, eqns)
            else:
                eqns += step.eqns
        return eqns, flag

    def _nested(
        self, invars: Sequence[Atom], outvars: Sequence[Atom], eqns: list[Equation], like: Jaxpr
    ) -> Jaxpr:
        # Some primitives take no constants in their jaxprs, so each is defined by an equation.
        closed = _jaxprs.with_constants(invars, outvars, eqns)
        pairs = zip(closed.constvars, closed.consts)
        constants = [equations.copy_eqn(Literal(c, var.aval), var, self.near) for var, c in pairs]
        return compat.build(invars, closed.outvars, [*constants, *closed.eqns], like=like)

    def _segment(
        self, segment: HostSegment, failing: Failing, flag: Atom, out: list[Equation]
    ) -> Atom:
        first = next(unit for unit in segment.units if unit.names).eqns[0]
        info = first.source_info
        near = first.replace(
            source_info=info.replace(name_stack=info.name_stack.extend(segment.name))
        )
        if segment.route == "compute_on":
            out.append(offload.compute_on(segment, near, self.setting.target.real))
            return flag
        reports = agreement.can_fail(segment) and (failing.agree or flag is not None)
        relays = reports and flag is not None
        params = {"segment": segment, "setting": self.setting, "reports": reports, "relays": relays}
        eqn = near.replace(
            [*[flag] * relays, *segment.invars],
            [*[Var(FLAG)] * reports, *segment.outvars],
            callback_p,
            params,
            segment.body.effects,
        )
        if reports and not relays:
            out += agreement.checked(eqn, 0)
            return None
        out.append(eqn)
        return eqn.outvars[0] if relays else flag

    def _control_flow(self, unit: Unit, failing: Failing, flag: Atom, out: list[Equation]) -> Atom:
        eqn = unit.eqns[0]
        fallible = any(agreement.can_fail(s) for block in unit.blocks for s in block.segments())
        if eqn.primitive.name == "shard_map":
            failing = failing.inside(eqn)
        if fallible and (flag is not None or (failing.agree and failing.diverges(eqn))):
            if eqn.primitive.name in ("cond", "scan", "while"):
                carrying, index = self._carrying(unit, failing, flag or CLEAR)
                out += [carrying] if flag is not None else agreement.checked(carrying, index)
                return carrying.outvars[index] if flag is not None else None
            failing = agreement.ALONE
        jaxprs = [
            self._nested(block.invars, block.outvars, self._steps(block, failing, None)[0], like)
            for block, like in zip(unit.blocks, _jaxprs.subjaxprs(eqn))
        ]
        out.append(_jaxprs.with_subjaxprs(eqn, jaxprs))
        return flag

    def _carrying(self, unit: Unit, failing: Failing, flag: Atom) -> tuple[Equation, int]:
        """The `cond` or loop with the flag as one more operand and result, and which result."""
        eqn = unit.eqns[0]
        name, params = eqn.primitive.name, eqn.params
        at, index = len(eqn.invars), len(eqn.outvars)
        if name == "scan":
            consts, index = compat.scan_counts(eqn)
            at, params = consts + index, compat.scan_params(eqn, consts, index + 1)
        jaxprs = []
        for number, (block, like) in enumerate(zip(unit.blocks, _jaxprs.subjaxprs(eqn))):
            inner = Var(FLAG)
            invars = _inserted(block.invars, at if name == "scan" else len(block.invars), inner)
            if name == "while" and number == loops.predicate_index(eqn):
                eqns, _ = self._steps(block, agreement.ALONE, None)
                (predicate,) = outvars = block.outvars
                if not predicate.aval.shape and not agreement.collective_axes(eqn):
                    # A failed shard goes on with zeros, which might never end its loop.
                    outvars = [Var(predicate.aval)]
                    eqns += equations.and_eqns(outvars[0], predicate, inner, eqn)
            else:
                eqns, result = self._steps(block, failing, inner)
                outvars = _inserted(block.outvars, index, result)
            jaxprs.append(self._nested(invars, outvars, eqns, like))
        outvars = _inserted(eqn.outvars, index, Var(FLAG))
        eqn = eqn.replace(_inserted(eqn.invars, at, flag), outvars, params=params)
        return _jaxprs.with_subjaxprs(eqn, jaxprs), index


def _inserted(items: Sequence[Atom], index: int, item: Atom) -> list[Atom]:
    return [*items[:index], item, *items[index:]]
