"""Describes each weight as an expression over stored tensors. `export` evaluates it, and its digest goes into keys.

Every node has a `dtype`, a `shape` and a `digest`. Equal digests mean equal values, wherever the files lie.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from modelkiln.store import digests
from modelkiln.store.memo import ChangedWhileRead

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


class Summary(NamedTuple):
    digest: str
    shapes: str
    """This is the digest of the tensors' shapes."""
    each: str
    """It has a short NAME:VALUES pair of digests for each tensor, by which a reason counts those that changed."""


def summarize(tensors: Mapping[str, Tensor]) -> Summary:
    found = {name: tensors[name].digest for name in sorted(tensors)}
    each = " ".join(f"{digests.of_bytes(name.encode())[:8]}:{digest[-8:]}" for name, digest in found.items())
    return Summary(digests.of_json(found), digests.of_json([tensors[name].shape for name in found]), each)


class Tensors:
    """Holds tensors by name. Given a summary that was remembered, it lists them only when they are asked for."""

    def __init__(self, load: Callable[[], Mapping[str, Tensor]], summary: Summary | None = None) -> None:
        self._load, self._loaded = load, None if summary else load()
        self.summary = summary or summarize(self._loaded or {})

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Tensors":
        return cls(lambda: tensors)

    @property
    def by_name(self) -> Mapping[str, Tensor]:
        if self._loaded is None:
            # Whatever was keyed on the summary must not be made from other values.
            if summarize(loaded := self._load()) != self.summary:
                raise ChangedWhileRead("The checkpoint")
            self._loaded = loaded
        return self._loaded

    def key(self) -> dict[str, str]:
        return {"digest": self.summary.digest, "each": self.summary.each}

    def __reduce__(self) -> tuple[object, ...]:
        return Tensors.of, (self.by_name,)
