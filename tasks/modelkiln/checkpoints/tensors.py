"""Where a tensor lies in a file."""

from collections.abc import Sequence
from typing import Any, NamedTuple

ITEM_SIZES = {
    **dict.fromkeys(("F64", "I64", "U64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL"), 1),
}
FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")

Index = dict[str, list[Any]]
"""A file's tensors: name → [dtype, shape, offset, length]."""


class Stored(NamedTuple):
    file: str
    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    digest: str

    @property
    def identity(self) -> str:
        """The same for the same values, wherever they lie."""
        return f"{self.dtype}:{self.digest}"
