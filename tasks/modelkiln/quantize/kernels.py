"""Compares a compiler's 8-bit layers with the graph's, one layer deep, where no difference has room to grow.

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
from modelkiln.graph.patterns import made_by
from modelkiln.quantize.layout import Layer
from modelkiln.runtime.engine import Engine, manifest_of
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.verify import compare

# The weights lie inside the file, which protobuf keeps under 2 GB.
_MOST_WEIGHTS = 2**30


def _one_of_each(layers: Sequence[Layer], input_shapes: Mapping[str, Sequence[int]]) -> list[Layer]:
    kinds = {(*each.shape, each.dtype): each for each in reversed(layers) if each.name in input_shapes}
    ordered = sorted(kinds.values(), key=lambda each: math.prod(each.shape))
    totals = np.cumsum([math.prod(each.shape) for each in ordered])
    return [each for each, total in zip(ordered, totals, strict=True) if total <= _MOST_WEIGHTS]


def _cut_out(path: Path, layers: Sequence[Layer], input_shapes: Mapping[str, Sequence[int]]) -> ir.Model:
    model, inputs, outputs = ir.load(path), dict[Any, None](), []
    for layer in layers:
        scaling: Any = model.graph.initializers[layer.scale].consumers()[0]
        codes = made_by(scaling.inputs[0].producer().inputs[0], "DequantizeLinear").inputs[0]
        given = made_by(codes, "QuantizeLinear").inputs[0]
        given.shape, inputs[given] = ir.Shape(input_shapes[layer.name]), None
        outputs.append(scaling.outputs[0])
        outputs[-1].name = layer.name
    graph = ir.convenience.extract(model.graph, list(inputs), outputs)
    for index, value in enumerate(graph.inputs):
        value.name = f"input_{index}"
    for value in (each for node in graph for each in node.outputs):
        value.shape = None
    common.ShapeInferencePass(check_type=False)(cut := ir.Model(graph, ir_version=model.ir_version))
    return ir.external_data.load_to_model(cut)


def compared(
    graph: Path, engine: Path, layers: Sequence[Layer], shapes: Mapping[str, Sequence[int]], bound: float, scratch: Path
) -> dict[str, Any]:
    """Compiles single layers and judges their results by the graph's. `shapes` has the shape of each one's input."""
    model, built = _cut_out(graph, _one_of_each(layers, shapes), shapes), manifest_of(engine).inputs
    ir.save(model, cut := scratch / "layers.onnx")
    given: list[Any] = list(model.graph.inputs)
    # Gains bring a layer's input to within 1. The few values beyond that are clipped.
    random, names = np.random.default_rng(0), [str(each.name) for each in model.graph.outputs]
    inputs = {each.name: random.normal(0, 0.3, list(each.shape)).astype(each.dtype.numpy()) for each in given}
    backend, sizes = all_backends()[built["backend"]], {name: [list(each.shape)] * 3 for name, each in inputs.items()}
    options = {each.name: built[each.name] for each in backend.options}
    job = Job(cut, scratch / engine.name, built["target"], sizes, options, built["GPU"])
    backend.compile(job._replace(is_traced=True, variables=backend.variables(built["target"])))
    runner = backend.open(job.engine, built | {"runtime_weights": False, "shapes": sizes}, names)
    interface = {"inputs": {name: [each.dtype.name, each.shape] for name, each in inputs.items()}, "outputs": names}
    results = Engine(job.engine, interface, (runner, sizes))(**inputs)
    return compare.judged(results, dict(zip(names, RoundingRunner(cut)(inputs), strict=True)), bound)
