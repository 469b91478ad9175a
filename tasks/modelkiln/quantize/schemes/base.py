"""Says what a quantization consists of, and declares the two that quantize weights alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from modelkiln.quantize.layout import Quantized, QuantizedLayer
from modelkiln.weights import coded, dithering, operations
from modelkiln.weights.expression import Reshaped, Tensor
from modelkiln.weights.operations import Grid

if TYPE_CHECKING:
    from modelkiln.quantize.rewrite import Rewriter

Ranges = Callable[[str, str, int], Tensor]
"""Given a layer, its "input", its "channels" or one of the `OPERANDS`, and their number, gives their largest values."""


class Scheme:
    """Quantizes weights alone, so that a layer computes `x @ (codes * weight_scale)`. A subclass changes the rest."""

    name: str
    tolerance: float
    """`verify` allows this much beside the float model, plus the precision's own. It is a few times one layer's."""
    backends: Sequence[str] = ("tensorrt", "tensorrt-rtx", "migraphx", "onnxruntime")
    oldest_nvidia = 0
    """NVIDIA's GPUs have it from this architecture on, such as 89 for sm89."""
    oldest_tensorrt: tuple[int, ...] = ()
    """Classic TensorRT has it from this version on."""
    opset = 21
    """Its nodes need this opset. Blocks, four bits and narrow scales came with 21."""
    code_type = "INT8"
    """This is ONNX's name for the type of its codes."""
    limits = (-127, 127)
    block: int | None = None
    """So many values of a row share a scale. With None, a whole row does."""
    has_row_scales = False
    """Each row has a scale too, which multiplies those of its blocks."""
    has_activations = False
    """Layers' inputs are quantized too."""
    spares_outer_blocks = False
    """The first and last blocks stay in float, in the families that are known to suffer otherwise."""
    needs_calibration = False
    """Its `gains` come from the ranges of activations, which have to be measured."""
    takes_checkpoint_scales = False
    """The scales of inputs that a checkpoint carries can stand in for a calibration."""
    has_attention = False
    """Attention's operands are quantized too, where TensorRT still fuses it."""

    def for_shape(self, shape: Sequence[int]) -> "Scheme":
        """Returns the scheme of a layer whose weight has this shape. TensorRT has blocks only in matrices."""
        return W8() if self.block and (len(shape) > 2 or shape[1] % self.block) else self

    def add_nodes(self, rewriter: "Rewriter", node: Any, weight: Any, layer: QuantizedLayer) -> QuantizedLayer:
        """Has a graph's node read its weight from new slots. Returns the layer as layout.json is to record it."""
        rows, width = layer.shape[:2]
        scale = rewriter.slot(layer.scale, weight.dtype, [rows, width // self.block] if self.block else [rows])
        codes, write = rewriter.codes(layer), rewriter.before(weight.consumers()[0])
        along: dict[str, Any] = {"axis": 1, "block_size": self.block} if self.block else {"axis": 0}
        weight.replace_all_uses_with(write("DequantizeLinear", codes, scale, like=weight, **along))
        return layer

    def gains(self, quantized: Quantized, ranges: Ranges) -> dict[str, Tensor]:
        """Returns the expressions of the slots that depend on a calibration alone."""
        return {}

    def slots(self, layer: QuantizedLayer, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns the expressions of a layer's codes and scales. `tensors` has its float weight and all `gains`."""
        weight, gain = tensors[layer.weight], tensors[layer.input_gain] if layer.input_of else None
        grid = Grid(self.name, layer.dtype, self.unit if layer.input_of else 1)
        return self.made_of(layer, weight, grid, gain, self.stored_scale(weight))

    def made_of(
        self,
        layer: QuantizedLayer,
        values: Tensor,
        grid: Grid,
        gain: Tensor | None = None,
        stored: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Returns the codes and scales of some `values`, which are a layer's weight or a rotation of it."""
        is_coarse = self.code_type != "INT8"
        is_dithered = dithering.needs_dither(values, self.form(layer), is_coarse)
        if is_coarse and not is_dithered:
            values = dithering.spread_out(values)
        slots: dict[str, Tensor] = {
            layer.weight: operations.codes(values, grid, gain, stored, self.has_four_bits, is_dithered),
            layer.scale: operations.scales(values, grid, gain, stored, self.block),
        }
        if self.has_row_scales:
            slots[layer.row_scale] = operations.row_scales(values, grid, gain, stored)
        return slots

    def form(self, layer: QuantizedLayer) -> str:
        """Names the arrangement of a layer's codes and scales, which a checkpoint may have too."""
        return self.name

    def dequantized(self, layer: QuantizedLayer, slots: Mapping[str, Tensor]) -> Tensor:
        """Returns the float weight that a layer's slots stand for."""
        codes, scales = (coded.as_matrix(slots[name]) for name in (layer.weight, layer.scale))
        values = coded.in_blocks(coded.nibbles(codes, coded.INT4) if self.has_four_bits else codes, scales)
        return Reshaped(operations.dequantized(values, self.form(layer), codes, scales), layer.shape)

    def rounded_input(self, layer: QuantizedLayer, x: Any, gain: Any = None) -> Any:
        """Returns a NumPy array as it is once a layer has quantized it. `gain` has any `input_gain`."""
        return x

    @property
    def has_four_bits(self) -> bool:
        return self.code_type in ("INT4", "FLOAT4E2M1")

    def stored_scale(self, weight: Tensor) -> Tensor | None:
        """Returns the scale of a weight that its checkpoint has in these codes already, which are then kept."""
        return None

    @property
    def unit(self) -> float:
        """Returns the power of two that brings the largest code just below 1."""
        return 2.0 ** -self.limits[1].bit_length()

    def scales(self, rows: Any, grid: Grid, step: Any) -> Any:
        """Computes the least scales that clip none of some rows, unless an earlier quantization's `step` is given."""
        from modelkiln.quantize.codes import rounded, rounded_up

        if step is not None:
            return rounded(step / grid.unit, grid.dtype)
        blocks = rows.reshape(len(rows), -1, self.block or rows.shape[1])
        above, below = blocks.max(2) / self.limits[1], blocks.min(2) / self.limits[0]
        return rounded_up(above.clip(min=below) / grid.unit, grid.dtype)

    def steps(self, rows: Any, grid: Grid, step: Any) -> Any:
        """Computes what a code of 1 stands for in each row or block."""
        return self.scales(rows, grid, step) * grid.unit

    def codes(self, rows: Any, grid: Grid, step: Any, kernel: tuple[int, ...], dither: Any = None) -> Any:
        """Computes the codes of some rows, as floats. It overwrites the rows."""
        import numpy as np

        from modelkiln.quantize.codes import packed, round_kernels

        steps = self.steps(rows, grid, step)
        blocks = rows.reshape(*steps.shape, -1)
        blocks /= steps[..., None]
        exact = blocks.reshape(rows.shape)
        if dither is not None:
            apart = self.spacing(exact)
            exact = np.floor(exact / apart + dither) * apart
        has_taps = math.prod(kernel) > 1 and step is None
        codes = round_kernels(exact, self.nearest, kernel) if has_taps else self.nearest(exact)
        return packed(codes, self.code_type) if self.has_four_bits else codes

    def spacing(self, values: Any) -> Any:
        """Returns how far apart the codes are at each of some values."""
        return 1

    def nearest(self, values: Any) -> Any:
        """Returns the code that is nearest to each value of a NumPy array, which it may overwrite."""
        return values.clip(*self.limits, out=values).round()


class W8(Scheme):
    name = "w8"
    tolerance = 0.05
    # For classic TensorRT, NVIDIA documents weights that are quantized alone only in 4 bits.
    backends = ("tensorrt-rtx", "migraphx", "onnxruntime")

    def form(self, layer: QuantizedLayer) -> str:
        return coded.int8_form(1)


class W4(Scheme):
    name = "w4"
    tolerance = 0.3
    oldest_nvidia = 80
    code_type = "INT4"
    limits = (-8, 7)
    block = 64
