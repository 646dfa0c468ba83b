"""A plan as a picture: a device lane and a host lane, with time running downwards."""

import math
from collections.abc import Sequence

from placement._plan.columns import width
from placement._plan.outline import Frame, Node, walk
from placement._plan.segment import Segment
from placement._plan.svg import CHARACTER, arrow, label, plain, rect, shorten
from placement._plan.units import count, human_bytes

_WIDTH = 860
_LANE = 330
_BOX = 250
_DEVICE, _HOST = _LANE / 2, _WIDTH - _LANE / 2  # The lanes' centre lines.
_GAP = 12
_INSET = 7  # Of a frame from the one round it.
_DEEPEST = 4  # Any further inset would run into the boxes.
_MOST_BOXES = 40  # A picture of more is no overview, and the table has them all.


def render_diagram(nodes: Sequence[Node], description: str) -> str:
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


class _Drawing:
    """Shapes laid out from the top down."""

    def __init__(self) -> None:
        self.shapes: list[str] = []
        self.y = 44
        self.boxes = 0

    def add(self, nodes: Sequence[Node], depth: int) -> None:
        for node in nodes:
            if self.boxes == _MOST_BOXES:
                return
            if isinstance(node, Frame):
                self._frame(node, depth)
            else:
                self._segment(node)
            self.y += _GAP

    def _frame(self, frame: Frame, depth: int) -> None:
        top, left = self.y + 10, _INSET * (1 + min(depth, _DEEPEST))
        self.y += 30
        self.add(frame.children, depth + 1)
        text = shorten(frame.label, _BOX)
        self.shapes += [
            rect(f"frame pl-{frame.kind}", left, top, _WIDTH - 2 * left, self.y - top, 8),
            rect("tag", left + 10, top - 10, width(text) * CHARACTER + 16, 20, 10),
            label("name", text, left + 18, top + 4, _BOX, "start"),
        ]

    def _segment(self, segment: Segment) -> None:
        on_host = segment.side == "host"
        centre = _HOST if on_host else _DEVICE
        crosses = on_host or segment.bytes_in or segment.bytes_out
        high = 76 if crosses else 44
        runs = "runs vary" if segment.runs is None else count(segment.runs, "run")
        lines = [f"{segment.route}, {runs}", segment.source] if on_host else [runs, segment.source]
        lines = [line for line in lines if line]
        if not crosses:
            lines = [", ".join(lines)]

        baseline = self.y + high / 2 + 4 - 8.5 * len(lines)
        tooltip = f"{segment.name}: {segment.reason}" if segment.reason else segment.name
        self.shapes += [
            f"<g><title>{plain(tooltip)}</title>",
            rect(f"box pl-{segment.route or 'device'}", centre - _BOX / 2, self.y, _BOX, high),
            label("name", segment.name, centre, baseline, _BOX - 16),
            *(
                label("note", line, centre, baseline + 17 * index, _BOX - 16)
                for index, line in enumerate(lines, 1)
            ),
            "</g>",
        ]
        if on_host:
            near, far = _DEVICE, _HOST - _BOX / 2
            self._transfer(near, far, self.y + 24, segment.bytes_in, label_above=True)
            self._transfer(far, near, self.y + 52, segment.bytes_out, label_above=False)
        elif crosses:
            near, far = _DEVICE + _BOX / 2, _HOST - _BOX / 2
            self.shapes += [
                rect("memory", far, self.y, _BOX, high),
                label("note", "host memory", _HOST, self.y + high / 2 + 4, _BOX),
            ]
            if segment.bytes_in:
                self._transfer(far, near, self.y + 24, segment.bytes_in, label_above=True)
            if segment.bytes_out:
                self._transfer(near, far, self.y + 52, segment.bytes_out, label_above=False)
        self.y += high
        self.boxes += 1

    def _transfer(self, tail: float, tip: float, y: int, size: int, *, label_above: bool) -> None:
        # The scale is logarithmic because one plan holds both scalars and gigabytes, and fixed so
        # that two plans can be compared.
        thickness = 1 + 15 * min(1, math.log2(1 + size) / 32) ** 2
        baseline = y - thickness / 2 - 5 if label_above else y + thickness / 2 + 13
        self.shapes += [
            arrow(tail, tip, y, thickness),
            label("note", human_bytes(size), _WIDTH / 2, baseline, _WIDTH - 2 * _LANE),
        ]
