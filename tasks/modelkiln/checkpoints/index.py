"""Lists every tensor of a weights file, with its digest."""

import os
import re
from pathlib import Path
from typing import Any

from modelkiln import progress
from modelkiln.checkpoints.tensors import Entry, Header, Stored
from modelkiln.errors import KilnError
from modelkiln.store import digests, memo
from modelkiln.store.files import refuse_impostor, require_file

_READERS = min(4, os.cpu_count() or 1)
UNQUANTIZED = "Use the fp16, bf16 or fp32 original."
# Read as plain weights, the tensors beside these would give wrong numbers and no error.
_QUANTIZED = {
    "bitsandbytes": re.compile(r"\.(quant_state\.bitsandbytes__\w+|absmax|SCB)$"),
    "scaled fp8": re.compile(r"(^|\.)(scaled_fp8|scale_weight|weight_scale|weight_scale_inv|comfy_quant)$"),
}


def is_pickle(path: Path) -> bool:
    """Tells a PyTorch file from a safetensors file by its content, as files are renamed freely."""
    from modelkiln.checkpoints import pickles

    with path.open("rb") as file:
        refuse_impostor(path, start := file.read(256))
    if start.startswith(b"GGUF"):
        raise KilnError(f"{path} is a GGUF file, whose quantized weights cannot be built. {UNQUANTIZED}")
    # A safetensors header opens at byte 8.
    return start[8:9] != b"{" and (start.startswith(pickles.STARTS) or path.suffix in pickles.SUFFIXES)


def _read_header(path: Path) -> Header:
    from modelkiln.checkpoints import pickles, safetensors

    header = pickles.read_header(path) if is_pickle(path) else safetensors.read_header(path)
    for kind, pattern in _QUANTIZED.items():
        if name := next(filter(pattern.search, header.tensors), None):
            raise KilnError(f"{path} is quantized with {kind} (it has {name}), which cannot be built. {UNQUANTIZED}")
    return header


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
        with path.open("rb", buffering=0) as file:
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
