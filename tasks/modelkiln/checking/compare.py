"""Compares an optimized graph, and its engine where that can run, with the results that they should give."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.checking import answers
from modelkiln.checking.comparison import Candidate, Tolerances
from modelkiln.runtime.engine import Engine, open_graph, open_sizes
from modelkiln.runtime.examples import cast_for
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.store import digests
from modelkiln.util import progress

FORMAT = 1
_FP16_OVERFLOWS_AT = 65520
_COMPARED = {"onnx": "optimized ONNX", "engine": "engine"}
_NOTABLY = 1.1
Results = Mapping[str, Any]


def _token_errors(difference: Any, expected: Any, channels: int) -> Any:
    """Returns each token's relative error. One that is smaller than the median is set against that, as it may be 0."""
    errors, sizes = (np.linalg.norm(np.atleast_1d(x), axis=channels).ravel() for x in (difference, expected))
    return errors / np.maximum(sizes, answers.median_size(sizes))


def _by_token(differences: Sequence[Any], expected: Sequence[Any]) -> dict[str, float]:
    """Gives every token or pixel the same weight, so that a few large ones cannot hide the others' errors."""
    found = []
    for channels in answers.channel_axes(expected[0]):
        errors = np.concatenate([_token_errors(*pair, channels) for pair in zip(differences, expected, strict=True)])
        found.append({"by_token": float(np.sqrt(np.mean(errors**2))), "median_token": float(np.median(errors))})
    return max(found, key=lambda figures: figures["by_token"])


def _statistics(actual: Sequence[Any], expected: Sequence[Any]) -> dict[str, Any]:
    """Sums up one output over some calls."""
    actual = [values.astype(np.float64) for values in actual]
    expected = [values.astype(np.float64) for values in expected]
    if non_finite := sum(int((~np.isfinite(values)).sum()) for values in (*actual, *expected)):
        return {"non_finite": non_finite}
    differences = [np.abs(ours - theirs) for ours, theirs in zip(actual, expected, strict=True)]
    difference, size = np.concatenate(differences, None), np.linalg.norm(np.concatenate(expected, None))
    return {
        "non_finite": 0,
        "relative_l2": float(np.linalg.norm(difference) / (size or 1)),
        **(_by_token(differences, expected) if difference.size else {}),
        "max_abs": float(difference.max(initial=0)),
        "mean_abs": float(difference.sum() / (difference.size or 1)),
    }


def _error(figures: Mapping[str, float]) -> float:
    return max(figures.get("relative_l2", 0), figures.get("by_token", 0))


def error_in(verdict: Mapping[str, Any]) -> float:
    """Returns the error by which `judged` has judged, leaving out any output that is not finite."""
    return max(map(_error, verdict["outputs"].values()), default=0)


def results_of(engine: Engine, calls: Sequence[Results]) -> list[dict[str, Any]]:
    return [engine(**cast_for(engine, inputs)) for inputs in calls]


def compared(engine: Engine, inputs: Mapping[str, Any], wanted: Mapping[str, Any], tolerance: float) -> dict[str, Any]:
    return judged(results_of(engine, [inputs]), [wanted], tolerance)


def open_candidate(candidate: Candidate) -> Engine | None:
    """Opens a candidate's engine with its weights, if it can run here."""
    if path := candidate.runnable_engine:
        progress.phase("running the engine")
        return open_sizes([path], candidate.run_options, candidate.files.weights.path.parent)
    return None


def judged(results: Sequence[Results], wanted: Sequence[Results], tolerance: float) -> dict[str, Any]:
    """Says whether the results of some calls pass. Each output must, both as a whole and token by token."""
    for ours, theirs in zip(results, wanted, strict=True):
        for name, result in ours.items():
            if result.shape != theirs[name].shape:
                why = f"{name} has shape {list(result.shape)}, not {list(theirs[name].shape)}"
                return {"result": "failed", "why": why, "outputs": {}}
    outputs = {name: _statistics(*([call[name] for call in side] for side in (results, wanted))) for name in results[0]}
    if broken := next((name for name, figures in outputs.items() if figures["non_finite"]), None):
        return {"result": "failed", "why": f"{broken} has values that are not finite", "outputs": outputs}
    name, worst = max(outputs.items(), key=lambda item: _error(item[1]))
    error = _error(worst)
    # For most outputs the two are alike, and the distinction would only puzzle.
    where = f"the tokens of {name}" if error > _NOTABLY * worst["relative_l2"] else name
    why = f"relative L2 error {error:.1e} in {where}, against a tolerance of {tolerance:g}"
    return {"result": "passed" if error <= tolerance else "failed", "why": why, "outputs": outputs}


def overflow(peaks: Mapping[str, float]) -> dict[str, Any] | None:
    """Returns the first node's module that overflows fp16, since that may cause all later overflows."""
    for node, peak in peaks.items():
        if _FP16_OVERFLOWS_AT <= peak < np.inf:
            module = node.rpartition("/")[0]
            return {"module": module, "magnitude": peak, "keep_fp32": re.sub(r"(?<=\.)\d+(?=\.)", "*", module, count=1)}
    return None


def with_answers(
    found: dict[str, Any],
    inputs: Sequence[answers.Record],
    expected: Sequence[Results],
    outputs: Sequence[str],
    tolerance: float,
) -> dict[str, Any]:
    """Adds to some findings the record by which a server can check an engine, if the graph has passed."""
    wanted = [{name: results[name] for name in outputs} for results in expected]
    is_finite = all(np.isfinite(values.astype(np.float64)).all() for results in wanted for values in results.values())
    if found["onnx"]["result"] == "passed" and is_finite:
        return found | {"answers": answers.recorded(inputs, wanted, tolerance)}
    return found


def findings(
    candidate: Candidate, inputs: Sequence[answers.Record], expected: Sequence[Results], bounds: Tolerances
) -> dict[str, Any]:
    """Judges a graph and its engine on some calls, whose inputs are given as their records."""
    progress.phase("running the optimized ONNX")
    calls, runner = list(map(answers.inputs_in, inputs)), RoundingRunner(candidate.files.graph.path, watch=True)
    graph = open_graph(candidate.files.graph.path, runner)
    found: dict[str, Any] = {"onnx": judged(results_of(graph, calls), expected, bounds.tolerance)}
    outputs, overflowing = graph.outputs, overflow(runner.peaks)
    del runner, graph
    found["engine"] = {"result": "not run", "why": candidate.why_not_run}
    if engine := open_candidate(candidate):
        found["engine"] = judged(results_of(engine, calls), expected, bounds.for_engine)
    return with_answers(found | {"overflow": overflowing}, inputs, expected, outputs, bounds.for_engine)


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
    if "answers" in found:
        stats["answers"] = {name: digests.of_json(part) for name, part in found["answers"].items()}
    return {**stats, "overflow": found["overflow"], "summary": summary, "failure": failure}
