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

T = TypeVar("T")
Stamp = tuple[int, ...]

# A second write within one tick of the file system's clock leaves the same times behind.
_FINE_TICK, _COARSE_TICK = 0.03, 2.0
_in_process: dict[tuple[Stamp, str], Any] = {}


class ChangedWhileRead(KilnError):
    def __init__(self, path: Path | str) -> None:
        super().__init__(f"{path} changed while it was being read. Run again when it is fully written.")


def stamp(path: Path) -> Stamp:
    """The change time is in it because no program can set that back."""
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
    """`compute(path)`, which must return plain JSON data, from memory where that is safe."""
    before = stamp(path)
    if (before, kind) not in _in_process:
        try:
            stored, value = json.loads(_entry(before, kind).read_bytes())
        except (OSError, ValueError, TypeError):
            stored, value = [], None
        _in_process[before, kind] = value if stored == list(before) else _learn(path, before, kind, compute)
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
