"""Runs an fp16 or bf16 graph on the CPU as a GPU would, with every result rounded to its declared type.

ONNX Runtime's CPU provider computes runs of fp16 nodes in fp32, which hides overflow, and lacks bf16.
"""

import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common

NARROW = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)


def widen(model):
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    graph = model.graph
    for value in [*graph.inputs, *graph.initializers.values()]:
        if value.dtype in NARROW:
            value.type = ir.TensorType(ir.DataType.FLOAT)
            if value.const_value is not None:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
    for node in list(graph):
        (result,) = node.outputs
        assert result.dtype is not None, node
        if (declared := result.dtype) not in NARROW:
            continue
        if node.op_type == "Cast":
            node.attributes["to"] = ir.AttrInt64("to", ir.DataType.FLOAT)
        result.type = ir.TensorType(ir.DataType.FLOAT)
        narrow = ir.node("Cast", [None], {"to": declared})
        wide = ir.node("Cast", narrow.outputs, {"to": ir.DataType.FLOAT})
        rounded = wide.outputs[0]
        result.replace_all_uses_with(rounded, replace_graph_outputs=True)
        narrow.replace_input_with(0, result)
        rounded.type, rounded.shape, rounded.name = result.type, result.shape, result.name
        result.name, narrow.outputs[0].name = f"{rounded.name} exact", f"{rounded.name} narrow"
        graph.insert_after(node, [narrow, wide])


def rounding_session(path):
    model = ir.load(path)
    widen(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with tempfile.TemporaryDirectory() as folder:
        ir.save(model, Path(folder, "model.onnx"), external_data="data")
        return onnxruntime.InferenceSession(Path(folder, "model.onnx"), options)
