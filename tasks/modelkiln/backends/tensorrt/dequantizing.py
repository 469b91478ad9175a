"""Has TensorRT widen each quantized weight just before its use, where it cannot do that inside the product's kernel.

It starts a call with all the work that depends on weights alone, and would so hold every such weight in float at once.
"""

from typing import Any

import onnx_ir as ir

from modelkiln.graph.patterns import Writer, remove_unread


def _one_after(write: Writer, anchor: Any, dtype: ir.DataType) -> Any:
    """Returns a 1 that TensorRT cannot know until it has computed the anchor."""
    rank, one = len(anchor.shape), write.constant(1, dtype)
    first = write("Slice", anchor, write.constant([0] * rank), write.constant([1] * rank))
    first = write("Cast", write("Reshape", first, write.constant([1])), to=dtype)
    return write("Max", write("Min", first, one), one)


def _widening(product: Any) -> Any:
    """Returns the DequantizeLinear of a layer whose weights alone are quantized, if it is a kernel of its own."""
    node, source = product.inputs[1].producer(), product.inputs[0].producer()
    if product.op_type == "MatMul":
        node = node.inputs[0].producer() if node and node.op_type == "Transpose" else None
    if not node or node.op_type != "DequantizeLinear" or (source and source.op_type == "DequantizeLinear"):
        return None
    return node if product.op_type == "Conv" or node.inputs[0].is_graph_input() else None


def widen_late(graph: ir.Graph) -> None:
    # A value that earlier layers have read, such as the embedding of the time, is there too early to wait for.
    anchors: dict[Any, None] = {}
    products: list[Any] = [node for node in graph if node.op_type in ("Conv", "MatMul")]
    for product in products:
        widening, x = _widening(product), product.inputs[0]
        if not widening or x.shape is None or len(x.shape) < 2:
            continue
        anchors.setdefault(x)
        write, weight = Writer(product), widening.outputs[0]
        late = write("Mul", weight, _one_after(write, next(reversed(anchors)), widening.inputs[1].dtype), like=weight)
        if product.op_type == "Conv":
            product.replace_input_with(1, late)
            continue
        # With the weight on the left, nothing transposes its codes beforehand.
        swap = [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2]
        turned = write("MatMul", late, write("Transpose", x, perm=swap))
        write.replace(product.outputs[0], write("Transpose", turned, perm=swap))
    remove_unread(graph)
