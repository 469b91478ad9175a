"""Makes the expression of each slot that a quantized graph has, from float weights and the ranges of activations."""

import math
from collections.abc import Mapping
from typing import Protocol

from modelkiln.quantize.layout import OPERANDS, Attention, Layer, Quantized, unit
from modelkiln.quantize.schemes import schemes
from modelkiln.weights import operations
from modelkiln.weights.expression import Computed, Reshaped, Rows, Tensor


class Ranges(Protocol):
    def __call__(self, layer: str, of: str, size: int) -> Tensor:
        """Returns the largest magnitudes that a layer's "input", its "channels" or one of the `OPERANDS` may have."""


def _stored_scale(weight: Tensor) -> Tensor | None:
    """Returns the one scale of a weight that is as its checkpoint has it, in scaled fp8."""
    while isinstance(weight, Rows | Reshaped):
        weight = weight.source
    if isinstance(weight, Computed) and weight.operation == "scaled" and weight.operands[0].dtype == "F8_E4M3":
        _, number, scale = weight.operands
        return scale if number == 1 and scale and math.prod(scale.shape) == 1 else None
    return None


def _gain(largest: Tensor, quantization: str, dtype: str) -> Tensor:
    # A power of two changes no digit, and fp8 has as many digits for small values as for large ones.
    reach = schemes()[quantization].limits[1] * unit(quantization)
    return operations.reciprocal(largest, reach, dtype, power_of_two=quantization == "fp8")


def _attention_gains(attention: Attention, ranges: Ranges) -> dict[str, Tensor]:
    found = {of: _gain(ranges(attention.name, of, 1), "fp8", attention.dtype) for of in OPERANDS}
    both = operations.hadamard(found["query"], found["key"])
    found["scores"] = operations.reciprocal(both, attention.scale, attention.dtype)
    found["result"] = operations.reciprocal(found["value"], 1, attention.dtype)
    return {attention.gain(of): each for of, each in found.items()}


def gains(quantized: Quantized, ranges: Ranges) -> dict[str, Tensor]:
    """Returns the slots that depend on a calibration alone."""
    found = {name: gain for each in quantized.attention for name, gain in _attention_gains(each, ranges).items()}
    for layer in (each for each in quantized.layers if each.input_of == each.name):
        of, size = ("channels", layer.shape[1]) if layer.quantization == "int8" else ("input", 1)
        found[layer.input_gain] = _gain(ranges(layer.name, of, size), layer.quantization, layer.dtype)
    return found


def slots_of(layer: Layer, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns a layer's codes and scales, given its float weight and its input's gain among these tensors."""
    weight, gain = tensors[layer.weight], tensors[layer.input_gain] if layer.input_of else None
    grid = operations.Grid(layer.quantization, layer.dtype, unit(layer.quantization) if layer.input_of else 1)
    operands = weight, grid, gain, _stored_scale(weight) if layer.quantization == "fp8" else None
    return {layer.weight: operations.codes(*operands), layer.scale: operations.scales(*operands)}
