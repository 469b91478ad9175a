"""Gathers what was built into a folder that runs with no checkpoint."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Step
from modelkiln.config.settings import Project
from modelkiln.errors import KilnError
from modelkiln.requests import BundleRequest
from modelkiln.stages import compile, versions
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.bundle import record as bundle_record
from modelkiln.stages.bundle.included import IncludedPipelines
from modelkiln.stages.bundle.layouts import LAYOUTS
from modelkiln.stages.tokenizer import export_tokenizer, final_vocabulary, vocabulary_names
from modelkiln.stages.weights import host_places
from modelkiln.store import bundle_folders, folders
from modelkiln.store.keys import File, Unkeyed
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, GRAPH, HOST_WEIGHTS, LAYOUT, WEIGHTS, Place

if TYPE_CHECKING:
    from modelkiln.plan import ModelPlan

_RESOURCES = Resources(memory=300_000_000)
_CODE = ("stages/bundle/write.py", "stages/bundle/triton.py")
_OTHER_MODELS = "models"
# A folder counts as empty with these, which a killed build and a new volume have.
_NO_CONTENT = {folders.LOCK, "lost+found"}
Files = dict[str, Callable[[Scan], File]]


def _output(step: Step, name: str | None = None) -> Callable[[Scan], File]:
    return lambda scan: scan.output(step, name)


def _manifest(step: Step) -> Callable[[Scan], File]:
    return lambda scan: File(step.manifest_path, scan.action(step).key)


def _is_tokenizer(artifact: Artifact) -> bool:
    return not artifact.precision and not artifact.owner.is_onnx


def _has_graph(tokenizer: Artifact) -> bool:
    return tokenizer.model.components[tokenizer.component].has_graph


def _own_outputs(artifact: Artifact, with_graph: bool) -> Files:
    """Returns those of an artifact's own files that its steps write, but for a vocabulary."""
    if _is_tokenizer(artifact):
        return {GRAPH: _output(artifact.get(export_tokenizer))} if _has_graph(artifact) else {}
    graph = artifact.get(compile.engines)[0].graph
    files = {WEIGHTS: _output(graph.export, WEIGHTS)} if with_graph or graph.layout else {}
    if graph.layout:
        files |= {LAYOUT: _output(graph.layout, LAYOUT), graph.export.manifest_path.name: _manifest(graph.export)}
    return files


def _own_names(artifact: Artifact, with_graph: bool) -> list[str]:
    """Returns the names of `_own_files`, which are known before anything is built."""
    return [*(vocabulary_names(artifact) if _is_tokenizer(artifact) else ()), *_own_outputs(artifact, with_graph)]


def _own_files(artifact: Artifact, with_graph: bool, scan: Scan) -> dict[str, File]:
    """Returns the files that another model of the same architecture would have its own of."""
    vocabulary = dict(final_vocabulary(artifact, scan)) if _is_tokenizer(artifact) else {}
    return vocabulary | {name: find(scan) for name, find in _own_outputs(artifact, with_graph).items()}


def _steps(artifact: Artifact, with_engines: bool) -> list[Step]:
    if _is_tokenizer(artifact):
        return [artifact.get(export_tokenizer)]
    own = artifact.get(compile.engines)
    return [step for engine in own for step in engine.steps if with_engines or step is not engine.step]


def _require_alike(ours: "ModelPlan", other: "ModelPlan") -> None:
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
    what = f"The {ours.component} of model {theirs.owner.settings.name!r}"
    if own.files(scan).graph.digest != other.files(scan).graph.digest or bool(own.layout) != bool(other.layout):
        raise KilnError(
            f"{what} has another graph than that of {ours.owner.settings.name!r}: its config, its settings or its "
            "use of embeddings differs. Make them alike, or bundle it by itself."
        )
    if not own.layout and own.files(scan).weights.digest != other.files(scan).weights.digest:
        raise KilnError(f"{what} has other weights than the engine holds. Set runtime_weights = true.")


def _refusal(folder: Path, project: Project) -> KilnError | None:
    """Refuses to take over a folder that holds something else."""
    roots = [project.artifacts / name for name in project.models]
    if any(root.is_relative_to(folder) or (root in folder.parents and folder != root / "bundle") for root in roots):
        return KilnError(
            f"{folder} overlaps the models' folders in {project.artifacts}. Set out= to a folder elsewhere."
        )
    if not folder.exists():
        return None
    if not folder.is_dir():
        return KilnError(f"{folder} is a file, and a bundle is a folder. Set out= to a new or empty folder.")
    if not bundle_folders.is_ours(folder) and any(path.name not in _NO_CONTENT for path in folder.iterdir()):
        return KilnError(
            f"{folder} holds other files than a bundle's, or a bundle with no sound manifest. "
            "Set out= to a new or empty folder."
        )
    return None


