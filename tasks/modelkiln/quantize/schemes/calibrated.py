"""Declares the quantizations whose activations have fixed scales, which a calibration measures."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modelkiln.quantize.layout import OPERANDS, Quantized, QuantizedLayer
from modelkiln.quantize.schemes.base import Ranges, Scheme
from modelkiln.weights import coded, operations
from modelkiln.weights.expression import Computed, Reshaped, Rows, Tensor

if TYPE_CHECKING:
    from modelkiln.quantize.rewrite import Rewriter


class CalibratedScheme(Scheme):
    """Quantizes activations too, so that a layer computes `(quantized(x * input_gain) @ codes) * output_gain`.

    Every QuantizeLinear and DequantizeLinear has the constant scale `unit`. TensorRT makes 8-bit kernels only of
    constant scales, and this way none of them depends on the weights.
    """

    has_activations = needs_calibration = spares_outer_blocks = True
    has_channel_gains = True
    """Each input channel has a gain of its own, which smooths them. Otherwise, the one gain is a power of two."""

    def add_nodes(self, rewriter: "Rewriter", node: Any, weight: Any, layer: QuantizedLayer) -> QuantizedLayer:
        write, dtype, result = rewriter.before(node), weight.dtype, node.outputs[0]
        is_conv = node.op_type == "Conv"
        ones = [1, 1] if is_conv else []
        input_of, x = rewriter.quantized_input(node, layer, [layer.shape[1], *ones] if self.has_channel_gains else [1])
        matrix = write("DequantizeLinear", rewriter.codes(layer), write.constant(self.unit, dtype), like=weight)
        if is_conv:
            product = write.like(node, x, matrix)
        else:
            product = write("MatMul", x, write("Transpose", matrix, perm=[1, 0]), like=result, dtype=dtype)
        layer = layer._replace(input_of=input_of)
        value = write("Mul", product, rewriter.slot(layer.scale, dtype, [layer.shape[0], *ones]), like=product)
        for bias in filter(None, node.inputs[2:]):
            shaped = write("Reshape", bias, write.constant([-1, *ones])) if is_conv else bias
            value = write("Add", value, shaped, like=product)
        write.replace(result, value)
        return layer

    def gains(self, quantized: Quantized, ranges: Ranges) -> dict[str, Tensor]:
        def gain(largest: Tensor, dtype: str) -> Tensor:
            return operations.reciprocal(largest, self.limits[1] * self.unit, dtype, not self.has_channel_gains)

        found: dict[str, Tensor] = {}
        for attention in quantized.attention:
            own = {of: gain(ranges(attention.name, of, 1), attention.dtype) for of in OPERANDS}
            both = operations.hadamard(own["query"], own["key"])
            own["scores"] = operations.reciprocal(both, attention.scale, attention.dtype)
            own["result"] = operations.reciprocal(own["value"], 1, attention.dtype)
            found |= {attention.gain(of): tensor for of, tensor in own.items()}
        for layer in quantized.layers:
            if layer.input_of == layer.name:
                of, size = ("channels", layer.shape[1]) if self.has_channel_gains else ("input", 1)
                found[layer.input_gain] = gain(ranges(layer.name, of, size), layer.dtype)
        return found

    def dequantized(self, layer: QuantizedLayer, slots: Mapping[str, Tensor]) -> Tensor:
        gains = slots[layer.input_gain]
        values = operations.scaled(super().dequantized(layer, slots), self.unit)
        return coded.in_blocks(values, Reshaped(gains, [1, gains.shape[0]]))

    def rounded_input(self, layer: QuantizedLayer, x: Any, gain: Any = None) -> Any:
        gain = gain.astype(x.dtype).reshape(-1, *[1] * (len(layer.shape) - 2)) / self.unit
        return self.nearest(x * gain) / gain


class Int8(CalibratedScheme):
    name = "int8"
    tolerance = 0.1


class Fp8(CalibratedScheme):
    name = "fp8"
    tolerance = 0.2
    # MIGraphX's ONNX reader refuses the standard fp8, E4M3FN.
    backends = ("tensorrt", "tensorrt-rtx", "onnxruntime")
    oldest_nvidia = 89
    code_type = "FLOAT8E4M3FN"
    limits = (-448, 448)
    # A power of two changes no digit, and fp8 has as many digits for small values as for large ones.
    has_channel_gains = False
    takes_checkpoint_scales = has_attention = True

    def stored_scale(self, weight: Tensor) -> Tensor | None:
        while isinstance(weight, Rows | Reshaped):
            weight = weight.source
        if isinstance(weight, Computed) and weight.operation == "scaled" and weight.operands[0].dtype == "F8_E4M3":
            _, number, scale = weight.operands
            return scale if number == 1 and scale and math.prod(scale.shape) == 1 else None
        return None

    def nearest(self, values: Any) -> Any:
        from modelkiln.quantize.codes import rounded

        return rounded(values.clip(*self.limits, out=values), "F8_E4M3")
