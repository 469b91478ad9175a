"""Puts QuantizeLinear and DequantizeLinear into a traced graph, as `store.quantized_layout` describes."""

import contextlib
import json
from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.errors import KilnError, suggest
from modelkiln.graph.patterns import NoMatch, Writer, constant, made_by, only_user
from modelkiln.quantize.layout import OPERANDS, Attention, Layer, Quantized, QuantizeRequest, is_kept, unit
from modelkiln.quantize.schemes import schemes
from modelkiln.util.dtypes import CODES
from modelkiln.util.wording import one_line, quoted

_TYPES = {"I8": ir.DataType.INT8, "U8": ir.DataType.INT4, "F8_E4M3": ir.DataType.FLOAT8E4M3FN}
# Both TensorRTs fuse attention in fp8 for heads of these widths.
_FUSED_HEADS = range(16, 257, 16)


def _weight_of(node: Any, weights: Collection[ir.Value]) -> Any:
    """Returns the weight of a linear layer or a convolution, in the form of either tracer."""
    weight = node.inputs[1] if node.op_type in ("MatMul", "Gemm", "Conv") else None
    if weight and node.op_type == "MatMul":
        weight = turning.inputs[0] if (turning := weight.producer()) and turning.op_type == "Transpose" else None
    return weight if weight and weight in weights and weight.name.endswith(".weight") else None


def _is_plain(node: Any, weight: Any) -> bool:
    given = {name: each.value for name, each in node.attributes.items()}
    if len(weight.uses()) > 1 or len(node.inputs[1].uses()) > 1:
        return False
    if node.op_type == "Conv":
        return len(weight.shape) == 4 and given.get("group", 1) == 1
    usual = {"transA": 0, "transB": int(node.op_type == "Gemm"), "alpha": 1, "beta": 1}
    return len(weight.shape) == 2 and usual | {"transB": 0} | given == usual


