"""Compares a quantized graph with the float model, and its engine with that graph, on inputs from a denoising run."""

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from modelkiln.backends.base import Shapes
from modelkiln.checking import compare
from modelkiln.checking.comparison import Candidate, Comparison
from modelkiln.checking.reference import Reference
from modelkiln.quantize.denoising import Denoising
from modelkiln.quantize.eager import Observer, denoise
from modelkiln.runtime.engine import Engine, open_engine, open_graph
from modelkiln.runtime.examples import cast_for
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


def _results(engine: Engine, cases: Sequence[Case]) -> list[Case]:
    return [engine(**cast_for(engine, case)) for case in cases]


def in_pytorch(asked: Comparison, cases: Sequence[Case], scratch: Path) -> tuple[list[Case], list[str]]:
    """Returns the float model's results, and what a comparison with them leaves unchecked."""
    reference = Reference(asked.module, asked.reference.value, scratch)
    return [reference.results(case) for case in cases], reference.unchecked


def findings(
    candidate: Candidate,
    cases: Sequence[Case],
    expected: Sequence[Case],
    from_float: float,
    bound: float,
    has_activations: bool,
) -> dict[str, Any]:
    """Judges the graph beside the float model within `from_float`, and the engine beside the graph within `bound`."""
    progress.phase("running the optimized ONNX")
    runner = RoundingRunner(candidate.files.graph.path, watch=True)
    results = _results(open_graph(candidate.files.graph.path, runner), cases)
    found = {"onnx": compare.judged(results, expected, from_float)}
    found["engine"] = {"result": "not run", "why": candidate.why_not_run}
    overflow = compare.overflow(runner.peaks)
    del runner
    if has_activations:
        # A value that lands on the other side of a code moves many more in the next layer.
        noise = compare.error_in(found["onnx"])
        bound = max(bound, float(f"{_MARGIN * noise:.2g}"))
    if path := candidate.runnable_engine:
        progress.phase("running the engine")
        found["engine"] = compare.judged(_results(open_engine(path, candidate.run_options), cases), results, bound)
    return {**found, "overflow": overflow}
