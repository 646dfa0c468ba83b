"""SVG shapes and labels as text. They carry classes, and take their colours from the page."""

from html import escape

from placement._plan.columns import head, printable, width

# The advance of a 12px monospace character, rounded up over the common fonts.
CHARACTER = 7.3


def plain(text: str) -> str:
    """Anything, as markup that shows it."""
    return escape(printable(text))


def rect(kind: str, x: float, y: float, wide: float, high: float, radius: int = 6) -> str:
    """A rounded rectangle, from its top left corner."""
    size = f'width="{wide:.1f}" height="{high:.1f}" rx="{radius}"'
    return f'<rect class="pl-{kind}" x="{x:.1f}" y="{y:.1f}" {size}/>'


def arrow(tail: float, tip: float, y: float, thickness: float) -> str:
    """A horizontal arrow. It is one polygon, as a marker needs an id that two plans would share."""
    shaft, barb = thickness / 2, thickness / 2 + 4
    neck = tip - (barb + 5) if tip > tail else tip + (barb + 5)
    upper = [(tail, -shaft), (neck, -shaft), (neck, -barb)]
    corners = [*upper, (tip, 0), *((x, -dy) for x, dy in reversed(upper))]
    points = " ".join(f"{x:.1f},{y + dy:.1f}" for x, dy in corners)
    return f'<polygon class="pl-arrow" points="{points}"/>'


def shorten(text: str, room: float) -> str:
    """Printable text, cut to fit in `room` pixels."""
    text, limit = printable(text), int(room / CHARACTER)
    return text if width(text) <= limit else head(text, limit - 1) + "…"


def label(kind: str, text: str, x: float, y: float, room: float, anchor: str = "middle") -> str:
    """One line of text, at most `room` pixels wide, with its baseline at `y`."""
    text = shorten(text, room)
    attributes = f'class="pl-{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    if not text.isascii():
        # Glyphs from a fallback font can have any width.
        attributes += f' textLength="{width(text) * CHARACTER:.1f}" lengthAdjust="spacingAndGlyphs"'
    return f"<text {attributes}>{escape(text)}</text>"
