"""Rewrites attention, linear and int8 layers as ONNX Runtime's own operators. No rewrite reads a weight.

Its own fusions need a layer's result to be quantized too, and its ConvInteger is slower than a float convolution.
"""

import contextlib
from collections.abc import Collection
from functools import partial
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.graph import patterns
from modelkiln.graph.patterns import NoMatch, Writer, constant, made_by, only_user, rewrite_each

_HEADS_FIRST, _HEADS_FIRST_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)
_OWN_DOMAIN = "com.microsoft"


def _in_own_domain(result: Any) -> None:
    """Makes a new value's node one of ONNX Runtime's own operators, which its graph must then import."""
    node = result.producer()
    node.domain = _OWN_DOMAIN
    node.graph.opset_imports[_OWN_DOMAIN] = 1


def _scaled(value: Any, perm: tuple[int, ...]) -> tuple[Any, float]:
    transposed, factor = made_by(value, "Mul").inputs
    if factor.const_value is None or factor.const_value.size != 1:
        raise NoMatch
    return made_by(transposed, "Transpose", perm).inputs[0], factor.const_value.numpy().item()


def _match(last: ir.Node) -> tuple[list[Any], int, float]:
    """Returns the query, key and value, each [batch, tokens, heads, width], the number of heads and the scale."""
    softmax = made_by(last.inputs[0], "Softmax")
    scores = made_by(softmax.inputs[0], "MatMul")
    query, left = _scaled(scores.inputs[0], _HEADS_FIRST)
    key, right = _scaled(scores.inputs[1], _HEADS_FIRST_TRANSPOSED)
    value = made_by(last.inputs[1], "Transpose", _HEADS_FIRST).inputs[0]
    # The fused operator does not broadcast.
    frames = {(x.shape[0], x.shape[2]) if x.shape else None for x in (query, key, value)}
    heads = query.shape[2] if len(frames) == 1 and query.shape else None
    if not isinstance(heads, int) or query.dtype != ir.DataType.FLOAT or softmax.attributes.get_int("axis") != -1:
        raise NoMatch
    return [query, key, value], heads, left * right


def _fuse(last: Any) -> None:
    operands, heads, scale = _match(last)
    nodes: list[ir.Node] = []

    def add(op_type: str, inputs: list[Any], domain: str = "", **attributes: Any) -> ir.Value:
        nodes.append(ir.node(op_type, inputs, attributes, domain=domain))
        return nodes[-1].outputs[0]

    flat = [add("Reshape", [operand, add("Constant", [], value_ints=[0, 0, -1])]) for operand in operands]
    result = add("MultiHeadAttention", flat, _OWN_DOMAIN, num_heads=heads, scale=scale)
    split = add("Reshape", [result, add("Constant", [], value_ints=[0, 0, heads, -1])])
    add("Transpose", [split], perm=_HEADS_FIRST)
    last.graph.opset_imports[_OWN_DOMAIN] = 1
    ir.convenience.replace_nodes_and_values(last.graph, last, [last], nodes, last.outputs, nodes[-1].outputs)


def fuse_attention(model: ir.Model) -> None:
    """Rewrites attention as the fused operator, which never holds all the scores at once."""
    rewrite_each(model, "MatMul", _fuse)
    for clean_up in (common.RemoveUnusedNodesPass(), common.NameFixPass()):
        clean_up(model)


def read_weights_in_place(model: ir.Model, weights: Collection[str]) -> None:
    """Has each linear layer read its weight as it is stored. ONNX Runtime would transpose it at every call."""

    def rewrite(product: Any) -> None:
        x, weight = product.inputs[0], made_by(product.inputs[1], "Transpose", (1, 0)).inputs[0]
        if weight.name not in weights:
            raise NoMatch
        write = Writer(product)
        result = write("FusedMatMul", x, weight, transB=1)
        _in_own_domain(result)
        write.replace(product.outputs[0], result)

    rewrite_each(model, "MatMul", rewrite)


_FLOAT, _BYTE = ir.DataType.FLOAT, ir.DataType.UINT8
# Both operands are moved into uint8. Without VNNI, the product of uint8 and int8 saturates at 16 bits.
_MIDDLE = 128


