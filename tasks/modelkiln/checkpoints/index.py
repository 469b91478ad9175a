"""Every tensor of a weights file, with its digest."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from modelkiln.checkpoints import safetensors
from modelkiln.checkpoints.files import require_file
from modelkiln.checkpoints.tensors import Index, Stored
from modelkiln.store import digests, memo

_READERS = min(4, os.cpu_count() or 1)


def _with_digests(path: Path) -> Index:
    index = safetensors.read_header(path)

    def add_digest(entry: list[int | str]) -> None:
        with path.open("rb", buffering=0) as file:
            entry.append(digests.of_span(file, int(entry[2]), int(entry[3])))

    pool = ThreadPoolExecutor(_READERS)
    try:
        list(pool.map(add_digest, sorted(index.values(), key=lambda entry: entry[2])))
    finally:
        pool.shutdown(cancel_futures=True)
    return index


def stored_tensors(path: Path) -> dict[str, Stored]:
    require_file(path)
    file = str(path)
    return {name: Stored(file, *entry) for name, entry in memo.remembered(path, "tensors", _with_digests).items()}
