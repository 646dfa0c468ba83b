"""Measuring, wrapping and aligning text by the columns that it takes in a terminal."""

import unicodedata
from collections.abc import Collection, Sequence
from itertools import zip_longest

WIDTH = 100
GAP = "  "


def printable(text: str) -> str:
    """Spells control and invisible characters as escapes, so they cannot break a layout."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def width(text: str) -> int:
    """The columns that printable text takes."""
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in ("W", "F") else 1
        for char in text
        if not unicodedata.combining(char)
    )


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
    text, prefix = printable(text), first
    while (line := head(text, limit - width(prefix))) != text:
        space = text.rfind(" ", 0, len(line) + 1)
        if space > 0:
            line = text[:space]
        lines.append(prefix + line.rstrip())
        text, prefix = text[len(line) :].lstrip(), rest
    return [*lines, prefix + text] if text or not lines else lines


def fit(rows: Sequence[Sequence[str]], limit: int = WIDTH) -> list[int]:
    """Column widths for `rows`. The widest column gives way until a line fits in `limit`."""
    widths = [
        min(limit, max(width(printable(cell)) for cell in column))
        for column in zip(*rows, strict=True)
    ]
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
                part = "" if index else indent
            padding = " " * (limit - width(part))
            padded.append(padding + part if index in right_aligned else part + padding)
        lines.append(GAP.join(padded).rstrip())
    return lines
