"""Remembers what was learnt from a file for as long as the file provably has not changed."""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from modelkiln.errors import KilnError
from modelkiln.store.cache import cache_folder
from modelkiln.store.files import read_own_json

if sys.platform == "win32":
    from modelkiln.util import windows

T = TypeVar("T")
Stamp = tuple[int, ...]

# A second write within one tick of the file system's clock leaves the same times behind.
_FINE_TICK, _COARSE_TICK = 0.03, 2.0
_KEPT_BETWEEN_JOBS = 64


class _Known(NamedTuple):
    value: Any
    stamps: dict[Path, Stamp]


# The last that was used comes last.
_in_process: dict[tuple[Stamp, str], _Known] = {}
_seen_young: set[Stamp] = set()


class ChangedWhileRead(KilnError):
    def __init__(self, path: Path | str) -> None:
        super().__init__(f"{path} changed while it was being read. Run again when it is fully written.")


def stamp(path: Path) -> Stamp:
    """Returns what changes whenever a file does. No program can set its change time back."""
    status = path.stat()
    if sys.platform == "win32":
        changed = windows.change_time(path)
    else:
        changed = status.st_ctime_ns
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, changed


def stamp_if_present(path: Path) -> Stamp | None:
    try:
        return stamp(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def differs_only_by_links(before: Stamp | None, after: Stamp | None) -> bool:
    """Says whether a hard link that came or went would explain two stamps. Only a digest can show that it does."""
    return before is not None and after is not None and before[:4] == after[:4]


@contextlib.contextmanager
def unchanged(files: Iterable[Path]) -> Iterator[None]:
    """Raises ChangedWhileRead if a file changes during the block, in place of any error that this has caused."""
    before = {file: stamp_if_present(file) for file in files}
    try:
        yield
    finally:
        if changed := next((file for file in before if stamp_if_present(file) != before[file]), None):
            raise ChangedWhileRead(changed)


def _entry(of: Stamp, kind: str) -> Path:
    return cache_folder("memo") / f"{of[0]:x}-{of[1]:x}.{kind}.json"


def _store(of: Stamp, kind: str, value: Any) -> None:
    # A torn entry does not parse and so is a miss, as is one that could not be written.
    with contextlib.suppress(OSError):
        entry = _entry(of, kind)
        entry.parent.mkdir(parents=True, exist_ok=True)
        entry.write_text(json.dumps([of, value]), encoding="utf-8")


def _versioned(kind: str, version: int | str) -> str:
    # The first version has the bare name, so a file that an earlier release has digested is not digested again.
    return kind if version == 1 else f"{kind}_{version}"


def remember(path: Path, kind: str, value: Any, *, version: int | str) -> None:
    now, kind = stamp(path), _versioned(kind, version)
    _in_process[now, kind] = _Known(value, {path: now})
    _store(now, kind, value)


def forget(path: Path) -> None:
    """Forgets a file that has changed without showing it, and every summary, as any may have been made from it."""
    _in_process.clear()
    with contextlib.suppress(OSError):
        for pattern in (_entry(stamp(path), "*").name, "*.summary_*.json"):
            for entry in cache_folder("memo").glob(pattern):
                entry.unlink()


def _is_current(known: _Known) -> bool:
    try:
        return all(stamp(file) == known.stamps[file] for file in known.stamps)
    except OSError:
        return False


def trim() -> None:
    """Keeps in memory only what was last used of unchanged files. A process that lives on calls it between jobs."""
    kept: set[Stamp] = set()
    for age, (key, known) in enumerate(reversed(_in_process.copy().items())):
        if age < _KEPT_BETWEEN_JOBS and _is_current(known):
            kept.update(known.stamps.values())
        else:
            _in_process.pop(key, None)
    _seen_young.intersection_update(kept)


def remembered(
    path: Path, kind: str, compute: Callable[[Path], T], others: Sequence[Path] = (), *, version: int | str
) -> T:
    """Returns `compute(path)` from memory where that is safe. It may read the `others` too.

    The result is JSON data. `version` is a number or a digest that changes with the code and libraries of `compute`.
    """

    def stamps() -> list[Stamp]:
        return [stamp(file) for file in (path, *others)]

    before, kind = stamps(), _versioned(kind, version)
    joined = sum(before, ())
    if (known := _in_process.pop((joined, kind), None)) is None:
        match read_own_json(_entry(joined, kind)):
            case [stored, value] if stored == list(joined):
                pass
            case _:
                age = min(map(_wait_a_tick, before))
                value = compute(path)
                if stamps() != before:
                    raise ChangedWhileRead(path)
                # One long write sets the times only as it starts, so a young file is trusted for this run alone.
                # So is whatever is worked out from it later in the run.
                _seen_young.update(before if age < _COARSE_TICK else ())
                if _seen_young.isdisjoint(before):
                    _store(joined, kind, value)
        known = _Known(value, dict(zip((path, *others), before, strict=True)))
    _in_process[joined, kind] = known
    result: T = known.value
    return result


def _wait_a_tick(of: Stamp) -> float:
    """Waits until another write would give the file other times. Returns the age that it had, in seconds."""
    changed = of[4]
    tick = _FINE_TICK if changed % 10**7 else _COARSE_TICK
    age = time.time() - changed / 1e9
    time.sleep(min(max(tick - age, 0), tick))
    return age
