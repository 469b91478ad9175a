"""Reads one table of settings, which knows where it was written and so can say where a fault is."""

import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.config.settings import Source
from modelkiln.errors import KilnError, suggest
from modelkiln.util import values
from modelkiln.util.wording import MOST_LISTED, is_url, quoted, shortened


def expand(text: str, base: Path) -> Path:
    if is_url(text):
        raise KilnError(f"{quoted(text)} is a URL, where a path is needed. Give a path on this machine.")
    if sys.platform == "win32" and re.search(r"[\x00-\x1f]", text):
        raise KilnError(
            f"{quoted(text)} has a control character, which is what TOML makes of \\t or \\n in double quotes. "
            "Put a path with backslashes in 'single quotes'."
        )
    # Path.expanduser fails on a name such as "~draft", which is then an ordinary name.
    return base / os.path.expanduser(text)  # noqa: PTH111


def source_text(value: Any) -> str:
    """Reads a path or a hub id."""
    if is_url(text := values.text(value)):
        raise ValueError("a source cannot be a URL. Give the hub id, as owner/name, or download the file first.")
    return text


class Table(NamedTuple):
    """Holds some keys, and where they were written."""

    entries: Mapping[str, Any]
    origin: str
    base: Path
    path: tuple[str, ...] = ()

    @property
    def place(self) -> str:
        return f"{self.origin}, [{shortened('.'.join(self.path))}]" if self.path else self.origin

    def only(self, known: Collection[str], what: str, listed_in: str = "docs/settings.md") -> "Table":
        """Refuses any key that is not known. Where many are, the message names the page that they are `listed_in`."""
        for key in self.entries:
            if key not in known:
                hint = suggest(key.lower(), known, otherwise=None if len(known) <= MOST_LISTED else ())
                cure = hint or f"Remove it, or look up its name in {listed_in}."
                raise KilnError(f"{self.place}: unknown {what} {quoted(key)}. {cure}")
        return self

    def read(self, key: str, reader: Callable[[Any], Any]) -> Any:
        try:
            return reader(self.entries[key]) if key in self.entries else None
        except ValueError as expected:
            raise KilnError(f"{self.place}: {key} = {quoted(self.entries[key])}: {expected}") from None

    def settings(self, declared: Mapping[str, values.Setting]) -> dict[str, Any]:
        """Reads those of the `declared` settings that the table has."""
        found = {key: self.read(key, declared[key].read) for key in self.entries if key in declared}
        return found | {key: expand(text, self.base) for key, text in found.items() if text and declared[key].is_path}

    def table(self, key: str) -> "Table":
        inner = self._replace(entries=self.entries.get(key, {}), path=(*self.path, key))
        if not isinstance(inner.entries, dict):
            raise KilnError(
                f"{self.place}: {quoted(key)} must be a table. Write it as [{shortened('.'.join(inner.path))}]."
            )
        return inner

    def source(self, key: str, also: Collection[str] = ()) -> Source:
        if not isinstance(self.entries[key], dict):
            return Source(self.read(key, source_text), self.base)
        table = self.table(key).only(("source", *values.settings_of(Source), *also), "key")
        if "source" not in table.entries:
            raise KilnError(f'{table.place}: no source is named. Add source = "a path or hub id".')
        return Source(table.read("source", source_text), self.base, **table.settings(values.settings_of(Source)))
