"""Compares what was made of an ONNX source with that file, as ONNX Runtime runs it in fp32."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx_ir.passes import common

from modelkiln.errors import KilnError
from modelkiln.requests import OnnxVerifyRequest
from modelkiln.runtime.engine import manifest_of
from modelkiln.runtime.rounding import widen
from modelkiln.util import progress
from modelkiln.util.arrays import numpy_dtype
from modelkiln.util.wording import one_line
from modelkiln.verify import compare


def _session(request: OnnxVerifyRequest) -> Any:
    options, (file, data_files) = onnxruntime.SessionOptions(), request.original
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # It would not follow the links of the hub's cache to these.
    if data := {
        name: np.memmap(each.path, mode="c") for name, each in (data_files or {}).items() if each.path.stat().st_size
    }:
        options.add_external_initializers_from_files_in_memory(
            list(data), list(data.values()), list(map(len, data.values()))
        )
    model = ir.load(file.path, format="protobuf")
    for value in model.graph.initializers.values():
        # It reads shapes and axes only from within the graph.
        if isinstance(tensor := value.const_value, ir.ExternalTensor) and 0 < tensor.nbytes <= 1024:
            raw = data[str(tensor.location)][tensor.offset or 0 :][: tensor.nbytes].tobytes()
            proto = onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=tensor.shape.numpy(), raw_data=raw)
            value.const_value = ir.serde.deserialize_tensor(proto)
    common.InlinePass()(model)
    widen(model)
    return onnxruntime.InferenceSession(
        ir.to_proto(model).SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _inputs(request: OnnxVerifyRequest, is_positive: bool) -> dict[str, Any]:
    random, inputs = np.random.default_rng(0), {}
    for name, (dtype, _) in manifest_of(request.files.graph.path).stats["interface"]["inputs"].items():
        if "float" in dtype:
            values = (
                random.uniform(0.5, 1.5, request.shapes[name])
                if is_positive
                else random.standard_normal(request.shapes[name])
            )
            # Both sides get the same rounded values.
            inputs[name] = (
                np.array(values).astype(numpy_dtype(dtype)).astype(np.float64 if dtype == "float64" else np.float32)
            )
        else:
            # Of whole numbers, only 0 and 1 are sure to be valid.
            inputs[name] = np.array(random.integers(int(is_positive), 2, request.shapes[name]), dtype)
    return inputs


def _expected(request: OnnxVerifyRequest) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Returns inputs at which the original gives finite results, and those results."""
    cause = "it gives values that are not finite"
    try:
        session = _session(request)
        for is_positive in (False, True):
            results = session.run(None, inputs := _inputs(request, is_positive))
            if all(np.isfinite(each).all() for each in results):
                return inputs, dict(zip((each.name for each in session.get_outputs()), results, strict=True))
    except Exception as error:
        cause = one_line(error)
    raise KilnError(
        f"ONNX Runtime cannot run {request.original.onnx_file.path} on random inputs ({cause}), so there is nothing "
        "to compare with. Check `shapes`, or compare the engine on inputs of your own, through modelkiln.load()."
    )


def run(request: OnnxVerifyRequest, folder: Path) -> dict[str, Any]:
    def cure(overflow: Mapping[str, Any] | None) -> str:
        if overflow:
            return f"Its fp16 overflows, at {overflow['magnitude']:.3g}. Export the file in bf16 or fp32."
        if request.precision in ("fp16", "bf16"):
            return "If the file's own precision explains that, raise `tolerance`, or export it in fp32."
        return "Unless the graph draws random numbers, do not ship it, and please report it."

    progress.phase("running the original")
    found = compare.findings(request, *_expected(request), request.tolerances)
    heading = {**request.tolerances.heading(), "shapes": request.shapes}
    return compare.report(found, heading, folder / request.output, "the original", cure)
