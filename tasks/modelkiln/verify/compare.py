"""Compares an optimized graph, and its engine where that can run, with the results that they should give."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.runtime.engine import Engine, open_engine, open_graph
from modelkiln.runtime.examples import cast_for
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.util import progress
from modelkiln.verify.comparison import Candidate, Tolerances

FORMAT = 1
_FP16_OVERFLOWS_AT = 65520
_COMPARED = {"onnx": "optimized ONNX", "engine": "engine"}


def _statistics(actual: Any, expected: Any) -> dict[str, Any]:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return {"non_finite": int((~np.isfinite(actual)).sum() + (~np.isfinite(expected)).sum())}
    difference = np.abs(actual - expected)
    return {
        "non_finite": 0,
        "relative_l2": float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1)),
        "max_abs": float(difference.max(initial=0)),
        "mean_abs": float(difference.mean()),
    }


def compared(engine: Engine, inputs: Mapping[str, Any], wanted: Mapping[str, Any], tolerance: float) -> dict[str, Any]:
    return judged(engine(**cast_for(engine, inputs)), wanted, tolerance)


def judged(results: Mapping[str, Any], wanted: Mapping[str, Any], tolerance: float) -> dict[str, Any]:
    """Says whether results pass, by the relative L2 error of the worst of them."""
    for name, result in results.items():
        if result.shape != wanted[name].shape:
            why = f"{name} has shape {list(result.shape)}, not {list(wanted[name].shape)}"
            return {"result": "failed", "why": why, "outputs": {}}
    outputs = {name: _statistics(result, wanted[name]) for name, result in results.items()}
    name, worst = max(outputs.items(), key=lambda item: item[1].get("relative_l2", np.inf))
    if worst["non_finite"]:
        return {"result": "failed", "why": f"{name} has values that are not finite", "outputs": outputs}
    error = worst["relative_l2"]
    why = f"relative L2 error {error:.1e} in {name}, against a tolerance of {tolerance:g}"
    return {"result": "passed" if error <= tolerance else "failed", "why": why, "outputs": outputs}


def overflow(peaks: Mapping[str, float]) -> dict[str, Any] | None:
    """Returns the first node's module that overflows fp16, since that may cause all later overflows."""
    for node, peak in peaks.items():
        if _FP16_OVERFLOWS_AT <= peak < np.inf:
            module = node.rpartition("/")[0]
            return {"module": module, "magnitude": peak, "keep_fp32": re.sub(r"(?<=\.)\d+(?=\.)", "*", module, count=1)}
    return None


def findings(
    candidate: Candidate, inputs: Mapping[str, Any], expected: Mapping[str, Any], bounds: Tolerances
) -> dict[str, Any]:
    progress.phase("running the optimized ONNX")
    runner = RoundingRunner(candidate.files.graph.path, watch=True)
    results = {"onnx": compared(open_graph(candidate.files.graph.path, runner), inputs, expected, bounds.tolerance)}
    overflowing = overflow(runner.peaks)
    del runner
    results["engine"] = {"result": "not run", "why": candidate.why_not_run}
    if path := candidate.runnable_engine:
        progress.phase("running the engine")
        results["engine"] = compared(open_engine(path, candidate.run_options), inputs, expected, bounds.for_engine)
    return {**results, "overflow": overflowing}


def report(
    found: Mapping[str, Any], heading: Mapping[str, Any], output: Path, truth: str, cure: Callable[[Any], str]
) -> dict[str, Any]:
    """Writes the findings, and returns the step's stats. `cure` says what to do about a failure, given any overflow."""
    document = {"format": FORMAT, **heading, **found}
    output.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8", newline="\n")
    stats = {name: {"result": found[name]["result"], "why": found[name]["why"]} for name in _COMPARED}
    summary, failure = [], None
    for name, label in _COMPARED.items():
        result, why = found[name]["result"], found[name]["why"]
        summary.append(f"{label}: {result} ({why})")
        if result == "failed" and not failure:
            failure = f"The {label} does not match {truth}: {why}. {cure(found['overflow'])}"
    return {**stats, "overflow": found["overflow"], "summary": summary, "failure": failure}
