"""Gives an int8 engine the quicker of ONNX Runtime's integer products as it is loaded, on a CPU where that is exact.

The file has unsigned weights, which are right on any CPU and for any program that loads it.
"""

import functools
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper, parser

_PROBE = """
<ir_version: 10, opset_import: ["": 18]>
probe (uint8[8, 64] a, int8[64, 64] b) => (int32[8, 64] y) { y = MatMulInteger(a, b) }
"""


@functools.cache
def has_exact_signed_products() -> bool:
    """Says whether this CPU multiplies uint8 by int8 with no saturation, as one with VNNI does."""
    probe = parser.parse_model(_PROBE).SerializeToString()
    session = onnxruntime.InferenceSession(probe, None, ["CPUExecutionProvider"])
    (result,) = session.run(None, {"a": np.full((8, 64), 255, np.uint8), "b": np.full((64, 64), 127, np.int8)})
    return bool((result == 64 * 255 * 127).all())


def with_signed_weights(engine: Path) -> bytes:
    """Returns the engine with nodes that change its weights' type, which ONNX Runtime carries out once."""
    model, nodes = onnx.load(engine, load_external_data=False), []
    model.graph.initializer.append(numpy_helper.from_array(np.array(128, np.uint8), "sign bit"))
    for node in model.graph.node:
        if node.op_type == "MatMulIntegerToFloat":
            flipped, signed = (f"{node.output[0]} {what}" for what in ("flipped", "signed"))
            nodes.append(helper.make_node("BitwiseXor", [node.input[1], "sign bit"], [flipped]))
            nodes.append(helper.make_node("Cast", [flipped], [signed], to=onnx.TensorProto.INT8))
            node.input[1], node.input[5] = signed, ""
        nodes.append(node)
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, "engine", graph.input, graph.output, graph.initializer))
    return bytes(model.SerializeToString())
