"""Remembers what was learnt from a file for as long as the file provably has not changed."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from modelkiln.errors import KilnError
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_own_json

T = TypeVar("T")
Stamp = tuple[int, ...]

# A second write within one tick of the file system's clock leaves the same times behind.
_FINE_TICK, _COARSE_TICK = 0.03, 2.0
_in_process: dict[tuple[Stamp, str], Any] = {}


class ChangedWhileRead(KilnError):
    def __init__(self, path: Path | str) -> None:
        super().__init__(f"{path} changed while it was being read. Run again when it is fully written.")


def stamp(path: Path) -> Stamp:
    """Returns what changes whenever a file does. No program can set its change time back."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp_if_present(path: Path) -> Stamp | None:
    try:
        return stamp(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _entry(of: Stamp, kind: str) -> Path:
    return cache_folder("memo") / f"{of[0]:x}-{of[1]:x}.{kind}.json"


def _store(of: Stamp, kind: str, value: Any) -> None:
    # A torn entry does not parse and so is a miss, as is one that could not be written.
    with contextlib.suppress(OSError):
        entry = _entry(of, kind)
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps([of, value]), encoding="utf-8")


def remember(path: Path, kind: str, value: Any) -> None:
    now = stamp(path)
    _in_process[now, kind] = value
    _store(now, kind, value)


def forget(path: Path) -> None:
    with contextlib.suppress(OSError):
        now = stamp(path)
        for key in [key for key in _in_process if key[0] == now]:
            del _in_process[key]
        for entry in cache_folder("memo").glob(_entry(now, "*").name):
            entry.unlink()


def remembered(path: Path, kind: str, compute: Callable[[Path], T]) -> T:
    """Returns `compute(path)` from memory where that is safe. A result is JSON data, in a form fixed by `kind`."""
    before = stamp(path)
    if (before, kind) not in _in_process:
        match read_own_json(_entry(before, kind)):
            case [stored, value] if stored == list(before):
                _in_process[before, kind] = value
            case _:
                _in_process[before, kind] = _learn(path, before, kind, compute)
    result: T = _in_process[before, kind]
    return result


def _learn(path: Path, before: Stamp, kind: str, compute: Callable[[Path], T]) -> T:
    changed = before[4] if os.name == "posix" else before[3]
    tick = _FINE_TICK if changed % 10**7 else _COARSE_TICK
    age = time.time() - changed / 1e9
    time.sleep(min(max(tick - age, 0), tick))
    value = compute(path)
    if stamp(path) != before:
        raise ChangedWhileRead(path)
    # One long write sets the times only as it starts, so a young file is trusted for this run alone.
    if age >= _COARSE_TICK:
        _store(before, kind, value)
    return value
