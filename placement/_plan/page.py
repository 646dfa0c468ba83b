"""A plan as HTML that needs no network and no script.

Its picture has a device lane and a host lane, with time running downwards. The shapes carry
classes, and take their colours from the style sheet.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING, NamedTuple

from placement._plan.phrases import HEADER, INEXACT, NUMERIC, cells, memory, verdict
from placement._plan.segment import Segment, is_awaited_later, running_beside
from placement._plan.text import Frame, Node, outline, walk
from placement._wording import AHEAD, BEHIND, count, head, human_bytes, printable, width

if TYPE_CHECKING:
    from placement._plan.plan import Plan

# The advance of a 12px monospace character, rounded up over the common fonts.
CHARACTER = 7.3
_WIDTH = 860
_LANE = 330
_BOX = 250
_DEVICE, _HOST = _LANE / 2, _WIDTH - _LANE / 2  # The lanes' centre lines.
_GAP = 12
_INSET = 7  # How far a frame lies inside the frame around it.
_DEEPEST_FRAME = 4  # Any further inset would run into the boxes.
_MOST_BOXES = 40  # With more boxes, the picture is no overview. The table lists every segment.
_DEEPEST_ROW = 8
_MOST_BARS = 3  # How many bars fit side by side between the host's boxes and the frames.


def render_page(plan: Plan, function: str) -> str:
    """A whole document."""
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Plan of {_ascii(plain(function))}</title>
<style>{_PAGE_STYLE}</style>
</head>
<body>
{render_fragment(plan, function)}
</body>
</html>
"""


def render_fragment(plan: Plan, function: str) -> str:
    """One element, with its own styles, to embed in another page."""
    parts = [
        # Without the last two classes, a notebook typesets what lies between two dollar signs.
        '<div class="placement-plan tex2jax_ignore mathjax_ignore">',
        f"<style>{_PLAN_STYLE}</style>",
        f"<h2>Plan of {plain(function)}</h2>",
        f"<p>{plain(verdict(plan))}</p>",
    ]
    nodes = outline(plan.segments)
    if nodes:
        parts.append(f'<div class="pl-scroll">{_diagram(nodes, verdict(plan))}</div>')
        parts.append(f'<div class="pl-scroll">{_table(nodes)}</div>')
    estimate = memory(plan)
    if estimate:
        parts.append(f"<p>{estimate}</p>")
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
        indent = f' style="padding-left: {8 + 14 * min(depth, _DEEPEST_ROW)}px"'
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


def _diagram(nodes: Sequence[Node], description: str) -> str:
    """The `<svg>` element for an outline."""
    drawing = _Drawing()
    drawing.add(nodes, 0)
    rows = sum(isinstance(node, Segment) for _, node in walk(nodes))
    if rows > drawing.boxes:
        more = f"{count(rows - drawing.boxes, 'more row')} below"
        drawing.shapes.append(label("note", more, _WIDTH / 2, drawing.y + 12, _WIDTH - 2 * _LANE))
        drawing.y += 28
    height = drawing.y + 4
    background = [
        rect("lane pl-device", 0, 0, _LANE, height, 10),
        rect("lane pl-host", _WIDTH - _LANE, 0, _LANE, height, 10),
        label("title pl-device", "DEVICE", _DEVICE, 24, _LANE),
        label("title pl-host", "HOST", _HOST, 24, _LANE),
        rect("spine", _DEVICE - 1, 34, 2, height - 42, 1),
    ]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{plain(description)}">'
        + "\n".join(background + drawing.shapes)
        + "</svg>"
    )


class _Bar(NamedTuple):
    """The bar of a background segment that is still running."""

    segment: Segment
    top: int
    column: int


