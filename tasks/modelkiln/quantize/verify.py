"""Compares a quantized graph with the float model, and its engine with that graph, on inputs from a denoising run."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from modelkiln.backends.base import Shapes
from modelkiln.checking import answers, compare
from modelkiln.checking.comparison import Candidate
from modelkiln.quantize.denoising import Denoising
from modelkiln.quantize.eager import Observer, denoise
from modelkiln.runtime.engine import open_graph
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.util import progress

Case = dict[str, Any]
# Two right runs of a deep network round independently, and so lie up to √2 times their own error apart.
_MARGIN = 1.5


class _Inputs(Observer):
    def __init__(self) -> None:
        self.seen: list[Case] = []

    def call(self, inputs: Mapping[str, Any]) -> None:
        tensors = ((name, torch.as_tensor(value).cpu()) for name, value in inputs.items())
        self.seen.append({name: (x.float() if x.is_floating_point() else x).numpy().copy() for name, x in tensors})


def observed_cases(denoising: Denoising, shapes: Shapes) -> list[Case]:
    """Returns the inputs of the first, the middle and the last call."""
    denoise(denoising, inputs := _Inputs(), shapes)
    gc.collect()
    return [inputs.seen[at] for at in sorted({0, len(inputs.seen) // 2, len(inputs.seen) - 1})]


def _bound(least: float, graph: Mapping[str, Any], has_activations: bool) -> float:
    """Returns how far an engine may be from its graph, given how that compares with the float model."""
    # A value that lands on the other side of a code moves many more in the next layer.
    return max(least, float(f"{_MARGIN * compare.error_in(graph):.2g}")) if has_activations else least


class Calls(NamedTuple):
    """Holds the inputs of some calls, and the float model's results."""

    inputs: Sequence[Case]
    expected: Sequence[Case]


def findings(
    candidate: Candidate,
    judged: Calls,
    seeded: Calls,
    records: Sequence[answers.Record],
    from_float: float,
    bound: float,
    has_activations: bool,
) -> dict[str, Any]:
    """Judges the graph beside the float model within `from_float`, and the engine beside the graph within `bound`.

    A server gets the `records` of the `seeded` calls with the graph's results, as a run's inputs would take megabytes.
    """
    progress.phase("running the optimized ONNX")
    runner = RoundingRunner(candidate.files.graph.path, watch=True)
    graph = open_graph(candidate.files.graph.path, runner)
    results = compare.results_of(graph, judged.inputs)
    found: dict[str, Any] = {"onnx": compare.judged(results, judged.expected, from_float)}
    found |= {"engine": {"result": "not run", "why": candidate.why_not_run}, "overflow": compare.overflow(runner.peaks)}
    answered, outputs = results if seeded is judged else compare.results_of(graph, seeded.inputs), graph.outputs
    del runner, graph
    if engine := compare.open_candidate(candidate):
        tolerance = _bound(bound, found["onnx"], has_activations)
        found["engine"] = compare.judged(compare.results_of(engine, judged.inputs), results, tolerance)
    tolerance = _bound(bound, compare.judged(answered, seeded.expected, from_float), has_activations)
    return compare.with_answers(found, records, answered, outputs, tolerance)
