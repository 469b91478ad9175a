"""Describes the quantized layers of a graph, and names the slots that each has in weights.pb."""

import fnmatch
import json
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from modelkiln.store import digests
from modelkiln.store.layout import Region, parse_layout, regions

OPERANDS = ("query", "key", "value")


class QuantizeRequest(NamedTuple):
    quantization: str
    keep_float: Sequence[str]
    always_float: Sequence[str]
    """These are the family's patterns, which need not match."""
    only: Sequence[str] | None
    """The checkpoint has scales for these layers, and for nothing else."""
    plugin_code: str | None = None


def is_kept(layer: str, patterns: Iterable[str]) -> bool:
    """Says whether a pattern matches a layer, or a module that holds it."""
    return any(fnmatch.fnmatchcase(layer, pattern + rest) for pattern in patterns for rest in ("", ".*"))


class QuantizedLayer(NamedTuple):
    name: str
    quantization: str
    dtype: str
    """The layer computes in this type, which its scales and gains have too."""
    shape: Sequence[int]
    """The module's weight has this shape."""
    input_of: str | None = None
    """With calibrated activations, the layer reads the quantized input of this layer, which may be itself."""

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def scale(self) -> str:
        return f"{self.name}.{'output_gain' if self.input_of else 'weight_scale'}"

    @property
    def row_scale(self) -> str:
        """Names the slot by which a row's scales are scaled in turn, if it has two levels of them."""
        return f"{self.name}.row_scale"

    @property
    def input_gain(self) -> str:
        return f"{self.input_of}.input_gain"


class QuantizedAttention(NamedTuple):
    """Stands for an attention in fp8. It is named after the last layer that runs before it."""

    name: str
    dtype: str
    scale: float

    def gain(self, of: str) -> str:
        """Names the slot by which one of the `OPERANDS`, the "scores" or the "result" is multiplied."""
        return f"{self.name}.attention.{of}_gain"


class Quantized(NamedTuple):
    layers: Sequence[QuantizedLayer] = ()
    attention: Sequence[QuantizedAttention] = ()

    def document(self) -> dict[str, Any]:
        """Returns the entries that layout.json has for these."""
        fields = {name: [record._asdict() for record in records] for name, records in self._asdict().items()}
        return {"quantized": fields} if self.layers else {}

    def module_regions(self, regions: Sequence[Region]) -> Sequence[Region]:
        """Returns the regions of the module's own tensors, in the shapes that they have in the module."""
        shapes = {layer.weight: layer.shape for layer in self.layers}
        added = {name for layer in self.layers for name in (layer.scale, layer.row_scale, layer.input_gain)}
        added |= {attention.gain(of) for attention in self.attention for of in (*OPERANDS, "scores", "result")}
        own = (region for region in regions if region.name not in added)
        return [region._replace(shape=shapes[region.name]) if region.name in shapes else region for region in own]


class Layout:
    """Holds the text of a layout.json. A build with nothing to do needs only its `key`, so it is parsed late."""

    def __init__(self, text: bytes) -> None:
        self._text = text

    def key(self) -> str:
        return digests.of_bytes(self._text)

    @cached_property
    def document(self) -> Any:
        return json.loads(self._text)

    @cached_property
    def regions(self) -> list[Region]:
        return regions(parse_layout(self.document))

    @cached_property
    def quantized(self) -> Quantized:
        found = self.document.get("quantized", {"layers": (), "attention": ()})
        layers = [QuantizedLayer(**fields) for fields in found["layers"]]
        return Quantized(layers, [QuantizedAttention(**fields) for fields in found["attention"]])

    @cached_property
    def module_regions(self) -> Sequence[Region]:
        return self.quantized.module_regions(self.regions)
