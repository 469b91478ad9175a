"""Moves files to and from any storage that fsspec can name, with a bounded wait."""

import contextlib
import errno
import math
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from modelkiln.errors import KilnError
from modelkiln.util.threads import Background
from modelkiln.util.wording import is_url

# Left to itself, s3fs holds ten pieces of 50 MB.
_PIECE, _PIECES_AT_ONCE = 8 * 2**20, 4
_SLOWEST_CLOSE = 20e6
"""This rate is in bytes a second."""
_OUR_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
Count = Callable[[int], None]


class Unreachable(Exception):
    """Says in our own words why a transfer failed, as a library's may quote a URL or header with a credential."""


class StoredFile(NamedTuple):
    name: str
    size: int
    written: float


class _TooLong(Exception):
    pass


def _cause(error: Exception) -> str:
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return "access was refused; check the credentials"
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    return os.strerror(error.errno) if isinstance(error, OSError) and error.errno in _OUR_DISK else type(error).__name__


@contextlib.contextmanager
def _as_unreachable() -> Iterator[None]:
    try:
        yield
    except (KilnError, Unreachable):
        raise
    except Exception as error:
        raise Unreachable(_cause(error)) from None


def _copy(source: Any, sink: Any, count: Count) -> None:
    while piece := source.read(_PIECE):
        count(len(piece))
        sink.write(piece)


def _callback(count: Count) -> Any:
    from fsspec.callbacks import Callback

    class Counter(Callback):
        def relative_update(self, inc: int = 1) -> None:
            count(inc)

    return Counter()


def _put_to_s3(system: Any, path: Path, remote: str, count: Count) -> None:
    from s3fs.core import MAX_UPLOAD_PARTS

    # s3fs keeps to that limit only with its own size of piece.
    piece = max(_PIECE, math.ceil(path.stat().st_size / MAX_UPLOAD_PARTS))
    system.put_file(str(path), remote, callback=_callback(count), chunksize=piece, max_concurrency=_PIECES_AT_ONCE)


def _get_from_s3(system: Any, remote: str, path: Path, most: int, count: Count) -> None:
    """Downloads in the two ways in which s3fs repeats a read that breaks off. Its parallel `get_file` does not."""
    if most <= 2 * _PIECE:
        system.get_file(remote, str(path), callback=_callback(count), max_concurrency=1)
        return
    size, batch = system.info(remote, refresh=True)["size"], _PIECE * _PIECES_AT_ONCE
    with path.open("wb") as sink:
        for first in range(0, size, batch):
            starts = range(first, min(first + batch, size), _PIECE)
            ends = [min(start + _PIECE, size) for start in starts]
            for piece in system.cat_ranges([remote] * len(starts), starts, ends, on_error="raise"):
                count(len(piece))
                sink.write(piece)


