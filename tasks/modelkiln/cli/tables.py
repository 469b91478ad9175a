"""Columns of text."""

import shutil
from collections.abc import Collection, Sequence


def page_width() -> int:
    return shutil.get_terminal_size().columns


def widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "") -> list[str]:
    """`right` numbers the columns that are set to the right."""
    sizes = widths(rows)
    cells = [[(str.rjust if n in right else str.ljust)(cell, sizes[n]) for n, cell in enumerate(row)] for row in rows]
    return [(indent + "  ".join(row)).rstrip() for row in cells]
