"""Works out the shapes of the tensors inside a graph, given those of its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from modelkiln.errors import KilnError
from modelkiln.graph.split.flow import Flow, is_weight, symbols_of


def origins_of(flow: Flow) -> dict[str | None, Any]:
    """Returns the first value that has each dynamic dimension."""
    found: dict[str | None, Any] = {}
    for value in (value for node in flow.graph for value in node.outputs):
        for symbol in filter(None, symbols_of(value)):
            found.setdefault(symbol, value)
    return found


class Sizes:
    """Infers a dimension where it first occurs, and only if it is asked for."""

    def __init__(self, flow: Flow, origins: Mapping[str | None, Any], shapes: Mapping[str, Sequence[int]]) -> None:
        self._flow, self._origins = flow, origins
        self._dims: dict[str | None, int] = {}
        self._shapes: dict[Any, list[int]] = {}
        for value in flow.graph.inputs:
            self._note(value, list(shapes[value.name]))

    def _note(self, value: Any, shape: list[int]) -> None:
        self._shapes[value] = shape
        for dim, size in zip(value.shape or (), shape, strict=False):
            if not isinstance(dim, int) and dim.value:
                self._dims.setdefault(dim.value, size)

    def shape(self, value: Any) -> list[int]:
        for symbol in symbols_of(value):
            if value not in self._shapes and symbol not in self._dims:
                self._infer(self._origins.get(symbol, value).producer())
        if value in self._shapes:
            return self._shapes[value]
        return [dim if isinstance(dim, int) else self._dims[dim.value] for dim in value.shape]

    def _contents(self, value: Any) -> Any:
        """Returns the array of a constant or of a size, and None for any other value."""
        from onnx.reference import ReferenceEvaluator

        if (node := value.producer()) is None:
            return None if value.const_value is None or is_weight(value) else value.const_value.numpy()
        if node in self._flow.sources or node.domain:
            return None
        if node.op_type == "Shape":
            operands = {node.inputs[0].name: np.broadcast_to(False, self.shape(node.inputs[0]))}
        else:
            operands = {operand.name: self._contents(operand) for operand in node.inputs if operand}
        if any(operand is None for operand in operands.values()):
            return None
        evaluator = ReferenceEvaluator(ir.to_proto(node), opsets=dict(node.graph.opset_imports))
        (result,) = evaluator.run([value.name], operands)
        return np.asarray(result)

    def _infer(self, node: Any) -> None:
        types, data = {}, {}
        for value in filter(None, node.inputs):
            types[value.name] = onnx.helper.make_tensor_type_proto(value.dtype, self.shape(value))
            if (contents := self._contents(value)) is not None:
                data[value.name] = onnx.numpy_helper.from_array(contents)
        schema = onnx.defs.get_schema(node.op_type, node.graph.opset_imports[node.domain], node.domain)
        results = onnx.shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data)
        for value in node.outputs:
            kind = results[value.name].tensor_type if value.name in results else onnx.TypeProto.Tensor()
            if not kind.HasField("shape") or not all(dim.HasField("dim_value") for dim in kind.shape.dim):
                raise KilnError(
                    f"The graph cannot be split, as the shape that {node.name} gives depends on an input's values. "
                    "Remove split."
                )
            self._note(value, [dim.dim_value for dim in kind.shape.dim])
