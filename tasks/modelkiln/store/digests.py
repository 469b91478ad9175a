"""Computes content digests. They guard against accidents, not against forgery."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from modelkiln.store import memo, open_files
from modelkiln.store.files import read_small

VERSION = 1
"""Raise it whenever the same bytes would get another digest, and every file is read again. A test checks that."""
PIECE = 4 * 2**20
_QUICKER_TO_READ = 2**18
_ENCODER = json.JSONEncoder(sort_keys=True, check_circular=False)


def new() -> xxhash.xxh3_128:
    return xxhash.xxh3_128()


def of_bytes(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def of_json(value: Any) -> str:
    return of_bytes(_ENCODER.encode(value).encode())


def of_span(file: BinaryIO, offset: int, length: int) -> str:
    digest, buffer = new(), memoryview(bytearray(min(length, 2**20)))
    file.seek(offset)
    while length and (count := file.readinto(buffer[: min(length, len(buffer))])):  # type: ignore[attr-defined]
        digest.update(buffer[:count])
        length -= count
    return digest.hexdigest()


def read_whole(path: Path) -> str:
    with open_files.open_unbuffered(path) as file:
        return of_span(file, 0, path.stat().st_size)


def of_file(path: Path, size: int | None = None) -> str:
    """Returns a file's digest, which for a large one is remembered. `size` spares asking for that again."""
    if (path.stat().st_size if size is None else size) < _QUICKER_TO_READ:
        return of_bytes(read_small(path))
    while True:
        before = memo.stamp(path)
        try:
            return memo.remembered(path, "digest", read_whole, version=VERSION)
        except memo.ChangedWhileRead:
            # Another model may have linked to an engine meanwhile.
            if not memo.differs_only_by_links(before, memo.stamp(path)):
                raise


def note(path: Path, digest: str) -> None:
    """Spares the next reader the work, for a file that this process has just put in place."""
    if path.stat().st_size >= _QUICKER_TO_READ:
        memo.remember(path, "digest", digest, version=VERSION)
