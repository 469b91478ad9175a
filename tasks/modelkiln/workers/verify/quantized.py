"""Compares a quantized graph with the float model, and its engine with that graph, on inputs from a denoising run."""

import gc
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln import progress
from modelkiln.dtypes import QUANTIZATIONS
from modelkiln.requests import FloatNetwork, QuantizedVerifyRequest
from modelkiln.runtime.engine import Engine, open_engine, open_graph
from modelkiln.runtime.examples import cast_for, example_inputs
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.workers import compare
from modelkiln.workers.eager import Observer, denoise
from modelkiln.workers.verify import OUR_MERGE, cure_for, losses
from modelkiln.workers.verify.reference import Reference

Case = dict[str, Any]
_NAMED_LAYERS = 5
# An engine may be this many times as far from its graph as the graph is from itself.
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


def _nudged(request: QuantizedVerifyRequest, cases: Sequence[Case]) -> list[Case]:
    """Moves the inputs by as little as a right engine's first layers may."""
    random, size = np.random.default_rng(0), max(request.verify.tolerances.tolerance / 10, 1e-4)
    floats = [each.name for each in request.verify.comparison.module.signature.inputs if each.dtype is None]
    return [
        case | {name: case[name] * (1 + size * random.standard_normal(case[name].shape)) for name in floats}
        for case in cases
    ]


def _engine_bound(request: QuantizedVerifyRequest, graph: Engine, cases: Sequence[Case], results: Case) -> float:
    """Allows for values that land on the other side of a code, each of which moves many more in the next layer."""
    bound = request.verify.tolerances.engine_tolerance or request.verify.tolerances.tolerance
    if not QUANTIZATIONS[request.quantization].has_activations:
        return bound
    again = compare.judged(_results(graph, _nudged(request, cases)), results, np.inf)["outputs"]
    return max(bound, float(f"{_MARGIN * max(each.get('relative_l2', 0) for each in again.values()):.2g}"))


def _findings(request: QuantizedVerifyRequest, cases: Sequence[Case], expected: Case) -> dict[str, Any]:
    asked = request.verify.comparison
    progress.phase("running the optimized ONNX")
    graph = open_graph(asked.files.graph.path, runner := RoundingRunner(asked.files.graph.path, watch=True))
    found = {"onnx": compare.judged(results := _results(graph, cases), expected, request.float_tolerance)}
    found |= {"engine": {"result": "not run", "why": asked.why_not_run}}
    overflow = compare.overflow(runner.peaks)
    if asked.engine and not asked.why_not_run:
        bound = _engine_bound(request, graph, cases, results)
        del graph, runner
        progress.phase("running the engine")
        found["engine"] = compare.judged(
            _results(open_engine(asked.engine.path, asked.run_options), cases), results, bound
        )
    return {**found, "overflow": overflow}


def run(request: QuantizedVerifyRequest, folder: Path) -> dict[str, Any]:
    asked, (denoising,), cases = request.verify.comparison, request.denoising.values(), _cases(request)
    progress.phase("running PyTorch")
    reference = Reference(asked.module, asked.reference.value, folder)
    outputs = (reference({name: torch.tensor(values) for name, values in case.items()}) for case in cases)
    expected = _joined([{name: each.numpy() for name, each in results.items()} for results in outputs])
    has_our_merge = reference.has_our_merge
    del reference
    progress.phase("weighing each layer's error")
    shares = losses.shares(FloatNetwork(denoising.module, denoising.tensors), request.layout.path, cases)
    worst, found = list(shares)[:_NAMED_LAYERS], _findings(request, cases, expected)
    kept = json.dumps([*request.keep_float, *worst], ensure_ascii=False)
    advice = f"keep_float = {kept} under [components.{request.verify.component}]"

    inputs = "seeded" if request.why_seeded else "denoising run"
    heading = {"tolerance": request.float_tolerance, "sizes": asked.sizes, "inputs": inputs, "layers": shares}
    cure = cure_for(request.verify, found["overflow"]) if found["overflow"] else f"Set {advice}, or raise `tolerance`."
    stats = compare.report(found, heading, folder / asked.output, "the float model", lambda _: cure)
    if found["engine"]["result"] == "failed":
        stats["failure"] = (
            f"The engine does not compute what its graph says: {found['engine']['why']}. Do not ship it, and please "
            "report it."
        )
    stats["summary"] = [
        f"optimized ONNX beside the float model: {found['onnx']['result']} ({found['onnx']['why']})",
        f"engine beside the optimized ONNX: {found['engine']['result']} ({found['engine']['why']})",
        "largest shares of the error: " + ", ".join(f"{name} {shares[name]:.0%}" for name in worst),
        f"to keep them in float, set {advice}",
        *([f"the inputs are seeded, as no pipeline can give them. {request.why_seeded}"] if request.why_seeded else []),
        *[OUR_MERGE] * has_our_merge,
    ]
    return stats
