"""Writes the config.pbtxt by which Triton serves an engine."""

import json
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnxscript.optimizer

from modelkiln.errors import KilnError
from modelkiln.graph.optimize import hide_weights
from modelkiln.stages.bundle.layouts import TritonModel

_TYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "BFLOAT16": "BF16", "DOUBLE": "FP64", "BOOL": "BOOL", "STRING": "STRING"}
_TYPES |= {f"{sign}INT{bits}": f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
# TensorRT's parser narrows doubles, in a plan's inputs and outputs too.
_PLAN_TYPES = _TYPES | {"DOUBLE": "FP32"}
_ANY = -1
Dims = dict[str, list[int]]


def _dims(values: Sequence[ir.Value]) -> Dims:
    """Returns the shape of each value whose number of axes is known."""
    return {
        str(value.name): [dim if isinstance(dim, int) else _ANY for dim in value.shape]
        for value in values
        if value.shape is not None
    }


def _dims_at(served: TritonModel, shapes: Mapping[str, Sequence[int]]) -> Dims:
    """Returns every tensor's shape, given those of the inputs."""
    model = ir.load(served.graph.path)
    graph = model.graph
    for value in graph.inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    declared, names = _dims([*graph.inputs, *graph.outputs]), [str(value.name) for value in graph.outputs]
    hide_weights(graph)
    for value in (value for node in graph for value in node.outputs):
        value.shape = None
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    for name, value in zip(names, graph.outputs, strict=True):
        value.name = name  # Folding may have put another value in its place.
    return declared | _dims(graph.outputs)


def _why_not_served(value: ir.Value, dims: Sequence[int] | None, is_plan: bool) -> str | None:
    """Says why Triton would not load a model with this input or output, and what to do."""
    if not isinstance(value.type, ir.TensorType) or value.type.dtype.name not in _TYPES:
        return f"it has no type for {value.type}. Leave layout=triton out."
    if dims is None:
        return "the graph does not say how many axes it has. Declare its shape, or leave layout=triton out."
    if 0 in dims:
        return "it is empty. Remove it from the model, or leave layout=triton out."
    if is_plan and not dims:
        return "its tensorrt backend takes no scalars. Give it the shape [1] in the model, or use backend=onnxruntime."
    return None


def _tensor(kind: str, value: ir.Value, shapes: Dims, served: TritonModel) -> list[str]:
    dims, is_plan = shapes.get(str(value.name)), served.backend == "tensorrt"
    if reason := _why_not_served(value, dims, is_plan):
        raise KilnError(f"Triton cannot serve the {kind} {value.name!r}: {reason}")
    assert value.dtype is not None
    name, dtype = json.dumps(value.name, ensure_ascii=False), (_PLAN_TYPES if is_plan else _TYPES)[value.dtype.name]
    # Triton refuses an empty shape. Its onnxruntime backend passes [1] on as a scalar, if the graph has one there.
    lines = [f"name: {name}", f"data_type: TYPE_{dtype}", f"dims: {dims or [1]}"]
    if (profile := served.shapes.get(str(value.name))) and profile[0] != profile[2]:
        lines.append("# The engine's profile: min {}, opt {}, max {}".format(*profile))
    return [f"{kind} {{", *(f"  {line}" for line in lines), "}"]


def config_of(name: str, served: TritonModel) -> str:
    model = ir.load(served.graph.path)
    graph = model.graph
    dims = _dims([*graph.inputs, *graph.outputs])
    if served.shapes:
        # TensorRT reports as a number each size that its profile fixes, and Triton then wants that number.
        smallest, largest = ({key: profile[corner] for key, profile in served.shapes.items()} for corner in (0, 2))
        low = _dims_at(served, smallest)
        high = low if smallest == largest else _dims_at(served, largest)
        dims = {key: [a if a == b else _ANY for a, b in zip(low[key], high[key], strict=True)] for key in low}
    lines = [f'name: "{name}"', f'backend: "{served.backend}"', f'default_model_filename: "{served.file_name}"']
    lines += ["# Each tensor has the engine's own shape, with its batch.", "max_batch_size: 0"]
    for kind, values in (("input", graph.inputs), ("output", graph.outputs)):
        for value in values:
            lines += _tensor(kind, value, dims, served)
    lines.append(f"instance_group {{ kind: {'KIND_GPU' if served.is_on_gpu else 'KIND_CPU'} }}")
    if "ai.onnx.contrib" in model.opset_imports:
        lines.append('model_operations { op_library_filename: "libortextensions.so" }')
    return "\n".join(lines) + "\n"
