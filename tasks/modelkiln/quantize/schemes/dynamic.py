"""Declares the quantizations that scale a layer's inputs anew at each call, and so need no calibration."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from modelkiln.quantize.layout import QuantizedLayer
from modelkiln.quantize.schemes.base import W8, Scheme
from modelkiln.weights import coded, operations
from modelkiln.weights.expression import Tensor
from modelkiln.weights.operations import Grid

if TYPE_CHECKING:
    from modelkiln.graph.patterns import Writer
    from modelkiln.quantize.rewrite import Rewriter

# A token of zeros is divided by this.
_TINY = 1e-30


class DynamicScheme(Scheme):
    """Has a linear layer multiply its tokens' codes by its weight's. A convolution quantizes only its weights."""

    has_activations = True
    reach = 0.0
    """Each token is scaled so that its largest value is this. With 0, its blocks have scales of their own alone."""

    def for_shape(self, shape: Any) -> Scheme:
        return W8() if len(shape) > 2 else super().for_shape(shape)

    def turned(self, rewriter: "Rewriter", write: "Writer", rows: Any, layer: QuantizedLayer) -> Any:
        """Returns a matrix of tokens in the basis that the weight's codes are in."""
        return rows

    def rounded(self, write: "Writer", rows: Any, dtype: Any) -> Any:
        """Returns a matrix of tokens after a quantizer and a dequantizer, in the layer's type."""
        raise NotImplementedError

    def widened(self, rewriter: "Rewriter", write: "Writer", layer: QuantizedLayer, dtype: Any) -> tuple[Any, Any]:
        """Returns the weight that is made of a layer's new slots, and any scales of its rows, in fp32."""
        raise NotImplementedError

    def _tokens(self, rewriter: "Rewriter", write: "Writer", x: Any, layer: QuantizedLayer, dtype: Any) -> Any:
        """Returns a layer's quantized input as a matrix, and any factors that undo the scaling of its rows."""
        from onnx_ir import DataType

        # With more axes, TensorRT would copy runtime weights at each call.
        rows = write("Reshape", x, write.constant([-1, layer.shape[1]]))
        rows = write.typed(self.turned(rewriter, write, rows, layer), dtype, [None, layer.shape[1]])
        if not self.reach:
            return self.rounded(write, rows, dtype), None
        peaks = write("ReduceMax", write("Abs", rows), write.constant([1]), keepdims=1)
        peaks = write.cast(write.typed(peaks, dtype, [None, 1]), DataType.FLOAT)
        tiny, share, undoing = (write.constant(x, DataType.FLOAT) for x in (_TINY, 1 / self.reach, 1 / self.unit))
        steps = write("Mul", write("Max", peaks, tiny), share)
        scaled = write("Div", write.cast(rows, DataType.FLOAT), steps, like=rows, dtype=DataType.FLOAT)
        return self.rounded(write, scaled, dtype), write("Mul", steps, undoing)

    def add_nodes(self, rewriter: "Rewriter", node: Any, weight: Any, layer: QuantizedLayer) -> QuantizedLayer:
        write, dtype, x, result = rewriter.before(node), weight.dtype, node.inputs[0], node.outputs[0]
        rows, factors = rewriter.once(x, lambda: self._tokens(rewriter, write, x, layer, dtype))
        matrix, scales = self.widened(rewriter, write, layer, dtype)
        product = write("MatMul", rows, write("Transpose", matrix, perm=[1, 0]))
        value = write.typed(product, dtype, [None, layer.shape[0]])
        if factors:
            # Either scale alone could take a narrow type out of its range.
            value = write("Mul", write("Mul", write.cast(value, scales.dtype), scales), factors)
            value = write.cast(write.typed(value, scales.dtype, product.shape), dtype)
        leading = write("Slice", write("Shape", x), write.constant([0]), write.constant([-1]))
        shape = write("Concat", leading, write.constant(layer.shape[:1]), axis=0)
        value = write("Reshape", value, shape, allowzero=1, like=result, dtype=dtype)
        for bias in filter(None, node.inputs[2:]):
            value = write("Add", value, bias)
        write.replace(result, value)
        return layer

    @property
    def grid(self) -> Grid:
        return Grid(self.name, "F32", 1)

    def slots(self, layer: QuantizedLayer, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        weight = tensors[layer.weight]
        if parts := coded.parts_of(weight, self.form(layer)):
            return dict(zip((layer.weight, layer.scale, layer.row_scale), parts, strict=False))
        return self.new_slots(layer, weight)

    def new_slots(self, layer: QuantizedLayer, weight: Tensor) -> dict[str, Tensor]:
        """Returns the slots of a weight that is not in this form already."""
        return self.made_of(layer, weight, self.grid)

    def rounded_input(self, layer: QuantizedLayer, x: Any, gain: Any = None) -> Any:
        from modelkiln.weights.rotation import rotated

        rows = rotated(x.reshape(-1, x.shape[-1]), self.group(layer))
        steps = self.steps(rows, self.grid, None)[..., None]
        values = self.nearest(rows.reshape(*steps.shape[:2], -1) / steps) * steps
        return rotated(values.reshape(rows.shape), self.group(layer)).reshape(x.shape)

    def group(self, layer: QuantizedLayer) -> int:
        """Returns how many of a layer's inputs are rotated together."""
        return 1


class W8A8(DynamicScheme):
    """Rotates a layer's inputs in groups, as ComfyUI's ConvRot does, which leaves no value far above the others."""

    name = "w8a8"
    tolerance = 0.08
    reach = 127 / 128

    def group(self, layer: QuantizedLayer) -> int:
        return next(size for size in (256, 64, 16, 4, 1) if layer.shape[1] % size == 0)

    def form(self, layer: QuantizedLayer) -> str:
        return coded.int8_form(self.group(layer))

    def turned(self, rewriter: "Rewriter", write: "Writer", rows: Any, layer: QuantizedLayer) -> Any:
        from modelkiln.weights.rotation import hadamard

        if (size := self.group(layer)) == 1:
            return rows
        matrix = rewriter.once((size, layer.dtype), lambda: write.constant(hadamard(size), rewriter.type_of(layer)))
        groups = write("MatMul", write("Reshape", rows, write.constant([-1, size])), matrix)
        return write("Reshape", groups, write.constant([-1, layer.shape[1]]))

    def rounded(self, write: "Writer", rows: Any, dtype: Any) -> Any:
        from onnx_ir import DataType

        zero = write.constant(0, DataType.INT8)
        codes = write("QuantizeLinear", rows, write.constant(self.unit, rows.dtype), zero, like=rows, dtype=zero.dtype)
        return write("DequantizeLinear", codes, write.constant(self.unit, dtype), zero, like=rows, dtype=dtype)

    def widened(self, rewriter: "Rewriter", write: "Writer", layer: QuantizedLayer, dtype: Any) -> tuple[Any, Any]:
        from onnx_ir import DataType

        codes = rewriter.codes(layer)
        matrix = write("DequantizeLinear", codes, write.constant(self.unit, dtype), like=codes, dtype=dtype)
        return matrix, rewriter.slot(layer.scale, DataType.FLOAT, layer.shape[:1])

    def new_slots(self, layer: QuantizedLayer, weight: Tensor) -> dict[str, Tensor]:
        return self.made_of(layer, operations.rotated(weight, self.group(layer)), self.grid)

    def dequantized(self, layer: QuantizedLayer, slots: Mapping[str, Tensor]) -> Tensor:
        return coded.of_int8(slots[layer.weight], coded.as_matrix(slots[layer.scale]), self.group(layer))


class _FloatBlocks(DynamicScheme):
    """Has codes of a small floating type, in blocks. Only NVIDIA's Blackwell multiplies such."""

    oldest_nvidia = 100
    block: int
    mantissa_bits: int
    least_exponent: int

    def spacing(self, values: Any) -> Any:
        from modelkiln.quantize.codes import spacing

        return spacing(values, self.mantissa_bits, self.least_exponent)

    def nearest(self, values: Any) -> Any:
        apart = self.spacing(values.clip(*self.limits, out=values))
        return (values / apart).round() * apart


class NVFP4(_FloatBlocks):
    """Has floats of four bits in blocks of 16. Each block has a scale in fp8, and each row or token one in fp32."""

    name = "nvfp4"
    tolerance = 0.3
    backends = ("tensorrt", "tensorrt-rtx")
    oldest_tensorrt = (10, 8)
    spares_outer_blocks = True
    code_type = "FLOAT4E2M1"
    limits, mantissa_bits, least_exponent = (-6, 6), 1, 0
    block = coded.BLOCKS[coded.NVFP4]
    has_row_scales = True
    largest_scale = 448
    unit = 2.0**-11
    reach = limits[1] * largest_scale * unit

    def form(self, layer: QuantizedLayer) -> str:
        return coded.NVFP4

    def _widened(self, write: "Writer", codes: Any, scales: Any, dtype: Any) -> Any:
        steps = write("DequantizeLinear", scales, write.constant(self.unit, dtype), like=scales, dtype=dtype)
        return write("DequantizeLinear", codes, steps, axis=-1, block_size=self.block, like=codes, dtype=dtype)

    def rounded(self, write: "Writer", rows: Any, dtype: Any) -> Any:
        from onnx_ir import DataType

        from modelkiln.graph.block_formats import quantize_to_fp4

        quantized = quantize_to_fp4(write, write.cast(rows, dtype), write.constant(self.unit, DataType.FLOAT))
        return self._widened(write, *quantized, dtype)

    def widened(self, rewriter: "Rewriter", write: "Writer", layer: QuantizedLayer, dtype: Any) -> tuple[Any, Any]:
        from onnx_ir import DataType

        codes, (rows, width) = rewriter.codes(layer), layer.shape
        scales = rewriter.slot(layer.scale, DataType.FLOAT8E4M3FN, [rows, width // self.block])
        return self._widened(write, codes, scales, dtype), rewriter.slot(layer.row_scale, DataType.FLOAT, [rows])

    def new_slots(self, layer: QuantizedLayer, weight: Tensor) -> dict[str, Tensor]:
        earlier = coded.parts_of(weight, coded.NVFP4, past_changes=True)
        return self.made_of(layer, weight, self.grid, stored=earlier[2] if earlier else None)

    def dequantized(self, layer: QuantizedLayer, slots: Mapping[str, Tensor]) -> Tensor:
        return coded.of_nvfp4(*(coded.as_matrix(slots[name]) for name in (layer.weight, layer.scale, layer.row_scale)))

    def row_scales(self, rows: Any, grid: Grid, step: Any) -> Any:
        """Computes the least scales that clip no block's. An earlier `step` is only doubled, which keeps its grid."""
        import numpy as np

        least = np.abs(rows).max(1, keepdims=True).clip(_TINY) / (self.limits[1] * self.largest_scale)
        if step is None:
            return least
        step = step.clip(_TINY)
        return step * np.exp2(np.ceil(np.log2(least / step)).clip(0))

    def _block_scales(self, rows: Any, row_scales: Any) -> Any:
        from modelkiln.quantize.codes import block_peaks, rounded

        exact = block_peaks(rows, self.block) / (self.limits[1] * row_scales)
        return rounded(exact.clip(max=self.largest_scale), "F8_E4M3")

    def scales(self, rows: Any, grid: Grid, step: Any) -> Any:
        return self._block_scales(rows, self.row_scales(rows, grid, step))

    def steps(self, rows: Any, grid: Grid, step: Any) -> Any:
        row_scales = self.row_scales(rows, grid, step)
        return (self._block_scales(rows, row_scales) * row_scales).clip(_TINY)


class MXFP8(_FloatBlocks):
    """Has fp8 in blocks of 32, each of which is scaled by a power of two. Its slot holds the biased exponents."""

    name = "mxfp8"
    tolerance = 0.2
    # TensorRT-RTX 1.7 takes such a graph, widens both operands, and multiplies in float.
    backends = ("tensorrt",)
    oldest_tensorrt = (10, 12)
    code_type = "FLOAT8E4M3FN"
    limits, mantissa_bits, least_exponent = (-448, 448), 3, -6
    block = coded.BLOCKS[coded.MXFP8]
    bias = 127

    def form(self, layer: QuantizedLayer) -> str:
        return coded.MXFP8

    def rounded(self, write: "Writer", rows: Any, dtype: Any) -> Any:
        from modelkiln.graph.block_formats import dequantize_mxfp8, quantize_to_mxfp8

        return dequantize_mxfp8(write, *quantize_to_mxfp8(write, rows), dtype)

    def widened(self, rewriter: "Rewriter", write: "Writer", layer: QuantizedLayer, dtype: Any) -> tuple[Any, Any]:
        from onnx_ir import DataType

        from modelkiln.graph.block_formats import dequantize_mxfp8

        codes, (rows, width) = rewriter.codes(layer), layer.shape
        exponents = rewriter.slot(layer.scale, DataType.UINT8, [rows, width // self.block])
        return dequantize_mxfp8(write, codes, exponents, dtype), None

    def dequantized(self, layer: QuantizedLayer, slots: Mapping[str, Tensor]) -> Tensor:
        return coded.of_mxfp8(slots[layer.weight], slots[layer.scale])

    def scales(self, rows: Any, grid: Grid, step: Any) -> Any:
        import numpy as np

        from modelkiln.quantize.codes import block_peaks

        least = block_peaks(rows, self.block) / self.limits[1]
        fractions, exponents = np.frexp(least.clip(2.0 ** (1 - self.bias)))
        # A value that is not finite stays so, for `export` to refuse.
        return (exponents - (fractions == 0.5) + self.bias).astype(np.float32) + 0 * least

    def steps(self, rows: Any, grid: Grid, step: Any) -> Any:
        import numpy as np

        return np.exp2(self.scales(rows, grid, step) - self.bias)
