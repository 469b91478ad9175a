"""Compares an engine and its graph with the module or ONNX file that they came from: in accuracy, and in speed."""

from collections.abc import Callable
from functools import partial

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Step
from modelkiln.models import find_network
from modelkiln.models.spec import ComponentSpec
from modelkiln.requests import BenchRequest, LoraFile, OnnxVerifyRequest, ReferenceSource, Tolerances, VerifyRequest
from modelkiln.sources.model import OpenModel
from modelkiln.sources.parts import InFile
from modelkiln.stages import onnx_source, versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.compile import Engine, engine_path, engines, why_lacks_types
from modelkiln.stages.trace import kept_in_fp32
from modelkiln.stages.weights import with_loras
from modelkiln.store import code, manifest
from modelkiln.store.keys import File, Flat, Unkeyed
from modelkiln.store.layout import OPTIMIZED_GRAPH
from modelkiln.store.manifest import findings_beside

# These bound the relative L2 error. bf16 has three bits fewer than fp16, so its bound is eight times fp16's.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}
# TF32 keeps fp16's ten bits of each operand of a product, but may cut the rest off where fp16 would round.
TF32_TOLERANCE = 1e-2
_CODE = ("verify/*.py", "runtime/rounding.py", "runtime/examples.py")
_BASE_MEMORY = 1_500_000_000


def _reference(model: OpenModel, spec: ComponentSpec) -> ReferenceSource:
    attached = {part: model.part(part).for_the_library() for part in spec.module.attached}
    part = model.part(spec.part)
    active = [lora for lora in model.loras(spec.part) if lora.scale(spec.part) and not lora.is_for_twin_of(spec.part)]
    loras = [LoraFile(lora.location.path, lora.is_peft_folder, lora.scale(spec.part)) for lora in active]
    contents, is_difference = model.contents(spec), bool(part.marks.difference_from)
    merged = contents.named if is_difference else with_loras(model.loras(spec.part), spec.part, contents)
    has_no_loader = is_difference or not all(lora.is_for_the_libraries(spec.part) for lora in active)
    if model.embeddings(spec.part) and (table := model.components[spec.name].token_table):
        merged, has_no_loader = {table[1]: contents.named[table[1]], **merged}, True
    weights, marked = part.for_the_library(), model.marked(spec.part)
    if isinstance(weights, InFile):
        weights = weights._replace(config={**weights.config, **marked})
    else:
        weights = weights._replace(overrides={**weights.overrides, **marked})
    return ReferenceSource(model.family.name, spec.part, weights, attached, loras, merged, has_no_loader)


def _tolerances(artifact: Artifact, engine: Engine, precision: str) -> Tolerances:
    graph = artifact.build.tolerance or TOLERANCES[precision]
    has_tf32 = engine.placement.backend.resolve_options(artifact.build.options, artifact.precision).get("tf32")
    return Tolerances(graph, max(graph, TF32_TOLERANCE) if has_tf32 and not artifact.build.tolerance else None)


def _with_embedded_weights(artifact: Artifact, engine: Engine, scan: Scan) -> File | None:
    """Returns the engine that was built for the same weights and settings, but without runtime_weights."""
    path = engine_path(artifact, engine.placement, engine.graph, runtime_weights=False)
    theirs, ours = manifest.read(manifest.path_for(path)), scan.record(engine.step)
    if not (ours and theirs) or theirs.inputs.get("weights") != engine.graph.files(scan).weights.digest:
        return None
    is_like = all(theirs.inputs.get(name) == ours.inputs[name] for name in (*engine.placement.toolchain(), "shapes"))
    is_like &= theirs.stats.get("interface") == ours.stats["interface"]
    return File(path, theirs.outputs[path.name]["digest"]) if is_like and not theirs.damage(path.parent) else None


def comparison(
    stage: str,
    artifact: Artifact,
    engine: Engine,
    wrap: Callable[[BenchRequest, Scan], tuple[object, ...]],
    gpu: str | None = None,
) -> Step:
    model, spec, is_quantized = artifact.model, artifact.spec, stage == "verify" and artifact.quantization
    backend, graph, folder = engine.placement.backend, engine.graph, engine.step.folder
    has_engine = not why_lacks_types(artifact, engine.placement)
    output = findings_beside(engine.step.outputs[0] if has_engine else folder / OPTIMIZED_GRAPH, stage)

    def action(scan: Scan) -> Action:
        request = BenchRequest(
            graph.files(scan),
            scan.output(engine.step) if has_engine else None,
            engine.why_not_runnable(scan) if has_engine else f"{backend.name} builds no {artifact.suffix} engine",
            spec.module._replace(config=spec.full_config),
            Flat({axis: size.opt for axis, size in graph.sizes.items()}),
            output.name,
            Unkeyed(_reference(model, spec)),
            _with_embedded_weights(artifact, engine, scan) if stage == "bench" and graph.layout else None,
            Flat(engine.run_options),
        )
        libraries = installed.versions(
            "torch", "onnxruntime", *find_network(spec.module.network).architecture.libraries
        )
        memory = _BASE_MEMORY + (18 if artifact.quantization else 6) * graph.export.disk(scan)
        worker, files = ("verify.quantized", (*_CODE, "quantize/*.py")) if is_quantized else (stage, _CODE)
        resources = Resources(memory, engine.placement.environment, gpu)
        return Action(worker, versions.of(files, spec.module.network), wrap(request, scan), libraries, resources)

    return Step(stage, folder, [output], action, engine.steps if has_engine else engine.steps[:-1])


def verify(artifact: Artifact) -> list[Step]:
    def with_tolerance(engine: Engine, request: BenchRequest, _: Scan) -> VerifyRequest:
        tolerances = _tolerances(artifact, engine, artifact.precision)
        return VerifyRequest(request, tolerances, artifact.component, artifact.precision, kept_in_fp32(artifact))

    return [comparison("verify", artifact, each, partial(with_tolerance, each)) for each in artifact.get(engines)]


def verify_onnx(artifact: Artifact) -> list[Step]:
    """Compares what was made of an ONNX source with that file itself."""

    def step(engine: Engine) -> Step:
        graph, output = engine.graph, findings_beside(engine.step.outputs[0], "verify")

        def action(scan: Scan) -> Action:
            original, precision = onnx_source.original(artifact, scan)
            request = OnnxVerifyRequest(
                original,
                graph.files(scan),
                scan.output(engine.step),
                engine.why_not_runnable(scan),
                {name: corners[1] for name, corners in graph.shapes(scan).items()},
                _tolerances(artifact, engine, precision or "fp32"),
                precision,
                output.name,
                Flat(engine.run_options),
            )
            version = code.digest("verify/onnx_file.py", "verify/compare.py", "runtime/rounding.py")
            resources = Resources(_BASE_MEMORY + 4 * graph.export.disk(scan), engine.placement.environment)
            return Action("verify_onnx", version, request, installed.versions("onnxruntime"), resources)

        return Step("verify", engine.step.folder, [output], action, [graph.export, graph.optimize, engine.step])

    return list(map(step, artifact.get(engines)))


def bench(artifact: Artifact) -> list[Step]:
    # Nobody asks for a measurement in order to see the last one again.
    return [
        comparison("bench", artifact, each, lambda request, _: request, each.placement.local_gpu_id)._replace(
            always_runs=True
        )
        for each in artifact.get(engines)
    ]
