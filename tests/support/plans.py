"""Checks a TensorRT-RTX plan as far as that is possible with no GPU, without which it cannot be loaded."""

import json
import sys

import onnx

from support.workspace import manifest


def _header(data):
    """Returns the header, and whether TensorRT-RTX can read it. With no GPU it calls every plan invalid."""
    import tensorrt_rtx as trt

    runtime = trt.Runtime(trt.Logger(trt.Logger.INTERNAL_ERROR))
    header = data[: runtime.engine_header_size]
    if sys.platform == "win32":  # There, the check crashes with no driver.
        return header, True
    _, diagnostics = runtime.get_engine_validity(header)
    return header, not diagnostics & int(trt.EngineInvalidityDiagnostics.MALFORMED_ENGINE)


def _as_stored(number):
    return number.to_bytes(8, "little")


def _random_weights(folder):
    """Yields the bytes of each tensor that no plan would hold by chance, the smallest first."""
    data = (folder / "weights.pb").read_bytes()
    for slot in sorted(json.loads((folder / "layout.json").read_text())["tensors"], key=lambda slot: slot["length"]):
        if len(set(values := data[slot["offset"] :][: slot["length"]])) >= 8:
            yield values


def assert_is_plan_of(plan, folder):
    """Asserts that a plan is whole, and was made from the graph and the weights in an artifact's folder."""
    data, record = plan.read_bytes(), manifest(plan)
    header, is_readable = _header(data)
    assert is_readable, "TensorRT-RTX cannot read the header"
    assert _as_stored(len(data)) in header, "the header gives another size than the file has"
    graph = onnx.load(folder / "model.opt.onnx", load_external_data=False).graph
    for name in (value.name.encode() for value in (*graph.input, *graph.output)):
        assert _as_stored(len(name)) + name in data, f"the plan has no tensor {name}"
    assert record["stats"]["kernels"] > 0
    if not record["inputs"].get("runtime_weights"):
        assert len(data) > (folder / "weights.pb").stat().st_size / 2
        # The compiler merges, transposes or converts many weights, and copies the rest.
        assert any(data.rfind(values) >= 0 for values in _random_weights(folder)), "the plan has other weights"
