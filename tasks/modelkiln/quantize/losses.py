"""Finds the layers whose quantization changes a network's results most.

Each layer's own error is weighed by the gradient of the results there, so one backward pass serves for all of them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from modelkiln.quantize.denoising import FloatNetwork
from modelkiln.quantize.eager import FloatRunner, Observer
from modelkiln.quantize.layout import Layer, Quantized, unit
from modelkiln.quantize.schemes import schemes
from modelkiln.store.files import read_json
from modelkiln.store.layout import WEIGHTS, parse_layout, regions
from modelkiln.util.arrays import numpy_dtype


class _Losses(Observer):
    def __init__(self, layout: Path) -> None:
        document, self._file = read_json(layout), layout.with_name(WEIGHTS)
        self._places = {region.name: region for region in regions(parse_layout(document))}
        self._layers = {layer.name: layer for layer in Quantized.parse(document).layers}
        self.input_shapes: dict[str, list[int]] = {}
        self.found: dict[str, float] = defaultdict(float)

    def _slot(self, name: str) -> Any:
        region = self._places[name]
        values = np.fromfile(self._file, np.uint8, region.length, offset=region.offset).view(numpy_dtype(region.dtype))
        if region.dtype == "U8":
            values = np.stack([values << 4, values], -1).view(np.int8) >> 4
        return torch.from_numpy(values.astype(np.float32))

    def _operands(self, layer: Layer, x: Any) -> tuple[Any, Any]:
        """Returns the input and the weight as the graph has them."""
        scales = self._slot(layer.scale).reshape(-1, 1)
        weight = (self._slot(layer.weight).reshape(len(scales), -1) * scales).reshape(*layer.shape)
        if not layer.input_of:
            return x, weight
        step, limit = unit(layer.quantization), schemes()[layer.quantization].limits[1]
        gain = self._slot(layer.input_gain).reshape(-1, *[1] * (len(layer.shape) - 2))
        codes = (x * gain / step).clamp(-limit - (layer.quantization == "int8"), limit)
        codes = codes.to(torch.float8_e4m3fn).float() if layer.quantization == "fp8" else codes.round()
        return codes * step, weight * step

    def layer(self, name: str, x: Any, weight: Any, result: Any, apply: Callable[[Any, Any], Any]) -> None:
        def weigh(gradient: Any) -> None:
            effect = gradient * (apply(*self._operands(self._layers[name], x)) - apply(x, weight))
            # A weight's error is the same at every position, so those add up before they are squared.
            by_channel = effect.movedim(1 if weight.ndim > 2 else -1, 0).flatten(1).sum(1)
            self.found[name] += float(by_channel.square().sum())

        if name in self._layers:
            x, self.input_shapes[name] = x.detach(), list(x.shape)
            result.requires_grad_().register_hook(weigh)


class Weighed(NamedTuple):
    shares: dict[str, float]
    """It gives each quantized layer's share of the squared error, the largest first."""
    input_shapes: dict[str, list[int]]


def weigh_layers(network: FloatNetwork, layout: Path, cases: Sequence[Mapping[str, Any]]) -> Weighed:
    runner, random = FloatRunner(network, "cpu", losses := _Losses(layout)), torch.Generator().manual_seed(0)
    for inputs in cases:
        results = [each for each in runner.forward(inputs) if each.requires_grad]
        probes = (torch.randn(each.shape, generator=random) / (each.detach().norm() + 1e-30) for each in results)
        torch.autograd.backward(results, list(probes))
    total = sum(losses.found.values()) or 1
    ordered = sorted(losses.found.items(), key=lambda item: -item[1])
    return Weighed({name: loss / total for name, loss in ordered}, losses.input_shapes)
