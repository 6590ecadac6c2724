"""Text for a terminal."""

import unicodedata
from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], right_from: int | None = None) -> str:
    """The columns from number `right_from` on are set to the right, as numbers are."""
    cells = [list(map(plain, row)) for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - _width(cell))
        return gap + cell if right_from is not None and column >= right_from else cell + gap

    return "\n".join("  ".join(map(padded, range(len(row)), row)).rstrip() for row in cells)


def plain(text: str) -> str:
    """A name or a fault can hold anything, and a terminal obeys control characters."""
    return "".join(each if each.isprintable() else " " for each in text)


def _width(text: str) -> int:
    return len(text) + sum(unicodedata.east_asian_width(each) in "WF" for each in text)
