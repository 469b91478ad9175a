"""Lists every tensor of a weights file, with its digest."""

import importlib
import os
from pathlib import Path
from typing import Any, Literal

from modelkiln.errors import KilnError
from modelkiln.store import digests, memo, open_files
from modelkiln.store.files import refuse_impostor, require_file
from modelkiln.util import progress
from modelkiln.util.dtypes import DTYPES
from modelkiln.weights.expression import Entry, Header, Stored
from modelkiln.weights.formats import packed

_READERS = min(4, os.cpu_count() or 1)
_SAFETENSORS_SUFFIXES = (".safetensors", ".sft")


def format_of(path: Path) -> Literal["safetensors", "pickles", "gguf"]:
    """Tells a file's format by its content, as files are renamed freely. The result names the module that reads it."""
    from modelkiln.weights.formats import pickles

    with open_files.open_shared(path) as file:
        refuse_impostor(path, start := file.read(256))
    if start.startswith(b"GGUF"):
        return "gguf"
    # A safetensors header opens at byte 8.
    if start[8:9] != b"{" and start.startswith(pickles.STARTS):
        return "pickles"
    if start[8:9] == b"{" or path.suffix in _SAFETENSORS_SUFFIXES:
        return "safetensors"
    raise KilnError(
        f"{path} is an unknown kind of file: it does not begin as a safetensors, PyTorch or GGUF file does. "
        "Name a file of weights in one of those formats."
    )


def _read_header(path: Path) -> Header:
    reader = importlib.import_module(f"modelkiln.weights.formats.{format_of(path)}")
    return packed.checked(path, reader.read_header(path))


def header_of(path: Path) -> Header:
    """Reads a file's header, and none of its tensors."""
    require_file(path)
    tensors, metadata = memo.remembered(path, "listed", _read_header)
    return Header({name: Entry(*entry) for name, entry in tensors.items()}, metadata)


def _with_checksums(path: Path) -> dict[str, list[Any]]:
    from concurrent.futures import ThreadPoolExecutor

    entries = dict(sorted(header_of(path).tensors.items(), key=lambda item: item[1].offset))
    meter = progress.Meter("reading weights", sum(entry.length for entry in entries.values()))

    def with_checksum(entry: Entry) -> list[Any]:
        with open_files.open_unbuffered(path) as file:
            checksum = digests.of_span(file, entry.offset, entry.length)
        meter.advance(entry.length)
        return [*entry, checksum]

    pool = ThreadPoolExecutor(_READERS)
    try:
        return dict(zip(entries, pool.map(with_checksum, entries.values()), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def stored_tensors(path: Path) -> dict[str, Stored]:
    require_file(path)
    file, rows = str(path), memo.remembered(path, "stored", _with_checksums)
    return {name: Stored(file, name, *row) for name, row in rows.items()}


def values_of(path: Path, name: str) -> list[float]:
    """Returns the values of a tensor that holds a few numbers which configure a model."""

    def read(_: Path) -> list[float]:
        import numpy as np

        from modelkiln.util.arrays import numpy_dtype

        entry = header_of(path).tensors[name]
        if entry.dtype in DTYPES and 0 < entry.length <= 4096 and not entry.strides:
            dtype = np.dtype(numpy_dtype(entry.dtype))
            values = np.fromfile(path, dtype, entry.length // dtype.itemsize, offset=entry.offset).astype(np.float64)
            if np.isfinite(values).all():
                return [-value if entry.negated else value for value in values.tolist()]
        raise KilnError(
            f"{name} in {path} should hold a few finite numbers, and does not. Download or save the file again."
        )

    return memo.remembered(path, f"values_{digests.of_json(name)}", read)
