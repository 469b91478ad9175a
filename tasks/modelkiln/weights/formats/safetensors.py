"""Reads the header of a safetensors file.

The safetensors library maps the whole file and does not give out offsets, which streaming needs.
"""

import json
import math
from pathlib import Path
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.store import open_files
from modelkiln.util.dtypes import DTYPES
from modelkiln.util.wording import count, human_size, quoted
from modelkiln.weights.expression import MAX_RANK, Entry, Header

MAX_HEADER_BYTES = 16_000_000


def _damaged(path: Path, what: str) -> KilnError:
    return KilnError(f"{path} is not a sound safetensors file: {what}. Download or save it again.")


def _truncated(path: Path, size: int, expected: int) -> KilnError:
    return KilnError(
        f"{path} is truncated: it has {count(size, 'byte')} and should have {expected:,} or more. Download it again."
    )


def _entry(path: Path, name: str, entry: Any, start: int) -> Entry:
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        sound = (
            isinstance(dtype, str)
            and isinstance(shape, list)
            and len(shape) <= MAX_RANK
            and all(type(number) is int and 0 <= number < 2**48 for number in (*shape, begin, end))
            and begin <= end
            and (dtype not in DTYPES or math.prod(shape) * DTYPES[dtype].size == end - begin)
        )
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:
        raise _damaged(path, f"the type, shape and offsets of {quoted(name)} do not agree")
    return Entry(dtype, shape, start + begin, end - begin)


def read_header(path: Path) -> Header:
    size = path.stat().st_size
    with open_files.open_shared(path) as file:
        length = int.from_bytes(file.read(8), "little")
        if size < 10:
            raise _truncated(path, size, 10)
        if length > MAX_HEADER_BYTES:
            raise _damaged(path, f"its header claims {length:,} bytes, and the limit is {human_size(MAX_HEADER_BYTES)}")
        if 8 + length > size:
            raise _truncated(path, size, 8 + length)
        try:
            header = json.loads(file.read(length))
            metadata = {key: str(value) for key, value in (header.pop("__metadata__", None) or {}).items()}
        except (ValueError, RecursionError, AttributeError, TypeError):
            raise _damaged(path, "its header is not a JSON object") from None

    index = {name: _entry(path, name, entry, 8 + length) for name, entry in header.items()}
    end = 8 + length
    for name, entry in sorted(index.items(), key=lambda item: (item[1].offset, item[1].length)):
        if entry.offset < end:
            raise _damaged(path, f"{quoted(name)} overlaps another tensor")
        end = entry.offset + entry.length
    if end > size:
        raise _truncated(path, size, end)
    return Header(index, metadata)
