"""Runs an fp16 or bf16 graph on the CPU as a GPU would, with every result rounded to its declared type.

ONNX Runtime's CPU provider computes runs of fp16 nodes in fp32, which hides overflow, and lacks bf16.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common

_FLOAT = ir.DataType.FLOAT
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _widen_weights(graph: ir.Graph) -> None:
    """Widens each weight with a Cast, so that weights.pb is used as it is."""
    for weight in list(graph.initializers.values()):
        if weight.dtype in _NARROW and weight.uses():
            cast = ir.node("Cast", [None], {"to": _FLOAT})
            cast.outputs[0].name = f"{weight.name} wide"
            weight.replace_all_uses_with(cast.outputs[0])
            cast.replace_input_with(0, weight)
            graph.insert_before(graph[0], cast)


def _round_result(graph: ir.Graph, node: ir.Node) -> None:
    (result,) = node.outputs
    narrow = ir.node("Cast", [None], {"to": result.dtype})
    wide = ir.node("Cast", narrow.outputs, {"to": _FLOAT})
    if node.op_type == "Cast":
        node.attributes["to"] = ir.AttrInt64("to", _FLOAT)
    result.type = ir.TensorType(_FLOAT)
    rounded = wide.outputs[0]
    result.replace_all_uses_with(rounded, replace_graph_outputs=True)
    narrow.replace_input_with(0, result)
    rounded.type, rounded.shape, rounded.name = result.type, result.shape, result.name
    result.name, narrow.outputs[0].name = f"{rounded.name} exact", f"{rounded.name} narrow"
    graph.insert_after(node, [narrow, wide])


def _watch(graph: ir.Graph, node: ir.Node) -> None:
    size = ir.node("Abs", node.outputs)
    peak = ir.node("ReduceMax", size.outputs, {"keepdims": 0})
    size.outputs[0].name, peak.outputs[0].name = (f"{node.outputs[0].name} {what}" for what in ("size", "peak"))
    peak.outputs[0].type = ir.TensorType(_FLOAT)
    graph.insert_after(node, [size, peak])
    graph.outputs.append(peak.outputs[0])


def _may_overflow(node: ir.Node) -> bool:
    """Says whether an overflow is harmless here: in a causal mask, or before a tanh or a sigmoid."""
    if any(each.op_type == "Where" for each in (node, *(node.predecessors() if node.op_type == "Add" else ()))):
        return True
    while len(later := node.successors()) == 1 and later[0].op_type in ("Add", "Mul", "Cast"):
        node = later[0]
    return len(later) == 1 and later[0].op_type in ("Tanh", "Sigmoid")


class RoundingRunner:
    device = "cpu"

    def __init__(self, path: Path, watch: bool = False) -> None:
        """Loads a graph. With `watch`, each call leaves in `peaks` the largest magnitude of every fp16 result."""
        model = ir.load(path)
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        graph = model.graph
        self._types = [output.dtype.numpy() if output.dtype else None for output in graph.outputs]
        self._widened = {value.name for value in graph.inputs if value.dtype in _NARROW}
        for value in graph.inputs:
            value.type = ir.TensorType(_FLOAT) if value.name in self._widened else value.type
        if untyped := next((node for node in graph if node.outputs[0].dtype is None), None):
            raise ValueError(f"the type of {untyped.name} is unknown")
        narrow_nodes = [node for node in graph if node.outputs[0].dtype in _NARROW]
        watched = [n for n in narrow_nodes if watch and n.outputs[0].dtype == _NARROW[0] and not _may_overflow(n)]
        _widen_weights(graph)
        for node in narrow_nodes:
            _round_result(graph, node)
        for node in watched:
            _watch(graph, node)
        self._watched = [str(node.name) for node in watched]
        self.peaks: dict[str, float] = {}

        options = onnxruntime.SessionOptions()
        if narrow_nodes:
            # It would remove the casts, or fold the weights into a second copy.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        data = ir.to_proto(model).SerializeToString()
        self._session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        feed = {name: value.astype(np.float32) if name in self._widened else value for name, value in inputs.items()}
        results, count = self._session.run(None, feed), len(self._types)
        self.peaks = dict(zip(self._watched, map(float, results[count:]), strict=True))
        return [result.astype(dtype) for result, dtype in zip(results, self._types, strict=False)]
