"""Rewrites int8 layers as ONNX Runtime's integer matrix product. No rewrite reads a weight.

Its own fusions need a layer's result to be quantized too, and its ConvInteger is slower than a float convolution.
"""

from typing import Any

import onnx_ir as ir

from modelkiln.backends.patterns import (
    TO_CHANNELS_FIRST,
    TO_CHANNELS_LAST,
    NoMatch,
    Writer,
    constant,
    made_by,
    rewrite_each,
)

_FLOAT, _BYTE = ir.DataType.FLOAT, ir.DataType.UINT8
# Both operands are moved into uint8. Without VNNI, the product of uint8 and int8 saturates at 16 bits.
_MIDDLE = 128


def _patches(write: Writer, codes: Any, convolution: Any, kernel: list[int]) -> Any:
    """Returns for each pixel of the result the codes that it is made of, as [batch, rows, columns, taps × channels]."""
    given, pixels = convolution.attributes, write("Transpose", codes, perm=TO_CHANNELS_LAST)
    (top, left, bottom, right), strides = given.get_ints("pads", [0] * 4), given.get_ints("strides", [1, 1])
    if (*kernel, *strides, top, left, bottom, right) == (1, 1, 1, 1, 0, 0, 0, 0):
        return pixels
    pads = write.constant([0, top, left, 0, 0, bottom, right, 0])
    padded, starts = write("Pad", pixels, pads, write.constant(_MIDDLE, _BYTE)), []
    sizes = [write("Gather", write("Shape", padded), write.constant(axis)) for axis in (1, 2)]
    for size, taps, stride, gap in zip(sizes, kernel, strides, given.get_ints("dilations", [1, 1]), strict=True):
        end = write("Sub", size, write.constant((taps - 1) * gap))
        firsts = write("Unsqueeze", write("Range", write.constant(0), end, write.constant(stride)), write.constant([1]))
        starts.append(write("Add", firsts, write.constant(list(range(0, taps * gap, gap)))))
    rows = write("Unsqueeze", write("Mul", starts[0], sizes[1]), write.constant([1, 3]))
    places = write("Add", rows, write("Unsqueeze", starts[1], write.constant([0, 2])))
    flat = write("Reshape", padded, write("Concat", write.constant([0, -1]), write("Shape", padded, start=3), axis=0))
    return write("Reshape", write("Gather", flat, places, axis=1), write.constant([0, 0, 0, -1]))


def _integer_product(node: Any) -> None:
    is_conv, write = node.op_type == "Conv", Writer(node)
    quantizing = made_by(made_by(node.inputs[0], "DequantizeLinear").inputs[0], "QuantizeLinear")
    stored = node.inputs[1] if is_conv else made_by(node.inputs[1], "Transpose").inputs[0]
    weight, step = made_by(stored, "DequantizeLinear").inputs
    if weight.dtype != ir.DataType.INT8:
        raise NoMatch
    shape, middle, step = list(weight.shape), write.constant(_MIDDLE, _BYTE), write.constant(constant(step), _FLOAT)
    codes = write("QuantizeLinear", write("Cast", quantizing.inputs[0], to=_FLOAT), step, middle)
    turned = write("Transpose", weight, perm=[2, 3, 1, 0] if is_conv else [1, 0])
    matrix = write(
        "BitwiseXor", write("Cast", write("Reshape", turned, write.constant([-1, shape[0]])), to=_BYTE), middle
    )
    rows = _patches(write, codes, node, shape[2:]) if is_conv else codes
    product = write("MatMulIntegerToFloat", rows, matrix, step, step, middle, middle)
    product.producer().domain, product.type = "com.microsoft", ir.TensorType(_FLOAT)
    node.graph.opset_imports["com.microsoft"] = 1
    product = write("Transpose", product, perm=TO_CHANNELS_FIRST) if is_conv else product
    write.replace(node.outputs[0], write("Cast", product, to=node.inputs[0].dtype))


def lower(model: ir.Model) -> None:
    if any(node.op_type == "QuantizeLinear" for node in model.graph):
        for op_type in ("Conv", "MatMul"):
            rewrite_each(model, op_type, _integer_product)
