"""Has a graph take its int4 weights as bytes, for a compiler whose inputs cannot be narrower."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.graph.patterns import Writer


def _unpack(weight: Any) -> None:
    ((reader, _),), (rows, columns) = weight.uses(), weight.shape
    weight.type, weight.shape = ir.TensorType(ir.DataType.UINT8), ir.Shape([rows, columns // 2])
    write = Writer(reader)
    eight, sixteen = (write.constant(number, ir.DataType.FLOAT) for number in (8, 16))

    def sixteens(values: Any, divisor: Any) -> Any:
        return write("Mul", write("Floor", write("Div", values, divisor)), sixteen)

    pairs = write("Unsqueeze", write("Cast", weight, to=ir.DataType.FLOAT), write.constant([2]))
    high = sixteens(pairs, sixteen)
    digits = write("Concat", write("Sub", pairs, high), write("Div", high, sixteen), axis=2)
    signed = write("Reshape", write("Sub", digits, sixteens(digits, eight)), write.constant([rows, columns]))
    reader.replace_input_with(0, write("Cast", signed, to=ir.DataType.INT8))


def take_as_bytes(model: ir.Model) -> None:
    if weights := [value for value in model.graph.inputs if value.dtype == ir.DataType.INT4]:
        for weight in weights:
            _unpack(weight)
        common.NameFixPass()(model)
