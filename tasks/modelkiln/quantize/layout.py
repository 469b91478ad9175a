"""Describes the quantized layers of a graph, and names the slots that each has in weights.pb.

A layer whose weights alone are quantized computes `x @ (codes * weight_scale)`. One with quantized activations computes
`(quantized(x * input_gain) @ codes) * output_gain`, where every QuantizeLinear and DequantizeLinear has the constant
scale `unit`. TensorRT makes 8-bit kernels only of constant scales, and this way none of them depends on the weights.
"""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.quantize.schemes import schemes
from modelkiln.store.layout import Region

OPERANDS = ("query", "key", "value")


class QuantizeRequest(NamedTuple):
    quantization: str
    keep_float: Sequence[str]
    always_float: Sequence[str]
    """These are the family's patterns, which need not match."""
    only: Sequence[str] | None
    """The checkpoint has scales for these layers, and for nothing else."""


def unit(quantization: str) -> float:
    """Returns the power of two that brings the largest code just below 1."""
    return 2.0 ** -schemes()[quantization].limits[1].bit_length()


def is_kept(layer: str, patterns: Iterable[str]) -> bool:
    """Says whether a pattern matches a layer, or a module that holds it."""
    return any(fnmatch.fnmatchcase(layer, each) or fnmatch.fnmatchcase(layer, f"{each}.*") for each in patterns)


class Layer(NamedTuple):
    name: str
    quantization: str
    dtype: str
    """It computes in this type, which its scales and gains have too."""
    shape: Sequence[int]
    """The module's weight has this shape."""
    input_of: str | None = None
    """With quantized activations, it reads the quantized input of this layer, which may be itself."""

    @property
    def weight(self) -> str:
        return f"{self.name}.weight"

    @property
    def scale(self) -> str:
        return f"{self.name}.{'output_gain' if self.input_of else 'weight_scale'}"

    @property
    def input_gain(self) -> str:
        return f"{self.input_of}.input_gain"


class Attention(NamedTuple):
    """Stands for an attention in fp8. It is named after the last layer that runs before it."""

    name: str
    dtype: str
    scale: float

    def gain(self, of: str) -> str:
        """Names the slot by which one of the `OPERANDS`, the "scores" or the "result" is multiplied."""
        return f"{self.name}.attention.{of}_gain"


class Quantized(NamedTuple):
    layers: Sequence[Layer] = ()
    attention: Sequence[Attention] = ()

    def document(self) -> dict[str, Any]:
        """Returns what it adds to layout.json."""
        fields = {"layers": [each._asdict() for each in self.layers]}
        return {"quantized": fields | {"attention": [each._asdict() for each in self.attention]}} if self.layers else {}

    @classmethod
    def parse(cls, layout: Mapping[str, Any]) -> "Quantized":
        found = layout.get("quantized", {"layers": (), "attention": ()})
        return cls([Layer(**each) for each in found["layers"]], [Attention(**each) for each in found["attention"]])

    def module_regions(self, regions: Sequence[Region]) -> Sequence[Region]:
        """Returns the places of the module's own tensors, in the shapes that they have there."""
        shapes = {layer.weight: layer.shape for layer in self.layers}
        added = {name for layer in self.layers for name in (layer.scale, layer.input_gain)}
        added |= {each.gain(of) for each in self.attention for of in (*OPERANDS, "scores", "result")}
        own = (region for region in regions if region.name not in added)
        return [each._replace(shape=shapes[each.name]) if each.name in shapes else each for each in own]
