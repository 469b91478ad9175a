"""Turns the tensors around attention from [batch, tokens, …] to [tokens, batch, …].

TensorRT's fused attention reads and writes that order, and would copy each operand into it and each result out of it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from modelkiln.graph.patterns import NoMatch, constant, made_by, only_user, remove_unread, set_perm

FUSED_HEADS = range(16, 257)
"""TensorRT fuses attention whose heads have these widths."""
_HEADS_FIRST = (0, 2, 1, 3)
_ELEMENTWISE = {"Add", "Sub", "Mul", "Div", "Pow", "Cast", "Erf", "Tanh", "Sigmoid", "Relu", "Sqrt"}
_ELEMENTWISE |= {"QuantizeLinear", "DequantizeLinear"}


def is_fusable(node: Any) -> bool:
    """Says whether a node is the softmax of an attention that TensorRT can make one kernel of."""
    if node.op_type == "Softmax" and node.outputs[0].dtype in (ir.DataType.FLOAT16, ir.DataType.BFLOAT16):
        with contextlib.suppress(NoMatch):
            return (only_user(node.outputs[0], "MatMul").inputs[1].shape or [0])[-1] in FUSED_HEADS
    return False


def _projects_a_picture(node: Any) -> bool:
    """Says whether a node is of the layer that takes in a picture. After it, the swap joins a norm's kernel."""
    with contextlib.suppress(NoMatch):
        product = made_by(node.inputs[0], "MatMul") if node.op_type == "Add" else node
        return list(constant(made_by(product.inputs[0], "Reshape").inputs[1])[:2]) == [0, -1]
    return False


def _rank(value: Any) -> int:
    if value.shape is None:
        raise NoMatch
    return len(value.shape)


def _swapping(node: Any) -> list[Any]:
    """Returns the inputs and outputs whose first two axes must all be swapped for the node to stay right."""
    first, result = node.inputs[0] if node.inputs else None, node.outputs[0]
    rank = _rank(result)
    if rank < 3 or len(node.outputs) > 1 or (node.op_type in ("MatMul", "Add") and _projects_a_picture(node)):
        raise NoMatch
    if node.op_type in _ELEMENTWISE and all(_rank(value) != rank - 1 for value in node.inputs):
        return [result, *(value for value in node.inputs if _rank(value) == rank)]
    if (
        (node.op_type == "MatMul" and _rank(node.inputs[1]) == 2)
        or (node.op_type == "LayerNormalization" and node.attributes.get_int("axis", -1) == -1)
        or (node.op_type == "Reshape" and list(constant(node.inputs[1])[:2]) == [0, 0])
        or (node.op_type == "Slice" and len(node.inputs) > 3 and min(constant(node.inputs[3]) % rank) >= 2)
    ):
        return [result, first]
    raise NoMatch


def _attention_ends(graph: ir.Graph) -> Iterator[Any]:
    """Yields each attention's operands and result, as they are before and after the heads come first."""
    for softmax in filter(is_fusable, graph):
        with contextlib.suppress(NoMatch):
            last, scores = only_user(softmax.outputs[0], "MatMul"), made_by(softmax.inputs[0], "MatMul")
            operands = [*(made_by(side, "Mul").inputs[0] for side in scores.inputs), last.inputs[1]]
            ends = [made_by(operand, "Transpose").inputs[0] for operand in operands]
            yield from [*ends, only_user(last.outputs[0], "Transpose", _HEADS_FIRST).outputs[0]]


def _spread(seeds: list[Any]) -> tuple[dict[Any, None], set[Any]]:
    """Returns all values that can be swapped along with these, and the nodes that then need no change."""
    values, nodes = dict.fromkeys(seeds), set()
    while seeds:
        value = seeds.pop()
        for node in filter(None, [value.producer(), *value.consumers()]):
            with contextlib.suppress(NoMatch):
                if value in (together := _swapping(node)):
                    nodes.add(node)
                    seeds += [other for other in together if other not in values]
                    values |= dict.fromkeys(together)
    return values, nodes


def _swapped(items: Any) -> list[Any]:
    return [items[1], items[0], *items[2:]]


def _swap_after(graph: ir.Graph, value: Any) -> Any:
    node = ir.node("Transpose", [value], {"perm": _swapped(range(len(value.shape)))}, name=f"{value.name}/Transpose")
    if value.producer():
        graph.insert_after(value.producer(), node)
    else:
        graph.insert_before(graph[0], node)
    result = node.outputs[0]
    result.name, result.type, result.shape = node.name, value.type, ir.Shape(_swapped(value.shape))
    return result


def put_tokens_first(graph: ir.Graph) -> None:
    values, unchanged = _spread(list(_attention_ends(graph)))
    for value in values:
        producer, uses, swap = value.producer(), list(value.uses()), _swapped(range(len(value.shape)))
        if producer in unchanged or (producer and producer.op_type == "Transpose"):
            if producer not in unchanged:
                set_perm(producer, _swapped(producer.attributes.get_ints("perm")))
            value.shape = ir.Shape(_swapped(value.shape))
            swapped, plain = value, _swap_after(graph, value)
            if value.is_graph_output():
                plain.name, value.name = value.name, plain.name
                graph.outputs[graph.outputs.index(value)] = plain
        else:
            swapped, plain = _swap_after(graph, value), value
        for node, index in uses:
            if node.op_type == "Transpose":
                set_perm(node, [swap[axis] for axis in node.attributes.get_ints("perm")])
            node.replace_input_with(index, swapped if node in unchanged or node.op_type == "Transpose" else plain)
    remove_unread(graph)
