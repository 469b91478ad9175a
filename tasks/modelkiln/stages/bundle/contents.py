"""Works out which files and records a model's bundle has."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Step
from modelkiln.errors import KilnError
from modelkiln.models.spec import NetworkName
from modelkiln.stages import compile
from modelkiln.stages.artifact import Artifact, ModelContext
from modelkiln.stages.bundle.gate import verdicts
from modelkiln.stages.bundle.included import IncludedPipeline, IncludedPipelines
from modelkiln.stages.bundle.layouts import LAYOUTS, TritonModel
from modelkiln.stages.bundle.record import configs_of, how_it_is_called, provenance, why_incomplete
from modelkiln.stages.provenance import own_version
from modelkiln.stages.tokenizer import export_tokenizer, final_vocabulary, vocabulary_names
from modelkiln.stages.weights import host_regions
from modelkiln.store.keys import File, Unkeyed
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, GRAPH, HOST_WEIGHTS, LAYOUT, WEIGHTS, Region, of_call

_OTHER_MODELS = "models"
Files = dict[str, Callable[[Scan], File]]
"""The names of these files are known before anything is built, and a function finds each one afterwards."""


class BundleRequest(NamedTuple):
    """Gives each file of a bundle under its path there."""

    configs: Mapping[str, Any]
    files: Mapping[str, File]
    graphs: Mapping[str, tuple[NetworkName | None, File]]
    """Each is given with its network. That of an ONNX source has none."""
    excerpts: Mapping[str, tuple[File, Sequence[Region]]]
    """Each has the bytes of these regions in that file, one after another."""
    triton_models: Mapping[str, TritonModel]
    """Each of these folders gets a config.pbtxt."""
    warnings: Sequence[str]
    included: Unkeyed[Iterable[IncludedPipeline]]


def _output(step: Step, name: str | None = None) -> Callable[[Scan], File]:
    return lambda scan: scan.output(step, name)


def _manifest(step: Step) -> Callable[[Scan], File]:
    return lambda scan: File(step.manifest_path, scan.action(step).key)


def _vocabulary(tokenizer: Artifact, name: str) -> Callable[[Scan], File]:
    return lambda scan: final_vocabulary(tokenizer, scan)[name]


def _own_files(artifact: Artifact, with_graph: bool) -> Files:
    """Returns the files that another model of the same architecture would have its own of."""
    if artifact.kind == "tokenizer":
        files = {name: _vocabulary(artifact, name) for name in vocabulary_names(artifact)}
        return files | ({GRAPH: _output(artifact.get(export_tokenizer))} if artifact.declared.has_graph else {})
    graph = artifact.get(compile.engines)[0].graph
    files = {WEIGHTS: _output(graph.export, WEIGHTS)} if with_graph or graph.layout else {}
    if graph.layout:
        files |= {LAYOUT: _output(graph.layout, LAYOUT), graph.export.manifest_path.name: _manifest(graph.export)}
    return files


def _found(files: Files, scan: Scan) -> dict[str, File]:
    return {name: find(scan) for name, find in files.items()}


def _require_alike(ours: ModelContext, other: ModelContext) -> None:
    names = ours.settings.name, other.settings.name
    if ours.is_onnx or other.is_onnx or ours.open().family.name != other.open().family.name:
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
    own, other = (artifact.get(compile.engines)[0].graph for artifact in (ours, theirs))
    what = f"The {ours.component} of model {theirs.context.settings.name!r}"
    if own.files(scan).graph.digest != other.files(scan).graph.digest or bool(own.layout) != bool(other.layout):
        raise KilnError(
            f"{what} has another graph than that of {ours.context.settings.name!r}: its config, its settings or its "
            "use of embeddings differs. Make them alike, or bundle it by itself."
        )
    if not own.layout and own.files(scan).weights.digest != other.files(scan).weights.digest:
        raise KilnError(f"{what} has other weights than the engine holds. Set runtime_weights = true.")


class BundleContents:
    """Holds what a model's bundle is made of. Each file is under its path there."""

    def __init__(self, context: ModelContext) -> None:
        self.context = context
        self.model = None if context.is_onnx else context.open()
        artifacts, settings = context.defaults, context.settings.bundle
        tokenizers = [artifact for artifact in artifacts.values() if artifact.kind == "tokenizer"]
        self.tokenizers = {tokenizer.component: tokenizer.declared.has_graph for tokenizer in tokenizers}
        self.engines = {name: artifacts[name].get(compile.engines) for name in artifacts if name not in self.tokenizers}
        self.layout = layout = LAYOUTS[settings.layout](self.engines, self.tokenizers)
        self.others = context.included
        if self.model and self.model.family.record and not layout.has_host_weights:
            raise KilnError(
                f"Triton would not check the guards that the engines of {self.model.family.name} rely on. "
                "Remove layout=triton."
            )
        if self.others and not layout.takes_other_models:
            raise KilnError("A model of Triton's has one set of weights. Remove `include`, or remove layout=triton.")
        for other in self.others.values():
            _require_alike(context, other)
        self.has_graphs = layout.has_graphs and not settings.engines_only
        configs = configs_of(self.model) if self.model else {}
        self.configs = {layout.path(path): config for path, config in configs.items()}
        with_graphs = self.engines.items() if self.has_graphs else ()
        # Where targets compile graphs of different precisions, the first target's stands.
        self.graphs = {
            f"{name}/{of_call(GRAPH, engine.graph.call)}": (name, engine.graph.optimize)
            for name, own in with_graphs
            for engine in reversed(own)
        }
        self._files = {
            layout.path(f"{name}/{file_name}"): find
            for name, artifact in artifacts.items()
            for file_name, find in _own_files(artifact, self.has_graphs).items()
        }
        for name, engine in layout.all_engines():
            folder, step = layout.engine_folder(name, engine), engine.step
            self._files |= {f"{folder}/{file.name}": _output(step, file.name) for file in step.outputs}
            self._files[f"{folder}/{step.manifest_path.name}"] = _manifest(step)

    def paths(self) -> list[str]:
        """Returns the files that are known before anything is built."""
        return [BUNDLE, *self.configs, *self.graphs, *self._files]

    def _host_regions(self, name: str, scan: Scan) -> list[Region]:
        first = self.engines[name][0]
        is_read = self.model and not first.graph.layout and self.layout.has_host_weights
        return host_regions(first.source, scan) if is_read else []

    def _shipped(self, name: str) -> dict[str, compile.PlannedEngine]:
        """Returns a network's engines by their paths."""
        return {
            f"{self.layout.engine_folder(name, engine)}/{engine.step.outputs[0].name}": engine
            for engine in self.engines[name]
        }

    def _entry(self, name: str, scan: Scan) -> dict[str, Any]:
        artifact = self.context.defaults[name]
        entry: dict[str, Any] = {"artifact": artifact.name, "is_tokenizer": name in self.tokenizers}
        if name in self.tokenizers:
            entry["part"] = name
            entry["engines"] = [self.layout.path(f"{name}/{GRAPH}")] if self.tokenizers[name] else []
        else:
            own, shipped = self.engines[name], self._shipped(name)
            sizes = {
                path: engine.graph.sizes if engine.placement.backend.sized else {} for path, engine in shipped.items()
            }
            entry |= {"engines": list(sizes), "engine_sizes": sizes, "verified": verdicts(artifact, shipped, scan)}
            entry |= how_it_is_called(artifact) if self.model else {}
            if run_options := {option: value for engine in own for option, value in engine.run_options.items()}:
                entry["run_options"] = run_options
            if regions := self._host_regions(name, scan):
                starts = itertools.accumulate((region.length for region in regions), initial=0)
                entry["host_weights"] = [
                    region._replace(offset=start)._asdict() for region, start in zip(regions, starts, strict=False)
                ]
        return entry | provenance(artifact, scan)

    def _add_others(self, configs: dict[str, Any], files: dict[str, File], scan: Scan) -> dict[str, Any]:
        """Adds the other models' files, with no second copy of a component, and returns the models' entries."""

        def identity(component: str, own: dict[str, File]) -> tuple[object, ...]:
            return component, *sorted((name, file.digest) for name, file in own.items())

        ours = self.context.defaults
        homes = {identity(name, _found(_own_files(ours[name], False), scan)): name for name in ours}
        entries = {}
        for model, other in self.others.items():
            root, components = f"{_OTHER_MODELS}/{model}", {}
            configs |= {f"{root}/{path}": config for path, config in configs_of(other.open()).items()}
            for name, artifact in other.defaults.items():
                if name in self.engines:
                    _require_same_engine(ours[name], artifact, scan)
                own = _found(_own_files(artifact, False), scan)
                if (folder := homes.setdefault(identity(name, own), f"{root}/{name}")) == f"{root}/{name}":
                    files |= {f"{folder}/{file_name}": file for file_name, file in own.items()}
                components[name] = {"folder": folder, **provenance(artifact, scan)}
                if name in self.engines:
                    components[name]["verified"] = verdicts(artifact, self._shipped(name), scan)
            entries[model] = {"folder": root, "components": components}
        return entries

    def request(self, scan: Scan) -> BundleRequest:
        model, settings = self.model, self.context.settings
        configs, files = dict(self.configs), _found(self._files, scan)
        document: dict[str, Any] = {"format": BUNDLE_FORMAT, "model": settings.name, "layout": settings.bundle.layout}
        document |= own_version()
        document["components"] = {name: self._entry(name, scan) for name in self.context.defaults}
        if model:
            document["family"] = model.family.name
            if record := model.family.record:
                document |= {"observed": record, "in_pytorch": record["in_pytorch"]}
            if any(own[0].graph.layout for own in self.engines.values()):
                # It takes these to find the layers that a LoRA's keys name.
                document["configs"] = {target.part: model.config_if_sound(target.part) for target in model.family.loras}
        if self.others:
            document["models"] = self._add_others(configs, files, scan)
        graphs = {}
        for path, (name, optimize) in self.graphs.items():
            network = model.spec(name).module.network if model else None
            graphs[path] = network, scan.output(optimize)
        excerpts = {
            f"{name}/{HOST_WEIGHTS}": (scan.output(own[0].graph.export), regions)
            for name, own in self.engines.items()
            if (regions := self._host_regions(name, scan))
        }
        warnings = self.layout.warnings()
        if model and (lack := why_incomplete(model)):
            warnings.insert(0, lack)
        warnings += [model.pipeline.notice] if model and model.family.record and model.pipeline.notice else []
        served, included = self.layout.triton_models(files, scan), IncludedPipelines(self.context, scan)
        return BundleRequest({BUNDLE: document} | configs, files, graphs, excerpts, served, warnings, Unkeyed(included))
