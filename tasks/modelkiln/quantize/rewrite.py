"""Puts QuantizeLinear and DequantizeLinear into a traced graph, where its scheme asks for them."""

import contextlib
import json
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.errors import KilnError, suggest
from modelkiln.graph.patterns import NoMatch, Writer, constant, made_by, only_user
from modelkiln.quantize.layout import OPERANDS, Quantized, QuantizedAttention, QuantizedLayer, QuantizeRequest, is_kept
from modelkiln.quantize.schemes.base import Scheme
from modelkiln.util.arrays import numpy_dtype
from modelkiln.util.dtypes import CODES
from modelkiln.util.wording import one_line, quoted

# Both TensorRTs fuse attention in fp8 for heads of these widths.
_FUSED_HEADS = range(16, 257, 16)
_FIRST_IR_WITH_FP4 = 11
T = TypeVar("T")


def _weight_of(node: Any, weights: Collection[ir.Value]) -> Any:
    """Returns the weight of a linear layer or a convolution, in the form of either tracer."""
    weight = node.inputs[1] if node.op_type in ("MatMul", "Gemm", "Conv") else None
    if weight and node.op_type == "MatMul":
        turning = weight.producer()
        weight = turning.inputs[0] if turning and turning.op_type == "Transpose" else None
    return weight if weight and weight in weights and weight.name.endswith(".weight") else None


def _is_plain(node: Any, weight: Any) -> bool:
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    if len(weight.uses()) > 1 or len(node.inputs[1].uses()) > 1:
        return False
    if node.op_type == "Conv":
        return len(weight.shape) == 4 and given.get("group", 1) == 1
    usual = {"transA": 0, "transB": int(node.op_type == "Gemm"), "alpha": 1, "beta": 1}
    return len(weight.shape) == 2 and usual | {"transB": 0} | given == usual


class Rewriter:
    """Holds what a scheme's `add_nodes` works with, and collects the slots and the layers that it adds."""

    before = Writer
    """Given a node, it returns a writer of nodes that come before that one."""

    def __init__(self, weights: Sequence[ir.Value], scheme: Scheme, shares_inputs: bool) -> None:
        self.weights, self._scheme, self._shares_inputs = list(weights), scheme, shares_inputs
        self.layers: list[QuantizedLayer] = []
        self.attention: list[QuantizedAttention] = []
        self._shared: dict[object, Any] = {}

    def once(self, key: object, write: Callable[[], T]) -> T:
        """Returns what `write` added to the graph for the first layer that asked with this key."""
        if key not in self._shared:
            self._shared[key] = write()
        return cast(T, self._shared[key])

    def type_of(self, layer: QuantizedLayer) -> ir.DataType:
        return ir.DataType.from_numpy(numpy_dtype(layer.dtype))

    def slot(self, name: str, dtype: Any, shape: Sequence[int]) -> ir.Value:
        self.weights.append(ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape)))
        return self.weights[-1]

    def codes(self, layer: QuantizedLayer) -> ir.Value:
        return self.slot(layer.weight, ir.DataType[self._scheme.for_shape(layer.shape).code_type], layer.shape)

    def _rounded(self, write: Writer, value: Any, gain: Any) -> Any:
        dtype, code = gain.dtype if gain else value.dtype, ir.DataType[self._scheme.code_type]
        scale, zero = write.constant(self._scheme.unit if gain else 2**-8, dtype), write.constant(0, code)
        scaled = write("Mul", value, gain, like=value, dtype=dtype) if gain else value
        codes = write("QuantizeLinear", scaled, scale, zero, like=value, dtype=code)
        return write("DequantizeLinear", codes, scale, zero, like=value, dtype=dtype)

    def quantized_input(self, node: Any, layer: QuantizedLayer, gain_shape: Sequence[int]) -> tuple[str, Any]:
        """Quantizes a node's input once. Returns the name of the first layer that reads it, and the new value."""

        def write() -> tuple[str, Any]:
            gain = self.slot(layer._replace(input_of=layer.name).input_gain, self.type_of(layer), gain_shape)
            return layer.name, self._rounded(Writer(node), node.inputs[0], gain)

        return self.once((node.inputs[0], node.op_type == "Conv", None if self._shares_inputs else layer.name), write)

    def add_layer(self, node: Any, weight: Any, name: str) -> None:
        scheme = self._scheme.for_shape(shape := list(weight.shape.numpy()))
        layer = QuantizedLayer(name, scheme.name, CODES[weight.dtype.numpy().name], shape)
        self.layers.append(scheme.add_nodes(self, node, weight, layer))

    def add_attention(self, softmax: Any, name: str) -> None:
        """Quantizes an attention that has no mask, if it will still be one kernel."""
        last, scores = only_user(softmax.outputs[0], "MatMul"), made_by(softmax.inputs[0], "MatMul")
        scalings, shape = [made_by(side, "Mul") for side in scores.inputs], list(last.inputs[1].shape or ())
        operands = [*(scaling.inputs[0] for scaling in scalings), last.inputs[1]]
        is_fused = len(shape) == 4 and shape[1] != 1 and shape[3] in _FUSED_HEADS
        if not is_fused or (dtype := last.inputs[1].dtype) == ir.DataType.FLOAT:
            raise NoMatch
        if any(known.name == name for known in self.attention):
            raise NoMatch
        left, right = (float(constant(scaling.inputs[1])) for scaling in scalings)
        attention, write = QuantizedAttention(name, CODES[dtype.numpy().name], left * right), Writer(last)
        gains = {of: self.slot(attention.gain(of), dtype, [1]) for of in (*OPERANDS, "scores", "result")}
        query, key, value = (self._rounded(write, x, gains[of]) for of, x in zip(OPERANDS, operands, strict=True))
        shares = write.like(softmax, write("Mul", write.like(scores, query, key), gains["scores"]), dtype=dtype)
        shares.type = ir.TensorType(dtype)
        mixed = write.like(last, self._rounded(write, shares, None), value)
        write.replace(last.outputs[0], write("Mul", mixed, gains["result"]))
        self.attention.append(attention)


def quantize(
    model: ir.Model, weights: Sequence[ir.Value], scheme: Scheme, request: QuantizeRequest
) -> tuple[list[ir.Value], Quantized]:
    """Returns the weights that the graph may read from now on, and what has been quantized."""
    known = set(weights)
    # A checkpoint may give layers that read one value different scales.
    rewriter = Rewriter(weights, scheme, shares_inputs=not request.only)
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
            latest = names[node] if is_wanted and _is_plain(node, found[node]) else None
            if latest:
                rewriter.add_layer(node, found[node], latest)
        elif node.op_type == "Softmax" and latest and scheme.has_attention and request.only is None:
            with contextlib.suppress(NoMatch):
                rewriter.add_attention(node, latest)
    if not rewriter.layers:
        raise KilnError(
            f"No layer is left to quantize, with keep_float = {one_line(json.dumps(request.keep_float))}. "
            "Keep fewer in float."
        )
    if any(weight.dtype == ir.DataType.FLOAT4E2M1 for weight in rewriter.weights):
        model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FP4)
    for clean_up in (common.RemoveUnusedNodesPass(), common.NameFixPass()):
        clean_up(model)
    return rewriter.weights, Quantized(rewriter.layers, rewriter.attention)
