"""Runs an ONNX Runtime engine that takes its weights at run time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from modelkiln.store.layout import Slot


def _prepared(weight: ir.Value) -> tuple[Any, Any]:
    """Takes the casts and transposes of a weight out of its graph, as ONNX Runtime would repeat them at every call.

    Returns the array that the graph now takes, and a view of that in the weight's old shape.
    """
    assert weight.shape is not None and weight.dtype
    shape, dtype = weight.shape.numpy(), weight.dtype
    axes = list(range(len(shape)))
    while len(users := weight.consumers()) == 1 and not (node := users[0]).outputs[0].is_graph_output():
        if node.op_type == "Transpose":
            axes = [axes[axis] for axis in node.attributes.get_ints("perm", range(len(axes))[::-1])]
        elif node.op_type == "Cast" and node.attributes.get_int("to") == ir.DataType.FLOAT:
            dtype = ir.DataType.FLOAT
        else:
            break
        node.outputs[0].replace_all_uses_with(weight)
        assert node.graph
        node.graph.remove(node, safe=True)
    array = np.empty([shape[axis] for axis in axes], dtype.numpy())
    weight.type, weight.shape = ir.TensorType(dtype), ir.Shape(array.shape)
    return array, array.transpose(np.argsort(axes))


class BindingRunner:
    device = "cpu"

    def __init__(self, path: Path) -> None:
        self._path = path

    def bind(self, slots: Sequence[Slot]) -> Mapping[str, Any]:
        model, names = ir.load(self._path), {slot.name for slot in slots}
        arrays = {str(each.name): _prepared(each) for each in model.graph.inputs if each.name in names}
        self._weights = {name: array for name, (array, _) in arrays.items()}
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(self._path.parent))
        data = ir.to_proto(model).SerializeToString()
        self.session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        return {name: view for name, (_, view) in arrays.items()}

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        # It reads an array where that lies.
        return list(self.session.run(None, {**self._weights, **inputs}))
