"""Lists every tensor of a weights file, with its digest."""

import functools
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from modelkiln import installed
from modelkiln.errors import KilnError
from modelkiln.store import code, digests, memo, open_files
from modelkiln.store.files import refuse_impostor, require_file
from modelkiln.util import progress
from modelkiln.util.dtypes import DTYPES
from modelkiln.util.threads import in_threads
from modelkiln.weights.expression import Entry, Header, Stored
from modelkiln.weights.formats import packed

_CODE = ("weights/formats/*.py", "weights/expression.py", "store/files.py", "util/dtypes.py")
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


@functools.cache
def readers_version(*more_code: str) -> str:
    """Digests the code and the library that read headers, and any more code that a remembered result depends on."""
    return digests.of_json([code.digest(*_CODE, *more_code), installed.version("gguf")])


def header_of(path: Path) -> Header:
    """Reads a file's header, and none of its tensors."""
    require_file(path)
    tensors, metadata = memo.remembered(path, "listed", _read_header, version=readers_version())
    return Header({name: Entry(*entry) for name, entry in tensors.items()}, metadata)


def _checksums(path: Path, kind: str, entries: Mapping[str, Entry]) -> dict[tuple[int, int], str]:
    """Returns the digests of some of a file's bytes, by their offset and length. No reader's fix can outdate those."""

    def read(_: Path) -> dict[str, list[Any]]:
        meter = progress.Meter("reading weights", sum(entry.length for entry in entries.values()))

        def with_checksum(entry: Entry) -> list[Any]:
            with open_files.open_unbuffered(path) as file:
                checksum = digests.of_span(file, entry.offset, entry.length)
            meter.advance(entry.length)
            return [*entry, checksum]

        return dict(zip(entries, in_threads(with_checksum, entries.values()), strict=True))

    rows = memo.remembered(path, kind, read, version=digests.VERSION)
    return {(offset, length): checksum for _, _, offset, length, *_, checksum in rows.values()}


def stored_tensors(path: Path) -> dict[str, Stored]:
    with memo.unchanged([path]):
        entries = dict(sorted(header_of(path).tensors.items(), key=lambda item: item[1].offset))
        checksums = _checksums(path, "stored", entries)
        # An earlier reader may have looked for some tensors elsewhere in the file.
        if moved := {name: entry for name, entry in entries.items() if (entry.offset, entry.length) not in checksums}:
            checksums |= _checksums(path, f"stored_{digests.of_json(moved)}", moved)
    file = str(path)
    return {name: Stored(file, name, *entry, checksums[entry.offset, entry.length]) for name, entry in entries.items()}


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

    return memo.remembered(path, f"values_{digests.of_json(name)}", read, version=readers_version("util/arrays.py"))