class _Drawing:
    """Shapes laid out from the top down."""

    def __init__(self) -> None:
        self.shapes: list[str] = []
        self.y = 44
        self.boxes = 0
        self._running = 0

    def add(self, nodes: Sequence[Node], depth: int) -> None:
        bars: list[_Bar] = []  # For the background segments that start among these nodes.
        for node in nodes:
            if self.boxes == _MOST_BOXES:
                break
            self._end_bars_before(node, bars)
            if isinstance(node, Frame):
                self._frame(node, depth)
            else:
                if is_awaited_later(node):
                    bars.append(_Bar(node, self.y, self._running % _MOST_BARS))
                    self._running += 1
                self._segment(node)
            self.y += _GAP
        for bar in bars:
            self._await(bar)

    def _end_bars_before(self, node: Node, bars: list[_Bar]) -> None:
        """Draw and remove the bars of the segments that no longer run when `node` starts."""
        first = next(inner for _, inner in walk([node]) if isinstance(inner, Segment))
        still_running = running_beside(first)
        for bar in list(bars):
            name = bar.segment.name
            same_name = sum(other.segment.name == name for other in bars)
            # A folded segment is named like `layer0 .. layer9`, and its first name identifies it.
            first_name = name.partition(" .. ")[0]
            if same_name > still_running.count(first_name):
                bars.remove(bar)
                self._await(bar)

    def _await(self, bar: _Bar) -> None:
        """Draw a bar for as long as a background segment runs, and the arrow of its results."""
        segment, top, column = bar
        left = _HOST + _BOX / 2 + 2 + 5 * column
        y = self.y + 22
        self._running -= 1
        self.shapes += [
            rect(f"bar pl-{segment.route}", left, top, 4, y - top, 2),
            label("note", f"{segment.name} is awaited", _HOST, y - 10, _BOX),
        ]
        self._transfer(left, _DEVICE, y, segment.bytes_out, label_above=True)
        self.y = y + 8 + _GAP

    def _frame(self, frame: Frame, depth: int) -> None:
        top = self.y + 10
        left = _INSET * (1 + min(depth, _DEEPEST_FRAME))
        self.y += 30
        self.add(frame.children, depth + 1)
        text = shorten(frame.label, _BOX)
        self.shapes += [
            rect(f"frame pl-{frame.kind}", left, top, _WIDTH - 2 * left, self.y - top, 8),
            rect("tag", left + 10, top - 10, width(text) * CHARACTER + 16, 20, 10),
            label("name", text, left + 18, top + 4, _BOX, "start"),
        ]

    def _segment(self, segment: Segment) -> None:
        notes = _notes(segment)
        if segment.side == "host":
            high = 76
            self._box(segment, _HOST, high, notes)
            self._crossing(segment)
        elif segment.bytes_in or segment.bytes_out:
            high = 76
            self._box(segment, _DEVICE, high, notes)
            self._host_memory(segment, high)
        else:
            high = 44
            self._box(segment, _DEVICE, high, [", ".join(notes)])
        self.y += high
        self.boxes += 1

    def _box(self, segment: Segment, centre: float, high: int, notes: Sequence[str]) -> None:
        baseline = self.y + high / 2 + 4 - 8.5 * len(notes)
        tooltip = segment.name
        if segment.reason:
            tooltip += f": {segment.reason}"
        self.shapes += [
            f"<g><title>{plain(tooltip)}</title>",
            rect(f"box pl-{segment.route or 'device'}", centre - _BOX / 2, self.y, _BOX, high),
            label("name", segment.name, centre, baseline, _BOX - 16),
        ]
        for index, note in enumerate(notes, 1):
            self.shapes.append(label("note", note, centre, baseline + 17 * index, _BOX - 16))
        self.shapes.append("</g>")

    def _crossing(self, segment: Segment) -> None:
        """Draw the arrows to a host segment and back."""
        near, far = _DEVICE, _HOST - _BOX / 2
        self._transfer(near, far, self.y + 24, segment.bytes_in, label_above=True)
        if not is_awaited_later(segment):
            self._transfer(far, near, self.y + 52, segment.bytes_out, label_above=False)

    def _host_memory(self, segment: Segment, high: int) -> None:
        """Draw host memory beside a device segment, with arrows for its fetches and stores."""
        near, far = _DEVICE + _BOX / 2, _HOST - _BOX / 2
        self.shapes.append(rect("memory", far, self.y, _BOX, high))
        lines = ["host memory", *(note for note in (AHEAD, BEHIND) if note in segment.reason)]
        baseline = self.y + high / 2 + 4 - 8.5 * (len(lines) - 1)
        for index, line in enumerate(lines):
            self.shapes.append(label("note", line, _HOST, baseline + 17 * index, _BOX))
        if len(lines) > 1:
            # As for background work, a bar shows that the copies run while the device works.
            self.shapes.append(rect("bar pl-host", far + _BOX + 2, self.y, 4, high, 2))
        if segment.bytes_in:
            self._transfer(far, near, self.y + 24, segment.bytes_in, label_above=True)
        if segment.bytes_out:
            self._transfer(near, far, self.y + 52, segment.bytes_out, label_above=False)

    def _transfer(self, tail: float, tip: float, y: int, size: int, *, label_above: bool) -> None:
        # The scale is logarithmic because one plan holds both scalars and gigabytes, and fixed so
        # that two plans can be compared.
        thickness = 1 + 15 * min(1, math.log2(1 + size) / 32) ** 2
        if label_above:
            baseline = y - thickness / 2 - 5
        else:
            baseline = y + thickness / 2 + 13
        self.shapes += [
            arrow(tail, tip, y, thickness),
            label("note", human_bytes(size), _WIDTH / 2, baseline, _WIDTH - 2 * _LANE),
        ]


