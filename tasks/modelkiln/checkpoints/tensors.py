"""Describes each weight as an expression over stored tensors. `export` evaluates it, and its digest goes into keys.

Every node has a `dtype`, a `shape` and a `digest`. Equal digests mean equal values, wherever the files lie.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from modelkiln.store import digests

MAX_RANK = 8


class Entry(NamedTuple):
    """Says where a tensor lies in its file. `strides` is None for one whose values are in order."""

    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    strides: Sequence[int] | None = None


class Header(NamedTuple):
    tensors: dict[str, Entry]
    metadata: dict[str, str]


class Stored(NamedTuple):
    """Stands for a tensor as it is in a file."""

    file: str
    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    strides: Sequence[int] | None
    checksum: str
    """This is the digest of its bytes."""

    @property
    def digest(self) -> str:
        if self.strides:
            return f"{self.dtype}:{digests.of_json([self.checksum, self.shape, self.strides])}"
        return f"{self.dtype}:{self.checksum}"


class Reshaped(NamedTuple):
    source: "Tensor"
    shape: Sequence[int]

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def digest(self) -> str:
        return self.source.digest


class Rows(NamedTuple):
    """Joins some ranges of a tensor's rows, in the order given."""

    source: "Tensor"
    ranges: Sequence[Sequence[int]]

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def shape(self) -> Sequence[int]:
        return [sum(stop - start for start, stop in self.ranges), *self.source.shape[1:]]

    @property
    def digest(self) -> str:
        return _digest(self, self.source.digest, self.source.shape, self.ranges)


class Transposed(NamedTuple):
    source: "Tensor"

    @property
    def dtype(self) -> str:
        return self.source.dtype

    @property
    def shape(self) -> Sequence[int]:
        return self.source.shape[::-1]

    @property
    def digest(self) -> str:
        return _digest(self, self.source.digest, self.source.shape)


class LowRank(NamedTuple):
    """Describes the update scale × alpha × up × down."""

    scale: float
    alpha: "Tensor | None"
    up: "Tensor"
    down: "Tensor"


class Adapted(NamedTuple):
    """Adds an adapter's update to a weight, in fp32."""

    source: "Tensor"
    update: LowRank

    @property
    def dtype(self) -> str:
        return "F32"

    @property
    def shape(self) -> Sequence[int]:
        return self.source.shape

    @property
    def digest(self) -> str:
        scale, alpha, up, down = self.update
        return _digest(self, self.source.digest, scale, alpha and alpha.digest, up.digest, down.digest)


Tensor = Stored | Reshaped | Rows | Transposed | Adapted


def _digest(node: Tensor, *operands: object) -> str:
    return f"{node.dtype}:{digests.of_json([type(node).__name__, *operands])}"


def origin(tensor: Tensor) -> Stored:
    """Returns the stored tensor that an expression starts from."""
    return tensor if isinstance(tensor, Stored) else origin(tensor.source)


class Tensors(dict[str, Tensor]):
    """Holds tensors by name. It must not be changed once its digests have been read."""

    @cached_property
    def _digests(self) -> dict[str, str]:
        return {name: tensor.digest for name, tensor in self.items()}

    def key(self) -> dict[str, str]:
        return self._digests

    @cached_property
    def digest(self) -> str:
        return digests.of_json(self._digests)

    @cached_property
    def shapes_digest(self) -> str:
        return digests.of_json([self[name].shape for name in sorted(self)])