class _Quantizer:
    def __init__(self, weights: Sequence[ir.Value], request: QuantizeRequest) -> None:
        self.weights, self._request = list(weights), request
        self.layers: list[Layer] = []
        self.attention: list[Attention] = []
        self._inputs: dict[object, tuple[str, Any]] = {}

    def _slot(self, name: str, dtype: Any, shape: Sequence[int]) -> ir.Value:
        self.weights.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape)))
        return self.weights[-1]

    def _rounded(self, write: Writer, value: Any, gain: Any) -> Any:
        quantization, dtype = self._request.quantization, gain.dtype if gain else value.dtype
        code = _TYPES[schemes()[quantization].dtype]
        scale, zero = write.constant(unit(quantization) if gain else 2**-8, dtype), write.constant(0, code)
        scaled = write("Mul", value, gain, like=value, dtype=dtype) if gain else value
        codes = write("QuantizeLinear", scaled, scale, zero, like=value, dtype=code)
        return write("DequantizeLinear", codes, scale, zero, like=value, dtype=dtype)

    def _weights_only(self, node: Any, weight: Any, layer: Layer) -> Layer:
        rows, width = layer.shape[:2]
        block = schemes()[layer.quantization].block
        if block and (len(layer.shape) > 2 or width % block):  # TensorRT has blocks only in matrices.
            layer, block = layer._replace(quantization="w8"), None
        scale = self._slot(layer.scale, weight.dtype, [rows, width // block] if block else [rows])
        codes = self._slot(layer.weight, _TYPES[schemes()[layer.quantization].dtype], layer.shape)
        how: dict[str, Any] = {"axis": 1, "block_size": block} if block else {"axis": 0}
        reader = weight.consumers()[0]
        weight.replace_all_uses_with(Writer(reader)("DequantizeLinear", codes, scale, like=weight, **how))
        return layer

    def _with_activations(self, node: Any, weight: Any, layer: Layer) -> Layer:
        write, dtype, (x, _, *bias) = Writer(node), weight.dtype, node.inputs
        is_conv, result = node.op_type == "Conv", node.outputs[0]
        ones = [1, 1] * is_conv
        # A checkpoint may give layers that read one value different scales.
        if (key := (x, is_conv, layer.name if self._request.only else None)) not in self._inputs:
            shape = [layer.shape[1], *ones] if layer.quantization == "int8" else [1]
            gain = self._slot(layer._replace(input_of=layer.name).input_gain, dtype, shape)
            self._inputs[key] = layer.name, self._rounded(write, x, gain)
        input_of, x = self._inputs[key]
        codes = self._slot(layer.weight, _TYPES[schemes()[layer.quantization].dtype], layer.shape)
        matrix = write("DequantizeLinear", codes, write.constant(unit(layer.quantization), dtype), like=weight)
        if is_conv:
            product = write.like(node, x, matrix)
        else:
            product = write("MatMul", x, write("Transpose", matrix, perm=[1, 0]), like=result, dtype=dtype)
        layer = layer._replace(input_of=input_of)
        value = write("Mul", product, self._slot(layer.scale, dtype, [layer.shape[0], *ones]), like=product)
        for each in filter(None, bias):
            shaped = write("Reshape", each, write.constant([-1, *ones])) if is_conv else each
            value = write("Add", value, shaped, like=product)
        write.replace(result, value)
        return layer

    def add_layer(self, node: Any, weight: Any) -> None:
        quantization, name = self._request.quantization, weight.name.removesuffix(".weight")
        layer = Layer(name, quantization, CODES[weight.dtype.numpy().name], list(weight.shape.numpy()))
        rewrite = self._with_activations if schemes()[quantization].has_activations else self._weights_only
        self.layers.append(rewrite(node, weight, layer))

    def add_attention(self, softmax: Any, name: str) -> None:
        """Quantizes an attention that has no mask, if it will still be one kernel."""
        last, scores = only_user(softmax.outputs[0], "MatMul"), made_by(softmax.inputs[0], "MatMul")
        scalings, result = [made_by(each, "Mul") for each in scores.inputs], last.outputs[0]
        operands, shape = [*(each.inputs[0] for each in scalings), last.inputs[1]], list(last.inputs[1].shape or ())
        is_fused = len(shape) == 4 and shape[1] != 1 and shape[3] in _FUSED_HEADS
        if not is_fused or (dtype := last.inputs[1].dtype) == ir.DataType.FLOAT:
            raise NoMatch
        if any(each.name == name for each in self.attention):
            raise NoMatch
        left, right = (float(constant(each.inputs[1])) for each in scalings)
        attention, write = Attention(name, CODES[dtype.numpy().name], left * right), Writer(last)
        gains = {of: self._slot(attention.gain(of), dtype, [1]) for of in (*OPERANDS, "scores", "result")}
        query, key, value = (self._rounded(write, each, gains[of]) for of, each in zip(OPERANDS, operands, strict=True))
        shares = write.like(softmax, write("Mul", write.like(scores, query, key), gains["scores"]), dtype=dtype)
        shares.type = ir.TensorType(dtype)
        mixed = write.like(last, self._rounded(write, shares, None), value)
        write.replace(result, write("Mul", mixed, gains["result"]))
        self.attention.append(attention)


def quantize(
    model: ir.Model, weights: Sequence[ir.Value], request: QuantizeRequest
) -> tuple[list[ir.Value], Quantized]:
    """Returns the weights that the graph may read from now on, and what has been quantized."""
    known, quantizer = set(weights), _Quantizer(weights, request)
    found = {node: weight for node in model.graph if (weight := _weight_of(node, known))}
    names = {node: weight.name.removesuffix(".weight") for node, weight in found.items()}
    for pattern in request.keep_float:
        if not any(is_kept(name, [pattern]) for name in names.values()):
            tops = dict.fromkeys(name.partition(".")[0] for name in names.values())
            raise KilnError(f"keep_float: {quoted(pattern)} matches no layer. {suggest(pattern, names.values(), tops)}")
    kept, latest = [*request.keep_float, *request.always_float], None
    for node in list(model.graph):
        if node in found:
            is_wanted = not is_kept(names[node], kept) and (request.only is None or names[node] in request.only)
            if latest := is_wanted and _is_plain(node, found[node]) and names[node]:
                quantizer.add_layer(node, found[node])
        elif node.op_type == "Softmax" and latest and request.quantization == "fp8" and request.only is None:
            with contextlib.suppress(NoMatch):
                quantizer.add_attention(node, latest)
    if not quantizer.layers:
        raise KilnError(
            f"No layer is left to quantize, with keep_float = {one_line(json.dumps(request.keep_float))}. "
            "Keep fewer in float."
        )
    for clean_up in (common.RemoveUnusedNodesPass(), common.NameFixPass()):
        clean_up(model)
    return quantizer.weights, Quantized(quantizer.layers, quantizer.attention)
