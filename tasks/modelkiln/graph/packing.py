"""Rearranges a graph's weights as a compiler would, for an engine whose compiler never sees them."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
from onnx_ir.passes import common

# A merged product holds all its results at once, and TensorRT counts a tensor's values in 32 bits.
_MOST_VALUES = 2**27


class Packing(NamedTuple):
    """Says how a stored weight is made of the module's tensors: which are joined, and in what order its axes lie."""

    parts: Mapping[str, Sequence[int]] | None = None
    axes: Sequence[int] | None = None


class _Linear(NamedTuple):
    first: ir.Node
    x: ir.Value
    weight: ir.Value
    bias: ir.Value | None
    result: ir.Value


def shape_of(weight: ir.Value) -> list[int]:
    return list(weight.shape.numpy()) if weight.shape else []


def _sole_user(value: ir.Value, *op_types: str) -> Any:
    """Returns the node that reads a value, if nothing else does and it is of one of these types."""
    if len(uses := value.uses()) == 1 and not value.is_graph_output():
        node = next(iter(uses)).node
        return node if node.op_type in op_types and not node.domain else None
    return None


def _linear(weight: ir.Value, weights: Collection[ir.Value]) -> _Linear | None:
    """Finds the layer that a matrix belongs to, in the form of either tracer."""

    def is_bias(value: Any) -> bool:
        return value in weights and len(value.uses()) == 1 and shape_of(value) == shape_of(weight)[:1]

    if len(shape_of(weight)) != 2 or not (node := _sole_user(weight, "Transpose", "Gemm")):
        return None
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    if node.op_type == "Gemm":
        x, matrix, bias = (*node.inputs, None)[:3]
        usual = {"transA": 0, "alpha": 1, "beta": 1}
        is_plain = usual | given == usual | {"transB": 1} and matrix is weight and (bias is None or is_bias(bias))
        return _Linear(node, x, weight, bias, node.outputs[0]) if is_plain and x else None
    product = _sole_user(node.outputs[0], "MatMul")
    if not product or product.inputs[1] is not node.outputs[0] or list(given.get("perm", (1, 0))) != [1, 0]:
        return None
    if (add := _sole_user(product.outputs[0], "Add")) and is_bias(add.inputs[1]):
        return _Linear(product, product.inputs[0], weight, add.inputs[1], add.outputs[0])
    return _Linear(product, product.inputs[0], weight, None, product.outputs[0])


def _is_split_into_heads(result: ir.Value) -> bool:
    return any(node.op_type == "Reshape" for node in result.consumers())


def _groups(graph: ir.Graph, weights: Collection[ir.Value]) -> Iterator[list[_Linear]]:
    """Yields the layers that read one value, in the order in which they run."""
    order = {node: index for index, node in enumerate(graph)}
    layers = [layer for weight in weights if (layer := _linear(weight, weights)) and layer.first in order]
    # Fused attention reads each product where it lies, and would need a copy of each part of a merged one.
    layers = [layer for layer in layers if not _is_split_into_heads(layer.result)]
    by_input: dict[object, list[list[_Linear]]] = defaultdict(lambda: [[]])
    for layer in sorted(layers, key=lambda layer: order[layer.first]):
        groups = by_input[layer.x, layer.bias is None]
        if sum(math.prod(shape_of(member.weight)) for member in (*groups[-1], layer)) > _MOST_VALUES:
            groups.append([])
        groups[-1].append(layer)
    yield from (group for groups in by_input.values() for group in groups if len(group) > 1)


class _Packer:
    def __init__(self, graph: ir.Graph, weights: Sequence[ir.Value]) -> None:
        self._graph = graph
        self.weights = dict.fromkeys(weights, Packing())

    def _packed(self, parts: Sequence[ir.Value], shape: Sequence[int], axes: Sequence[int] | None = None) -> ir.Value:
        name = f"{parts[0].name}+{len(parts) - 1}" if len(parts) > 1 else parts[0].name
        weight = ir.Value(name=name, type=parts[0].type, shape=ir.Shape(shape))
        self.weights[weight] = Packing({str(part.name): shape_of(part) for part in parts}, axes)
        return weight

    def _joined(self, parts: Sequence[Any]) -> ir.Value:
        return self._packed(parts, [sum(shape_of(part)[0] for part in parts), *shape_of(parts[0])[1:]])

    def _insert(self, before: ir.Node, op_type: str, inputs: Sequence[Any], count: int = 1, **attributes: Any) -> Any:
        node = ir.node(op_type, inputs, attributes, num_outputs=count, name=f"{before.name} packed {op_type}")
        before.prepend(node)
        return node.outputs

    def merge(self, layers: Sequence[_Linear]) -> None:
        """Computes layers that read the same value, such as each block's projection of the time, in one product."""
        first = layers[0].first
        matrix = self._insert(first, "Transpose", [self._joined([layer.weight for layer in layers])], perm=[1, 0])
        whole = self._insert(first, "MatMul", [layers[0].x, *matrix])
        if layers[0].bias is not None:
            whole = self._insert(first, "Add", [*whole, self._joined([layer.bias for layer in layers])])
        widths = self._insert(first, "Constant", [], value_ints=[shape_of(layer.weight)[0] for layer in layers])
        results = self._insert(first, "Split", [*whole, *widths], len(layers), axis=-1)
        for layer, result in zip(layers, results, strict=True):
            ir.convenience.replace_nodes_and_values(self._graph, first, [], [], [layer.result], [result])
            layer.result.name = f"{result.name} unpacked"

    def put_channels_last(self, weight: ir.Value) -> None:
        shape, node = shape_of(weight), _sole_user(weight, "Conv")
        if node and node.inputs[1] is weight and len(shape) > 2:
            axes = [0, *range(2, len(shape)), 1]
            stored = self._packed([weight], [shape[axis] for axis in axes], axes)
            back = [axes.index(axis) for axis in range(len(axes))]
            node.replace_input_with(1, *self._insert(node, "Transpose", [stored], perm=back))


def pack(model: ir.Model, weights: Sequence[ir.Value]) -> dict[ir.Value, Packing]:
    """Merges and transposes a graph's weights, and returns those that it reads from now on."""
    # Each block works out for itself what many of their layers read, such as the activation of the time embedding.
    common.CommonSubexpressionEliminationPass()(model)
    packer = _Packer(model.graph, weights)
    for layers in list(_groups(model.graph, packer.weights)):
        packer.merge(layers)
    for weight in weights:
        packer.put_channels_last(weight)
    common.RemoveUnusedNodesPass()(model)
    return {weight: packing for weight, packing in packer.weights.items() if weight.uses()}
