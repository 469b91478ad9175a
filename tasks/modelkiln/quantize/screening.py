"""Measures what a quantization costs a network, before any weights.pb is written.

The network runs twice in PyTorch. Each layer's weight is computed when it is used and then dropped, so that a model of
any size fits in memory.
"""

from collections.abc import Mapping
from typing import Any

import torch

from modelkiln.models.spec import ModuleSpec
from modelkiln.quantize.eager import Observer, StreamingRunner
from modelkiln.quantize.layout import Layout
from modelkiln.quantize.schemes import find_scheme
from modelkiln.weights.expression import Tensor


class _Rounding(Observer):
    def __init__(self, layout: Layout) -> None:
        self._layers = {layer.name: layer for layer in layout.quantized.layers}

    def layer_input(self, name: str, x: Any) -> Any:
        if not (layer := self._layers.get(name)):
            return x
        return torch.from_numpy(find_scheme(layer.quantization).rounded_input(layer, x.numpy()))


def in_float(
    module: ModuleSpec, weights: Mapping[str, Tensor], inputs: Mapping[str, Any], observer: Observer | None = None
) -> dict[str, Any]:
    with torch.no_grad():
        results = StreamingRunner(module, weights, observer).forward({name: x.copy() for name, x in inputs.items()})
    return {name: result.numpy() for name, result in zip(module.signature.outputs, results, strict=True)}


def quantized(
    module: ModuleSpec, layout: Layout, slots: Mapping[str, Tensor], inputs: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the results of the quantized graph that has these slots, but for the rounding of its precision."""
    layers = layout.quantized.layers
    weights = {layer.weight: find_scheme(layer.quantization).dequantized(layer, slots) for layer in layers}
    return in_float(module, {**slots, **weights}, inputs, _Rounding(layout))