def _notes(segment: Segment) -> list[str]:
    """The lines under the name in a segment's box."""
    if segment.runs is None:
        runs = "runs vary"
    else:
        runs = count(segment.runs, "run")
    if segment.side == "host":
        runs = f"{segment.route}, {runs}"
    if segment.source:
        return [runs, segment.source]
    return [runs]


def plain(text: str) -> str:
    """Markup that shows any text literally."""
    return escape(printable(text))


def rect(kind: str, x: float, y: float, wide: float, high: float, radius: int = 6) -> str:
    """A rounded rectangle, from its top left corner."""
    size = f'width="{wide:.1f}" height="{high:.1f}" rx="{radius}"'
    return f'<rect class="pl-{kind}" x="{x:.1f}" y="{y:.1f}" {size}/>'


def arrow(tail: float, tip: float, y: float, thickness: float) -> str:
    """A horizontal arrow.

    It is one polygon, because an SVG marker needs an id, which two plans on one page would share.
    """
    shaft = thickness / 2
    barb = shaft + 4
    if tip > tail:
        neck = tip - (barb + 5)
    else:
        neck = tip + (barb + 5)
    upper = [(tail, -shaft), (neck, -shaft), (neck, -barb)]
    lower = [(x, -dy) for x, dy in reversed(upper)]
    corners = [*upper, (tip, 0), *lower]
    points = " ".join(f"{x:.1f},{y + dy:.1f}" for x, dy in corners)
    return f'<polygon class="pl-arrow" points="{points}"/>'


def shorten(text: str, room: float) -> str:
    """Printable text, cut to fit in `room` pixels."""
    text = printable(text)
    limit = int(room / CHARACTER)
    if width(text) <= limit:
        return text
    return head(text, limit - 1) + "…"


def label(kind: str, text: str, x: float, y: float, room: float, anchor: str = "middle") -> str:
    """One line of text, at most `room` pixels wide, with its baseline at `y`."""
    text = shorten(text, room)
    attributes = f'class="pl-{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    if not text.isascii():
        # Glyphs from a fallback font can have any width.
        attributes += f' textLength="{width(text) * CHARACTER:.1f}" lengthAdjust="spacingAndGlyphs"'
    return f"<text {attributes}>{escape(text)}</text>"


# Every rule is scoped to the plan's own element, and classes are prefixed, so that neither the plan
# nor a notebook around it restyles the other.
_LIGHT = """color-scheme: light;
  --pl-paper: #ffffff; --pl-ink: #1b2230; --pl-faint: #535d6e; --pl-rule: #d9dee7;
  --pl-line: #7d889b; --pl-device: #1d55b8; --pl-device-lane: #eef4fe; --pl-host: #8f4a00;
  --pl-host-lane: #fdf5e9; --pl-compute-on: #0b7052; --pl-callback: #b5400f;"""

