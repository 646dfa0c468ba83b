"""`contents`: which marks a jaxpr holds, at any depth."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn

from placement._compat import equations
from placement._compat.search import Search
from placement._compat.tracing import Jaxpr
from placement._host.bodies import Body
from placement._primitives.definitions import MARKS, Program, program_p, progress_p, python_call
from placement._targets.platforms import Name


@dataclass(frozen=True)
class Contents:
    """What a jaxpr holds, at any depth.

    Attributes:
        programs: The `placement.jit` functions, outermost first.
        python: Whether running it runs Python bodies of ours.
        blocks: Whether a call waits for some of those bodies.
        queued: The bodies that a call does not wait for, which are background effects.
        may_fail: Whether it has a Python body that is no effect, so that no token orders it.
        overlaps: Whether it has background work with a result that is outside every program.
    """

    marks: bool = False
    programs: tuple[Program, ...] = ()
    python: bool = False
    blocks: bool = False
    queued: frozenset[Body] = frozenset()
    may_fail: bool = False
    overlaps: bool = False

    def __or__(self, other: "Contents") -> "Contents":
        return Contents(
            self.marks or other.marks,
            tuple(dict.fromkeys(self.programs + other.programs)),
            self.python or other.python,
            self.blocks or other.blocks,
            self.queued | other.queued,
            self.may_fail or other.may_fail,
            self.overlaps or other.overlaps,
        )

    @property
    def rehearsal(self) -> Name | None:
        """The target that the outermost rehearsing program asks for."""
        return next((program.rehearse for program in self.programs if program.rehearse), None)


_NOTHING = Contents()


def _of_mark(eqn: JaxprEqn) -> Contents:
    """What `eqn` is and holds if it is a mark, and otherwise nothing."""
    if eqn.primitive not in MARKS:
        return _NOTHING
    call = python_call(eqn)
    if call is not None:
        return _of_body(call.body)
    inner = contents(eqn.params["call_jaxpr"])
    if eqn.primitive is program_p:
        own = Contents(marks=True, programs=(eqn.params["program"],))
        return own | dataclasses.replace(inner, overlaps=False)
    if eqn.primitive is progress_p:
        return Contents(marks=True, python=True, blocks=True) | inner
    return Contents(marks=True, overlaps=eqn.params["mark"].background) | inner


def _of_body(body: Body) -> Contents:
    if body.is_queued:
        return Contents(marks=True, python=True, queued=frozenset({body}))
    may_fail = body.effect is None
    return Contents(
        marks=True, python=True, blocks=True, may_fail=may_fail, overlaps=body.background
    )


def _inside_others(eqn: JaxprEqn) -> Sequence[Jaxpr]:
    if not eqn.params or eqn.primitive in MARKS:
        return ()
    return equations.subjaxprs(eqn)


_SEARCH = Search(_NOTHING, _of_mark, _inside_others)


def contents(jaxpr: Jaxpr) -> Contents:
    return _SEARCH.in_jaxpr(jaxpr)


def contents_of_equation(eqn: JaxprEqn) -> Contents:
    return _SEARCH.in_equation(eqn)
