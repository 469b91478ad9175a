"""Gathers what was built into a folder that runs with no checkpoint, in optimum's layout."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modelkiln.builder.action import Action, Resources, Step
from modelkiln.builder.scan import Scan
from modelkiln.checkpoints.pipeline import INDEX, SCHEDULER_CONFIG, scheduler_in
from modelkiln.requests import BundleRequest
from modelkiln.stages import compile, versions
from modelkiln.stages.compile import Engine
from modelkiln.stages.model import OpenModel
from modelkiln.stages.tokenizer import export_tokenizer, part_of, vocabulary_files
from modelkiln.store import manifest
from modelkiln.store.keys import File
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, GRAPH, LAYOUT, WEIGHTS

if TYPE_CHECKING:
    from modelkiln.stages.plan import ModelPlan

_RESOURCES = Resources(memory=300_000_000)


def _in_bundle(component: str, file: Path) -> str:
    return f"{component}/{file.parent.name}/{file.name}"


def _has_graph(tokenizer: Step) -> bool:
    return tokenizer.outputs[0].name == GRAPH


def _configs(
    model: OpenModel | None, engines: Mapping[str, Sequence[Engine]], tokenizers: Mapping[str, Step]
) -> dict[str, Any]:
    contents: dict[str, Any] = {
        name: {"artifact": name, "engines": [f"{name}/{GRAPH}"] * _has_graph(step)} for name, step in tokenizers.items()
    }
    configs: dict[str, Any] = {BUNDLE: {"format": 1, "components": contents}}
    for name, own in engines.items():
        paths = [_in_bundle(name, engine.step.outputs[0]) for engine in own]
        contents[name] = {"artifact": own[0].step.folder.name, "engines": paths}
        if run_options := {option: value for engine in own for option, value in engine.run_options.items()}:
            contents[name]["run_options"] = run_options
    if model is None:
        return configs
    if any(own[0].step.companions for own in engines.values()):
        # Placing a LoRA's keys takes all this.
        adaptable = {each.part: model.config_if_sound(each.part) for each in model.family.loras}
        configs[BUNDLE] |= {"format": BUNDLE_FORMAT, "family": model.family.name, "configs": adaptable}
        for name in engines:
            network = model.spec(name).module.network
            contents[name] |= {"part": model.spec(name).part, "network": network if isinstance(network, str) else None}
    configs |= {f"{name}/config.json": model.spec(name).full_config for name in engines}
    if scheduler := model.scheduler_config():
        configs[f"scheduler/{SCHEDULER_CONFIG}"] = scheduler
    if index := {key: value for key, value in model.index.items() if key != "_name_or_path"}:
        for name in model.family.parts.keys() & index.keys():
            if model.family.parts[name].is_optional and name not in model.components:
                index[name] = [None, None]
        if scheduler and scheduler.get("_class_name") != (scheduler_in(model.pipeline.location) or {}).get(
            "_class_name"
        ):
            index["scheduler"] = ["diffusers", scheduler["_class_name"]]
        configs[INDEX] = index | {key: [None, None] for key in model.family.not_in_bundle_index if key in index}
    return configs


def _lacking(model: OpenModel | None, configs: Mapping[str, Any]) -> list[str]:
    """Returns what a pipeline of the model's family would look for in the bundle, and not find."""
    if model is None or not model.family.pipelines:
        return []
    tokenizers = [each.name for each in model.family.components if each.feeds in model.components]
    files = {"scheduler": f"scheduler/{SCHEDULER_CONFIG}", INDEX: INDEX}
    return [name for name in tokenizers if name not in model.components] + [
        name for name, file in files.items() if file not in configs
    ]


def _engines_in(folder: Path) -> list[Path]:
    """Returns the engines of earlier bundles. Each has its own manifest, even where the bundle's is lost."""
    found = manifest.find(folder, "compile", ["*/*/*"])
    return [file for path, record in found for file in record.own_files(path) if file.is_file()]


def bundle(planned: "ModelPlan") -> Step:
    model, folder = None if planned.is_onnx else planned.open(), planned.root / "bundle"
    tokenizers = {
        name: each.get(export_tokenizer) for name, each in planned.defaults.items() if model and not each.precision
    }
    engines = {name: each.get(compile.engines) for name, each in planned.defaults.items() if name not in tokenizers}
    configs = _configs(model, engines, tokenizers)
    vocabularies = {name: part_of(planned.defaults[name]) for name in tokenizers}
    graphs = {
        f"{name}/{GRAPH}": (model.spec(name).module.network if model else None, own[0].graph.optimize)
        for name, own in engines.items()
    }
    built = {f"{name}/{GRAPH}": (step, GRAPH) for name, step in tokenizers.items() if _has_graph(step)}
    built |= {f"{name}/{WEIGHTS}": (own[0].graph.export, WEIGHTS) for name, own in engines.items()}
    steps = [(name, engine.step) for name, own in engines.items() for engine in own]
    built |= {_in_bundle(name, file): (step, file.name) for name, step in steps for file in step.outputs}
    manifests = {_in_bundle(name, step.manifest_path): step for name, step in steps}
    for name, own in engines.items():
        if (graph := own[0].graph).layout:
            built[f"{name}/{LAYOUT}"] = graph.layout, LAYOUT
            manifests[f"{name}/{graph.export.manifest_path.name}"] = graph.export
    words = [f"{name}/{file.name}" for name, part in vocabularies.items() for file in part.files]
    outputs = [folder / name for name in (*configs, *graphs, *words, *built, *manifests)]
    needs = [*tokenizers.values(), *(step for own in engines.values() for engine in own for step in engine.steps)]

    def action(scan: Scan) -> Action:
        files = {path: scan.output(step, name) for path, (step, name) in built.items()}
        files |= {path: File(step.manifest_path, scan.action(step).key) for path, step in manifests.items()}
        for name, part in vocabularies.items():
            files |= {f"{name}/{file_name}": file for file_name, file in vocabulary_files(part).items()}
        edited = {path: (network, scan.output(step)) for path, (network, step) in graphs.items()}
        version = versions.of(("workers/bundle.py",), *(network for network, _ in graphs.values() if network))
        return Action(
            "bundle", version, BundleRequest(configs, files, edited, _lacking(model, configs)), resources=_RESOURCES
        )

    def disk(scan: Scan) -> int:
        return sum(
            own[0].graph.export.disk(scan) + sum(each.step.disk(scan) for each in own) for own in engines.values()
        )

    def displaced(_: Path) -> list[Path]:
        # What the last bundle had and this one has not, and every graph before any weights.pb changes.
        old = manifest.read(manifest.path_for(outputs[0]))
        before = [*(folder / name for name in (old.outputs if old else ())), *_engines_in(folder)]
        gone = [file for file in before if file not in outputs]
        return [outputs[0], *(folder / name for name in graphs), *gone]

    return Step("bundle", folder, outputs, action, needs, disk=disk, displaced=displaced)
