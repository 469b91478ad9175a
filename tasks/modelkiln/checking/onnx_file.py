"""Runs an ONNX source itself, in ONNX Runtime and in fp32."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common

from modelkiln.checking import answers
from modelkiln.errors import KilnError
from modelkiln.runtime.engine import manifest_of
from modelkiln.runtime.rounding import widen
from modelkiln.store.keys import File
from modelkiln.util.arrays import numpy_dtype
from modelkiln.util.wording import one_line


def _session(path: Path, data_files: Mapping[str, File]) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # ONNX Runtime would not follow the links of the hub's cache to the data files.
    if data := {name: np.memmap(file.path, mode="c") for name, file in data_files.items() if file.path.stat().st_size}:
        contents = list(data.values())
        options.add_external_initializers_from_files_in_memory(list(data), contents, list(map(len, contents)))
    model = ir.load(path, format="protobuf")
    for value in model.graph.initializers.values():
        # ONNX Runtime reads shapes and axes only from within the graph.
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and 0 < tensor.nbytes <= 1024:
            raw = data[str(tensor.location)][tensor.offset or 0 :][: tensor.nbytes].tobytes()
            proto = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=raw)
            value.const_value = ir.serde.deserialize_tensor(proto)
    common.InlinePass()(model)
    widen(model)
    serialized = ir.to_proto(model).SerializeToString()
    return onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])


def _inputs(graph: Path, shapes: Mapping[str, Sequence[int]], is_positive: bool) -> dict[str, Any]:
    random, inputs = np.random.default_rng(0), {}
    for name, (dtype, _) in manifest_of(graph).stats["interface"]["inputs"].items():
        if "float" in dtype:
            values = random.uniform(0.5, 1.5, shapes[name]) if is_positive else random.standard_normal(shapes[name])
            inputs[name] = np.array(values, np.float64 if dtype == "float64" else np.float32)
        else:
            # Of whole numbers, only 0 and 1 are sure to be valid.
            inputs[name] = np.array(random.integers(int(is_positive), 2, shapes[name]), dtype)
    return inputs


def _rounded(inputs: Mapping[str, Any], graph: Path) -> dict[str, Any]:
    """Gives the original the same rounded values as the graph gets."""
    declared = manifest_of(graph).stats["interface"]["inputs"]
    return {name: x.astype(numpy_dtype(declared[name][0])).astype(x.dtype) for name, x in inputs.items()}


def results_of(
    path: Path, data_files: Mapping[str, File], graph: Path, shapes: Mapping[str, Sequence[int]]
) -> tuple[answers.Record, Mapping[str, Any]]:
    """Returns the record of inputs at which the original gives finite results, and those results."""
    cause = "it gives values that are not finite"
    try:
        session = _session(path, data_files)
        for is_positive in (False, True):
            inputs = answers.of_inputs(_inputs(graph, shapes, is_positive))
            results = session.run(None, _rounded(answers.inputs_in(inputs), graph))
            if all(np.isfinite(result).all() for result in results):
                return inputs, dict(zip((output.name for output in session.get_outputs()), results, strict=True))
    except Exception as error:
        cause = one_line(error)
    raise KilnError(
        f"ONNX Runtime cannot run {path} on random inputs ({cause}), so there is nothing "
        "to compare with. Check `shapes`, or compare the engine on inputs of your own, through modelkiln.load()."
    )
