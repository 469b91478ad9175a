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
from modelkiln.stages import NETWORKS, Stage, onnx_source
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.comparing import BASE_MEMORY, CODE, Comparer, comparers
from modelkiln.stages.trace import kept_in_fp32, trace
from modelkiln.store import code
from modelkiln.store.keys import File, Unkeyed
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
_TOO_LARGE = "A run in PyTorch would take more memory than there is."


class VerifyRequest(NamedTuple):
    comparison: Comparison
    tolerances: Tolerances
    component: str
    precision: str
    keep_fp32: Sequence[str]
    other_sizes: Sequence[Mapping[str, int]]
    names_component: Unkeyed[bool]
    """The task's own name does not say which component it is."""

    @classmethod
    def of(cls, comparer: Comparer, scan: Scan, tolerance: float | None) -> "VerifyRequest":
        artifact = comparer.artifact
        tolerances = comparer.tolerances(artifact.precision, tolerance)
        comparison, kept = comparer.comparison(scan), kept_in_fp32(artifact)
        return cls(
            comparison,
            tolerances,
            artifact.component,
            artifact.precision,
            kept,
            comparer.other_sizes(),
            Unkeyed(comparer.stage != "verify"),
        )

    def seeded_inputs(self) -> list[dict[str, Any]]:
        """Returns the record of one call's inputs for each size."""
        from modelkiln.checking import answers
        from modelkiln.runtime.examples import example_inputs

        module, sizes = self.comparison.module, self.comparison.sizes
        return [answers.of_inputs(example_inputs(module, own)) for own in (sizes, *self.other_sizes)]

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


def _float_steps(artifact: Artifact, each: Sequence[Comparer]) -> list[Step]:
    def action(comparer: Comparer, scan: Scan) -> Action:
        request = VerifyRequest.of(comparer, scan, artifact.build.tolerance)
        return comparer.action(__name__, _CODE, request, scan)

    return [comparer.step(action) for comparer in each]


def _run_float(request: VerifyRequest, folder: Path) -> Stats:
    from modelkiln.checking import answers, compare, reference
    from modelkiln.checking.applying import with_whole_weights

    asked, tolerances, inputs = request.comparison, request.tolerances, request.seeded_inputs()
    expected, unchecked = reference.results_of(asked, list(map(answers.inputs_in, inputs)), folder)
    with with_whole_weights(asked.candidate, folder) as candidate:
        found = compare.findings(candidate, inputs, expected, tolerances)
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


def _quantized_steps(artifact: Artifact, each: Sequence[Comparer]) -> list[Step]:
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
        tolerance, shapes = tolerance_of(artifact), comparer.engine.graph.shapes(scan)
        why = _TOO_LARGE if common.comparison.reference.value.by_layer else why_seeded
        denoising = runs.request(scan) if runs and not why else alone(artifact, scan)
        denoising = denoising._replace(module=comparer.engine.graph.module or denoising.module)
        request = QuantizedVerifyRequest(
            common, artifact.suffix, build.keep_float, tolerance, layout, {"run": denoising}, shapes, why
        )
        return comparer.action(__name__, (*_CODE, "quantize/**/*.py"), request, scan, takes_gpu=True)

    steps = [comparer.step(action) for comparer in each]
    needs, after = (runs.needs, runs.checkpoints) if runs else ([traced], [])
    return [step._replace(needs=[*step.needs, *needs], after=after) for step in steps]


def _run_quantized(request: QuantizedVerifyRequest, folder: Path) -> Stats:
    from modelkiln.checking import answers, compare, reference
    from modelkiln.quantize import kernels, losses, verify
    from modelkiln.quantize.denoising import FloatNetwork

    asked, (denoising,) = request.verify.comparison, request.denoising.values()
    candidate, layout, bound = asked.candidate, request.layout.path, request.verify.tolerances.for_engine
    records = request.verify.seeded_inputs()
    observed = [] if request.why_seeded else verify.observed_cases(denoising, request.shapes)
    cases = [*map(answers.inputs_in, records), *observed]
    expected, unchecked = reference.results_of(asked, cases, folder)
    seeded = verify.Calls(cases[: len(records)], expected[: len(records)])
    judged = verify.Calls(observed, expected[len(records) :]) if observed else seeded
    progress.phase("weighing each layer's error")
    network = FloatNetwork(denoising.module, denoising.tensors)
    shares, shapes = losses.weigh_layers(network, layout, judged.inputs, asked.reference.value.by_layer)
    has_activations = schemes()[request.quantization].has_activations
    found = verify.findings(candidate, judged, seeded, records, request.float_tolerance, bound, has_activations)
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


def _onnx_steps(artifact: Artifact, each: Sequence[Comparer]) -> list[Step]:
    def action(comparer: Comparer, scan: Scan) -> Action:
        graph = comparer.engine.graph
        original, precision = onnx_source.original(artifact, scan)
        shapes = {name: opt for name, (_, opt, _) in graph.shapes(scan).items()}
        tolerances = comparer.tolerances(precision or "fp32", artifact.build.tolerance)
        request = OnnxVerifyRequest(original, comparer.candidate(scan), shapes, tolerances, precision)
        version = code.digest(*CODE, *_CODE)
        resources = Resources(BASE_MEMORY + 4 * graph.export.disk(scan), comparer.engine.placement.environment)
        return Action(__name__, version, request, installed.versions("onnxruntime"), resources)

    return [comparer.step(action) for comparer in each]


def _run_onnx(request: OnnxVerifyRequest, folder: Path) -> Stats:
    from modelkiln.checking import compare, onnx_file

    progress.phase("running the original")
    candidate = request.candidate
    file, data_files = request.original
    inputs, expected = onnx_file.results_of(file.path, data_files or {}, candidate.files.graph.path, request.shapes)
    found = compare.findings(candidate, [inputs], [expected], request.tolerances)
    heading = {**request.tolerances.heading(), "shapes": request.shapes}
    return compare.report(found, heading, folder / candidate.output, "the original", request.cure)


def run(request: VerifyRequest | QuantizedVerifyRequest | OnnxVerifyRequest, folder: Path) -> Stats:
    if isinstance(request, OnnxVerifyRequest):
        return _run_onnx(request, folder)
    if isinstance(request, VerifyRequest):
        stats, common = _run_float(request, folder), request
    else:
        stats, common = _run_quantized(request, folder), request.verify
    if common.names_component.value:
        stats["summary"] = [f"{common.component}, {line}" for line in stats["summary"]]
        stats["failure"] = stats["failure"] and f"The {common.component} has failed `verify`. {stats['failure']}"
    return stats


def verify_steps(artifact: Artifact, each: Sequence[Comparer]) -> list[Step]:
    return {"float": _float_steps, "quantized": _quantized_steps, "onnx": _onnx_steps}[artifact.kind](artifact, each)


def verify(artifact: Artifact) -> list[Step]:
    return verify_steps(artifact, comparers("verify", artifact))


STAGE = Stage("verify", [*NETWORKS, "onnx"], verify)
