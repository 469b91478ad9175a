"""Compares a compiler's quantized products with the graph's, one layer deep, where no difference has room to grow.

It cuts one layer of each shape out of the graph, with its weights, and builds them side by side as the engine was.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from modelkiln.backends import all_backends
from modelkiln.backends.base import Job
from modelkiln.checking import compare
from modelkiln.checking.comparison import Candidate
from modelkiln.quantize.layout import Layout, QuantizedLayer
from modelkiln.quantize.schemes import DynamicScheme, find_scheme
from modelkiln.runtime.engine import Engine, manifest_of
from modelkiln.runtime.rounding import RoundingRunner

# The weights lie inside the file, which protobuf keeps under 2 GB.
_MOST_WEIGHTS = 2**30


def _one_of_each(layers: Sequence[QuantizedLayer], input_shapes: Mapping[str, Sequence[int]]) -> list[QuantizedLayer]:
    kinds = {(*layer.shape, layer.dtype): layer for layer in reversed(layers) if layer.name in input_shapes}
    ordered = sorted(kinds.values(), key=lambda layer: math.prod(layer.shape))
    totals = np.cumsum([math.prod(layer.shape) for layer in ordered])
    return [layer for layer, total in zip(ordered, totals, strict=True) if total <= _MOST_WEIGHTS]


def _product_of(codes: Any) -> Any:
    node = codes.consumers()[0]
    while node.op_type not in ("MatMul", "Conv"):
        node = node.successors()[0]
    return node


def _scaled(sums: Any) -> Any:
    """Returns a product's result once the scales of the weight's rows have been applied, if it has such."""
    node = sums.consumers()[0]
    node = node.successors()[0] if node.op_type == "Cast" else node
    return node.outputs[0] if node.op_type == "Mul" else sums


def _cut_out(path: Path, layers: Sequence[QuantizedLayer], input_shapes: Mapping[str, Sequence[int]]) -> ir.Model:
    model, inputs, outputs = ir.load(path), dict[Any, None](), []
    for layer in layers:
        product = _product_of(model.graph.initializers[layer.weight])
        # The product's input comes from a dequantizer, whose codes come from a quantizer.
        given = product.inputs[0].producer().inputs[0].producer().inputs[0]
        shape = input_shapes[layer.name]
        given.shape = ir.Shape(shape if layer.input_of else [math.prod(shape[:-1]), shape[-1]])
        inputs[given] = None
        outputs.append(_scaled(product.outputs[0]))
        outputs[-1].name = layer.name
    graph = ir.convenience.extract(model.graph, list(inputs), outputs)
    for index, value in enumerate(graph.inputs):
        value.name = f"input_{index}"
    # No shape can be inferred for the results of TensorRT's own operators, whose declared ones hold at any size.
    for value in (result for node in graph if not node.domain for result in node.outputs):
        value.shape = None
    common.ShapeInferencePass(check_type=False)(cut := ir.Model(graph, ir_version=model.ir_version))
    return ir.external_data.load_to_model(cut)


def _random_input(value: Any, layer: QuantizedLayer, random: Any) -> Any:
    # A layer's input has been brought to within 1. The few values beyond that are clipped.
    values, scheme = random.normal(0, 0.3, list(value.shape)), find_scheme(layer.quantization)
    if isinstance(scheme, DynamicScheme) and scheme.block:
        # So few bits leave many values halfway between two codes, and a kernel may take either. These lie on codes.
        values *= (scheme.reach or 1) / np.abs(values).max(1, keepdims=True)
        values = scheme.rounded_input(layer, values.astype(np.float32))
    return values.astype(value.dtype.numpy())


def compared(
    candidate: Candidate, layout: Path, shapes: Mapping[str, Sequence[int]], bound: float, scratch: Path
) -> dict[str, Any]:
    """Compiles single layers and judges their results by the graph's. `shapes` has the shape of each one's input."""
    assert candidate.engine
    quantized, built = Layout(layout.read_bytes()).quantized, manifest_of(candidate.engine.path).inputs
    layers = [layer for layer in quantized.layers if find_scheme(layer.quantization).has_activations]
    if not layers:
        return {"result": "not run", "why": "only weights are quantized"}
    model, cut = _cut_out(candidate.files.graph.path, _one_of_each(layers, shapes), shapes), scratch / "layers.onnx"
    ir.save(model, cut)
    given: list[Any] = list(model.graph.inputs)
    random = np.random.default_rng(0)
    inputs = {value.name: _random_input(value, layers[0], random) for value in given}
    sizes = {name: [list(values.shape)] * 3 for name, values in inputs.items()}
    backend, names = all_backends()[built["backend"]], [str(value.name) for value in model.graph.outputs]
    options = {option.name: built[option.name] for option in backend.options}
    job = Job(cut, scratch / candidate.engine.path.name, built["target"], sizes, options, built["GPU"], is_traced=True)
    job = job._replace(variables=backend.variables(job.target), scheme=find_scheme(layers[0].quantization))
    figures = backend.compile(job) or {}
    runner = backend.open(job.engine, figures | built | {"runtime_weights": False, "shapes": sizes}, names)
    interface = {"inputs": {name: [x.dtype.name, x.shape] for name, x in inputs.items()}, "outputs": names}
    results = Engine(job.engine, interface, (runner, sizes))(**inputs)
    return compare.judged([results], [dict(zip(names, RoundingRunner(cut)(inputs), strict=True))], bound)
