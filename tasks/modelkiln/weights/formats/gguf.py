"""Reads the header of a GGUF file, with the gguf library."""

import math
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


class _Reader(gguf.GGUFReader):
    """Stops where the library would go on making empty values for as long as a damaged count says."""

    _values = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._values += 1
        if self._values > MAX_HEADER_VALUES:
            raise ValueError(f"its header is over the limit of {MAX_HEADER_VALUES:,} values")
        if offset + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise ValueError("it is truncated")
        return super()._get(offset, dtype, count, override_order)


def _entry(reader: _Reader, tensor: gguf.ReaderTensor) -> Entry:
    stated = reader.get_field(_TRUE_SHAPE + tensor.name)
    shape = [int(size) for size in (stated.contents() if stated else tensor.shape[::-1])]
    if len(shape) > MAX_RANK or min(shape, default=0) < 0 or math.prod(shape) != tensor.n_elements:
        raise ValueError(f"{shortened(tensor.name)} has an impossible shape")
    return Entry(tensor.tensor_type.name, shape, int(tensor.data_offset), int(tensor.n_bytes))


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
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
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
    return Header(tensors, {})
