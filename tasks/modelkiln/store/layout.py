"""Names an artifact's files, and lays its tensors out in weights.pb."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.util.dtypes import DTYPES

GRAPH = "model.onnx"
OPTIMIZED_GRAPH = "model.opt.onnx"
WEIGHTS = "weights.pb"
DIFFERENCE, DIFFERENCE_FORMAT = "difference.safetensors", 1
GUARDS = "guards"
"""This names a graph's note of what it relies on, and the output that says whether its inputs still allow that."""
LAYOUT = "layout.json"
SAVED_VOCABULARY = ("tokenizer.json", "tokenizer_config.json")
"""transformers saves a tokenizer as these."""
HOST_WEIGHTS, TRITON_CONFIG = "host.pb", "config.pbtxt"
INDEX, SCHEDULER_CONFIG = "model_index.json", "scheduler_config.json"
MODULAR_INDEX = "modular_model_index.json"
CHECKPOINT, CHECKPOINT_FORMAT = "checkpoint.json", 1
CALIBRATION, CALIBRATION_FORMAT = "calibration.safetensors", 1
BUNDLE, BUNDLE_FORMAT = "bundle.json", 3
INCLUDED_MODELS, ANSWERS = "models", "answers"
"""These are folders of a bundle."""

FORMAT = 1
_PAGE, _CACHE_LINE = 4096, 64
# TensorRT takes an input only at a multiple of this.
BINDABLE = 256


class Slot(NamedTuple):
    """Says where one of a graph's weights lies in weights.pb."""

    name: str
    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    parts: Mapping[str, Sequence[int]] | None = None
    """The slot joins these of the module's tensors along the first axis. Each is given with its shape there."""
    axes: Sequence[int] | None = None
    """The slot has the module's axes in this order."""


class Region(NamedTuple):
    """Says where one of a module's own tensors lies in weights.pb."""

    name: str
    dtype: str
    shape: Sequence[int]
    offset: int
    length: int
    axes: Sequence[int] | None


def of_call(name: str, index: int) -> str:
    """Returns the name of a graph's file, for a network that has a graph for each of several calls."""
    return name.replace(".", f".{index + 1}.", 1) if index else name


def lay_out(tensors: Iterable[tuple[str, str, Sequence[int]]], as_inputs: bool = False) -> list[Slot]:
    slots, end = [], 0
    for name, dtype, shape in tensors:
        length = math.prod(shape) * DTYPES[dtype].size
        # Runtimes map large tensors straight from the file, which needs whole pages.
        alignment = _PAGE if length >= _PAGE else BINDABLE if as_inputs else _CACHE_LINE
        offset = -(-end // alignment) * alignment
        slots.append(Slot(name, dtype, list(shape), offset, length))
        end = offset + length
    return slots


def regions(slots: Sequence[Slot]) -> list[Region]:
    found = []
    for slot in slots:
        offset = slot.offset
        for name, shape in (slot.parts or {slot.name: slot.shape}).items():
            length = math.prod(shape) * DTYPES[slot.dtype].size
            found.append(Region(name, slot.dtype, shape, offset, length, slot.axes))
            offset += length
    return found


def total_size(slots: Sequence[Slot] | Sequence[Region]) -> int:
    return slots[-1].offset + slots[-1].length if slots else 0


def layout_json(slots: Sequence[Slot]) -> dict[str, Any]:
    tensors = [{key: value for key, value in slot._asdict().items() if value is not None} for slot in slots]
    return {"format": FORMAT, "tensors": tensors}


def parse_layout(document: dict[str, Any]) -> list[Slot]:
    return [Slot(**tensor) for tensor in document["tensors"]]