def _pixel_indices(write: Writer, padded: Any, convolution: Any, kernel: list[int]) -> Any:
    """Returns which pixels each pixel of the result is made of, as [rows, columns, *kernel]."""
    strides, gaps = (convolution.attributes.get_ints(name, [1, 1]) for name in ("strides", "dilations"))
    sizes, starts = [write("Gather", write("Shape", padded), write.constant(axis)) for axis in (1, 2)], []
    for size, taps, stride, gap in zip(sizes, kernel, strides, gaps, strict=True):
        end = write("Sub", size, write.constant((taps - 1) * gap))
        firsts = write("Unsqueeze", write("Range", write.constant(0), end, write.constant(stride)), write.constant([1]))
        starts.append(write("Add", firsts, write.constant(list(range(0, taps * gap, gap)))))
    rows = write("Unsqueeze", write("Mul", starts[0], sizes[1]), write.constant([1, 3]))
    return write("Add", rows, write("Unsqueeze", starts[1], write.constant([0, 2])))


def _patches(write: Writer, codes: Any, convolution: Any, shape: list[int], known: dict[object, Any]) -> Any:
    """Returns the codes that each pixel of the result is made of, as [batch, rows, columns, taps × channels]."""
    given, pixels = convolution.attributes, write("Transpose", codes, perm=patterns.TO_CHANNELS_LAST)
    top, left, bottom, right = pads = given.get_ints("pads", [0] * 4)
    if not any(pads) and {*shape[2:], *given.get_ints("strides", ())} == {1}:
        return pixels
    margins = write.constant([0, top, left, 0, 0, bottom, right, 0])
    padded = write("Pad", pixels, margins, write.constant(_MIDDLE, _BYTE))
    sides = [getattr(dim, "value", dim) for dim in (convolution.inputs[0].shape or [None] * 4)[2:]]
    key = convolution if None in sides else str([sides, shape[2:], *given.values()])
    if key not in known:
        known[key] = _pixel_indices(write, padded, convolution, shape[2:])
    flat = write("Reshape", padded, write.constant([0, -1, shape[1]]))
    return write("Reshape", write("Gather", flat, known[key], axis=1), write.constant([0, 0, 0, -1]))


def _integer_product(known: dict[object, Any], node: Any) -> None:
    quantizing = made_by(made_by(node.inputs[0], "DequantizeLinear").inputs[0], "QuantizeLinear")
    is_conv = node.op_type == "Conv"
    stored = node.inputs[1] if is_conv else made_by(node.inputs[1], "Transpose").inputs[0]
    weight, step = made_by(stored, "DequantizeLinear").inputs
    if weight.dtype != ir.DataType.INT8:
        raise NoMatch
    result = node.outputs[0]
    with contextlib.suppress(NoMatch):
        result = only_user(result, "Cast").outputs[0]
    ending = [only_user(result, "Mul")]
    with contextlib.suppress(NoMatch):
        adding = only_user(ending[0].outputs[0], "Add")
        if _is_bias(adding.inputs[1], weight):
            ending.append(adding)
    write, shape = Writer(ending[-1]), list(weight.shape)
    gain, *bias = (write("Cast", write("Reshape", last.inputs[1], write.constant([-1])), to=_FLOAT) for last in ending)
    middle, step = write.constant(_MIDDLE, _BYTE), write.constant(constant(step), _FLOAT)
    codes = write("QuantizeLinear", write("Cast", quantizing.inputs[0], to=_FLOAT), step, middle)
    matrix = write("Transpose", weight, perm=[2, 3, 1, 0] if is_conv else [1, 0])
    matrix = write("Reshape", matrix, write.constant([-1, shape[0]]))
    matrix = write("BitwiseXor", write("Cast", matrix, to=_BYTE), middle)
    rows = _patches(write, codes, node, shape, known) if is_conv else codes
    operands = rows, matrix, step, write("Mul", gain, step), middle, write.constant([_MIDDLE] * shape[0], _BYTE), *bias
    product = write("MatMulIntegerToFloat", *operands)
    _in_own_domain(product)
    product.type = ir.TensorType(_FLOAT)
    product = write("Transpose", product, perm=patterns.TO_CHANNELS_FIRST) if is_conv else product
    write.replace(ending[-1].outputs[0], write("Cast", product, to=ending[0].inputs[1].dtype))


def _is_bias(value: Any, weight: Any) -> bool:
    node = value.producer()
    stored = node.inputs[0] if node and node.op_type == "Reshape" else value
    return bool(stored.name == weight.name.removesuffix("weight") + "bias")


def lower(model: ir.Model) -> None:
    if any(node.op_type == "QuantizeLinear" for node in model.graph):
        for op_type in ("Conv", "MatMul"):
            rewrite_each(model, op_type, partial(_integer_product, {}))
