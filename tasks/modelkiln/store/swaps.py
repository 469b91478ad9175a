"""Replaces a whole folder in one step, so that a reader finds all of the old one or all of the new."""

import contextlib
import errno
import os
import shutil
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.store import digests, folders
from modelkiln.store.manifest import Inputs

_FROM_HERE, _EXCHANGE = -100, 2
"""These are AT_FDCWD and RENAME_EXCHANGE, for a call that Python does not wrap."""


def _beside(folder: Path, what: str) -> Path:
    return (real := folder.resolve()).with_name(f".{real.name}.{what}")


def remove_leftovers(folder: Path) -> None:
    """Removes what a killed build left beside a folder whose lock is held."""
    for what in ("partial", "old"):
        shutil.rmtree(_beside(folder, what), ignore_errors=True)


@contextlib.contextmanager
def claimed(folder: Path, on_wait: Callable[[], None]) -> Iterator[Path]:
    """Locks a folder, and gives an empty one beside it in which to prepare the next."""
    staging, aside = _beside(folder, "partial"), _beside(folder, "old")
    if aside.is_dir() and not folder.exists():  # A build was killed between its two renames.
        aside.rename(folder.resolve())
    folder.mkdir(parents=True, exist_ok=True)
    if os.path.ismount(folder.resolve()):
        raise KilnError(f"{folder} is a mount point, and so cannot be replaced in one step. Name a folder inside it.")
    with folders.locked(folder / folders.LOCK, on_wait):
        remove_leftovers(folder)
        staging.mkdir()
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _exchange(new: Path, old: Path) -> None:
    import ctypes

    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None) if sys.platform == "linux" else None
    if rename and rename(_FROM_HERE, os.fsencode(new), _FROM_HERE, os.fsencode(old), _EXCHANGE) == 0:
        return
    if rename and (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS):
        raise OSError(code, os.strerror(code), str(old))
    # NFS cannot exchange. There a reader may find no folder for a moment, and still never half of one.
    aside = old.rename(_beside(old, "old"))
    new.rename(old)
    aside.rename(new)


def _carry_over(old: Path, new: Path, dropped: Collection[Path]) -> None:
    """Gives the new folder all that someone else has put in the old one. The lock stays the same file too."""
    for path in sorted(old.rglob("*")):
        is_folder, place = path.is_dir() and not path.is_symlink(), new / path.relative_to(old)
        if path not in dropped and not os.path.lexists(place) and not (is_folder and any(path.iterdir())):
            (place if is_folder else place.parent).mkdir(parents=True, exist_ok=True)
            try:
                if not is_folder:
                    os.link(path, place, follow_symlinks=False)
            except OSError:
                shutil.copy2(path, place, follow_symlinks=False)


def commit(
    staging: Path, entry: Path, dropped: Collection[Path], stage: str, inputs: Inputs, stats: dict[str, Any]
) -> None:
    """Puts a prepared folder in the place of the one that `entry` lies in. Its other files stay, but for `dropped`."""
    folder, everything = entry.parent, sorted(staging.rglob("*"))
    names = [path.relative_to(staging).as_posix() for path in everything if path.is_file()]
    written = folders.seal(staging, list(dict.fromkeys([entry.name, *names])), stage, inputs, stats, {})
    _carry_over(folder, staging, set(dropped))
    shutil.copymode(folder, staging)
    for each in (*filter(Path.is_dir, everything), staging):
        folders.sync(each)
    _exchange(staging, folder.resolve())
    folders.sync(staging.parent)
    for name, file in written.outputs.items():
        digests.note(folder / name, file["digest"])
