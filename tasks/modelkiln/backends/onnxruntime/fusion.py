"""Rewrites attention as ONNX Runtime's fused operator, which never holds all the scores at once."""

from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.graph.patterns import NoMatch, made_by, rewrite_each

_HEADS_FIRST, _HEADS_FIRST_TRANSPOSED = (0, 2, 1, 3), (0, 2, 3, 1)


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
    result = add("MultiHeadAttention", flat, "com.microsoft", num_heads=heads, scale=scale)
    split = add("Reshape", [result, add("Constant", [], value_ints=[0, 0, heads, -1])])
    add("Transpose", [split], perm=_HEADS_FIRST)
    last.graph.opset_imports["com.microsoft"] = 1
    ir.convenience.replace_nodes_and_values(last.graph, last, [last], nodes, last.outputs, nodes[-1].outputs)


def fuse_attention(model: ir.Model) -> None:
    rewrite_each(model, "MatMul", _fuse)
    for clean_up in (common.RemoveUnusedNodesPass(), common.NameFixPass()):
        clean_up(model)
