"""Makes a graph of its own from a group of nodes, and tells which groups make the same one."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelkiln.graph.split.flow import Flow, is_weight, symbols_of

Axis = tuple[Any, int]
"""This is a tensor and the number of one of its axes."""


def _axis_with(symbol: str | None, values: Collection[Any]) -> Axis | None:
    for value in values if symbol else ():
        for axis, dim in enumerate(value.shape or ()):
            if not isinstance(dim, int) and dim.value == symbol:
                return value, axis
    return None


def _attributes(node: Any) -> list[tuple[str, object]]:
    def contents(attribute: Any) -> object:
        is_tensor = attribute.type == ir.AttributeType.TENSOR
        return ir.to_proto(attribute).SerializeToString() if is_tensor else repr(attribute.value)

    return sorted((name, contents(attribute)) for name, attribute in node.attributes.items())


class Cut:
    """Holds a group's nodes, with copies of those that prepare their operands, and what they take from outside."""

    def __init__(self, flow: Flow, nodes: Sequence[Any]) -> None:
        self._flow, self._own = flow, set(nodes)
        self.nodes: dict[Any, None] = {}
        self.inputs: dict[Any, None] = {}
        self.weights: dict[Any, None] = {}
        self.outputs: list[Any] = []
        self._constants: dict[Any, None] = {}
        self._dims: dict[Any, list[int | Axis]] = {}
        """Each Shape node that does not measure its own operand takes its dimensions from these."""
        for node in nodes:
            self._add(node)
        self.read = set(self.inputs)
        """These inputs are read, and the others only measured."""
        for node in [node for node in self.nodes if node.op_type == "Shape"]:
            self._measure(node)

    def _only_measures(self, node: Any) -> bool:
        """Says whether a node is a Shape whose operand need not be computed here."""
        if node.op_type != "Shape":
            return False
        (operand,) = node.inputs
        return operand.producer() in self._flow.sources or self._flow.symbols.issuperset(symbols_of(operand))

    def _add(self, node: Any) -> None:
        for value in () if self._only_measures(node) else filter(None, node.inputs):
            source = value.producer()
            if value.is_initializer():
                (self.weights if is_weight(value) else self._constants)[value] = None
            elif source is None or (source in self._flow.sources and source not in self._own):
                self.inputs[value] = None
            elif source not in self.nodes:
                self._add(source)
        self.nodes[node] = None

    def _measure(self, node: Any) -> None:
        """Has a Shape node read the piece's own inputs where it can, so that no block depends on the first."""
        (operand,) = node.inputs
        is_at_hand = operand.producer() in self.nodes
        tensors = [*self.inputs, *([] if is_at_hand else self._flow.graph.inputs)]
        symbols = dict.fromkeys(symbols_of(operand))
        axes = {symbol: axis for symbol in symbols if (axis := _axis_with(symbol, tensors))}
        if len(axes) == len(symbols):
            self._dims[node] = [dim if isinstance(dim, int) else axes[dim.value] for dim in operand.shape]
            self.inputs |= {tensor: None for tensor, _ in axes.values()}
        elif not is_at_hand:
            self.inputs[operand] = None

    def results(self) -> Iterator[Any]:
        return (value for node in self.nodes if node in self._own for value in node.outputs)

    def fingerprint(self) -> object:
        """Returns what is equal for two cuts only if each computes the other's results from the other's tensors."""
        given = [*self.inputs, *self.weights]
        numbers = {value: index for index, value in enumerate([*given, *self._values()])}
        symbols: dict[object, int] = {}

        def dims(value: Any) -> object:
            # A name counts only for where it comes again.
            named = (dim if isinstance(dim, int) else dim.value or object() for dim in value.shape or ())
            return tuple(dim if isinstance(dim, int) else -1 - symbols.setdefault(dim, len(symbols)) for dim in named)

        def operands(node: Any) -> object:
            if node in self._dims:
                return tuple((dim,) if isinstance(dim, int) else (numbers[dim[0]], dim[1]) for dim in self._dims[node])
            # Equal constants have been merged.
            return tuple(numbers.get(value, value) for value in node.inputs)

        tensors = tuple((value.dtype, dims(value)) for value in given)
        nodes = tuple((node.domain, node.op_type, operands(node), *_attributes(node)) for node in self.nodes)
        return len(self.inputs), tensors, nodes, tuple(numbers[value] for value in self.outputs)

    def _values(self) -> Iterator[Any]:
        return (value for node in self.nodes for value in node.outputs)

    def _shape_from_inputs(self, node: Any, copies: dict[Any, Any]) -> Iterator[ir.Node]:
        parts = []
        for dim in self._dims[node][node.attributes.get_int("start", 0) : node.attributes.get_int("end")]:
            if isinstance(dim, int):
                parts.append(ir.node("Constant", [], {"value": ir.tensor(np.array([dim], np.int64))}))
            else:
                parts.append(ir.node("Shape", [copies[dim[0]]], {"start": dim[1], "end": dim[1] + 1}))
        parts = parts or [ir.node("Constant", [], {"value": ir.tensor(np.zeros(0, np.int64))})]
        for index, part in enumerate(parts):
            part.name = part.outputs[0].name = f"{node.name}/dim{index}"
        yield from parts
        operands = [part.outputs[0] for part in parts]
        yield ir.node("Concat", operands, {"axis": 0}, outputs=[copies[node.outputs[0]]], name=node.name)

    def model(self, whole: ir.Model) -> ir.Model:
        """Returns a graph that takes the inputs and then the weights."""
        copies: dict[Any, Any] = {None: None}
        for value in (*self.inputs, *self.weights, *self._constants, *self._values()):
            copies[value] = ir.Value(name=value.name, type=value.type, shape=value.shape)
        for value in self._constants:
            copies[value].const_value = value.const_value
        for kind, values in (("input", self.inputs), ("output", self.outputs)):
            for index, value in enumerate(values):
                copies[value].name = f"{kind}{index}"
        nodes: list[ir.Node] = []
        for node in self.nodes:
            if node in self._dims:
                nodes += self._shape_from_inputs(node, copies)
                continue
            operands, results = ([copies[value] for value in values] for values in (node.inputs, node.outputs))
            attributes = node.attributes.values()
            nodes.append(ir.Node(node.domain, node.op_type, operands, attributes, outputs=results, name=node.name))
        graph = ir.Graph(
            [copies[value] for value in (*self.inputs, *self.weights)],
            [copies[value] for value in self.outputs],
            nodes=nodes,
            initializers=[copies[value] for value in self._constants],
            opset_imports=dict(whole.opset_imports),
            name=whole.graph.name,
        )
        return ir.Model(graph, ir_version=whole.ir_version)
