"""Compares the optimized graph and the engine of an ONNX source with that file itself."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.stages import Stage, onnx_source
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.comparing import BASE_MEMORY, CODE, Comparer, for_every_engine
from modelkiln.store import code
from modelkiln.util import progress
from modelkiln.verify.comparison import Candidate, Tolerances


class OnnxVerifyRequest(NamedTuple):
    original: onnx_source.OnnxSourceRequest
    candidate: Candidate
    shapes: Mapping[str, Sequence[int]]
    tolerances: Tolerances
    precision: str | None

    def cure(self, overflow: Mapping[str, Any] | None) -> str:
        if overflow:
            return f"Its fp16 overflows, at {overflow['magnitude']:.3g}. Export the file in bf16 or fp32."
        if self.precision in ("fp16", "bf16"):
            return "If the file's own precision explains that, raise `tolerance`, or export it in fp32."
        return "Unless the graph draws random numbers, do not ship it, and please report it."


def verify(artifact: Artifact) -> list[Step]:
    def action(comparer: Comparer, scan: Scan) -> Action:
        graph = comparer.engine.graph
        original, precision = onnx_source.original(artifact, scan)
        shapes = {name: opt for name, (_, opt, _) in graph.shapes(scan).items()}
        tolerances = comparer.tolerances(precision or "fp32", artifact.build.tolerance)
        request = OnnxVerifyRequest(original, comparer.candidate(scan), shapes, tolerances, precision)
        version = code.digest(*CODE, "stages/verify_onnx.py")
        resources = Resources(BASE_MEMORY + 4 * graph.export.disk(scan), comparer.engine.placement.environment)
        return Action(__name__, version, request, installed.versions("onnxruntime"), resources)

    return for_every_engine("verify", artifact, action)


def run(request: OnnxVerifyRequest, folder: Path) -> Stats:
    from modelkiln.verify import compare, onnx_file

    progress.phase("running the original")
    candidate = request.candidate
    file, data_files = request.original
    inputs, expected = onnx_file.results_of(file.path, data_files or {}, candidate.files.graph.path, request.shapes)
    found = compare.findings(candidate, inputs, expected, request.tolerances)
    heading = {**request.tolerances.heading(), "shapes": request.shapes}
    return compare.report(found, heading, folder / candidate.output, "the original", request.cure)


STAGE = Stage("verify", ["onnx"], verify)
