"""Marks the folders that a build is using. Each mark is a lock, so a killed build's says nothing."""

import contextlib
import os
import re
from pathlib import Path

from modelkiln.store.folders import is_locked, locked_once

_PREFIX = ".running-"
_MARK = re.compile(r"\.running-[0-9a-f]{16}")


def marked(folder: Path) -> contextlib.AbstractContextManager[None]:
    remove_dead_marks(folder)
    return locked_once(folder / f"{_PREFIX}{os.urandom(8).hex()}")


def _marks(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_PREFIX + "*") if _MARK.fullmatch(path.name)]


def _is_alive(mark: Path) -> bool:
    try:
        return is_locked(mark)
    except PermissionError:  # Another user's.
        return True


def is_in_use(folder: Path) -> bool:
    return any(map(_is_alive, _marks(folder)))


def remove_dead_marks(folder: Path) -> None:
    for mark in _marks(folder):
        if not _is_alive(mark):
            # Another build may be removing it too, or on Windows looking at it.
            with contextlib.suppress(FileNotFoundError, PermissionError):
                mark.unlink()
