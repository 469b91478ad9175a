"""Prepares a model for each bundle that includes it, and refuses one that the bundle's engines could not serve.

A component that is the main model's costs nothing. One that has only other LoRAs becomes a difference, and any other
is exported whole. All that can fail for one model does so in this task, so that `--continue` can go on without it.
"""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.errors import KilnError, Pending, once
from modelkiln.graph import GraphFiles
from modelkiln.stages import INCLUDE, Stage, provenance
from modelkiln.stages.artifact import Artifact, ModelContext
from modelkiln.stages.comparing import Comparer
from modelkiln.stages.compile import PlannedEngine, engines
from modelkiln.stages.difference import difference, tensors_in_layout
from modelkiln.stages.interchange import IncludedPipeline, unlike_pipelines
from modelkiln.stages.optimize import PlannedGraph, component_graphs
from modelkiln.stages.tokenizer import added_tokens, export_tokenizer, part_of
from modelkiln.stages.trace import trace
from modelkiln.stages.verify import verify_steps
from modelkiln.store import code
from modelkiln.store.keys import Unkeyed
from modelkiln.store.layout import DIFFERENCE
from modelkiln.store.manifest import findings_beside
from modelkiln.weights.loras import Lora

_RESOURCES = Resources(memory=600_000_000)


class IncludeRequest(NamedTuple):
    components: Mapping[str, Mapping[str, Any]]
    """This says of each component what it is made from."""
    pipelines: Sequence[IncludedPipeline]
    output: Unkeyed[str]


def _require_alike(main: ModelContext, other: ModelContext) -> None:
    names = main.settings.name, other.settings.name
    if main.is_onnx or other.is_onnx or main.open().family.name != other.open().family.name:
        raise KilnError(
            f"Models {names[0]!r} and {names[1]!r} are not of one family, so they share no engines. "
            f"Take {names[1]!r} out of `include`, and bundle it by itself."
        )
    for name, theirs in other.defaults.items():
        if name not in main.defaults or theirs.name != main.defaults[name].name:
            raise KilnError(
                f"Model {names[1]!r} has {theirs.name}, for which the bundle of {names[0]!r} has no engine. Give both "
                "the same parts and precision, or bundle it by itself."
            )


def _named(artifact: Artifact) -> str:
    return f"The {artifact.component} of model {artifact.context.settings.name!r}"


def _other_graph(base: Artifact, artifact: Artifact) -> KilnError:
    return KilnError(
        f"{_named(artifact)} has another graph than that of {base.context.settings.name!r}: its config, its "
        "settings or its use of embeddings differs. Make them alike, or bundle it by itself."
    )


def _may_change(lora: Lora, part: str) -> bool:
    with contextlib.suppress(Pending):
        return part in lora.parts()
    return True


def _loras(artifact: Artifact) -> list[object]:
    part = artifact.spec.part
    return [(lora.files, lora.settings[1:]) for lora in artifact.model.loras(part) if _may_change(lora, part)]


def _origin(artifact: Artifact) -> object:
    """Returns what a component is made from besides LoRAs, as far as that shows before any file is fetched."""
    if artifact.kind == "tokenizer":
        settings = artifact.build.padding, artifact.build.offsets, added_tokens(artifact)
        length = artifact.declared.has_graph and artifact.model.token_count(artifact.component)
        return part_of(artifact).files, settings, length
    model, spec = artifact.model, artifact.spec
    with contextlib.suppress(Pending):
        graph = Scan().action(artifact.get(trace)).key
        return graph, model.files_of(spec), [part.is_ema for part in model.parts_of(spec)], model.embeddings(spec.part)
    return artifact


def _folder(model: ModelContext) -> Path:
    return model.root / INCLUDE


def _record(main: ModelContext, model: ModelContext) -> Path:
    return _folder(model) / f"{main.settings.name}.json"


