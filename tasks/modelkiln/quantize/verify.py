"""Compares a quantized graph with the float model, and its engine with that graph, on inputs from a denoising run."""

import gc
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.quantize import kernels, losses
from modelkiln.quantize.eager import Observer, denoise
from modelkiln.quantize.layout import Quantized
from modelkiln.requests import FloatNetwork, QuantizedVerifyRequest
from modelkiln.runtime.engine import Engine, open_engine, open_graph
from modelkiln.runtime.examples import cast_for, example_inputs
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.store.files import read_json
from modelkiln.util import progress
from modelkiln.util.dtypes import QUANTIZATIONS
from modelkiln.verify import compare
from modelkiln.verify.network import OUR_MERGE, cure_for
from modelkiln.verify.reference import Reference

Case = dict[str, Any]
_CHECKS = {
    "onnx": "optimized ONNX beside the float model",
    "engine": "engine beside the optimized ONNX",
    "single_layers": "single layers, compiled alike, beside the ONNX",
}
_NAMED_LAYERS = 5
# Two right runs of a deep network round independently, and so lie up to √2 times their own error apart.
_MARGIN = 1.5


class _Inputs(Observer):
    def __init__(self) -> None:
        self.seen: list[Case] = []

    def call(self, inputs: Mapping[str, Any]) -> None:
        tensors = {name: torch.as_tensor(each).cpu() for name, each in inputs.items()}
        self.seen.append({n: (v.float() if v.is_floating_point() else v).numpy().copy() for n, v in tensors.items()})


def _cases(request: QuantizedVerifyRequest) -> list[Case]:
    """Returns the inputs of the first, the middle and the last call."""
    asked, (denoising,) = request.verify.comparison, request.denoising.values()
    if request.why_seeded:
        return [example_inputs(asked.module, asked.sizes)]
    denoise(denoising, inputs := _Inputs(), request.shapes)
    gc.collect()
    return [inputs.seen[at] for at in sorted({0, len(inputs.seen) // 2, len(inputs.seen) - 1})]


def _joined(results: Sequence[Mapping[str, Any]]) -> Case:
    return {name: np.concatenate([each[name].ravel() for each in results]) for name in results[0]}


def _results(engine: Engine, cases: Sequence[Case]) -> Case:
    return _joined([engine(**cast_for(engine, each)) for each in cases])


def _engine_bound(request: QuantizedVerifyRequest, from_float: Mapping[str, Any]) -> float:
    """Allows for values that land on the other side of a code, each of which moves many more in the next layer."""
    bound = request.verify.tolerances.engine_tolerance or request.verify.tolerances.tolerance
    if not QUANTIZATIONS[request.quantization].has_activations:
        return bound
    noise = max((each.get("relative_l2", 0) for each in from_float["outputs"].values()), default=0)
    return max(bound, float(f"{_MARGIN * noise:.2g}"))


def _findings(request: QuantizedVerifyRequest, cases: Sequence[Case], expected: Case) -> dict[str, Any]:
    asked = request.verify.comparison
    progress.phase("running the optimized ONNX")
    graph = open_graph(asked.files.graph.path, runner := RoundingRunner(asked.files.graph.path, watch=True))
    found = {"onnx": compare.judged(results := _results(graph, cases), expected, request.float_tolerance)}
    found |= {"engine": {"result": "not run", "why": asked.why_not_run}}
    overflow = compare.overflow(runner.peaks)
    if asked.engine and not asked.why_not_run:
        bound = _engine_bound(request, found["onnx"])
        del graph, runner
        progress.phase("running the engine")
        found["engine"] = compare.judged(
            _results(open_engine(asked.engine.path, asked.run_options), cases), results, bound
        )
    return {**found, "overflow": overflow}


def _single_layers(request: QuantizedVerifyRequest, shapes: Mapping[str, list[int]], folder: Path) -> dict[str, Any]:
    asked, tolerances = request.verify.comparison, request.verify.tolerances
    assert asked.engine
    layers = Quantized.parse(read_json(request.layout.path)).layers
    bound = (tolerances.engine_tolerance or tolerances.tolerance) / 4
    with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
        return kernels.compared(asked.files.graph.path, asked.engine.path, layers, shapes, bound, Path(scratch))


def run(request: QuantizedVerifyRequest, folder: Path) -> dict[str, Any]:
    asked, (denoising,), cases = request.verify.comparison, request.denoising.values(), _cases(request)
    progress.phase("running PyTorch")
    reference = Reference(asked.module, asked.reference.value, folder)
    outputs = (reference({name: torch.tensor(values) for name, values in case.items()}) for case in cases)
    expected = _joined([{name: each.numpy() for name, each in results.items()} for results in outputs])
    has_our_merge = reference.has_our_merge
    del reference
    progress.phase("weighing each layer's error")
    shares, shapes = losses.weigh_layers(FloatNetwork(denoising.module, denoising.tensors), request.layout.path, cases)
    worst, found = list(shares)[:_NAMED_LAYERS], _findings(request, cases, expected)
    if found["engine"]["result"] != "not run" and QUANTIZATIONS[request.quantization].has_activations:
        progress.phase("building single layers")
        found["single_layers"] = _single_layers(request, shapes, folder)
    kept = json.dumps([*request.keep_float, *worst], ensure_ascii=False)
    advice = f"keep_float = {kept} under [components.{request.verify.component}]"

    inputs = "seeded" if request.why_seeded else "denoising run"
    heading = {"tolerance": request.float_tolerance, "sizes": asked.sizes, "inputs": inputs, "layers": shares}
    cure = cure_for(request.verify, found["overflow"]) if found["overflow"] else f"Set {advice}, or raise `tolerance`."
    stats = compare.report(found, heading, folder / asked.output, "the float model", lambda _: cure)
    if wrong := next(
        (found[name] for name in ("single_layers", "engine") if found.get(name, {}).get("result") == "failed"), None
    ):
        stats["failure"] = (
            f"The engine does not compute what its graph says: {wrong['why']}. Do not ship it, and please report it."
        )
    stats["summary"] = [
        *(f"{what}: {found[name]['result']} ({found[name]['why']})" for name, what in _CHECKS.items() if name in found),
        "largest shares of the error: " + ", ".join(f"{name} {shares[name]:.0%}" for name in worst),
        f"to keep them in float, set {advice}",
        *([f"the inputs are seeded, as no pipeline can give them. {request.why_seeded}"] if request.why_seeded else []),
        *[OUR_MERGE] * has_our_merge,
    ]
    return stats