class _Contents:
    """Holds what a model's bundle is made of. Each file is under its path there."""

    def __init__(self, planned: "ModelPlan") -> None:
        self.planned, self.model = planned, None if planned.is_onnx else planned.open()
        artifacts, settings = planned.defaults, planned.settings.bundle
        self.tokenizers = {name: _has_graph(each) for name, each in artifacts.items() if _is_tokenizer(each)}
        self.engines = {name: each.get(compile.engines) for name, each in artifacts.items() if not _is_tokenizer(each)}
        self.layout = layout = LAYOUTS[settings.layout](self.engines, self.tokenizers)
        self.others = {name: planned.plan.models[name] for name in settings.include}
        layout.check_included(self.others)
        for other in self.others.values():
            _require_alike(planned, other)
        self.has_graphs = layout.has_graphs and not settings.engines_only
        configs = bundle_record.configs_of(self.model) if self.model else {}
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
            for name, artifact in self.planned.defaults.items()
            for file_name in _own_names(artifact, self.has_graphs)
        ]
        return [BUNDLE, *self.configs, *self.graphs, *own, *self._engine_files]

    def _files(self, scan: Scan) -> dict[str, File]:
        own = {
            self.layout.path(f"{name}/{file_name}"): file
            for name, artifact in self.planned.defaults.items()
            for file_name, file in _own_files(artifact, self.has_graphs, scan).items()
        }
        return own | {path: find(scan) for path, find in self._engine_files.items()}

    def _host_places(self, name: str, scan: Scan) -> list[Place]:
        first = self.engines[name][0]
        is_read = self.model and not first.graph.layout and self.layout.has_host_weights
        return host_places(first.source, scan) if is_read else []

    def _entry(self, name: str, scan: Scan) -> dict[str, Any]:
        artifact = self.planned.defaults[name]
        entry: dict[str, Any] = {
            "artifact": artifact.name,
            "engines": [self.layout.path(f"{name}/{GRAPH}")] * self.tokenizers.get(name, 0),
        }
        if own := self.engines.get(name):
            entry["engines"] = [f"{self.layout.engine_folder(name, each)}/{each.step.outputs[0].name}" for each in own]
            entry |= bundle_record.how_it_is_called(artifact) if self.model else {}
            if run_options := {option: value for engine in own for option, value in engine.run_options.items()}:
                entry["run_options"] = run_options
            if places := self._host_places(name, scan):
                starts = itertools.accumulate((each.length for each in places), initial=0)
                entry["host_weights"] = [
                    each._replace(offset=at)._asdict() for each, at in zip(places, starts, strict=False)
                ]
        return entry | bundle_record.provenance(artifact, scan)

    def _add_others(self, configs: dict[str, Any], files: dict[str, File], scan: Scan) -> dict[str, Any]:
        """Adds the other models' files, with no second copy of a component, and returns the models' entries."""

        def identity(component: str, own: dict[str, File]) -> tuple[object, ...]:
            return component, *sorted((name, file.digest) for name, file in own.items())

        homes = {identity(name, _own_files(each, False, scan)): name for name, each in self.planned.defaults.items()}
        entries = {}
        for model, other in self.others.items():
            root, components = f"{_OTHER_MODELS}/{model}", {}
            configs |= {f"{root}/{path}": each for path, each in bundle_record.configs_of(other.open()).items()}
            for name, artifact in other.defaults.items():
                if name in self.engines:
                    _require_same_engine(self.planned.defaults[name], artifact, scan)
                own = _own_files(artifact, False, scan)
                if (folder := homes.setdefault(identity(name, own), f"{root}/{name}")) == f"{root}/{name}":
                    files |= {f"{folder}/{file_name}": file for file_name, file in own.items()}
                components[name] = {"folder": folder, **bundle_record.provenance(artifact, scan)}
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
        model, settings, configs = self.model, self.planned.settings, dict(self.configs)
        files = self._files(scan)
        has_runtime_weights = any(own[0].graph.layout for own in self.engines.values())
        document: dict[str, Any] = {
            "format": self._oldest_format(has_runtime_weights, scan),
            "model": settings.name,
            "layout": settings.bundle.layout,
        }
        document["components"] = {name: self._entry(name, scan) for name in self.planned.defaults}
        if model:
            document["family"] = model.family.name
            document |= {"configs": bundle_record.adaptable_configs(model)} if has_runtime_weights else {}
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
            f"{name}/{HOST_WEIGHTS}": (scan.output(own[0].graph.export), places)
            for name, own in self.engines.items()
            if (places := self._host_places(name, scan))
        }
        warnings = [*filter(None, [bundle_record.why_incomplete(model) if model else None]), *self.layout.warnings()]
        included = IncludedPipelines(self.planned, self.others.values(), scan)
        served = self.layout.triton_models(files, scan)
        return BundleRequest(
            {BUNDLE: document, **configs}, files, graphs, excerpts, served, warnings, Unkeyed(included)
        )


def bundle(planned: "ModelPlan") -> Step:
    contents, out = _Contents(planned), planned.settings.bundle.out
    folder = out or planned.root / "bundle"
    outputs = [folder / name for name in contents.paths()]
    needs = [step for artifact in planned.defaults.values() for step in _steps(artifact, with_engines=True)]
    for other in contents.others.values():
        needs += [step for artifact in other.defaults.values() for step in _steps(artifact, with_engines=False)]

    def action(scan: Scan) -> Action:
        request = contents.request(scan)
        version = versions.of(_CODE, *(network for network, _ in request.graphs.values() if network))
        return Action("bundle", version, request, resources=_RESOURCES)

    def disk(scan: Scan) -> int:
        weights = [
            own[0].graph.export for own in contents.engines.values() if contents.has_graphs or own[0].graph.layout
        ]
        return sum(
            step.disk(scan) for step in (*weights, *(each.step for own in contents.engines.values() for each in own))
        )

    return Step(
        "bundle",
        folder,
        outputs,
        action,
        needs,
        refusal=_refusal(out, planned.plan.project) if out else None,
        disk=disk,
        is_bundle=True,
    )
