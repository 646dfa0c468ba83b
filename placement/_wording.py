"""Plain text for people: quantities, wrapping and tables, by the columns of a terminal."""

import unicodedata
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest

WIDTH = 100

# What a plan says of copies that run beside the work of a scan.
AHEAD = "fetches one step ahead"
BEHIND = "stores one step behind"
GAP = "  "
_BINARY_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


def printable(text: str) -> str:
    """Spells control and invisible characters as escapes, so they cannot break a layout."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def width(text: str) -> int:
    """The columns that printable text takes."""
    if text.isascii():
        return len(text)
    columns = 0
    for char in text:
        if unicodedata.combining(char):
            continue
        if unicodedata.east_asian_width(char) in ("W", "F"):
            columns += 2
        else:
            columns += 1
    return columns


def head(text: str, limit: int) -> str:
    """The longest start of `text` that fits in `limit` columns, and at least one character."""
    used = 0
    for index, char in enumerate(text):
        used += width(char)
        if used > limit and index:
            return text[:index]
    return text


def wrap(text: str, limit: int = WIDTH, first: str = "", rest: str = "") -> list[str]:
    """Breaks text into lines of at most `limit` columns, the prefixes included.

    Lines break at spaces, and inside a word only when it is longer than a line.
    """
    lines: list[str] = []
    text = printable(text)
    prefix = first
    while True:
        line = head(text, limit - width(prefix))
        if line == text:
            break
        space = text.rfind(" ", 0, len(line) + 1)
        if space > 0:
            line = text[:space]
        lines.append(prefix + line.rstrip())
        text = text[len(line) :].lstrip()
        prefix = rest
    if text or not lines:
        lines.append(prefix + text)
    return lines


def fit(rows: Sequence[Sequence[str]], limit: int = WIDTH) -> list[int]:
    """Column widths for `rows`. The widest column gives way until a line fits in `limit`."""
    widths = []
    for column in zip(*rows, strict=True):
        widest = max(width(printable(cell)) for cell in column)
        widths.append(min(limit, widest))
    while span(widths) > limit and max(widths) > 2:
        widths[widths.index(max(widths))] -= 1
    return widths


def span(widths: Sequence[int]) -> int:
    """The width of a line with these columns."""
    return sum(widths) + len(GAP) * (len(widths) - 1)


def align(
    cells: Sequence[str], widths: Sequence[int], right_aligned: Collection[int], indent: str = ""
) -> list[str]:
    """The lines of one row. Cells wrap within their columns; `indent` is part of the first."""
    wrapped = [wrap(cells[0], widths[0], indent, indent)]
    wrapped += [wrap(cell, limit) for cell, limit in zip(cells[1:], widths[1:])]
    lines = []
    for parts in zip_longest(*wrapped):
        padded = []
        for index, (part, limit) in enumerate(zip(parts, widths)):
            if part is None:
                part = indent if index == 0 else ""
            padding = " " * (limit - width(part))
            if index in right_aligned:
                padded.append(padding + part)
            else:
                padded.append(part + padding)
        lines.append(GAP.join(padded).rstrip())
    return lines


def human_bytes(n: int) -> str:
    """A size in binary units, such as `"16 B"` or `"1.0 MiB"`."""
    if n < 1024:
        return f"{n} B"
    size = n / 1024
    for unit in _BINARY_UNITS[:-1]:
        # Rounding first keeps a size just short of 1 MiB from reading "1024.0 KiB".
        if round(size, 1) < 1024:
            return f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:,.1f} {_BINARY_UNITS[-1]}"


def count(n: int, noun: str) -> str:
    """A number with its regular noun, such as `"1 crossing"` or `"2,000 crossings"`."""
    if n == 1:
        return f"{n:,} {noun}"
    return f"{n:,} {noun}s"


def table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    right_aligned: Collection[int | str] = (),
) -> str:
    """A plain-text table, at most 100 columns wide. Cells that do not fit are wrapped.

    Args:
        header: The columns' titles.
        rows: One cell per column, each shown by `str`.
        right_aligned: The columns to align on the right, by index or by title.
    """
    cells = [header]
    for row in rows:
        cells.append([str(cell) for cell in row])
    right = [i for i, title in enumerate(header) if i in right_aligned or title in right_aligned]
    widths = fit(cells)
    return "\n".join(line for row in cells for line in align(row, widths, right))
