"""Reads the header of a GGUF file, with the gguf library."""

import math
import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from modelkiln.errors import KilnError
from modelkiln.util.dtypes import DTYPES
from modelkiln.util.wording import shortened
from modelkiln.weights.expression import MAX_RANK, Entry, Header

MAX_HEADER_VALUES = 2_000_000
# ComfyUI-GGUF reshapes convolutions to fit the blocks, and keeps their shapes under this key.
_TRUE_SHAPE = "comfy.gguf.orig_shape."
_LONGEST_LIST_READ = 64
_SINGLE_VALUES = {*gguf.GGUFReader.gguf_scalar_to_np, gguf.GGUFValueType.STRING}


class _Reader(gguf.GGUFReader):
    """Skips vocabularies, on which the library would spend a gigabyte, and stops at a damaged count."""

    _values = 0

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_HEADER_VALUES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_VALUES:,} values")

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, length = int(self._get(orig_offs, np.uint32)[0]), int(self._get(orig_offs + 4, np.uint64)[0])
        if length <= _LONGEST_LIST_READ or kind not in _SINGLE_VALUES:
            return super()._get_field_parts(orig_offs, raw_type)
        self._count(length)
        end, data = orig_offs + 12, self.data.data
        if kind == gguf.GGUFValueType.STRING:
            for _ in range(length):
                end += 8 + struct.unpack_from("<Q", data, end)[0]
        else:
            end += self._get(end, self.gguf_scalar_to_np[gguf.GGUFValueType(kind)], length).nbytes
        return end - orig_offs, [], [], [gguf.GGUFValueType.ARRAY, gguf.GGUFValueType(kind)]

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._count(1)
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it is truncated")
        return super()._get(offset, dtype, count, override_order)


def _entry(reader: _Reader, tensor: gguf.ReaderTensor) -> Entry:
    stated = reader.get_field(_TRUE_SHAPE + tensor.name)
    shape = [int(size) for size in (stated.contents() if stated else tensor.shape[::-1])]
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) != tensor.n_elements:
        raise ValueError(f"{shortened(tensor.name)} has an impossible shape")
    return Entry(tensor.tensor_type.name, shape, int(tensor.data_offset), int(tensor.n_bytes))


def _metadata(reader: _Reader) -> dict[str, str]:
    """Returns the single values as text. A key with an underscore in front describes the file that this was made of."""
    found = {}
    for key, field in reader.fields.items():
        if field.types[0] in _SINGLE_VALUES and not key.startswith(("_", "tokenizer.")):
            is_text, value = field.types[0] == gguf.GGUFValueType.STRING, field.parts[-1]
            found[key] = value.tobytes().decode(errors="replace") if is_text else str(value[0])
    return found


def _can_unpack(kind: str) -> bool:
    code = gguf.GGMLQuantizationType[kind]
    try:
        gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[code][1], np.uint8), code)
    except NotImplementedError:
        return False
    return True


def read_header(path: Path) -> Header:
    try:
        reader = _Reader(path)
        tensors = {tensor.name: _entry(reader, tensor) for tensor in reader.tensors}
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError, struct.error) as error:
        raise KilnError(
            f"The gguf library cannot read {path}: {shortened(str(error))}. If the file is whole, run "
            "`pip install --upgrade gguf`; if not, download it again."
        ) from None
    if reader.endianess != gguf.GGUFEndian.LITTLE:
        raise KilnError(f"{path} is a big-endian GGUF file. Use the little-endian one, as most are.")
    blocks = {entry.dtype for entry in tensors.values()} - DTYPES.keys()
    if unknown := next((kind for kind in sorted(blocks) if not _can_unpack(kind)), None):
        raise KilnError(
            f"{path} has tensors of type {unknown}, which the gguf library cannot unpack. Use another "
            "quantization of the model, such as Q8_0, or its fp16 or bf16 original."
        )
    return Header(tensors, _metadata(reader))
