"""Simplifies a graph while its weights stay opaque, so that the result is right for any checkpoint."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import onnx_ir as ir

from modelkiln.errors import KilnError
from modelkiln.graph import block_formats
from modelkiln.graph.passes import PASSES
from modelkiln.store.layout import GUARDS, OPTIMIZED_GRAPH
from modelkiln.util import progress

# What the ONNX parsers of TensorRT and of MIGraphX both take.
PORTABLE_OPERATORS = frozenset(
    """Abs Add And ArgMax ArgMin Atan AveragePool BatchNormalization Cast Ceil Clip Concat ConstantOfShape Conv
    ConvTranspose Cos CumSum DequantizeLinear Div Einsum Elu Equal Erf Exp Expand Flatten Floor Gather
    GatherElements GatherND Gelu Gemm GlobalAveragePool Greater GreaterOrEqual HardSigmoid HardSwish Identity
    InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax MatMul Max
    MaxPool Min Mod Mul Neg Not Or PRelu Pad Pow QuantizeLinear Range Reciprocal ReduceL2 ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum Relu Reshape Resize Round ScatterElements ScatterND Shape Sigmoid Sign Sin
    Slice Softmax Softplus Split Sqrt Squeeze Sub Tanh Tile TopK Transpose Trilu Unsqueeze Where""".split()  # noqa: SIM905
)


def hide_weights(graph: ir.Graph) -> dict[ir.Value, Any]:
    """Turns the weights into inputs, so that no pass can read, merge or fold them."""
    weights = [value for value in graph.initializers.values() if isinstance(value.const_value, ir.ExternalTensor)]
    hidden = {value: value.const_value for value in weights}
    for value in hidden:
        del graph.initializers[str(value.name)]
        value.const_value = None
        graph.inputs.append(value)
    return hidden


def _restore_weights(graph: ir.Graph, hidden: dict[ir.Value, Any]) -> None:
    for _ in hidden:
        graph.inputs.pop()
    for value, tensor in hidden.items():
        if value.uses():
            value.const_value = tensor
            graph.register_initializer(value)


def _describe(value: ir.Value) -> list[Any]:
    dtype = "string" if value.dtype in (None, ir.DataType.STRING) else ir.DataType(value.dtype or 0).numpy().name
    return [dtype, [dim if isinstance(dim, int) else dim.value for dim in value.shape or ()]]


def write_optimized(graph: Path, portable: bool, folder: Path, output: str = OPTIMIZED_GRAPH) -> dict[str, Any]:
    """Runs the passes, writes the optimized graph into a folder, and returns the step's stats."""
    model = ir.load(graph)
    weights = hide_weights(model.graph)

    def counts() -> dict[str, int]:
        used_weights = sum(bool(weight.uses()) for weight in weights)
        return {"nodes": len(model.graph), "tensors": len(model.graph.initializers) + used_weights}

    history = []
    for name, graph_pass in PASSES:
        progress.phase(name)
        before = counts()
        graph_pass(model)
        history.append({"pass": name, "before": before, "after": counts()})
    _restore_weights(model.graph, weights)

    unportable = {
        f"{node.domain}.{node.op_type}".lstrip(".")
        for node in model.graph.all_nodes()
        if node.op_type not in (block_formats.OPERATORS if node.domain else PORTABLE_OPERATORS)
    }
    if unportable and portable:
        raise KilnError(
            f"The graph needs {', '.join(sorted(unportable))}, which TensorRT or MIGraphX would refuse. "
            "Set opset to 18, 19 or 20; if it is, please report this model's config."
        )
    ir.save(model, folder / output)
    interface = {
        "inputs": {value.name: _describe(value) for value in model.graph.inputs},
        "outputs": {value.name: _describe(value) for value in model.graph.outputs},
    }
    if GUARDS in model.metadata_props:
        interface[GUARDS] = json.loads(model.metadata_props[GUARDS])
    operators = Counter(node.op_type for node in model.graph.all_nodes())
    return {"passes": history, "operators": dict(operators.most_common()), "interface": interface}
