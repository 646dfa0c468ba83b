"""Quantities and tables as people read them."""

from collections.abc import Collection, Iterable, Sequence

from placement._plan.columns import align, fit

_BINARY_UNITS = ("KiB", "MiB", "GiB", "TiB", "PiB", "EiB")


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
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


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
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    right = [i for i, title in enumerate(header) if i in right_aligned or title in right_aligned]
    widths = fit(cells)
    return "\n".join(line for row in cells for line in align(row, widths, right))
