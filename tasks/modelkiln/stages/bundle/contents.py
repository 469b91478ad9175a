"""Works out which files and records a model's bundle has."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Step
from modelkiln.errors import KilnError
from modelkiln.models.spec import OwnModule
from modelkiln.stages import compile
from modelkiln.stages.artifact import Artifact, ModelContext
from modelkiln.stages.bundle.included import IncludedPipeline, IncludedPipelines
from modelkiln.stages.bundle.layouts import LAYOUTS, TritonModel
from modelkiln.stages.bundle.record import adaptable_configs, configs_of, how_it_is_called, provenance, why_incomplete
from modelkiln.stages.tokenizer import export_tokenizer, final_vocabulary, vocabulary_names
from modelkiln.stages.weights import host_regions
from modelkiln.store.keys import File, Unkeyed
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, GRAPH, HOST_WEIGHTS, LAYOUT, WEIGHTS, Region

_OTHER_MODELS = "models"
Files = dict[str, Callable[[Scan], File]]


class BundleRequest(NamedTuple):
    """Gives each file of a bundle under its path there."""

    configs: Mapping[str, Any]
    files: Mapping[str, File]
    graphs: Mapping[str, tuple[str | OwnModule | None, File]]
    """Each is given with its network. That of an ONNX source has none."""
    excerpts: Mapping[str, tuple[File, Sequence[Region]]]
    """Each has the bytes of these places in that file, one after another."""
    triton_models: Mapping[str, TritonModel]
    """Each of these folders gets a config.pbtxt."""
    warnings: Sequence[str]
    included: Unkeyed[Iterable[IncludedPipeline]]


def _output(step: Step, name: str | None = None) -> Callable[[Scan], File]:
    return lambda scan: scan.output(step, name)


def _manifest(step: Step) -> Callable[[Scan], File]:
    return lambda scan: File(step.manifest_path, scan.action(step).key)


def _has_graph(tokenizer: Artifact) -> bool:
    return tokenizer.model.components[tokenizer.component].has_graph


def _own_outputs(artifact: Artifact, with_graph: bool) -> Files:
    """Returns those of an artifact's own files that its steps write, but for a vocabulary."""
    if artifact.kind == "tokenizer":
        return {GRAPH: _output(artifact.get(export_tokenizer))} if _has_graph(artifact) else {}
    graph = artifact.get(compile.engines)[0].graph
    files = {WEIGHTS: _output(graph.export, WEIGHTS)} if with_graph or graph.layout else {}
    if graph.layout:
        files |= {LAYOUT: _output(graph.layout, LAYOUT), graph.export.manifest_path.name: _manifest(graph.export)}
    return files


def _own_names(artifact: Artifact, with_graph: bool) -> list[str]:
    """Returns the names of `_own_files`, which are known before anything is built."""
    return [*(vocabulary_names(artifact) if artifact.kind == "tokenizer" else ()), *_own_outputs(artifact, with_graph)]


def _own_files(artifact: Artifact, with_graph: bool, scan: Scan) -> dict[str, File]:
    """Returns the files that another model of the same architecture would have its own of."""
    vocabulary = dict(final_vocabulary(artifact, scan)) if artifact.kind == "tokenizer" else {}
    return vocabulary | {name: find(scan) for name, find in _own_outputs(artifact, with_graph).items()}


def _require_alike(ours: ModelContext, other: ModelContext) -> None:
    names = ours.settings.name, other.settings.name
    if ours.is_onnx or other.is_onnx or ours.open().family is not other.open().family:
        raise KilnError(
            f"Models {names[0]!r} and {names[1]!r} are not of one family, so they share no engines. "
            f"Take {names[1]!r} out of `include`, and bundle it by itself."
        )
    for name, theirs in other.defaults.items():
        if name not in ours.defaults or theirs.name != ours.defaults[name].name:
            raise KilnError(
                f"Model {names[1]!r} has {theirs.name}, for which the bundle of {names[0]!r} has no engine. Give both "
                "the same parts and precision, or bundle it by itself."
            )


def _require_same_engine(ours: Artifact, theirs: Artifact, scan: Scan) -> None:
    own, other = (each.get(compile.engines)[0].graph for each in (ours, theirs))
    what = f"The {ours.component} of model {theirs.context.settings.name!r}"
    if own.files(scan).graph.digest != other.files(scan).graph.digest or bool(own.layout) != bool(other.layout):
        raise KilnError(
            f"{what} has another graph than that of {ours.context.settings.name!r}: its config, its settings or its "
            "use of embeddings differs. Make them alike, or bundle it by itself."
        )
    if not own.layout and own.files(scan).weights.digest != other.files(scan).weights.digest:
        raise KilnError(f"{what} has other weights than the engine holds. Set runtime_weights = true.")


