"""Rewrites the forms that the tracer writes into those of which TensorRT makes the fewest kernels.

No rewrite reads a weight, so the result is as right for new weights, refitted or bound, as the graph was.
"""

import math
from collections import defaultdict
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.backends.tensorrt.tokens import FUSED_HEADS, is_fusable, put_tokens_first
from modelkiln.graph import patterns
from modelkiln.graph.patterns import NoMatch, Writer, constant, made_by, only_user, remove_unread, rewrite_each

_FLOAT, _HALF, _BF16 = ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def _before_widening(value: Any, dtype: ir.DataType) -> Any:
    source = made_by(value, "Cast").inputs[0]
    if source.dtype != dtype:
        raise NoMatch
    return source


def _narrow_group_norm(norm: ir.Node) -> None:
    """Drops the casts around a group norm, which keep it from being fused with the activation after it."""
    grouping = made_by(norm.inputs[0], "Reshape")
    restoring = only_user(norm.outputs[0], "Reshape")
    scaling = only_user(restoring.outputs[0], "Mul")
    shifting = only_user(scaling.outputs[0], "Add")
    result = only_user(shifting.outputs[0], "Cast").outputs[0]
    dtype, write = result.dtype, Writer(result.producer())
    source, per_channel = _before_widening(grouping.inputs[0], dtype), []
    for node in (scaling, shifting):
        weight, shape = made_by(node.inputs[1], "Reshape").inputs
        per_channel.append(write("Reshape", _before_widening(weight, dtype), shape))
    ones, zeros = (write.constant(constant(value), dtype) for value in norm.inputs[1:])
    grouped = write("Reshape", source, grouping.inputs[1])
    normal = write("InstanceNormalization", grouped, ones, zeros, epsilon=norm.attributes.get_float("epsilon"))
    restored = write("Reshape", normal, restoring.inputs[1])
    write.replace(result, write("Add", write("Mul", restored, per_channel[0]), per_channel[1]))


def _distinct(value: Any, write: Writer) -> Any:
    """Returns a value's equal, which TensorRT does not know to be that."""
    return write("Max", value, write.constant(-math.inf, value.dtype), like=value)


def _widen_twice(mean: ir.Node) -> None:
    """Gives an RMS norm's mean a cast of its own. TensorRT would store a shared one's result, at twice the size."""
    square = made_by(mean.inputs[0], "Mul")
    source = made_by(square.inputs[0], "Cast").inputs[0]
    if source.dtype not in (_HALF, _BF16) or square.inputs[0] is not square.inputs[1]:
        raise NoMatch
    write = Writer(square)
    wide = write.cast(_distinct(source, write), square.inputs[0].dtype)
    write.replace(square.outputs[0], write("Mul", wide, wide))


def _is_stored(matrix: Any) -> bool:
    """Says whether a projection's weight is in the engine, where it is cast or merged with others only once."""
    while (node := matrix.producer()) and node.op_type in ("Transpose", "Cast"):
        matrix = node.inputs[0]
    return bool(matrix.is_initializer())


def _in_bf16(value: Any, write: Writer) -> Any:
    """Returns an operand of attention made afresh in bf16. A cast after its projection would be one more kernel."""
    node = value.producer()
    if node and node.op_type == "Cast" and node.inputs[0].dtype in (_HALF, _BF16):
        return _in_bf16(node.inputs[0], write)
    if value.dtype == _BF16:
        return value
    if node and node.op_type in ("Transpose", "Reshape"):
        return write.like(node, _in_bf16(node.inputs[0], write), *node.inputs[1:], dtype=_BF16)
    if value.dtype != _HALF:
        raise NoMatch
    if node and node.op_type == "MatMul" and _is_stored(node.inputs[1]):
        return write.like(node, write.cast(node.inputs[0], _BF16), _in_bf16(node.inputs[1], write), dtype=_BF16)
    return write.cast(value, _BF16)


def _bf16_attention(softmax: ir.Node) -> None:
    """Computes upcast attention in bf16, which has fp32's range. In fp32 it is not fused, and holds every score."""
    scores, last = made_by(softmax.inputs[0], "MatMul"), only_user(softmax.outputs[0], "MatMul")
    turning = only_user(only_user(last.outputs[0], "Cast").outputs[0], "Transpose")
    joining = only_user(turning.outputs[0], "Reshape")
    projecting, width = only_user(joining.outputs[0], "MatMul"), (last.inputs[1].shape or [0])[-1]
    if last.outputs[0].dtype != _FLOAT or width not in FUSED_HEADS:
        raise NoMatch
    write, sides, result = Writer(projecting), [], joining.outputs[0]
    for scaling in (made_by(operand, "Mul") for operand in scores.inputs):
        root = write.constant(constant(scaling.inputs[1]), _BF16)
        sides.append(write.like(scaling, _in_bf16(scaling.inputs[0], write), root, dtype=_BF16))
    shares = write.like(softmax, write.like(scores, *sides, dtype=_BF16), dtype=_BF16)
    value = write.like(last, shares, _in_bf16(last.inputs[1], write), dtype=_BF16)
    value = write.like(joining, write.like(turning, value, dtype=_BF16), joining.inputs[1], dtype=_BF16)
    if _is_stored(matrix := projecting.inputs[1]):
        value, result = write.like(projecting, value, _in_bf16(matrix, write), dtype=_BF16), projecting.outputs[0]
    write.replace(result, write.cast(value, result.dtype))


