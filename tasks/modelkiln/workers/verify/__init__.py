"""Compares the optimized graph, and the engine where it can run, with PyTorch."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln import progress
from modelkiln.runtime.engine import Engine, open_engine
from modelkiln.runtime.examples import cast_for, example_inputs
from modelkiln.runtime.rounding import RoundingRunner
from modelkiln.workers.verify.reference import Reference

FORMAT = 1
_FP16_OVERFLOWS_AT = 65520


def _statistics(actual: Any, expected: Any) -> dict[str, Any]:
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return {"non_finite": int((~np.isfinite(actual)).sum() + (~np.isfinite(expected)).sum())}
    difference = np.abs(actual - expected)
    return {
        "non_finite": 0,
        "relative_l2": float(np.linalg.norm(difference) / (np.linalg.norm(expected) or 1)),
        "max_abs": float(difference.max()),
        "mean_abs": float(difference.mean()),
    }


def _compare(engine: Engine, inputs: Mapping[str, Any], expected: list[Any], tolerance: float) -> dict[str, Any]:
    results = engine(**cast_for(engine, inputs))
    outputs = {name: _statistics(results[name], wanted) for name, wanted in zip(results, expected, strict=True)}
    name, worst = max(outputs.items(), key=lambda item: item[1].get("relative_l2", np.inf))
    if worst["non_finite"]:
        return {"result": "failed", "why": f"{name} has values that are not finite", "outputs": outputs}
    error = worst["relative_l2"]
    why = f"relative L2 error {error:.1e} in {name}, against a tolerance of {tolerance:g}"
    return {"result": "passed" if error <= tolerance else "failed", "why": why, "outputs": outputs}


def _overflow(peaks: Mapping[str, float]) -> dict[str, Any] | None:
    """The first, since all that follow may be its doing."""
    for node, peak in peaks.items():
        if _FP16_OVERFLOWS_AT <= peak < np.inf:
            module = node.rpartition("/")[0]
            return {"module": module, "magnitude": peak, "keep_fp32": re.sub(r"(?<=\.)\d+(?=\.)", "*", module, count=1)}
    return None


def run(
    folder: Path,
    record: str,
    reference: dict[str, Any],
    example: dict[str, Any],
    sizes: dict[str, int],
    graph: str,
    interface: dict[str, Any],
    engine: str | None,
    not_run: str | None,
    tolerance: float,
) -> dict[str, Any]:
    inputs = example_inputs(**example)
    progress.phase("running PyTorch")
    expected = [each.numpy() for each in Reference(**reference)({n: torch.from_numpy(v) for n, v in inputs.items()})]

    progress.phase("running the optimized ONNX")
    runner = RoundingRunner(Path(graph), watch=True)
    onnx = _compare(Engine(Path(graph), runner, interface, {}), inputs, expected, tolerance)
    overflow = _overflow(runner.peaks)
    del runner
    compiled = {"result": "not run", "why": not_run}
    if engine and not not_run:
        progress.phase("running the engine")
        compiled = _compare(open_engine(Path(engine)), inputs, expected, tolerance)

    findings: dict[str, Any] = {
        "tolerance": tolerance,
        "sizes": sizes,
        "onnx": onnx,
        "engine": compiled,
        "overflow": overflow,
    }
    (folder / record).write_text(json.dumps({"format": FORMAT, **findings}, indent=1) + "\n", encoding="utf-8")
    brief = {name: {key: findings[name][key] for key in ("result", "why")} for name in ("onnx", "engine")}
    return {**brief, "overflow": overflow}
