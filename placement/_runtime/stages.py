"""Running the steps of a segment in turn, with no more copies than Python bodies need."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from placement._runtime.rules import Step


@dataclass(frozen=True)
class Stage:
    """An executable or a Python body, and the numbered slots that it reads and writes."""

    step: Step
    reads: Sequence[int]
    writes: Sequence[int]
    is_python: bool


def in_sequence(
    stages: Sequence[Stage], operands: int, fixed: dict[int, Any], results: Sequence[int]
) -> Step:
    """Run `stages`. The first `operands` slots are writable arrays that the crossing owns.

    A Python body may change and keep what it is given, so it gets a copy of anything that is
    shared. It may also reuse the buffers that it returns, so those are copied if another follows.
    """
    first, python = stages[0], [stage for stage in stages if stage.is_python]
    direct = list(first.reads) == list(range(operands)) and list(first.writes) == list(results)
    if len(stages) == 1 and direct:
        return first.step
    uses = collections.Counter([*(slot for stage in stages for slot in stage.reads), *results])
    own = {*range(operands), *(slot for stage in python for slot in stage.writes)}
    program = [
        (
            stage.step,
            [(i, stage.is_python and (i not in own or uses[i] > 1)) for i in stage.reads],
            stage.writes,
            stage.is_python and stage is not python[-1],
        )
        for stage in stages
    ]
    size = operands + len(fixed) + sum(len(stage.writes) for stage in stages)
    rest = [fixed.get(slot) for slot in range(operands, size)]

    def run(*values: Any) -> tuple[Any, ...]:
        slots = [*values, *rest]
        for step, reads, writes, keep in program:
            outs = step(*[slots[i].copy() if shared else slots[i] for i, shared in reads])
            for i, out in zip(writes, outs):
                slots[i] = out.copy() if keep else out
        return tuple([slots[i] for i in results])

    return run


def taking_ownership(step: Step, in_place: bool) -> Step:
    """Make a callback's read-only operands writable. On a CPU they already are copies."""
    if not in_place:
        return lambda *operands: step(*[operand.copy() for operand in operands])

    def run(*operands: Any) -> tuple[Any, ...]:
        for operand in operands:
            operand.setflags(True)
        return step(*operands)

    return run