def _widen_transposed(convolution: Any) -> None:
    """Computes a transposed convolution in fp32, as TensorRT has none for bf16."""
    if convolution.inputs[0].dtype != _BF16:
        raise NoMatch
    write = Writer(convolution)
    wide = [write("Cast", value, like=value, dtype=_FLOAT, to=_FLOAT) for value in convolution.inputs]
    write.replace(convolution.outputs[0], write("Cast", write.like(convolution, *wide, dtype=_FLOAT), to=_BF16))


def _square_kernel(convolution: Any) -> Any:
    """Returns the weight, as it is stored, of a convolution that multiplies each pixel by one square matrix."""
    weight, attributes = convolution.inputs[1], convolution.attributes
    is_plain = {*attributes.get_ints("strides", ()), attributes.get_int("group", 1)} == {1}
    if not (is_plain and len(convolution.inputs) == 3 and weight.shape) or any(attributes.get_ints("pads", ())):
        raise NoMatch
    if weight.shape[1:] != (weight.shape[0], 1, 1):
        raise NoMatch
    # A runtime weight has its channels last, which for one pixel are the same bytes.
    return made_by(weight, "Transpose", patterns.TO_CHANNELS_FIRST).inputs[0] if weight.producer() else weight


def _project_tokens(convolution: Any) -> None:
    """Moves a 1×1 convolution at either end of an attention block inside it, as a matrix product."""
    kernel = _square_kernel(convolution)
    width = kernel.shape[0]

    def projected(write: Writer, tokens: Any) -> Any:
        matrix = write("Transpose", write("Reshape", kernel, write.constant([width, width])), perm=[1, 0])
        matrix.shape, matrix.type = ir.Shape([width, width]), kernel.type
        return write("Add", write("MatMul", tokens, matrix, like=tokens), convolution.inputs[2], like=tokens)

    if [node.op_type for node in convolution.outputs[0].consumers()] == ["Transpose"]:
        turning = only_user(convolution.outputs[0], "Transpose", patterns.TO_CHANNELS_LAST)
        flattening = only_user(turning.outputs[0], "Reshape")
        if list(constant(flattening.inputs[1])) != [0, -1, width]:
            raise NoMatch
        write = Writer(flattening)
        tokens = write.like(flattening, write.like(turning, convolution.inputs[0]), flattening.inputs[1])
        return write.replace(flattening.outputs[0], projected(write, tokens))
    turning = made_by(convolution.inputs[0], "Transpose", patterns.TO_CHANNELS_FIRST)
    folding, write = made_by(turning.inputs[0], "Reshape"), Writer(convolution)
    if (tokens := folding.inputs[0]).shape is None or tokens.shape[2:] != (width,):
        raise NoMatch
    folded = write.like(folding, projected(write, tokens), folding.inputs[1])
    return write.replace(convolution.outputs[0], write.like(turning, folded))


def _separate_widths(graph: ir.Graph) -> None:
    """Gives attention's projections of each width their own copy of the value that they all read.

    TensorRT merges the products that share an operand. Of unequal widths it makes one wide result, from which it must
    copy each key and value; of equal widths it makes a batch, which attention reads where it lies.
    """
    readers: dict[Any, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for node in (node for node in graph if node.op_type == "MatMul"):
        source, matrix = node.inputs
        if source and matrix and matrix.shape and len(source.shape or ()) == 3 and _is_stored(matrix):
            readers[source][matrix.shape.numpy()[1]].append(node)
    for source, groups in readers.items():
        if max(map(len, groups.values())) > 1:
            for nodes in list(groups.values())[1:]:
                source = _distinct(source, Writer(nodes[0]))
                for node in nodes:
                    node.replace_input_with(0, source)


def lower(model: ir.Model, narrow_norms: bool, has_bf16: bool) -> None:
    rewrite_each(model, "ConvTranspose", _widen_transposed)
    if narrow_norms:
        rewrite_each(model, "InstanceNormalization", _narrow_group_norm)
    if has_bf16:
        rewrite_each(model, "Softmax", _bf16_attention)
    if any(map(is_fusable, model.graph)):
        rewrite_each(model, "Conv", _project_tokens)
        rewrite_each(model, "ReduceMean", _widen_twice)
        put_tokens_first(model.graph)
        _separate_widths(model.graph)
    widen_late(model.graph)
    for clean_up in (common.RemoveUnusedNodesPass(), common.NameFixPass()):
        clean_up(model)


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
    """Has TensorRT widen each quantized weight just before its use, where it cannot inside the product's kernel."""
    # A call starts with all the work that depends on weights alone, and would hold every such weight in float at once.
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
