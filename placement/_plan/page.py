"""A plan as HTML that needs no network and no script."""

from collections.abc import Sequence

from placement._plan import style
from placement._plan.diagram import render_diagram
from placement._plan.outline import Frame, Node, outline, walk
from placement._plan.phrases import HEADER, INEXACT, NUMERIC, cells, verdict
from placement._plan.segment import PlanView
from placement._plan.svg import plain

_DEEPEST = 8


def render_page(plan: PlanView, function: str) -> str:
    """A whole document."""
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Plan of {_ascii(plain(function))}</title>
<style>{style.PAGE}</style>
</head>
<body>
{render_fragment(plan, function)}
</body>
</html>
"""


def render_fragment(plan: PlanView, function: str) -> str:
    """One element, with its own styles, to embed in another page."""
    parts = [
        # Without the last two classes, a notebook typesets what lies between two dollar signs.
        '<div class="placement-plan tex2jax_ignore mathjax_ignore">',
        f"<style>{style.PLAN}</style>",
        f"<h2>Plan of {plain(function)}</h2>",
        f"<p>{plain(verdict(plan))}</p>",
    ]
    if nodes := outline(plan.segments):
        parts.append(f'<div class="pl-scroll">{render_diagram(nodes, verdict(plan))}</div>')
        parts.append(f'<div class="pl-scroll">{_table(nodes)}</div>')
    if not plan.exact:
        parts.append(f"<p>{INEXACT}</p>")
    if plan.advice:
        items = "".join(f"<li>{plain(item)}</li>" for item in plan.advice)
        parts.append(f"<h3>Advice</h3><ul>{items}</ul>")
    return _ascii("\n".join([*parts, "</div>"]))


def _table(nodes: Sequence[Node]) -> str:
    numeric = dict.fromkeys(NUMERIC, ' class="pl-number"')
    rows = []
    for depth, node in walk(nodes):
        indent = f' style="padding-left: {8 + 14 * min(depth, _DEEPEST)}px"'
        if isinstance(node, Frame):
            row = f'<th colspan="{len(HEADER)}"{indent}>{plain(node.label)}</th>'
        else:
            attributes = {0: indent, 1: f' class="pl-{node.route or "device"}"', **numeric}
            row = _cells("td", cells(node), attributes)
        rows.append(f"<tr>{row}</tr>\n")
    header = _cells("th", HEADER, numeric)
    return f"<table><thead><tr>{header}</tr></thead><tbody>\n{''.join(rows)}</tbody></table>"


def _cells(tag: str, texts: Sequence[str], attributes: dict[int, str]) -> str:
    return "".join(
        f"<{tag}{attributes.get(column, '')}>{plain(text)}</{tag}>"
        for column, text in enumerate(texts)
    )


def _ascii(markup: str) -> str:
    """Markup that survives `write_text` in whatever encoding the platform defaults to."""
    return markup.encode("ascii", "xmlcharrefreplace").decode()
