"""Copies a file without storing it twice, where the file system allows that."""

import contextlib
import shutil
import sys
from pathlib import Path

from modelkiln.store import folders, memo
from modelkiln.store.manifest import Manifest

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


def clone_outputs(record: Manifest, folder: Path, staging: Path, may_link: bool = False) -> Manifest | None:
    """Clones a manifest's files out of a folder that is not locked. Returns None if any is changed, or changes."""
    with contextlib.suppress(FileNotFoundError, memo.ChangedWhileRead):
        for name in record.outputs:
            source, copy = folder / name, staging / name
            before = memo.stamp(source)
            if record.damage(folder, [name]):
                return None
            clone(source, copy, may_link)
            after = memo.stamp(source)
            if before != after and not (copy.samefile(source) and memo.differs_only_by_links(before, after)):
                return None
        return record
    return None