class Storage:
    def __init__(self, url: str, patience: float) -> None:
        """Connects on first use. A transfer may make no progress for `patience` seconds."""
        self._url, self._patience = url, patience

    def _require_driver(self) -> None:
        import fsspec

        for protocol in re.findall(r"(?:^|::)([\w+]+)(?=::|://)", self._url) if is_url(self._url) else ():
            try:
                fsspec.get_filesystem_class(protocol)
            except ValueError:
                raise KilnError(
                    f"cache: fsspec knows no {protocol}://. Give a folder, or a URL such as s3://…"
                ) from None
            except ImportError as error:
                cure = 'In the modelkiln checkout, run: pip install ".[s3]"' if protocol == "s3" else error
                raise KilnError(f"cache: {protocol}:// needs a package that is not installed. {cure}") from None

    @cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        if not is_url(self._url):
            return fsspec.filesystem("file"), Path(self._url).as_posix()
        system, root = fsspec.core.url_to_fs(self._url)
        if system.async_impl:
            # Or each connection that breaks would print a traceback. The transfer itself reports the failure.
            system.loop.set_exception_handler(lambda loop, context: None)
        return system, root.rstrip("/")

    def _path_of(self, name: str) -> str:
        system, root = self._opened
        if "http" not in system.protocol:
            return f"{root}/{name}"
        # The query may be a signature, which every request needs.
        url = urlsplit(root)
        return url._replace(path=f"{url.path.rstrip('/')}/{name}", fragment="").geturl()

    def _bounded(self, transfer: Callable[[Count], None], count: Count, to_store: int = 0) -> None:
        """Transfers in a thread that can be left behind: each file system has its own timeouts and retries, or none."""
        self._require_driver()
        deadline = time.monotonic() + self._patience
        sent, is_abandoned = 0, False

        def note(size: int) -> None:
            nonlocal deadline, sent
            if is_abandoned:
                raise Unreachable
            sent += size
            # Closing a large file, or joining its parts, shows no progress.
            deadline = time.monotonic() + self._patience + (to_store / _SLOWEST_CLOSE if sent >= to_store else 0)
            count(size)

        thread = Background(lambda: transfer(note))
        try:
            while thread.is_alive():
                if (left := deadline - time.monotonic()) <= 0:
                    raise Unreachable(f"no answer for {self._patience:g} s")
                thread.join(left)
        finally:
            is_abandoned = True
        if thread.failure:
            raise thread.failure

    def download(self, name: str, path: Path, most: int, count: Count = lambda size: None) -> bool:
        """Downloads a file. Returns False if there is none, or it is longer than `most` bytes."""
        received = 0

        def limited(size: int) -> None:
            nonlocal received
            if (received := received + size) > most:
                raise _TooLong
            count(size)

        def transfer(note: Count) -> None:
            system, remote = self._opened[0], self._path_of(name)
            if "s3" in system.protocol:
                _get_from_s3(system, remote, path, most, note)
            elif system.async_impl:
                system.get_file(remote, str(path), callback=_callback(note))
            else:
                with system.open(remote, "rb") as source, path.open("wb") as sink:
                    _copy(source, sink, note)

        try:
            self._bounded(transfer, limited)
        except (FileNotFoundError, IsADirectoryError, _TooLong):
            return False
        except (KilnError, Unreachable):
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _OUR_DISK:
                raise OSError(error.errno, os.strerror(error.errno), str(path)) from None
            raise Unreachable(_cause(error)) from None
        return True

    def upload(self, path: Path, name: str, count: Count = lambda size: None) -> None:
        """Uploads a file, which appears whole or not at all."""

        def transfer(note: Count) -> None:
            system, remote = self._opened[0], self._path_of(name)
            if "s3" in system.protocol:
                _put_to_s3(system, path, remote, note)
                return
            if system.async_impl:  # An object store, where a write is whole by itself.
                system.put_file(str(path), remote, callback=_callback(note))
                return
            system.makedirs(remote.rpartition("/")[0], exist_ok=True)
            partial = f"{remote}.partial-{os.urandom(8).hex()}"
            try:
                with path.open("rb") as source, system.open(partial, "wb") as sink:
                    _copy(source, sink, note)
                system.mv(partial, remote)
            except Exception:
                with contextlib.suppress(Exception):
                    system.rm_file(partial)
                raise

        size = path.stat().st_size
        with _as_unreachable():
            self._bounded(transfer, count, size)

    def files(self, folder: str) -> list[StoredFile]:
        """Lists all the files below a folder."""
        found: list[StoredFile] = []

        def transfer(note: Count) -> None:
            system, root = self._opened
            for path, details in system.find(f"{root}/{folder}", detail=True).items():
                with contextlib.suppress(FileNotFoundError):
                    name = path.removeprefix(root).lstrip("/")
                    found.append(StoredFile(name, details["size"], system.modified(path).timestamp()))
                note(0)

        with _as_unreachable():
            self._bounded(transfer, lambda size: None)
        return found

    def remove(self, folder: str, names: Sequence[str]) -> None:
        """Removes files in the order given, and then their folder if that is empty."""

        def transfer(note: Count) -> None:
            system, root = self._opened
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    system.rm_file(f"{root}/{name}")
                note(0)
            if not system.async_impl:
                with contextlib.suppress(OSError):
                    system.rmdir(f"{root}/{folder}")

        with _as_unreachable():
            self._bounded(transfer, lambda size: None)