class Contents:
    """Holds what a model's bundle is made of. Each file is under its path there."""

    def __init__(self, context: ModelContext) -> None:
        self.context, self.model = context, None if context.is_onnx else context.open()
        artifacts, settings = context.defaults, context.settings.bundle
        self.tokenizers = {name: _has_graph(each) for name, each in artifacts.items() if each.kind == "tokenizer"}
        self.engines = {name: each.get(compile.engines) for name, each in artifacts.items() if each.kind != "tokenizer"}
        self.layout = layout = LAYOUTS[settings.layout](self.engines, self.tokenizers)
        self.others = context.included
        layout.check_included(self.others)
        for other in self.others.values():
            _require_alike(context, other)
        self.has_graphs = layout.has_graphs and not settings.engines_only
        configs = configs_of(self.model) if self.model else {}
        self.configs = {layout.path(path): each for path, each in configs.items()}
        self.graphs = {f"{name}/{GRAPH}": name for name in self.engines if self.has_graphs}
        self._engine_files: Files = {}
        for name, engine in layout.each_engine():
            folder, step = layout.engine_folder(name, engine), engine.step
            self._engine_files |= {f"{folder}/{file.name}": _output(step, file.name) for file in step.outputs}
            self._engine_files[f"{folder}/{step.manifest_path.name}"] = _manifest(step)

    def paths(self) -> list[str]:
        """Returns the files that are known before anything is built."""
        own = [
            self.layout.path(f"{name}/{file_name}")
            for name, artifact in self.context.defaults.items()
            for file_name in _own_names(artifact, self.has_graphs)
        ]
        return [BUNDLE, *self.configs, *self.graphs, *own, *self._engine_files]

    def _files(self, scan: Scan) -> dict[str, File]:
        own = {
            self.layout.path(f"{name}/{file_name}"): file
            for name, artifact in self.context.defaults.items()
            for file_name, file in _own_files(artifact, self.has_graphs, scan).items()
        }
        return own | {path: find(scan) for path, find in self._engine_files.items()}

    def _host_regions(self, name: str, scan: Scan) -> list[Region]:
        first = self.engines[name][0]
        is_read = self.model and not first.graph.layout and self.layout.has_host_weights
        return host_regions(first.source, scan) if is_read else []

    def _entry(self, name: str, scan: Scan) -> dict[str, Any]:
        artifact = self.context.defaults[name]
        entry: dict[str, Any] = {
            "artifact": artifact.name,
            "engines": [self.layout.path(f"{name}/{GRAPH}")] * self.tokenizers.get(name, 0),
        }
        if own := self.engines.get(name):
            entry["engines"] = [f"{self.layout.engine_folder(name, each)}/{each.step.outputs[0].name}" for each in own]
            entry |= how_it_is_called(artifact) if self.model else {}
            if run_options := {option: value for engine in own for option, value in engine.run_options.items()}:
                entry["run_options"] = run_options
            if regions := self._host_regions(name, scan):
                starts = itertools.accumulate((each.length for each in regions), initial=0)
                entry["host_weights"] = [
                    each._replace(offset=at)._asdict() for each, at in zip(regions, starts, strict=False)
                ]
        return entry | provenance(artifact, scan)

    def _add_others(self, configs: dict[str, Any], files: dict[str, File], scan: Scan) -> dict[str, Any]:
        """Adds the other models' files, with no second copy of a component, and returns the models' entries."""

        def identity(component: str, own: dict[str, File]) -> tuple[object, ...]:
            return component, *sorted((name, file.digest) for name, file in own.items())

        homes = {identity(name, _own_files(each, False, scan)): name for name, each in self.context.defaults.items()}
        entries = {}
        for model, other in self.others.items():
            root, components = f"{_OTHER_MODELS}/{model}", {}
            configs |= {f"{root}/{path}": each for path, each in configs_of(other.open()).items()}
            for name, artifact in other.defaults.items():
                if name in self.engines:
                    _require_same_engine(self.context.defaults[name], artifact, scan)
                own = _own_files(artifact, False, scan)
                if (folder := homes.setdefault(identity(name, own), f"{root}/{name}")) == f"{root}/{name}":
                    files |= {f"{folder}/{file_name}": file for file_name, file in own.items()}
                components[name] = {"folder": folder, **provenance(artifact, scan)}
            entries[model] = {"folder": root, "components": components}
        return entries

    def _oldest_format(self, has_runtime_weights: bool, scan: Scan) -> int:
        """Returns the oldest format whose readers can load the bundle."""
        records = (scan.record(engine.step) for own in self.engines.values() for engine in own)
        # A reader of format 2 would leave these weights unbound.
        if any(record.stats.get("weights_channels_first") for record in records if record):
            return BUNDLE_FORMAT
        has_sizes = any(len({id(engine.placement) for engine in own}) < len(own) for own in self.engines.values())
        return 2 if has_runtime_weights or has_sizes or not self.layout.is_in_first_release else 1

    def request(self, scan: Scan) -> BundleRequest:
        model, settings, configs = self.model, self.context.settings, dict(self.configs)
        files = self._files(scan)
        has_runtime_weights = any(own[0].graph.layout for own in self.engines.values())
        document: dict[str, Any] = {
            "format": self._oldest_format(has_runtime_weights, scan),
            "model": settings.name,
            "layout": settings.bundle.layout,
        }
        document["components"] = {name: self._entry(name, scan) for name in self.context.defaults}
        if model:
            document["family"] = model.family.name
            document |= {"configs": adaptable_configs(model)} if has_runtime_weights else {}
        if self.others:
            document["models"] = self._add_others(configs, files, scan)
        graphs = {
            path: (
                model.spec(name).module.network if model else None,
                scan.output(self.engines[name][0].graph.optimize),
            )
            for path, name in self.graphs.items()
        }
        excerpts = {
            f"{name}/{HOST_WEIGHTS}": (scan.output(own[0].graph.export), regions)
            for name, own in self.engines.items()
            if (regions := self._host_regions(name, scan))
        }
        warnings = [*filter(None, [why_incomplete(model) if model else None]), *self.layout.warnings()]
        included = IncludedPipelines(self.context, self.others.values(), scan)
        served = self.layout.triton_models(files, scan)
        return BundleRequest(
            {BUNDLE: document, **configs}, files, graphs, excerpts, served, warnings, Unkeyed(included)
        )
