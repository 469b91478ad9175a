"""Stores a model's weights as their difference from a base's weights.pb, and applies that.

The file is a safetensors file. Its metadata has an expression for each weight that differs, which for a LoRA adds the
product of two small tensors of the file to one of the base's. A weight that has no such expression is stored whole.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelkiln.errors import newer_format
from modelkiln.runtime.weights import HeldFile
from modelkiln.store import digests
from modelkiln.store.layout import DIFFERENCE_FORMAT, Region
from modelkiln.util import progress
from modelkiln.util.arrays import numpy_dtype
from modelkiln.util.dtypes import DTYPES
from modelkiln.util.threads import in_threads
from modelkiln.weights import operations
from modelkiln.weights.arrange import arranged
from modelkiln.weights.evaluate import pieces
from modelkiln.weights.expression import Computed, Entry, Held, Reshaped, Rows, Stored, Tensor, Transposed
from modelkiln.weights.formats.safetensors import read_header

_FORMAT, _NODES, _WEIGHTS = "modelkiln_difference", "nodes", "weights"
# Each is quick, and changes its result by as little as the rounding of the base's weights does.
_OPERATIONS = ("scaled", "added", "joined", "product", "tucker", "hadamard", "kronecker", "normalized")
Node = list[Any]
"""This is a kind, a shape and the operands. Among those, `{"node": 3}` stands for an earlier node."""


class _StoredWhole(Exception):
    """Says that a weight has no expression that is worth storing."""


class _Part(NamedTuple):
    """Holds a tensor of the file. With a region, it is a whole weight, which is rounded as weights.pb would have it."""

    tensor: Tensor
    region: Region | None = None

    @property
    def dtype(self) -> str:
        return (self.region or self.tensor).dtype

    @property
    def length(self) -> int:
        return math.prod(self.tensor.shape) * DTYPES[self.dtype].size

    def pieces(self) -> Iterable[Any]:
        return arranged(self.region._replace(axes=None), self.tensor) if self.region else pieces(self.tensor)


class _Expressions:
    """Turns expressions over checkpoints and LoRAs into nodes over a base's weights and the `parts` of one file."""

    def __init__(self, base: Mapping[str, Tensor]) -> None:
        self._base, self._by_digest = base, {tensor.digest: name for name, tensor in base.items()}
        self.nodes: list[Node] = []
        self.parts: list[_Part] = []
        self._known: dict[tuple[str, tuple[int, ...]], int] = {}

    def _stored(self, part: _Part) -> Node:
        self.parts.append(part)
        return ["stored", part.tensor.shape, str(len(self.parts) - 1)]

    def _node(self, tensor: Tensor, weight: str) -> Node:
        def operand(item: Any) -> Any:
            return {"node": self._number(item, weight)} if isinstance(item, Tensor) else item

        # Equal weights may be rounded to different types, so a weight's own comes first.
        if name := weight if self._base[weight].digest == tensor.digest else self._by_digest.get(tensor.digest):
            return ["base", tensor.shape, name]
        match tensor:
            case Stored() if tensor.dtype in DTYPES:
                return self._stored(_Part(tensor))
            case Reshaped():
                return ["reshaped", tensor.shape, operand(tensor.source)]
            case Rows():
                return ["rows", tensor.shape, operand(tensor.source), tensor.ranges]
            case Transposed():
                return ["transposed", tensor.shape, operand(tensor.source)]
            case Computed() if tensor.operation in _OPERATIONS:
                return [tensor.operation, tensor.shape, *map(operand, tensor.operands)]
        raise _StoredWhole

    def _number(self, tensor: Tensor, weight: str) -> int:
        if (key := (tensor.digest, tuple(tensor.shape))) not in self._known:
            self.nodes.append(self._node(tensor, weight))
            self._known[key] = len(self.nodes) - 1
        return self._known[key]

    def add(self, region: Region, tensor: Tensor) -> int:
        """Adds a weight in whichever form is the smaller, and returns the number of its node."""
        nodes, parts = len(self.nodes), len(self.parts)
        try:
            number = self._number(tensor, region.name)
            if sum(part.length for part in self.parts[parts:]) <= region.length:
                return number
        except _StoredWhole:
            pass
        del self.nodes[nodes:], self.parts[parts:]
        self._known = {key: number for key, number in self._known.items() if number < nodes}
        self.nodes.append(self._stored(_Part(tensor, region)))
        return nodes


def write(path: Path, regions: Sequence[Region], base: Mapping[str, Tensor], own: Mapping[str, Tensor]) -> int:
    """Writes what makes a model's `own` weights of the base's, and returns how many of them differ."""

    def compute(region: Region) -> None:
        for piece in arranged(region, own[region.name]):
            meter.advance(len(piece))

    changed = [region for region in regions if own[region.name].digest != base[region.name].digest]
    meter = progress.Meter("checking the weights", sum(region.length for region in changed))
    in_threads(compute, changed)  # A value that is not finite must fail here, and not on a server.
    expressions = _Expressions(base)
    weights = {region.name: expressions.add(region, own[region.name]) for region in changed}
    as_text = partial(json.dumps, separators=(",", ":"))
    metadata = {_FORMAT: str(DIFFERENCE_FORMAT), _NODES: as_text(expressions.nodes), _WEIGHTS: as_text(weights)}
    # The safetensors library would want every tensor in memory at once.
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for number, part in enumerate(expressions.parts):
        start, end = end, end + part.length
        header[str(number)] = {"dtype": part.dtype, "shape": part.tensor.shape, "data_offsets": [start, end]}
    text = as_text(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for part in expressions.parts:
            for piece in part.pieces():
                file.write(piece.view(np.uint8).data)
    return len(changed)


class Difference(HeldFile):
    """Holds such a file open. Whoever opens it has checked that it has this digest."""

    def __init__(self, path: Path, digest: str) -> None:
        super().__init__(path, digest)
        self._entries, metadata = read_header(path)
        if metadata.get(_FORMAT) != str(DIFFERENCE_FORMAT):
            raise newer_format(path)
        self._nodes: list[Node] = json.loads(metadata[_NODES])
        self._weights: dict[str, int] = json.loads(metadata[_WEIGHTS])

    def _values(self, entry: Entry) -> Any:
        data = self.read_at(entry.offset, np.empty(entry.length, np.uint8))
        self.require_unchanged()
        return data.view(numpy_dtype(entry.dtype))

    def _tensor(self, base: Mapping[str, Tensor], kind: str, shape: Sequence[int], *operands: Any) -> Tensor:
        match kind:
            case "base":
                return Reshaped(base[operands[0]], shape)
            case "stored":
                entry, digest = self._entries[operands[0]], digests.of_json([self.digest, operands[0]])
                return Held(str(self.path), operands[0], entry.dtype, shape, digest, partial(self._values, entry))
            case "reshaped":
                return Reshaped(operands[0], shape)
            case "rows":
                return Rows(*operands)
            case "transposed":
                return Transposed(*operands)
        if kind not in _OPERATIONS:
            raise newer_format(self.path)
        return operations.computed(kind, shape, *operands)

    def applied_to(self, base: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns each weight that differs, given the tensors of the base's weights.pb."""
        made: list[Tensor] = []
        for kind, shape, *items in self._nodes:
            operands = (made[item["node"]] if isinstance(item, dict) else item for item in items)
            made.append(self._tensor(base, kind, shape, *operands))
        return {name: made[number] for name, number in self._weights.items()}
