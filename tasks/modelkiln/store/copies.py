"""Copies a file without storing it twice, where the file system allows that."""

import contextlib
import shutil
import sys
from pathlib import Path

from modelkiln.store import folders

# `fcntl` has this name from Python 3.12 on.
_FICLONE = 0x40049409


def _reflinked(source: Path, copy: Path) -> bool:
    if sys.platform == "linux":
        import fcntl

        with source.open("rb") as old, copy.open("xb") as new, contextlib.suppress(OSError):
            fcntl.ioctl(new, _FICLONE, old.fileno())
            return True
        copy.unlink()
    return False


def clone(source: Path, copy: Path, may_link: bool = False) -> None:
    """Makes a new file: a reflink, which a write to either parts from the other, or else a hard link or a full copy."""
    if _reflinked(source, copy):
        return
    with contextlib.suppress(OSError):
        if may_link:
            return copy.hardlink_to(source.resolve())
    folders.require_space(copy.parent, source.stat().st_size, copy.name)
    copy.touch()
    with folders.flushing(copy):
        shutil.copyfile(source, copy)
