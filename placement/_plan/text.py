"""A plan as plain text, at most 100 columns wide."""

from placement._plan.columns import WIDTH, align, fit, span, wrap
from placement._plan.outline import Frame, outline, walk
from placement._plan.phrases import HEADER, INEXACT, NUMERIC, cells, verdict
from placement._plan.segment import PlanView, Segment

# Deeper nesting is not indented further, which leaves the names room in the narrowest column.
_DEEPEST = 6


def render_text(plan: PlanView) -> str:
    """The verdict, the table of segments and the advice."""
    blocks = [wrap(verdict(plan), rest="  ")]
    if plan.segments:
        blocks.append(_table(plan.segments))
    if not plan.exact:
        blocks.append(wrap(INEXACT))
    if plan.advice:
        items = [line for item in plan.advice for line in wrap(item, first="- ", rest="  ")]
        blocks.append(["Advice:", *items])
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
    shown = len(HEADER) if beside else len(HEADER) - 1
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
