"""Changes a folder safely: there is one writer at a time, and files appear whole or not at all."""

import contextlib
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.errors import KilnError
from modelkiln.store import digests, manifest, open_files
from modelkiln.store.manifest import Inputs, Manifest
from modelkiln.util.wording import human_size

if TYPE_CHECKING:
    import filelock

LOCK = ".lock"
_PARTIAL = ".partial-"
_STAGING = re.compile(r"\.partial-modelkiln-[0-9a-f]{16}")


@contextlib.contextmanager
def _lock(path: Path) -> Iterator["filelock.BaseFileLock"]:
    """Gives a lock, having taken it if it is free. It is released when the block ends."""
    import filelock

    # On Windows, filelock would delete a folder's lock, which shows that modelkiln has built there.
    is_kept = sys.platform == "win32" and path.name == LOCK
    lock = filelock.FileLock(path, thread_local=False, preserve_lock_file=is_kept)
    try:
        with contextlib.suppress(filelock.Timeout):
            lock.acquire(blocking=False)
        yield lock
    finally:
        lock.release()
        if is_kept:
            remove_lock_if_alone(path.parent)  # Windows refuses that while anyone has the lock open.


@contextlib.contextmanager
def locked(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds a lock, which the system drops when its holder dies, however it dies."""
    with _lock(path) as lock:
        if not lock.is_locked:
            on_wait()
            lock.acquire()
        yield


@contextlib.contextmanager
def locked_once(path: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Holds a lock that is needed only once, and so leaves no file behind."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path, on_wait):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                path.unlink()


@contextlib.contextmanager
def locked_if_free(path: Path) -> Iterator[bool]:
    """Holds a lock if nobody else does, and says whether it is held."""
    with _lock(path) as lock:
        yield lock.is_locked


def is_locked(path: Path) -> bool:
    with locked_if_free(path) as is_ours:
        return not is_ours


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def remove_lock_if_alone(folder: Path) -> None:
    """Removes a held lock from a folder that has nothing else. A lock with any content is another program's."""
    with contextlib.suppress(OSError):
        if list(folder.iterdir()) == [lock := folder / LOCK] and not lock.stat().st_size:
            lock.unlink()


def remove(folder: Path, files: Sequence[Path]) -> None:
    """Removes files from a folder whose lock is held. What that leaves empty goes too, and at last the lock."""
    remove_leftovers(folder)
    for file in files:
        open_files.remove(file)
        for inner in file.parents[: len(file.relative_to(folder).parts) - 1]:
            remove_if_empty(inner)
    remove_lock_if_alone(folder)


def displace(files: Sequence[Path], folder: Path) -> None:
    """Removes files for good, in the order given, before others take their place in a locked folder."""
    for file in files:
        open_files.remove(file)
        if file.parent != folder:
            remove_if_empty(file.parent)
    if files:
        sync(folder)


def holds_a_request(folder: Path) -> bool:
    """Says whether a folder has a request to one of our workers, which shows that it is a staging folder."""
    request = folder / "request.pickle"
    with contextlib.suppress(OSError):
        if request.is_file() and not folder.is_symlink():
            with request.open("rb") as file:
                return b"modelkiln." in file.read(64)
    return False


def _is_staging(folder: Path) -> bool:
    # The names that earlier releases gave their staging folders could be a user's.
    return bool(_STAGING.fullmatch(folder.name)) or holds_a_request(folder)


def remove_leftovers(folder: Path) -> None:
    """Removes what killed builds left in a folder whose lock is held, and the files that were in use until now."""
    open_files.remove_set_aside(folder)
    for leftover in filter(_is_staging, folder.glob(_PARTIAL + "*")):
        shutil.rmtree(leftover, ignore_errors=True)


def sweep(root: Path, pattern: str) -> None:
    """Removes what killed builds left in the folders that match, sparing those in use."""
    for folder in {leftover.parent for leftover in root.glob(f"{pattern}/{_PARTIAL}*") if _is_staging(leftover)}:
        with contextlib.suppress(OSError), locked_if_free(folder / LOCK) as is_ours:
            if is_ours:
                remove_leftovers(folder)


@contextlib.contextmanager
def claimed(folder: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Locks a folder, and gives an empty one inside it in which to prepare files."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder / LOCK, on_wait):
        remove_leftovers(folder)
        staging = folder / f"{_PARTIAL}modelkiln-{os.urandom(8).hex()}"
        # On Windows, a file would stay private after it had left a private folder.
        staging.mkdir(mode=0o777 if sys.platform == "win32" else 0o700)
        try:
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def is_writable(folder: Path) -> bool:
    return (existing := _nearest_existing(folder)).is_dir() and os.access(existing, os.W_OK)


def free_space(folder: Path) -> int:
    return shutil.disk_usage(_nearest_existing(folder)).free


def require_space(folder: Path, size: int, what: str) -> None:
    if (free := free_space(folder)) < size:
        raise KilnError(
            f"Not enough disk space: {what} needs {human_size(size)} and {_nearest_existing(folder)} has "
            f"{human_size(free)} free. Free some space and run again."
        )


def sync(path: Path) -> None:
    if sys.platform == "win32":
        if path.is_dir():
            return
        # Without O_BINARY, opening a file would cut off a last byte of 0x1A.
        descriptor = os.open(path, os.O_RDWR | os.O_BINARY)
    else:
        descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def flushing(path: Path) -> Iterator[None]:
    """Keeps the disk busy while a large file is written, so that its final sync has little left to do."""
    from concurrent.futures import ThreadPoolExecutor

    def flush() -> None:
        while not done.wait(0.02):
            sync(path)

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        flushed = pool.submit(flush)
        try:
            yield
        finally:
            done.set()
    flushed.result()


def replace_text(path: Path, text: str) -> None:
    """Writes a file whole, under a lock: the next write reuses the name of a file that a kill left behind."""
    prepared = path.with_name(f".{path.name}.modelkiln-partial")
    try:
        prepared.write_text(text, encoding="utf-8", newline="\n")
        sync(prepared)
        open_files.replace(prepared, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        prepared.unlink(missing_ok=True)


def seal(
    staging: Path,
    names: Sequence[str],
    stage: str,
    inputs: Inputs,
    stats: dict[str, Any],
    known: Mapping[str, str],
    others: Mapping[str, dict[str, Any]] = {},
) -> Manifest:
    """Puts prepared files on the disk, and writes their manifest beside the first. It has the `others` entries too."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as disk:
        synced = disk.map(sync, [staging / name for name in names])
        found = {name: known.get(name) or digests.read_whole(staging / name) for name in names}
        list(synced)
    records = {name: {"size": (staging / name).stat().st_size, "digest": found[name]} for name in names}
    record = manifest.path_for(staging / names[0])
    written = Manifest(stage, digests.of_json(inputs), inputs, {**records, **others}, stats)
    written.write(record)
    sync(record)
    return written


def commit(
    staging: Path,
    outputs: Sequence[Path],
    stage: str,
    inputs: Inputs,
    stats: dict[str, Any],
    known: Mapping[str, str] = {},
) -> Manifest:
    """Moves prepared files into place, then their manifest. The first output is the one that others open."""
    entry, folder = outputs[0], outputs[0].parent
    names = [output.relative_to(folder).as_posix() for output in outputs]
    written = seal(staging, names, stage, inputs, stats, known)
    open_files.require_replaceable([*outputs, manifest.path_for(entry)])
    if len(outputs) > 1:
        # So that it is never seen beside another build's files.
        open_files.remove(entry)
    for name in reversed(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        open_files.replace(staging / name, folder / name)
        digests.note(folder / name, written.outputs[name]["digest"])
    open_files.replace(manifest.path_for(staging / entry.name), manifest.path_for(entry))
    for changed in {output.parent for output in outputs}:
        sync(changed)
    return written
