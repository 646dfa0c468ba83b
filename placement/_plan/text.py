"""A plan as plain text, at most 100 columns wide, and the outline that its page shows too.

The *outline* is the segments nested under their control flow, with repeats folded.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TYPE_CHECKING, Literal

from placement._plan.phrases import HEADER, INEXACT, NUMERIC, cells, memory, verdict
from placement._plan.segment import Segment
from placement._wording import WIDTH, align, fit, span, wrap

if TYPE_CHECKING:
    from placement._plan.plan import Plan

# Bounds the search for repeats, which would otherwise be quadratic in the number of segments.
_LONGEST_GROUP = 256
# A fold adds a heading and asks the reader to multiply, so it has to hide a few rows.
_FEWEST_HIDDEN = 3
# Deeper nesting is not indented further, which leaves the names room in the narrowest column.
_DEEPEST = 6


@dataclass(frozen=True)
class Frame:
    """A heading over rows: one component of a path, or a fold."""

    kind: Literal["flow", "repeat"]
    label: str
    children: tuple[Node, ...]


Node = Segment | Frame


def outline(segments: Sequence[Segment]) -> tuple[Node, ...]:
    """The tree to display. A folded segment or frame is named like `layer0 .. layer9`."""
    return _fold(_nest(segments, 0))


def walk(nodes: Sequence[Node], depth: int = 0) -> Iterator[tuple[int, Node]]:
    """Every node with its depth, in reading order."""
    for node in nodes:
        yield depth, node
        if isinstance(node, Frame):
            yield from walk(node.children, depth + 1)


def _nest(segments: Sequence[Segment], depth: int) -> tuple[Node, ...]:
    def component(segment: Segment) -> str:
        components = segment.path.split("/")
        if depth < len(components):
            return components[depth]
        return ""

    nodes: list[Node] = []
    for label, group in groupby(segments, component):
        if label:
            nodes.append(Frame("flow", label, _nest(list(group), depth + 1)))
        else:
            nodes.extend(group)
    return tuple(nodes)


def _fold(nodes: Sequence[Node]) -> tuple[Node, ...]:
    # Like nodes get the same number, which is cheap to compare.
    numbers: dict[Hashable, int] = {}
    keys = [numbers.setdefault(_likeness(node), len(numbers)) for node in nodes]
    folded: list[Node] = []
    start = 0
    while start < len(nodes):
        node = nodes[start]
        size, times = _longest_repeat(keys, start)
        end = start + size * times
        if times > 1:
            group = list(map(_merge, nodes[start : start + size], nodes[end - size : end]))
            folded.append(Frame("repeat", f"repeated {times:,} times", _fold(group)))
        elif isinstance(node, Frame):
            folded.append(replace(node, children=_fold(node.children)))
        else:
            folded.append(node)
        start = end
    return tuple(folded)


def _longest_repeat(keys: list[int], start: int) -> tuple[int, int]:
    """The size and count of the group at `start` whose folding hides the most, or `(1, 1)`."""
    best = 1, 1
    most_hidden = _FEWEST_HIDDEN - 1
    for size in range(1, min(_LONGEST_GROUP, (len(keys) - start) // 2) + 1):
        if keys[start + size] != keys[start]:
            continue
        group = keys[start : start + size]
        times = 1
        while keys[start + size * times : start + size * (times + 1)] == group:
            times += 1
        hidden = size * (times - 1)
        if hidden > most_hidden:
            best = size, times
            most_hidden = hidden
    return best


def _likeness(node: Node) -> Hashable:
    """A key shared by nodes that differ only in numbering, like the steps of an unrolled loop."""
    if isinstance(node, Segment):
        return replace(node, name=re.sub(r"\d+", "0", node.name), path="", primitives=())
    # A cond's index is its branch. Branches are alternatives, so they never repeat each other.
    if re.match(r"cond[#\[]", node.label):
        label = re.sub(r"#\d+", "", node.label)
    else:
        label = re.sub(r"\d+", "", node.label)
    return label, tuple(map(_likeness, node.children))


def _merge(first: Node, last: Node) -> Node:
    """One node that stands for all the like nodes from `first` to `last`."""
    if isinstance(first, Segment):
        assert isinstance(last, Segment)
        return replace(first, name=_range(first.name, last.name))
    assert isinstance(last, Frame)
    children = tuple(map(_merge, first.children, last.children))
    return Frame(first.kind, _range(first.label, last.label), children)


def _range(first: str, last: str) -> str:
    if first == last:
        return first
    # In a fold within a fold, both ends are ranges already.
    start = first.partition(" .. ")[0]
    end = last.rpartition(" .. ")[2]
    return f"{start} .. {end}"


def render_text(plan: Plan) -> str:
    """The verdict, the table of segments and the advice."""
    blocks = [wrap(verdict(plan), rest="  ")]
    if plan.segments:
        blocks.append(_table(plan.segments))
    estimate = memory(plan)
    if estimate:
        blocks.append(wrap(estimate))
    if not plan.exact:
        blocks.append(wrap(INEXACT))
    if plan.advice:
        lines = ["Advice:"]
        for item in plan.advice:
            lines += wrap(item, first="- ", rest="  ")
        blocks.append(lines)
    return "\n\n".join("\n".join(block) for block in blocks)


def _table(segments: tuple[Segment, ...]) -> list[str]:
    nodes = [("| " * min(depth, _DEEPEST), node) for depth, node in walk(outline(segments))]
    rows = [HEADER]
    for indent, node in nodes:
        if isinstance(node, Segment):
            rows.append((indent + node.name, *cells(node)[1:]))

    # What the other columns leave is too narrow to wrap a reason in. So unless every reason fits
    # beside its row, each goes underneath.
    beside = span(fit(rows, 2 * WIDTH)) <= WIDTH
    shown = len(HEADER)
    if not beside:
        shown -= 1
    widths = fit([row[:shown] for row in rows])

    lines = align(HEADER[:shown], widths, NUMERIC)
    for indent, node in nodes:
        if isinstance(node, Frame):
            lines += wrap(node.label, first=indent, rest=indent)
            continue
        lines += align(cells(node)[:shown], widths, NUMERIC, indent)
        if node.reason and not beside:
            lines += wrap(node.reason, first=indent + "  why: ", rest=indent + "       ")
    return lines
