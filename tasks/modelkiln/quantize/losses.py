"""Finds the layers whose quantization changes a network's results most.

Each layer's own error is weighed by the gradient of the results there, so one backward pass serves for all of them.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.quantize.denoising import FloatNetwork
from modelkiln.quantize.eager import FloatRunner, Observer, StreamingRunner
from modelkiln.quantize.layout import Layout
from modelkiln.quantize.schemes import find_scheme
from modelkiln.store.layout import WEIGHTS, Region
from modelkiln.weights.arrange import values_in
from modelkiln.weights.evaluate import whole
from modelkiln.weights.expression import Held


class _Losses(Observer):
    def __init__(self, path: Path) -> None:
        layout, self._file = Layout(path.read_bytes()), path.with_name(WEIGHTS)
        self._slots = {region.name: self._held(region) for region in layout.regions}
        self._layers = {layer.name: layer for layer in layout.quantized.layers}
        self.input_shapes: dict[str, list[int]] = {}
        self.found: dict[str, float] = defaultdict(float)

    def _held(self, region: Region) -> Held:
        def read() -> Any:
            return values_in(region, np.fromfile(self._file, np.uint8, region.length, offset=region.offset))

        return Held(str(self._file), region.name, region.dtype, region.shape, region.name, read)

    def layer(self, name: str, x: Any, weight: Any, result: Any, apply: Callable[[Any, Any], Any]) -> None:
        def weigh(gradient: Any) -> None:
            layer = self._layers[name]
            scheme = find_scheme(layer.quantization)
            rounded = scheme.rounded_input(
                layer, x.numpy(), whole(self._slots[layer.input_gain]) if layer.input_of else None
            )
            quantized = map(torch.from_numpy, (rounded, whole(scheme.dequantized(layer, self._slots))))
            effect = gradient * (apply(*quantized) - apply(x, weight))
            # A weight's error is the same at every position, so those add up before they are squared.
            by_channel = effect.movedim(1 if weight.ndim > 2 else -1, 0).flatten(1).sum(1)
            self.found[name] += float(by_channel.square().sum())

        if name in self._layers:
            x, self.input_shapes[name] = x.detach(), list(x.shape)
            result.requires_grad_().register_hook(weigh)


def weigh_layers(
    network: FloatNetwork, layout: Path, cases: Sequence[Mapping[str, Any]], by_layer: bool = False
) -> tuple[dict[str, float], dict[str, list[int]]]:
    """Returns each quantized layer's share of the squared error, the largest first, and the shape of its input."""
    losses = _Losses(layout)
    assert network.tensors
    runner = (
        StreamingRunner(network.module, network.tensors.by_name, losses)
        if by_layer
        else FloatRunner(network, "cpu", losses)
    )
    random = torch.Generator().manual_seed(0)
    for inputs in cases:
        results = [result for result in runner.forward(inputs) if result.requires_grad]
        probes = (torch.randn(result.shape, generator=random) / (result.detach().norm() + 1e-30) for result in results)
        torch.autograd.backward(results, list(probes))
    total = sum(losses.found.values()) or 1
    ordered = sorted(losses.found.items(), key=lambda item: -item[1])
    return {name: loss / total for name, loss in ordered}, losses.input_shapes
