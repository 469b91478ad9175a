"""Works out what each node of a graph depends on."""

from typing import Any

import onnx_ir as ir

from modelkiln.errors import KilnError

_PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_FEWEST_AXES_OF_LATENTS = 3


def symbols_of(value: Any) -> list[str | None]:
    """Returns the names of a value's dynamic dimensions. None stands for one that has no name, or an unknown rank."""
    return [None] if value.shape is None else [dim.value for dim in value.shape if not isinstance(dim, int)]


def is_weight(value: Any) -> bool:
    return isinstance(value.const_value, ir.ExternalTensor)


def _latents(graph: Any) -> set[Any]:
    """Returns the inputs that have the shape of an output, but for one axis. If none has, they all count as latents."""

    def is_like(given: Any, result: Any) -> bool:
        if len(given) != len(result) or len(given) < _FEWEST_AXES_OF_LATENTS:
            return False
        return sum(ours != theirs for ours, theirs in zip(given, result, strict=True)) <= 1

    results = [value.shape for value in graph.outputs if value.shape]
    found = {value for value in graph.inputs if any(is_like(value.shape or (), result) for result in results)}
    return found or set(graph.inputs)


class Flow:
    """Tells the nodes that compute with data from those that only prepare an operand.

    The second kind work out a size, turn or widen a weight, or quantize. A compiler must see them beside their reader,
    so every piece that needs one gets a copy.
    """

    def __init__(self, graph: Any) -> None:
        self.graph, self.latents = graph, _latents(graph)
        self.symbols = {symbol for value in graph.inputs for symbol in symbols_of(value) if symbol}
        self.sources: dict[Any, list[Any]] = {}
        """Each node that computes with data has here the nodes of that kind which it follows directly."""
        self.weights: dict[Any, list[Any]] = {}
        self.inputs: dict[Any, frozenset[Any]] = {}
        """Each such node depends on the values of these inputs of the graph."""
        # For each value: the data and the weights that a reader of it takes in.
        self._data: dict[Any, list[Any]] = {value: [value] for value in graph.inputs}
        self._held: dict[Any, list[Any]] = {value: [value] for value in graph.initializers.values() if is_weight(value)}
        self._sizes: set[Any] = set()
        for node in graph:
            self._add(node)

    def _add(self, node: Any) -> None:
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            raise KilnError(f"A graph that has the operator {node.op_type} cannot be split. Remove split.")
        data = [found for value in node.inputs for found in self._data.get(value, ())]
        weights = [found for value in node.inputs for found in self._held.get(value, ())]
        is_of_sizes = node.op_type == "Shape" or any(value in self._sizes for value in node.inputs)
        if node.op_type == "Shape":
            is_copied, is_known = True, self.symbols.issuperset(symbols_of(node.inputs[0]))
            data, weights = [] if is_known else data, []
        elif "quantize" in node.op_type.lower():
            is_copied, is_of_sizes = True, False
        else:
            has_data = any(value in self._data and value not in self._sizes for value in node.inputs)
            grows = is_of_sizes and any(map(symbols_of, node.outputs))
            is_copied = not (has_data or grows or node.op_type in _PRODUCTS)
        if is_copied and not any(value.is_graph_output() for value in node.outputs):
            for value in node.outputs:
                if data:
                    self._data[value] = list(dict.fromkeys(data))
                self._held[value] = list(dict.fromkeys(weights))
            self._sizes.update(node.outputs if is_of_sizes else ())
            return
        self.sources[node] = [value.producer() for value in data if value.producer()]
        self.weights[node] = weights
        own = frozenset(value for value in data if not value.producer())
        self.inputs[node] = own.union(*(self.inputs[source] for source in self.sources[node]))
        self._data |= {value: [value] for value in node.outputs}

    def is_layer(self, node: Any) -> bool:
        """Says whether a node multiplies by a weight."""
        return node.op_type in _PRODUCTS and bool(self.weights[node])

    def with_sources(self, nodes: set[Any]) -> set[Any]:
        """Returns these nodes with all that they follow."""
        found = set(nodes)
        for node in reversed(self.sources):
            if node in found:
                found.update(self.sources[node])
        return found