class Inclusion:
    """Holds what one bundle takes of one included model."""

    def __init__(self, main: ModelContext, model: ModelContext) -> None:
        _require_alike(main, model)
        model.open().require_optional_parts()
        self.main, self.model = main, model
        self.bases = {name: self._base(name) for name in model.defaults}
        """The bundle takes each component's files from this artifact: the main model's, or else its own."""
        self.differences = {
            name: difference(base, model.defaults[name], self._path(name, DIFFERENCE))
            for name, base in self.bases.items()
            if base.context is main and base.precision and _loras(base) != _loras(model.defaults[name])
        }
        needs = [*self.differences.values(), *(step for name in self.bases for step in self._needs(name))]
        self.record = Step(INCLUDE, _folder(model), [_record(main, model)], self._action, needs)
        self.steps = [*self.differences.values(), self.record]
        for name in self.bases if main.settings.bundle.verified else ():
            self.steps += self._verify_steps(name)

    def _path(self, component: str, *words: str) -> Path:
        return _folder(self.model) / ".".join([self.main.settings.name, component, *words])

    def _base(self, name: str) -> Artifact:
        base, own = self.main.defaults[name], self.model.defaults[name]
        # Other LoRAs give quantized weights other codes, and no difference leads to those exactly.
        if own.quantization or own.get(_origin) != base.get(_origin):
            return own
        return base if own.kind == "tokenizer" or base.has_runtime_weights or _loras(base) == _loras(own) else own

    def _needs(self, name: str) -> list[Step]:
        if (base := self.bases[name]).kind == "tokenizer":
            return [base.get(export_tokenizer)]
        if base.context is self.main:
            return [base.get(engines)[0].source.get(trace)]
        pairs = ((engine.graph, self._own_graph(name, engine)) for engine in self.main.defaults[name].get(engines))
        return [step for ours, theirs in pairs for step in (ours.optimize, *theirs.steps)]

    def _own_graph(self, name: str, engine: PlannedEngine) -> PlannedGraph:
        """Returns the graph of a component that is exported whole, at the sizes of one of the main model's engines."""
        own, ours = self.model.defaults[name], engine.graph
        graphs = own.at(engine.source.precision).get(component_graphs)
        if (graph := next((graph for graph in graphs if graph.call == ours.call), None)) is None:
            raise _other_graph(self.main.defaults[name], own)
        return graph._replace(sizes=ours.sizes, shapes=ours.shapes)

    def _digest(self, name: str, scan: Scan) -> str:
        """Returns the digest of a network's tensors, and refuses a network that the bundle's engines cannot run."""
        base, own = self.main.defaults[name], self.model.defaults[name]
        first = base.get(engines)[0]
        if self.bases[name] is base:
            digest = tensors_in_layout(own, first.source, scan).summary.digest
        else:
            for engine in base.get(engines):
                ours, theirs = engine.graph, self._own_graph(name, engine)
                is_alike = scan.output(ours.optimize).digest == scan.output(theirs.optimize).digest
                if not is_alike or bool(ours.layout) != bool(theirs.layout):
                    raise _other_graph(base, own)
            digest = self._own_graph(name, first).files(scan).weights.digest
        if not self._has_own_weights(name) and digest != first.graph.weights_digest(scan):
            raise KilnError(f"{_named(own)} has other weights than the engine holds. Set runtime_weights = true.")
        return digest

    def _has_own_weights(self, name: str) -> bool:
        return name in self.differences or (
            self.bases[name].context is self.model and self.bases[name].has_runtime_weights
        )

    def _action(self, scan: Scan) -> Action:
        components = {
            name: provenance.of_component(own, None if own.kind == "tokenizer" else self._digest(name, scan))
            for name, own in self.model.defaults.items()
        }
        pipelines = unlike_pipelines(self.main, self.model, self.bases, scan)
        request = IncludeRequest(components, pipelines, Unkeyed(self.record.outputs[0].name))
        # Comparing pipelines takes diffusers.
        worker = __name__ if pipelines else run
        return Action(worker, code.digest("stages/include.py", "runtime/interchange.py"), request, {}, _RESOURCES)

    def findings(self, name: str, engine: PlannedEngine) -> Path:
        """Returns the file in which this task says how one of the bundle's engines does with the model's weights."""
        return findings_beside(self._path(name, *engine.step.outputs[0].parts[-2:]), "verify")

    def _comparer(self, name: str, engine: PlannedEngine) -> Comparer:
        changes = self.differences.get(name)

        def files(scan: Scan) -> GraphFiles:
            found = engine.graph.files(scan)
            return found._replace(weights=found.weights._replace(digest=self._digest(name, scan)))

        graph = engine.graph._replace(files=files) if changes else self._own_graph(name, engine)
        own = self.model.defaults[name]
        return Comparer(INCLUDE, own, engine._replace(graph=graph), self.findings(name, engine), changes)

    def _verify_steps(self, name: str) -> list[Step]:
        if not self._has_own_weights(name):
            return []
        comparers = [self._comparer(name, engine) for engine in self.main.defaults[name].get(engines)]
        return verify_steps(self.model.defaults[name], comparers)


def inclusions(main: ModelContext) -> dict[str, Callable[[], Inclusion]]:
    """Returns for each included model a function that gives its inclusion, or raises its fault."""
    return {name: once(partial(Inclusion, main, model)) for name, model in main.included.items()}


def steps_for(main: ModelContext, name: str) -> list[Step]:
    """Returns the steps that a bundle waits for. After a fault, the step only names the task that will report it."""
    inclusion, model = main.get(inclusions)[name], main.included[name]
    try:
        return inclusion().steps
    except KilnError:
        return [Step(INCLUDE, _folder(model), [_record(main, model)], lambda scan: scan.action(inclusion().record))]


def include(model: ModelContext) -> list[Step]:
    if not model.included_in:
        raise KilnError(f"No bundle includes the model {model.settings.name!r}. Name it in another model's `include`.")
    return [step for main in model.included_in for step in main.get(inclusions)[model.settings.name]().steps]


def run(request: IncludeRequest, folder: Path) -> Stats:
    for pipeline in request.pipelines:
        pipeline.require_interchangeable()
    text = json.dumps({"components": request.components}, indent=1) + "\n"
    (folder / request.output.value).write_text(text, encoding="utf-8", newline="\n")
    return {}


STAGE = Stage(INCLUDE, ["model"], include)