_DARK = """color-scheme: dark;
  --pl-paper: #12161d; --pl-ink: #e8ecf3; --pl-faint: #a5afc0; --pl-rule: #2e3644;
  --pl-line: #76839a; --pl-device: #86b4ff; --pl-device-lane: #172236; --pl-host: #f0bb72;
  --pl-host-lane: #272119; --pl-compute-on: #5fd3ab; --pl-callback: #ff9d70;"""

_MONOSPACE = 'ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace'

# JupyterLab and VS Code have themes of their own, which outrank the system's.
_PLAN_STYLE = f"""
& {{ {_LIGHT} }}
@media (prefers-color-scheme: dark) {{ & {{ {_DARK} }} }}
[data-jp-theme-light="true"] &, .vscode-light & {{ {_LIGHT} }}
[data-jp-theme-light="false"] &, .vscode-dark & {{ {_DARK} }}
& {{ box-sizing: border-box; max-width: 908px; padding: 20px 24px; border-radius: 12px;
  background: var(--pl-paper); color: var(--pl-ink); font: 14px/1.45 system-ui, sans-serif;
  overflow-wrap: anywhere; }}
& h2 {{ margin: 0; font-size: 20px; color: inherit; }}
& h3 {{ margin: 20px 0 6px; font-size: 15px; color: inherit; }}
& p {{ margin: 6px 0 0; color: var(--pl-faint); }}
& ul {{ margin: 0; padding: 8px 12px 8px 28px; border-radius: 8px;
  background: var(--pl-host-lane); }}
& .pl-scroll {{ margin-top: 16px; overflow-x: auto; }}
& .pl-device {{ color: var(--pl-device); }}
& .pl-host {{ color: var(--pl-host); }}
& .pl-compute_on {{ color: var(--pl-compute-on); }}
& .pl-callback {{ color: var(--pl-callback); }}

& svg {{ display: block; width: 100%; min-width: 640px; height: auto; }}
& text {{ font: 12px {_MONOSPACE}; fill: var(--pl-ink); }}
& .pl-name {{ font-weight: 700; }}
& .pl-note {{ fill: var(--pl-faint); }}
& .pl-title {{ fill: currentColor; font-weight: 700; letter-spacing: 2px; }}
& .pl-lane.pl-device {{ fill: var(--pl-device-lane); }}
& .pl-lane.pl-host {{ fill: var(--pl-host-lane); }}
& .pl-spine {{ fill: var(--pl-device); opacity: 0.45; }}
& .pl-box {{ fill: var(--pl-paper); stroke: currentColor; stroke-width: 1.5; }}
& .pl-memory {{ fill: none; stroke: var(--pl-host); stroke-dasharray: 2 3; }}
& .pl-bar {{ fill: currentColor; }}
& .pl-arrow {{ fill: var(--pl-line); }}
& .pl-frame {{ fill: none; stroke: var(--pl-line); }}
& .pl-repeat {{ stroke-dasharray: 6 4; }}
& .pl-tag {{ fill: var(--pl-paper); stroke: var(--pl-line); }}

& table {{ width: 100%; min-width: 640px; margin: 0; border-collapse: collapse;
  table-layout: auto; font-size: 13px; color: inherit; }}
& table tr, & table tbody tr:nth-child(n) {{ background: none; }}
& table th, & table td {{ padding: 5px 8px; border: 0; border-bottom: 1px solid var(--pl-rule);
  text-align: left; vertical-align: baseline; }}
& table thead th {{ color: var(--pl-faint); font-weight: 600; white-space: nowrap; }}
& table tbody th {{ font: 700 12px {_MONOSPACE}; color: var(--pl-faint); }}
& table td:first-child {{ min-width: 18ch; font: 12px {_MONOSPACE}; }}
& table td:nth-child(2) {{ white-space: nowrap; }}
& table td:nth-child(6) {{ min-width: 13ch; }}
& table td:last-child {{ min-width: 20ch; }}
& table .pl-number {{ text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }}
""".replace("&", "div.placement-plan")

_PAGE_STYLE = f"""
body {{ margin: 0; {_LIGHT} background: var(--pl-paper); }}
@media (prefers-color-scheme: dark) {{ body {{ {_DARK} }} }}
div.placement-plan {{ margin: auto; }}
"""
