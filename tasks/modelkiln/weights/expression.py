"""Describes each weight as an expression over stored tensors. `export` evaluates it, and its digest goes into keys.

Every node has a `dtype`, a `shape` and a `digest`. Equal digests mean equal values, wherever the files lie.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from modelkiln.store import digests

MAX_RANK = 8


class Entry(NamedTuple):
    """Says where a tensor lies in its file. `strides` is None for one whose values are in order."""

    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    strides: Sequence[int] | None = None
    negated: bool = False


class Header(NamedTuple):
    tensors: dict[str, Entry]
    metadata: dict[str, str]


class Stored(NamedTuple):
    """Stands for a tensor as it is in a file."""

    file: str
    name: str
    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    strides: Sequence[int] | None
    negated: bool
    checksum: str
    """This is the digest of its bytes."""

    @property
    def digest(self) -> str:
        if self.strides or self.negated:
            return f"{self.dtype}:{digests.of_json([self.checksum, self.shape, self.strides, self.negated])}"
        return f"{self.dtype}:{self.checksum}"


class Held(NamedTuple):
    """Stands for a tensor of a file that this process holds open, and that may have lost its path."""

    file: str
    name: str
    dtype: str
    shape: Sequence[int]
    digest: str
    read: Callable[[], Any]


class Reshaped:
    """Stands for a tensor's values, in their order, under another shape."""

    def __init__(self, source: "Tensor", shape: Sequence[int]) -> None:
        self.source, self.shape = source, shape
        self.dtype: str = source.dtype
        self.digest: str = source.digest


class Rows:
    """Joins some ranges of a tensor's rows, in the order given."""

    def __init__(self, source: "Tensor", ranges: Sequence[Sequence[int]]) -> None:
        self.source, self.ranges = source, ranges
        self.dtype: str = source.dtype
        self.shape: Sequence[int] = [sum(stop - start for start, stop in ranges), *source.shape[1:]]
        self.digest: str = _digest(self, source.digest, source.shape, ranges)


class Transposed:
    def __init__(self, source: "Tensor") -> None:
        self.source = source
        self.dtype: str = source.dtype
        self.shape: Sequence[int] = source.shape[::-1]
        self.digest: str = _digest(self, source.digest, source.shape)


class Computed(NamedTuple):
    """Stands for the fp32 result of one of the functions in `operations`, which make these."""

    operation: str
    operands: tuple[Any, ...]
    shape: Sequence[int]
    digest: str
    dtype: str = "F32"


Tensor = Stored | Held | Reshaped | Rows | Transposed | Computed


def _digest(node: Tensor, *operands: object) -> str:
    return f"{node.dtype}:{digests.of_json([type(node).__name__, *operands])}"


def columns(tensor: Tensor) -> int:
    """Returns the length of a tensor's rows, when all its axes but the first are taken as one."""
    return math.prod(tensor.shape[1:])


def is_stored_form(stored: Sequence[int], shape: Sequence[int]) -> bool:
    """Says whether a format or a converter may store a tensor of some shape in this other one, in the same order.

    They drop and add axes of size 1, flatten tables, and join the first two of five axes, as GGUF has only four.
    """
    forms = [shape, [math.prod(shape)], *([[shape[0] * shape[1], *shape[2:]]] if len(shape) > 4 else [])]
    return [size for size in stored if size != 1] in ([size for size in form if size != 1] for form in forms)


def inputs(tensor: Tensor) -> list[Tensor]:
    if isinstance(tensor, Computed):
        return [operand for operand in tensor.operands if isinstance(operand, Tensor)]
    return [] if isinstance(tensor, Stored | Held) else [tensor.source]


def origin(tensor: Tensor) -> Stored | Held:
    """Returns the stored tensor that an expression starts from."""
    return tensor if isinstance(tensor, Stored | Held) else origin(inputs(tensor)[0])
