"""Compares a quantized graph with the float model, and its engine with that graph, on inputs from a denoising run."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from modelkiln.backends.base import Shapes
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Stats, Step
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import schemes
from modelkiln.stages import Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.comparing import TOLERANCES, Comparer, for_every_engine
from modelkiln.stages.trace import trace
from modelkiln.stages.verify import OUR_MERGE, VerifyRequest
from modelkiln.store.keys import File
from modelkiln.store.layout import LAYOUT
from modelkiln.util import progress

if TYPE_CHECKING:
    from modelkiln.quantize.denoising import Denoising

_CHECKS = {
    "onnx": "optimized ONNX beside the float model",
    "engine": "engine beside the optimized ONNX",
    "single_layers": "single layers, compiled alike, beside the ONNX",
}
_NAMED_LAYERS = 5


class QuantizedVerifyRequest(NamedTuple):
    verify: VerifyRequest
    quantization: str
    keep_float: Sequence[str]
    float_tolerance: float
    layout: File
    denoising: Mapping[str, "Denoising"]
    """This has one entry, which keeps its fields apart from the others in the key."""
    shapes: Shapes
    why_seeded: str | None
    """This says why no pipeline can give the inputs."""


def verify(artifact: Artifact) -> list[Step]:
    # A build that quantizes nothing is spared these imports.
    from modelkiln.config.prompts import read_prompts
    from modelkiln.stages.denoising import PipelineRuns, alone

    build, traced = artifact.build, artifact.get(trace)
    read_prompts(build.calibration_prompts)  # A fault in that file is no reason to go without it.
    try:
        runs, why_seeded = PipelineRuns(artifact, is_verifying=True), None
    except KilnError as error:
        runs, why_seeded = None, str(error)

    def action(comparer: Comparer, scan: Scan) -> Action:
        common, layout = VerifyRequest.of(comparer, scan, tolerance=None), scan.output(traced, LAYOUT)
        tolerance = build.tolerance or round(schemes()[artifact.suffix].tolerance + TOLERANCES[artifact.precision], 2)
        denoising, shapes = runs.request(scan) if runs else alone(artifact, scan), comparer.engine.graph.shapes(scan)
        request = QuantizedVerifyRequest(
            common, artifact.suffix, build.keep_float, tolerance, layout, {"run": denoising}, shapes, why_seeded
        )
        return comparer.action(__name__, ("stages/verify*.py", "quantize/*.py"), request, scan, takes_gpu=True)

    steps = for_every_engine("verify", artifact, action)
    needs, after = (runs.needs, runs.checkpoints) if runs else ([traced], [])
    return [step._replace(needs=[*step.needs, *needs], after=after) for step in steps]


def run(request: QuantizedVerifyRequest, folder: Path) -> Stats:
    from modelkiln.quantize import kernels, losses, verify
    from modelkiln.quantize.denoising import FloatNetwork
    from modelkiln.runtime.examples import example_inputs
    from modelkiln.verify import compare

    asked, (denoising,) = request.verify.comparison, request.denoising.values()
    candidate, layout, bound = asked.candidate, request.layout.path, request.verify.tolerances.for_engine
    if request.why_seeded:
        cases = [example_inputs(asked.module, asked.sizes)]
    else:
        cases = verify.observed_cases(denoising, request.shapes)
    progress.phase("running PyTorch")
    expected, has_our_merge = verify.in_pytorch(asked, cases, folder)
    progress.phase("weighing each layer's error")
    shares, shapes = losses.weigh_layers(FloatNetwork(denoising.module, denoising.tensors), layout, cases)
    has_activations = schemes()[request.quantization].has_activations
    found = verify.findings(candidate, cases, expected, request.float_tolerance, bound, has_activations)
    if candidate.runnable_engine and has_activations:
        progress.phase("building single layers")
        with tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True) as scratch:
            found["single_layers"] = kernels.compared(candidate, layout, shapes, bound / 4, Path(scratch))

    worst = list(shares)[:_NAMED_LAYERS]
    kept = json.dumps([*request.keep_float, *worst], ensure_ascii=False)
    advice = f"keep_float = {kept} under [components.{request.verify.component}]"
    inputs = "seeded" if request.why_seeded else "denoising run"
    heading = {"tolerance": request.float_tolerance, "sizes": asked.sizes, "inputs": inputs, "layers": shares}
    cure = request.verify.cure(found["overflow"]) if found["overflow"] else f"Set {advice}, or raise `tolerance`."
    stats = compare.report(found, heading, folder / candidate.output, "the float model", lambda _: cure)
    # The single layers come last, as their failure says more.
    for check in (found.get("engine"), found.get("single_layers")):
        if check and check["result"] == "failed":
            stats["failure"] = (
                f"The engine does not compute what its graph says: {check['why']}. "
                "Do not ship it, and please report it."
            )
    stats["summary"] = [
        *(f"{what}: {found[name]['result']} ({found[name]['why']})" for name, what in _CHECKS.items() if name in found),
        "largest shares of the error: " + ", ".join(f"{name} {shares[name]:.0%}" for name in worst),
        f"to keep them in float, set {advice}",
    ]
    if request.why_seeded:
        stats["summary"].append(f"the inputs are seeded, as no pipeline can give them. {request.why_seeded}")
    if has_our_merge:
        stats["summary"].append(OUR_MERGE)
    return stats


STAGE = Stage("verify", ["quantized"], verify)
