"""Compares an optimized graph, and its engine where that can run, with what they were made from.

That is PyTorch's module, which for a quantized artifact gets inputs from a denoising run, or an ONNX source itself.
"""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from modelkiln import installed
from modelkiln.backends.base import Shapes
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.checking.comparison import Candidate, Comparison, Tolerances
from modelkiln.errors import KilnError
from modelkiln.quantize.schemes import schemes
from modelkiln.stages import Stage, onnx_source
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.comparing import BASE_MEMORY, CODE, Comparer, for_every_engine
from modelkiln.stages.trace import kept_in_fp32, trace
from modelkiln.store import code
from modelkiln.store.keys import File
from modelkiln.store.layout import LAYOUT
from modelkiln.util import progress

if TYPE_CHECKING:
    from modelkiln.quantize.denoising import Denoising


_CODE = ("stages/verify.py",)
_CHECKS = {
    "onnx": "optimized ONNX beside the float model",
    "engine": "engine beside the optimized ONNX",
    "single_layers": "single layers, compiled alike, beside the ONNX",
}
_NAMED_LAYERS = 5


class VerifyRequest(NamedTuple):
    comparison: Comparison
    tolerances: Tolerances
    component: str
    precision: str
    keep_fp32: Sequence[str]

    @classmethod
    def of(cls, comparer: Comparer, scan: Scan, tolerance: float | None) -> "VerifyRequest":
        artifact = comparer.artifact
        tolerances = comparer.tolerances(artifact.precision, tolerance)
        comparison = comparer.comparison(scan)
        return cls(comparison, tolerances, artifact.component, artifact.precision, kept_in_fp32(artifact))

    def cure(self, overflow: Mapping[str, Any] | None) -> str:
        """Says what to do about a failure, given the first overflow of fp16 if there was one."""
        if overflow:
            magnitude = f"{overflow['magnitude']:.3g}"
            if not overflow["module"]:
                return f"fp16 overflows in the top module's own code, at {magnitude}. Build in bf16 or fp32."
            kept = ", ".join(f'"{pattern}"' for pattern in (*self.keep_fp32, overflow["keep_fp32"]))
            return (
                f"fp16 overflows first in {overflow['module']}, at {magnitude}. "
                f"Set keep_fp32 = [{kept}] under [components.{self.component}], or build in bf16."
            )
        if self.precision == "fp32":
            return "Rounding cannot explain that: do not ship it, and please report it."
        return "Verify fp32 too: if that passes, widen some layers with keep_fp32, or raise `tolerance`."


def verify(artifact: Artifact) -> list[Step]:
    def action(comparer: Comparer, scan: Scan) -> Action:
        request = VerifyRequest.of(comparer, scan, artifact.build.tolerance)
        return comparer.action(__name__, _CODE, request, scan)

    return for_every_engine("verify", artifact, action)


def _run_float(request: VerifyRequest, folder: Path) -> Stats:
    from modelkiln.checking import compare
    from modelkiln.checking.reference import Reference
    from modelkiln.runtime.examples import example_inputs

    asked, tolerances = request.comparison, request.tolerances
    inputs = example_inputs(asked.module, asked.sizes)
    progress.phase("running PyTorch")
    reference = Reference(asked.module, asked.reference.value, folder)
    expected, unchecked = reference.results(inputs), reference.unchecked
    del reference

    found = compare.findings(asked.candidate, inputs, expected, tolerances)
    heading = {**tolerances.heading(), "sizes": asked.sizes}
    stats = compare.report(found, heading, folder / asked.candidate.output, "PyTorch", request.cure)
    stats["summary"] += unchecked
    return stats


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


