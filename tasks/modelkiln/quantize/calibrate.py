"""Measures how large each layer's inputs get while a pipeline draws, and chooses how to smooth them for int8."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.quantize.denoising import Denoising
from modelkiln.quantize.eager import Observer, denoise
from modelkiln.quantize.layout import OPERANDS
from modelkiln.quantize.ranges import CLASS_KEY, FORMAT_KEY, range_name
from modelkiln.store.layout import CALIBRATION_FORMAT
from modelkiln.util.wording import count

# These are SmoothQuant's. Nearer to 1, every channel would fill the range, and another prompt would be clipped.
_STRENGTHS = (0.3, 0.5, 0.65, 0.8)
_LEAST_SHARE = 2**-10


class _Statistics(Observer):
    def __init__(self) -> None:
        self._pictures = 0
        self.largest: dict[str, Any] = {}
        """Each layer has one row for the even pictures, and one for the odd."""
        self.squares: dict[str, Any] = {}
        self.rows: dict[str, int] = defaultdict(int)
        self.operands: dict[str, Any] = {}

    def picture(self) -> None:
        self._pictures += 1

    def layer(self, name: str, x: Any, weight: Any, *_: Any) -> None:
        channels = 1 if weight.ndim > 2 else x.ndim - 1
        if x.numel() and x.shape[channels] == weight.shape[1]:
            rows = x.movedim(channels, -1).reshape(-1, weight.shape[1])
            largest = self.largest.setdefault(name, torch.zeros(2, rows.shape[1], device=rows.device))
            largest[self._pictures % 2] = largest[self._pictures % 2].maximum(rows.abs().amax(0))
            norms = torch.linalg.vector_norm(rows, dim=0, dtype=torch.float32)
            self.squares[name] = self.squares.get(name, 0) + norms**2
            self.rows[name] += len(rows)

    def attention(self, name: str, operands: list[Any]) -> None:
        for of, operand in zip(OPERANDS, operands, strict=True):
            key, largest = range_name(name, of), operand.abs().max().float().reshape(1)
            self.operands[key] = largest.maximum(self.operands.get(key, largest))


def channel_ranges(halves: Any, power: Any, weights: Sequence[Any]) -> Any:
    """Returns the value of each input channel that becomes the largest code, for layers that read one input.

    Of no smoothing and several strengths of it, this takes the one that adds the least noise to their results.
    """
    # A channel that one half of the pictures has driven twice as far as the other may well go twice as far again.
    seen = halves.amax(0)
    largest = (seen.square() / halves.amin(0)).nan_to_num(0).clamp(max=seen.max())
    kernels = torch.cat([weight.float().reshape(*weight.shape[:2], -1).abs().amax(2) for weight in weights])
    energy = sum(weight.float().square().sum((0, *range(2, weight.ndim))) for weight in weights)
    taps = torch.cat([torch.full([len(weight)], weight[0, 0].numel(), device=weight.device) for weight in weights])
    inputs, columns = (peaks.clamp(min=peaks.max() * _LEAST_SHARE + 1e-30) for peaks in (largest, kernels.amax(0)))

    def noise(ranges: Any) -> float:
        of_weights = (taps * (kernels * ranges).amax(1).square()).sum() * (power / ranges.square()).sum()
        return float((ranges.square() * energy).sum() + of_weights)

    shapes = [torch.ones_like(inputs), *(inputs**alpha / columns ** (1 - alpha) for alpha in _STRENGTHS)]
    return min((shape * (largest / shape).max() for shape in shapes), key=noise)


def _ranges(seen: _Statistics, weights: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: largest for name, largest in seen.operands.items() if largest > 0}
    readers: dict[bytes, list[str]] = defaultdict(list)
    for name, largest in seen.largest.items():
        if not largest.isfinite().all():
            raise KilnError(f"The input of {name} is not finite. Check the weights, and the scales of any LoRAs.")
        # Layers that read one value have the very same figures, and the graph quantizes that value once.
        if largest.any():
            readers[largest.cpu().numpy().tobytes()].append(name)
    for names in readers.values():
        largest, power = seen.largest[names[0]], seen.squares[names[0]] / seen.rows[names[0]]
        channels = channel_ranges(largest, power, [weights[f"{name}.weight"].to(largest.device) for name in names])
        for name in names:
            found |= {range_name(name, "input"): largest.max().reshape(1), range_name(name, "channels"): channels}
    return {name: values.cpu().clone() for name, values in found.items()}


def write_calibration(request: Denoising, path: Path) -> dict[str, Any]:
    seen = _Statistics()
    network = denoise(request, seen, {})
    ranges = _ranges(seen, network.module.model.state_dict())
    described = {FORMAT_KEY: str(CALIBRATION_FORMAT), CLASS_KEY: find_network(request.module.network).architecture.name}
    save_file(ranges, path, described)
    pictures = sum(len(runs.draws) for runs in request.prompts)
    layers, calls = count(len(seen.largest), "layer"), count(network.calls, "call")
    summary = f"{layers}, over {calls} for {count(pictures, 'picture')}, on {network.device}"
    return {"calls": network.calls, "device": network.device, "summary": [summary]}
