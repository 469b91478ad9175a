"""Where a tensor lies in a file."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from modelkiln.store import digests

ITEM_SIZES = {
    **dict.fromkeys(("F64", "I64", "U64"), 8),
    **dict.fromkeys(("F32", "I32", "U32"), 4),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 2),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL"), 1),
}
FLOATS = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2")
MAX_RANK = 8

Move = Sequence[Any]
"""A rearrangement of values: ["strides", shape, strides], ["shape", shape], ["rows", ranges] or ["transpose"]."""


class Header(TypedDict):
    tensors: dict[str, list[Any]]
    """Name → [dtype, shape, offset, length, moves]."""
    metadata: dict[str, str]


class Stored(NamedTuple):
    file: str
    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    moves: Sequence[Move]
    """What turns the bytes in the file into this tensor; nothing, for most."""
    digest: str
    """Of the bytes in the file."""

    @property
    def identity(self) -> str:
        """The same for the same values, wherever they lie."""
        return f"{self.dtype}:{digests.of_json([self.digest, self.moves]) if self.moves else self.digest}"

    def moved(self, shape: Sequence[int], moves: Sequence[Move]) -> "Stored":
        first = [["shape", self.shape]] if moves else []
        return self._replace(shape=shape, moves=[*self.moves, *first, *moves])