def verify_quantized(artifact: Artifact) -> list[Step]:
    # A build that quantizes nothing is spared these imports.
    from modelkiln.config.prompts import read_prompts
    from modelkiln.stages.denoising import PipelineRuns, alone
    from modelkiln.stages.quantization import tolerance_of

    build, traced = artifact.build, artifact.get(trace)
    read_prompts(build.calibration_prompts)  # A fault in that file is no reason to go without it.
    try:
        runs, why_seeded = PipelineRuns(artifact, is_verifying=True), None
    except KilnError as error:
        runs, why_seeded = None, str(error)

    def action(comparer: Comparer, scan: Scan) -> Action:
        common, layout = VerifyRequest.of(comparer, scan, tolerance=None), scan.output(traced, LAYOUT)
        tolerance = tolerance_of(artifact)
        denoising, shapes = runs.request(scan) if runs else alone(artifact, scan), comparer.engine.graph.shapes(scan)
        denoising = denoising._replace(module=comparer.engine.graph.module or denoising.module)
        request = QuantizedVerifyRequest(
            common, artifact.suffix, build.keep_float, tolerance, layout, {"run": denoising}, shapes, why_seeded
        )
        return comparer.action(__name__, (*_CODE, "quantize/**/*.py"), request, scan, takes_gpu=True)

    steps = for_every_engine("verify", artifact, action)
    needs, after = (runs.needs, runs.checkpoints) if runs else ([traced], [])
    return [step._replace(needs=[*step.needs, *needs], after=after) for step in steps]


def _run_quantized(request: QuantizedVerifyRequest, folder: Path) -> Stats:
    from modelkiln.checking import compare
    from modelkiln.quantize import kernels, losses, verify
    from modelkiln.quantize.denoising import FloatNetwork
    from modelkiln.runtime.examples import example_inputs

    asked, (denoising,) = request.verify.comparison, request.denoising.values()
    candidate, layout, bound = asked.candidate, request.layout.path, request.verify.tolerances.for_engine
    if request.why_seeded:
        cases = [example_inputs(asked.module, asked.sizes)]
    else:
        cases = verify.observed_cases(denoising, request.shapes)
    progress.phase("running PyTorch")
    expected, unchecked = verify.in_pytorch(asked, cases, folder)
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
    stats["summary"] += unchecked
    return stats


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


def verify_onnx(artifact: Artifact) -> list[Step]:
    def action(comparer: Comparer, scan: Scan) -> Action:
        graph = comparer.engine.graph
        original, precision = onnx_source.original(artifact, scan)
        shapes = {name: opt for name, (_, opt, _) in graph.shapes(scan).items()}
        tolerances = comparer.tolerances(precision or "fp32", artifact.build.tolerance)
        request = OnnxVerifyRequest(original, comparer.candidate(scan), shapes, tolerances, precision)
        version = code.digest(*CODE, *_CODE)
        resources = Resources(BASE_MEMORY + 4 * graph.export.disk(scan), comparer.engine.placement.environment)
        return Action(__name__, version, request, installed.versions("onnxruntime"), resources)

    return for_every_engine("verify", artifact, action)


def _run_onnx(request: OnnxVerifyRequest, folder: Path) -> Stats:
    from modelkiln.checking import compare, onnx_file

    progress.phase("running the original")
    candidate = request.candidate
    file, data_files = request.original
    inputs, expected = onnx_file.results_of(file.path, data_files or {}, candidate.files.graph.path, request.shapes)
    found = compare.findings(candidate, inputs, expected, request.tolerances)
    heading = {**request.tolerances.heading(), "shapes": request.shapes}
    return compare.report(found, heading, folder / candidate.output, "the original", request.cure)


def run(request: VerifyRequest | QuantizedVerifyRequest | OnnxVerifyRequest, folder: Path) -> Stats:
    if isinstance(request, QuantizedVerifyRequest):
        return _run_quantized(request, folder)
    return _run_float(request, folder) if isinstance(request, VerifyRequest) else _run_onnx(request, folder)


STAGES = (
    Stage("verify", ["float"], verify),
    Stage("verify", ["quantized"], verify_quantized),
    Stage("verify", ["onnx"], verify_onnx),
)
