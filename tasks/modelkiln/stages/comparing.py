"""Holds what `verify` and `bench` have in common: each compares one engine and its graph with their original."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Step
from modelkiln.checking.comparison import TOLERANCES, Candidate, Comparison, LoraFile, ReferenceSource, Tolerances
from modelkiln.models.spec import ComponentSpec
from modelkiln.sources.model import OpenModel
from modelkiln.sources.parts import InFile
from modelkiln.stages import versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.compile import PlannedEngine, engines, graphs_of, why_lacks_types
from modelkiln.stages.weights import layout_of
from modelkiln.store import slots
from modelkiln.store.keys import Flat, Unkeyed
from modelkiln.store.manifest import findings_beside

# TF32 keeps fp16's ten bits of each operand of a product, but may cut the rest off where fp16 would round.
TF32_TOLERANCE = 1e-2
CODE = ("checking/*.py", "runtime/rounding.py", "graph/block_formats.py", "graph/patterns.py", "runtime/examples.py")
BASE_MEMORY = 1_500_000_000


def _reference(model: OpenModel, spec: ComponentSpec) -> ReferenceSource:
    attached = {part: model.part(part).for_the_library() for part in spec.module.attached}
    part = model.part(spec.part)
    active = [lora for lora in model.loras(spec.part) if lora.scale(spec.part) and not lora.is_for_twin_of(spec.part)]
    loras = [LoraFile(lora.location.path, lora.is_peft_folder, lora.scale(spec.part)) for lora in active]
    contents = model.contents(spec)
    is_difference = bool(part.metadata.difference_from)
    merged = contents.named if is_difference else model.merge(spec).changed(contents)
    has_no_loader = is_difference or not all(lora.is_for_the_libraries(spec.part) for lora in active)
    if model.embeddings(spec.part) and (table := model.components[spec.name].token_table):
        merged, has_no_loader = {table[1]: contents.named[table[1]], **merged}, True
    weights, overrides = part.for_the_library(), model.overrides(spec.part)
    if isinstance(weights, InFile):
        weights = weights._replace(config={**weights.config, **overrides})
    else:
        weights = weights._replace(overrides={**weights.overrides, **overrides})
    family = model.family.name if isinstance(spec.module.network, str) else None
    return ReferenceSource(family, spec.part, weights, attached, loras, merged, has_no_loader)


class Comparer:
    """Holds what a stage compares for one engine. If the backend lacks the types, only the graph is judged."""

    def __init__(
        self,
        stage: str,
        artifact: Artifact,
        engine: PlannedEngine,
        output: Path | None = None,
        difference: Step | None = None,
    ) -> None:
        """The engine may be another model's, and that step may write how the artifact's weights differ from its."""
        self.stage, self.artifact, self.engine, self._difference = stage, artifact, engine, difference
        self._has_engine = not why_lacks_types(artifact, engine.placement)
        judged = engine.step.outputs[0] if self._has_engine else artifact.folder / engine.graph.optimize.outputs[0].name
        self.output = output or findings_beside(judged, stage)
        self.needs = [*(engine.steps if self._has_engine else engine.graph.steps), *filter(None, [difference])]
        self._folder = output.parent if output else artifact.folder

    def step(self, action: Callable[["Comparer", Scan], Action]) -> Step:
        return Step(self.stage, self._folder, [self.output], partial(action, self), self.needs)

    def other_sizes(self) -> list[dict[str, int]]:
        """Returns the further `sizes` that an engine is for, as it takes any."""
        if self.engine.placement.backend.sized:
            return []
        graphs = [graph for graph in graphs_of(self.engine.source) if graph.call == self.engine.graph.call]
        return [{axis: size.opt for axis, size in graph.sizes.items()} for graph in graphs[1:]]

    def _wide_bytes(self, scan: Scan) -> int:
        return 4 * sum(math.prod(region.shape) for region in layout_of(self.engine.source, scan).module_regions)

    def _is_too_large(self, scan: Scan) -> bool:
        """Says whether the weights in fp32 would take over half of the memory that a build may."""
        return 2 * self._wide_bytes(scan) > (self.artifact.context.project.memory or slots.machine_memory()[0])

    def tolerances(self, precision: str, given: float | None) -> Tolerances:
        if given:
            return Tolerances(given, None)
        options = self.engine.placement.backend.resolve_options(self.artifact.build.options, self.artifact.precision)
        usual = TOLERANCES[precision]
        return Tolerances(usual, max(usual, TF32_TOLERANCE) if options.get("tf32") else None)

    def candidate(self, scan: Scan) -> Candidate:
        engine, backend, files = self.engine, self.engine.placement.backend, self.engine.graph.files(scan)
        if self._has_engine:
            built, why_not_run = scan.output(engine.step), backend.why_not_runnable(scan.action(engine.step).inputs)
        else:
            built, why_not_run = None, f"{backend.name} builds no {self.artifact.suffix} engine"
        difference = scan.output(self._difference) if self._difference else None
        return Candidate(files, built, why_not_run, Flat(engine.run_options), self.output.name, difference)

    def comparison(self, scan: Scan) -> Comparison:
        spec = self.artifact.spec
        sizes = Flat({axis: size.opt for axis, size in self.engine.graph.sizes.items()})
        module = (self.engine.graph.module or spec.module)._replace(config=spec.full_config)
        candidate = self.candidate(scan)
        reference = _reference(self.artifact.model, spec)._replace(by_layer=self._is_too_large(scan))
        return Comparison(candidate, module, sizes, Unkeyed(reference))

    def action(
        self, worker: str, code: Sequence[str], request: tuple[object, ...], scan: Scan, takes_gpu: bool = False
    ) -> Action:
        """Returns an action that runs the PyTorch module too. With `takes_gpu`, no other step shares the GPU."""
        network, placement = self.artifact.spec.module.network, self.engine.placement
        own = self.artifact.network.architecture.libraries
        libraries = installed.versions("torch", "onnxruntime", *own, "comfy-kitchen")
        memory = BASE_MEMORY + (18 if self.artifact.quantization else 6) * self.engine.graph.export.disk(scan)
        resources = Resources(memory, placement.environment, placement.local_gpu_id if takes_gpu else None)
        return Action(worker, versions.of((*CODE, *code), network), request, libraries, resources)


def comparers(stage: str, artifact: Artifact) -> list[Comparer]:
    return [Comparer(stage, artifact, engine) for engine in artifact.get(engines)]
