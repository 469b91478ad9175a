"""Names an artifact's files, and lays its tensors out in weights.pb."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from modelkiln.dtypes import DTYPES

GRAPH = "model.onnx"
OPTIMIZED_GRAPH = "model.opt.onnx"
WEIGHTS = "weights.pb"
LAYOUT = "layout.json"
CHECKPOINT, CHECKPOINT_FORMAT = "checkpoint.json", 1
BUNDLE, BUNDLE_FORMAT = "bundle.json", 1

FORMAT = 1
_PAGE, _CACHE_LINE = 4096, 64


class Slot(NamedTuple):
    name: str
    dtype: str
    shape: Sequence[int]
    offset: int
    length: int


def lay_out(tensors: Iterable[tuple[str, str, Sequence[int]]]) -> list[Slot]:
    slots, end = [], 0
    for name, dtype, shape in tensors:
        length = math.prod(shape) * DTYPES[dtype].size
        # Runtimes map large tensors straight from the file, which needs whole pages.
        alignment = _PAGE if length >= _PAGE else _CACHE_LINE
        offset = -(-end // alignment) * alignment
        slots.append(Slot(name, dtype, list(shape), offset, length))
        end = offset + length
    return slots


def total_size(slots: Sequence[Slot]) -> int:
    return slots[-1].offset + slots[-1].length if slots else 0


def layout_json(slots: Sequence[Slot]) -> dict[str, Any]:
    return {"format": FORMAT, "tensors": [slot._asdict() for slot in slots]}


def parse_layout(document: dict[str, Any]) -> list[Slot]:
    return [Slot(**tensor) for tensor in document["tensors"]]
