"""Sets text in columns, and to the width of the page."""

import shutil
import textwrap
from collections.abc import Collection, Sequence

from modelkiln.util.wording import human_size


def page_width() -> int:
    return shutil.get_terminal_size().columns


def wrapped(text: str, first: str = "", indent: str = "") -> str:
    """Wraps text to the page's width. Paths and commands stay whole, so that they can be copied."""
    width = max(page_width(), len(indent) + 20)
    return textwrap.fill(
        text, width, initial_indent=first, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def size_cell(size: int) -> str:
    return human_size(size) if size else "-"


def widths(rows: Sequence[Sequence[str]]) -> list[int]:
    return [max(map(len, column)) for column in zip(*rows, strict=True)]


def table(rows: Sequence[Sequence[str]], right: Collection[int] = (), indent: str = "") -> list[str]:
    """Returns the lines of a table. `right` numbers the columns that are set to the right."""
    sizes = widths(rows)
    cells = [[(str.rjust if n in right else str.ljust)(cell, sizes[n]) for n, cell in enumerate(row)] for row in rows]
    return [(indent + "  ".join(row)).rstrip() for row in cells]
