"""Finds attention that computes in fp32, which rocMLIR cannot fuse on a Radeon GPU."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
_WHOLE_ATTENTION = ("Attention", "MultiHeadAttention", "GroupQueryAttention")
# MIGraphX takes these into a fused attention, from between its products and its softmax.
_BETWEEN = ("Add", "Cast", "Clip", "Div", "Dropout", "Identity", "Max", "Min", "Mul", "Reshape", "Sub", "Tanh", "Where")


def _nearest_products(softmax: Any, neighbours: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    seen, waiting = {softmax}, [softmax]
    while waiting:
        for node in set(neighbours(waiting.pop())) - seen:
            seen.add(node)
            if node.op_type in _PRODUCTS:
                yield node
            elif node.op_type in _BETWEEN:
                waiting.append(node)


def _attention_products(graph: ir.Graph) -> Iterator[Any]:
    for node in graph.all_nodes():
        if node.op_type in _WHOLE_ATTENTION:
            yield node
        elif node.op_type == "Softmax":
            before = list(_nearest_products(node, ir.Node.predecessors))
            after = list(_nearest_products(node, ir.Node.successors))
            if before and after:
                yield from (*before, *after)


def has_fp32_attention(graph: Path) -> bool:
    """Says whether any attention has a product that is not known to be in fp16 or bf16."""
    model = ir.load(graph)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    narrow = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return any(product.inputs[0].dtype not in narrow for product in _attention_products(model.graph))
