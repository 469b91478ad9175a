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

from modelkiln.backends.onnxruntime.backend import new_session
from modelkiln.graph.block_formats import put_in_float

_FLOAT = ir.DataType.FLOAT
_NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.tensor(tensor.numpy().astype(np.float32)) if tensor.dtype in _NARROW else tensor


def _results(model: ir.Model) -> list[Any]:
    return [value for node in model.graph.all_nodes() for value in node.outputs]


def widen(model: ir.Model) -> None:
    """Makes a graph compute in fp32 alone. Each weight gets a Cast, so that weights.pb is used as it is."""
    for value in (*(given for graph in model.graphs() for given in graph.inputs), *_results(model)):
        if value.dtype in _NARROW:
            # Values may share one type object, so it is replaced and not changed.
            is_tensor = isinstance(value.type, ir.TensorType)
            value.type = ir.TensorType(_FLOAT) if is_tensor else None
    for node in model.graph.all_nodes():
        for name, attribute in list(node.attributes.items()):
            if name in ("to", "dtype") and attribute.value in _NARROW:
                node.attributes[name] = ir.AttrInt64(name, _FLOAT)
            elif attribute.type == ir.AttributeType.TENSOR:
                node.attributes[name] = ir.AttrTensor(name, _widened(attribute.as_tensor()))
    for graph in model.graphs():
        places = {node: place for place, node in enumerate(graph)}
        for weight in list(graph.initializers.values()):
            if weight.const_value is not None and weight.const_value.dtype in _NARROW and weight.uses():
                # Just before its first use, so that only a few weights are wide at once. A subgraph's use has no place.
                first = min(weight.consumers(), key=lambda node: places.get(node, -1))
                cast = ir.node("Cast", [None], {"to": _FLOAT})
                cast.outputs[0].name = f"{weight.name} wide"
                weight.replace_all_uses_with(cast.outputs[0])
                cast.replace_input_with(0, weight)
                graph.insert_before(first if first in places else graph[0], cast)


def _round(result: Any, dtype: ir.DataType) -> None:
    narrow = ir.node("Cast", [None], {"to": dtype})
    wide = ir.node("Cast", narrow.outputs, {"to": _FLOAT})
    rounded = wide.outputs[0]
    result.replace_all_uses_with(rounded, replace_graph_outputs=True)
    narrow.replace_input_with(0, result)
    rounded.type, rounded.shape, rounded.name = result.type, result.shape, result.name
    result.name, narrow.outputs[0].name = f"{rounded.name} exact", f"{rounded.name} narrow"
    result.producer().append([narrow, wide])


def _watch(graph: ir.Graph, result: Any) -> None:
    size = ir.node("Abs", [result])
    peak = ir.node("ReduceMax", size.outputs, {"keepdims": 0})
    size.outputs[0].name, peak.outputs[0].name = (f"{result.name} {what}" for what in ("size", "peak"))
    peak.outputs[0].type = ir.TensorType(_FLOAT)
    graph.insert_after(result.producer(), [size, peak])
    graph.outputs.append(peak.outputs[0])


def _may_overflow(node: ir.Node) -> bool:
    """Says whether an overflow is harmless here: in a causal mask, or before a tanh or a sigmoid."""
    earlier = node.predecessors() if node.op_type == "Add" else ()
    if any(other.op_type == "Where" for other in (node, *earlier)):
        return True
    while len(later := node.successors()) == 1 and later[0].op_type in ("Add", "Mul", "Cast"):
        node = later[0]
    return len(later) == 1 and later[0].op_type in ("Tanh", "Sigmoid")


class RoundingRunner:
    device = "cpu"

    def __init__(self, path: Path, watch: bool = False) -> None:
        """Loads a graph. With `watch`, `peaks` has the largest magnitude that each fp16 result has had."""
        model = ir.load(path)
        is_quantized = any(node.op_type.endswith("DequantizeLinear") for node in model.graph)
        put_in_float(model)
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        graph = model.graph
        self._types = [output.dtype.numpy() if output.dtype else None for output in graph.outputs]
        self._widened = {value.name for value in graph.inputs if value.dtype in _NARROW}
        tensors = [value for value in _results(model) if isinstance(value.type, ir.TensorType)]
        narrow = {value: value.dtype for value in tensors if value.dtype in _NARROW}
        untyped = [value for value in _results(model) if value.dtype is None and value.uses()]
        if narrow and untyped:
            raise ValueError(f"the type of {untyped[0].name} is unknown")
        halves = [value for value in narrow if value.dtype == ir.DataType.FLOAT16 and value.producer().graph is graph]
        watched = [value for value in halves if watch and not _may_overflow(value.producer())]
        widen(model)
        for value, dtype in narrow.items():
            _round(value, dtype)
        for value in watched:
            _watch(graph, value)
        self._watched = [str(value.producer().name) for value in watched]
        self.peaks: dict[str, float] = {}

        options = onnxruntime.SessionOptions()
        # In the graph's own order, and with no copy of the weights, a model may be larger than the memory.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry("session.disable_prepacking", "1")
        if narrow or is_quantized:
            # It would remove the casts, fold the weights into a second copy, or quantize in its own way.
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = new_session(ir.to_proto(model).SerializeToString(), path, options)

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        feed = {name: value.astype(np.float32) if name in self._widened else value for name, value in inputs.items()}
        results, count = self._session.run(None, feed), len(self._types)
        for name, peak in zip(self._watched, results[count:], strict=True):
            self.peaks[name] = max(float(peak), self.peaks.get(name, 0))
        return [result.astype(dtype) for result, dtype in zip(results, self._types, strict=False)]
