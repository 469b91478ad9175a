"""Writes the config.pbtxt by which Triton serves an engine."""

import json
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnxscript.optimizer

from modelkiln.errors import KilnError
from modelkiln.requests import TritonModel
from modelkiln.workers.optimize import hide_weights

_TYPES = {"FLOAT": "FP32", "FLOAT16": "FP16", "BFLOAT16": "BF16", "DOUBLE": "FP64", "BOOL": "BOOL", "STRING": "STRING"}
_TYPES |= {f"{sign}INT{bits}": f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)}
_ANY = -1
Dims = dict[str, list[int]]


def _dims(values: Sequence[ir.Value]) -> Dims:
    return {str(each.name): [dim if isinstance(dim, int) else _ANY for dim in each.shape or ()] for each in values}


def _dims_at(served: TritonModel, shapes: Mapping[str, Sequence[int]]) -> Dims:
    """Returns every tensor's shape, given those of the inputs."""
    graph = (model := ir.load(served.graph.path)).graph
    for value in graph.inputs:
        value.shape = ir.Shape(shapes[str(value.name)])
    inputs, declared = _dims(graph.inputs), _dims(graph.outputs)
    hide_weights(graph)
    for value in (value for node in graph for value in node.outputs):
        value.shape = None
    onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True)
    found = dict(zip(declared, _dims(graph.outputs).values(), strict=True))
    return inputs | {name: found[name] or dims for name, dims in declared.items()}


def _tensor(kind: str, value: ir.Value, dims: Sequence[int], profile: Sequence[Sequence[int]] | None) -> list[str]:
    if value.dtype is None or value.dtype.name not in _TYPES:
        raise KilnError(f"Triton has no type for {value.name}, which is {value.dtype}. Leave layout=triton out.")
    name = json.dumps(value.name, ensure_ascii=False)
    lines = [f"name: {name}", f"data_type: TYPE_{_TYPES[value.dtype.name]}", f"dims: {list(dims) or [1]}"]
    lines += [] if dims else ["reshape { shape: [] }"]
    if profile and profile[0] != profile[2]:
        lines.append("# The engine's profile: min {}, opt {}, max {}".format(*profile))
    return [f"{kind} {{", *(f"  {line}" for line in lines), "}"]


def config_of(name: str, served: TritonModel) -> str:
    graph = (model := ir.load(served.graph.path)).graph
    dims = _dims([*graph.inputs, *graph.outputs])
    if served.shapes:
        # TensorRT reports as a number each size that its profile fixes, and Triton then wants that number.
        smallest, largest = ({key: each[corner] for key, each in served.shapes.items()} for corner in (0, 2))
        low = _dims_at(served, smallest)
        high = low if smallest == largest else _dims_at(served, largest)
        dims = {key: [a if a == b else _ANY for a, b in zip(low[key], high[key], strict=True)] for key in low}
    lines = [f'name: "{name}"', f'backend: "{served.backend}"', f'default_model_filename: "{served.file_name}"']
    lines += ["# Each tensor has the engine's own shape, with its batch.", "max_batch_size: 0"]
    for kind, values in (("input", graph.inputs), ("output", graph.outputs)):
        for value in values:
            lines += _tensor(kind, value, dims[str(value.name)], served.shapes.get(str(value.name)))
    lines.append(f"instance_group {{ kind: {'KIND_GPU' if served.is_on_gpu else 'KIND_CPU'} }}")
    if "ai.onnx.contrib" in model.opset_imports:
        lines.append('model_operations { op_library_filename: "libortextensions.so" }')
    return "\n".join(lines) + "\n"
