"""Writes TensorRT's own operators for NVFP4 and MXFP8, and spells them out in float for a CPU.

ONNX has no operator that finds a block's scale as it quantizes.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.graph.patterns import NoMatch, Writer, rewrite_each

DOMAIN = "trt"
TO_FP4, TO_MXFP8, FROM_MXFP8 = "TRT_FP4DynamicQuantize", "TRT_MXFP8DynamicQuantize", "TRT_MXFP8DequantizeLinear"
OPERATORS = frozenset({TO_FP4, TO_MXFP8, FROM_MXFP8})
_FLOAT, _FP8, _FP4, _BYTE = ir.DataType.FLOAT, ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT4E2M1, ir.DataType.UINT8
_FP4_BLOCK, _MXFP8_BLOCK, _LARGEST_FP4, _LARGEST_FP8 = 16, 32, 6, 448
_FIRST_OPSET_WITH_FP4 = 23
_TINY = 2.0**-126


def _add(write: Writer, op_type: str, inputs: list[Any], results: int, **attributes: int) -> Any:
    name = f"{write.before.name}/{op_type}"
    node = ir.node(op_type, inputs, {"axis": -1, **attributes}, domain=DOMAIN, num_outputs=results, name=name)
    write.before.prepend(node)
    write.before.graph.opset_imports[DOMAIN] = 1
    for index, result in enumerate(node.outputs):
        result.name = f"{name}_{index}"
    return node.outputs


def quantize_to_fp4(write: Writer, rows: Any, unit: Any) -> tuple[Any, Any]:
    """Returns a matrix's codes, and each block's scale as a multiple of a constant."""
    codes, scales = _add(write, TO_FP4, [rows, unit], 2, block_size=_FP4_BLOCK, scale_type=_FP8)
    # That opset only adds types to the operators that a traced graph has.
    write.before.graph.opset_imports[""] = _FIRST_OPSET_WITH_FP4
    return write.typed(codes, _FP4, rows.shape), write.typed(scales, _FP8, [None, rows.shape[1] // _FP4_BLOCK])


def quantize_to_mxfp8(write: Writer, rows: Any) -> tuple[Any, Any]:
    """Returns a matrix's codes, and each block's exponent."""
    codes, exponents = _add(write, TO_MXFP8, [rows], 2, block_size=_MXFP8_BLOCK, output_dtype=_FP8)
    return write.typed(codes, _FP8, rows.shape), write.typed(exponents, _BYTE, [None, rows.shape[1] // _MXFP8_BLOCK])


def dequantize_mxfp8(write: Writer, codes: Any, exponents: Any, dtype: Any) -> Any:
    (result,) = _add(write, FROM_MXFP8, [codes, exponents], 1, block_size=_MXFP8_BLOCK, output_dtype=dtype)
    return write.typed(result, dtype, codes.shape)


class _InFloat:
    """Writes in fp32 what one dequantizer gives, and the quantizer before it if there is one."""

    def __init__(self, node: Any) -> None:
        self._write, self._block = Writer(node), node.attributes.get_int("block_size")
        self._result, (self._codes, self._scales) = node.outputs[0], node.inputs

    def _number(self, values: Any) -> Any:
        return self._write.constant(values, _FLOAT)

    def _blocks(self, values: Any, size: int) -> Any:
        shape = [-1, self._codes.shape[1] // self._block, size]
        return self._write("Reshape", self._write("Cast", values, to=_FLOAT), self._write.constant(shape))

    def _peaks(self, blocks: Any, largest: float) -> Any:
        write = self._write
        return write("Div", write("ReduceMax", write("Abs", blocks), write.constant([2])), self._number(largest))

    def _nearest_fp8(self, values: Any) -> Any:
        return self._write("Cast", self._write("Cast", values, to=_FP8), to=_FLOAT)

    def _nearest_fp4(self, values: Any) -> Any:
        write, number = self._write, self._number
        values = write("Clip", values, number(-_LARGEST_FP4), number(_LARGEST_FP4))
        apart = number(2)
        for limit in (4, 2):
            apart = write("Where", write("Less", write("Abs", values), number(limit)), number(limit / 4), apart)
        return write("Mul", write("Round", write("Div", values, apart)), apart)

    def _looked_up(self, table: Any, weight: Any) -> Any:
        return self._write("Gather", self._number(table), self._write("Cast", weight, to=ir.DataType.INT32))

    def _finish(self, codes: Any, steps: Any) -> None:
        write = self._write
        values = write("Reshape", write("Mul", codes, steps), write.constant([-1, self._codes.shape[1]]))
        write.replace(self._result, write("Cast", values, to=self._result.dtype))

    def fp4_input(self) -> None:
        write, (rows, unit) = self._write, self._codes.producer().inputs
        blocks = self._blocks(rows, self._block)
        steps = write("Mul", self._nearest_fp8(write("Div", self._peaks(blocks, _LARGEST_FP4), unit)), unit)
        self._finish(self._nearest_fp4(write("Div", blocks, write("Max", steps, self._number(_TINY)))), steps)

    def fp4_weight(self) -> None:
        stored, (rows, width) = self._codes.const_value, self._codes.shape
        shape, name = ir.Shape([rows, width // 2]), f"{stored.name} bytes"
        if isinstance(stored, ir.ExternalTensor):
            place = stored.location, stored.offset, stored.length
            packed: Any = ir.ExternalTensor(*place, _BYTE, shape=shape, name=name, base_dir=stored.base_dir)
        else:
            packed = ir.tensor(np.frombuffer(stored.tobytes(), np.uint8).reshape(shape.numpy()), name=name)
        self._codes.graph.register_initializer(value := ir.val(packed.name, _BYTE, shape, const_value=packed))
        pairs = ir.PackedTensor(np.arange(256, dtype=np.uint8), _FP4, shape=[256, 2]).numpy()
        self._finish(self._blocks(self._looked_up(pairs, value), self._block), self._blocks(self._scales, 1))

    def mxfp8_input(self) -> None:
        write, blocks = self._write, self._blocks(self._codes.producer().inputs[0], self._block)
        least = write("Max", self._peaks(blocks, _LARGEST_FP8), self._number(_TINY))
        # A logarithm's last bit would decide the wrong way at a power of two, so this rounds and then compares.
        near = write(
            "Pow", self._number(2), write("Round", write("Div", write("Log", least), self._number(math.log(2))))
        )
        steps = write("Where", write("Less", near, least), write("Add", near, near), near)
        self._finish(self._nearest_fp8(write("Div", blocks, steps)), steps)

    def mxfp8_weight(self) -> None:
        steps = self._looked_up([2.0 ** (byte - 127) for byte in range(255)], self._scales)
        self._finish(self._blocks(self._codes, self._block), self._blocks(steps, 1))


def _fp4_in_float(node: Any) -> None:
    if node.inputs[0].dtype != _FP4:
        raise NoMatch
    if node.inputs[0].producer():
        _InFloat(node).fp4_input()
    else:
        _InFloat(node).fp4_weight()


def _mxfp8_in_float(node: Any) -> None:
    if node.inputs[0].producer():
        _InFloat(node).mxfp8_input()
    else:
        _InFloat(node).mxfp8_weight()


def put_in_float(model: ir.Model) -> None:
    """Rewrites a model so that it has neither TensorRT's operators nor fp4, and rounds as they do."""
    if not any(node.op_type in (TO_FP4, TO_MXFP8) for node in model.graph):
        return
    rewrite_each(model, "DequantizeLinear", _fp4_in_float)
    rewrite_each(model, FROM_MXFP8, _mxfp8_in_float)
    for clean_up in (common.RemoveUnusedNodesPass(), common.RemoveUnusedOpsetsPass(), common.NameFixPass()):
        clean_up(model)
