"""Opens, replaces and removes files so that a reader and a writer do not stop each other, on Windows too.

Windows neither replaces nor deletes a file that is open or mapped, but it renames one if its readers allow that. Such
a file is therefore set aside under a name of ours, and deleted once nothing has it open.
"""

import contextlib
import io
import os
import re
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

if sys.platform == "win32":
    from modelkiln.util import windows

_ASIDE = ".modelkiln-replaced-"
_ASIDE_NAME = re.compile(re.escape(_ASIDE) + "[0-9a-f]{16}")
_SLOW_TO_FREE = 2**20
_PAUSES = (0.01, 0.03, 0.1, 0.3, 1, 2)
"""A virus scanner opens each new file for a moment, so a rename is tried again after these seconds."""


def open_unbuffered(path: Path) -> io.FileIO:
    """Opens a file for reading. Other programs can still rename or delete it."""
    if sys.platform == "win32":
        return io.FileIO(path, opener=lambda name, _: windows.open_shared(name))
    return io.FileIO(path)


def open_shared(path: Path) -> io.BufferedReader:
    return io.BufferedReader(open_unbuffered(path))


def _patiently(attempt: Callable[[], object]) -> None:
    for pause in _PAUSES:
        try:
            attempt()
            return
        except PermissionError:
            time.sleep(pause)
    attempt()


def require_replaceable(files: Iterable[Path]) -> None:
    """Raises PermissionError if another program holds one of these files, so that a change need not stop halfway."""
    if sys.platform == "win32":
        for file in files:
            with contextlib.suppress(FileNotFoundError):
                _patiently(partial(windows.require_renameable, file))


def _set_aside(file: Path, folder: Path) -> Path:
    aside = folder / f"{_ASIDE}{os.urandom(8).hex()}"
    try:
        _patiently(partial(file.replace, aside))
    except OSError as error:
        error.filename2 = None  # A message would otherwise give the new name.
        raise
    return aside


def _delete_if_closed(aside: Path) -> None:
    if sys.platform == "win32":
        with contextlib.suppress(OSError):
            if not os.access(aside, os.W_OK):
                aside.chmod(stat.S_IWRITE)  # Windows does not delete a read-only file.
            windows.delete_if_closed(aside)


def remove(file: Path, aside_in: Path | None = None) -> None:
    """Removes a file if it is there. One that has to be set aside goes in its own folder, or in `aside_in`."""
    if sys.platform != "win32" or file.is_symlink() or file.is_dir():
        file.unlink(missing_ok=True)
        return
    with contextlib.suppress(FileNotFoundError):
        _delete_if_closed(_set_aside(file, aside_in or file.parent))


def _replace_on_windows(new: Path, old: Path) -> None:
    try:
        new.replace(old)
        return
    except PermissionError:
        if old.is_dir():
            raise
    aside = _set_aside(old, old.parent) if old.exists() else None
    try:
        _patiently(partial(new.replace, old))
    except OSError:
        if aside:
            aside.replace(old)
        raise
    if aside:
        _delete_if_closed(aside)


def replace(new: Path, old: Path) -> None:
    """Renames a file over another. Whoever has the old one open goes on reading that."""
    if sys.platform == "win32":
        _replace_on_windows(new, old)
        return
    # A large file is held open, so that its gigabytes are freed in the background.
    is_large = old.is_file() and old.stat().st_size >= _SLOW_TO_FREE
    held = os.open(old, os.O_RDONLY) if is_large and os.access(old, os.R_OK) else None
    try:
        new.replace(old)
    finally:
        if held is not None:
            threading.Thread(target=os.close, args=[held]).start()


def _set_aside_in(folder: Path, depth: str) -> Iterator[Path]:
    return (file for file in folder.glob(f"{depth}{_ASIDE}*") if _ASIDE_NAME.fullmatch(file.name))


def remove_set_aside(folder: Path) -> None:
    """Deletes the files that were set aside in a folder or below it, and that nothing has open any more."""
    if sys.platform == "win32":
        for aside in list(_set_aside_in(folder, "**/")):
            _delete_if_closed(aside)


def current_path(file: io.BufferedReader, path: Path) -> Path | None:
    """Returns a path by which to open again a file that was opened at `path`, and may have been replaced since."""
    if sys.platform == "linux":
        return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")
    for candidate in (path, *_set_aside_in(path.parent, "")):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(file.fileno()), candidate.stat()):
                return candidate
    return None
