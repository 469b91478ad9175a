"""Finds the weights of a project's model or of a bundle, with all that it takes to merge LoRAs into them."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.config.load import FILE_NAME, working_folder
from modelkiln.config.settings import LoraSettings, Project, Source
from modelkiln.config.weights import weight_keys
from modelkiln.errors import KilnError
from modelkiln.live.project import open_fresh, planned
from modelkiln.models import find_family, find_network, with_modules
from modelkiln.models.spec import Config, Family
from modelkiln.plan import task_name
from modelkiln.runtime import bundles
from modelkiln.runtime.weights import BoundWeights, WeightsFile
from modelkiln.sources.locate import Locator
from modelkiln.sources.trees import Location
from modelkiln.stages.artifact import Artifact
from modelkiln.store import digests, memo
from modelkiln.util.wording import quoted
from modelkiln.weights.embeddings import bundled_in
from modelkiln.weights.expression import Tensor
from modelkiln.weights.loras import Lora, files_in


class ModelRequest(NamedTuple):
    """Holds what a project's weights were asked for with."""

    model: str
    settings: Mapping[str, Any]
    folder: Path


class Origin(NamedTuple):
    """Records where an engine's weights came from, so that LoRAs can be merged even after those files have gone."""

    artifact: str
    family: Family
    part: str
    configs: Mapping[str, Config]
    safe_to_ignore: Sequence[str]
    project: Project
    may_build: bool
    """This is the last `build` that the engine was given, which holds for its next change of weights too."""
    unmerged: Mapping[str, Tensor] = {}
    """These are the checkpoint's own values of the tensors that the model's `loras` have changed."""
    stamps: Mapping[Path, memo.Stamp | None] = {}
    """These tell whether the checkpoint's files have changed since."""
    request: ModelRequest | None = None
    floats: Mapping[str, Tensor] = {}
    """For a quantized engine, these are the checkpoint's tensors, with the model's `loras`."""
    included_model: str | None = None
    """The weights are from a bundle, and of this model rather than the bundle's main one."""
    embedding_files: Collection[str] = ()
    """These are the digests of the files whose embeddings the model was built with."""
    ignored: Sequence[str] = ()
    """These are the patterns of `ignore_tensors`, which hold for later LoRAs too."""

    @property
    def takes_loras(self) -> bool:
        return any(target.part == self.part for target in self.family.loras)

    def require_checkpoint(self) -> None:
        if changed := next((file for file in self.stamps if memo.stamp_if_present(file) != self.stamps[file]), None):
            raise KilnError(
                f"That change of LoRAs takes the checkpoint's own weights, and {changed} has changed since the engine "
                "was loaded. Call set_weights() first."
            )

    def require_built_in(self, lora: Lora) -> None:
        """Refuses a LoRA that has embeddings, unless the model was built with them."""
        if (names := bundled_in(lora.files[0])) and digests.of_file(lora.files[0]) not in self.embedding_files:
            raise KilnError(
                f"{lora.location} has the embedding {quoted(min(names))} bundled in, and a model that is loaded cannot "
                "take new tokens. List the file in the model's `embeddings` or `loras`, and load the model again."
            )

    def locate(self, source: Source) -> list[Location]:
        """Returns the file of a LoRA, or one for each part, and brings what it needs onto the disk."""
        found = files_in(Locator(self.project, may_download=True).locate(source))
        for location in found:
            files = self.lora(location, LoraSettings(source)).files
            if location.tree.awaits(files):
                location.tree.fetch(files)
        return found

    def lora(self, location: Location, settings: LoraSettings) -> Lora:
        return Lora(location, settings, self.family, lambda part: self.configs.get(part, {}))


def of_artifact(artifact: Artifact, settings: Mapping[str, Any], may_build: bool) -> Origin:
    model, spec = artifact.model, artifact.spec
    safe = find_network(spec.module.network).architecture.safe_to_ignore
    configs = {target.part: model.config_if_sound(target.part) for target in model.family.loras}
    project = artifact.context.project._replace(refresh=False)
    origin = Origin(artifact.name, model.family, spec.part, configs, safe, project, may_build)
    origin = origin._replace(ignored=artifact.build.ignore_tensors)
    if model.loras(spec.part) or artifact.quantization:
        stamps = {file: memo.stamp_if_present(file) for file in model.files_of(spec)}
        contents = model.contents(spec)
        merged = model.merge(spec).changed(contents)
        floats = contents.updated(merged).named if artifact.quantization else {}
        origin = origin._replace(unmerged={name: contents.named[name] for name in merged}, stamps=stamps, floats=floats)
    files: set[str] = set()
    for component in model.components.values():
        with contextlib.suppress(KilnError, OSError):  # A damaged encoder does not stop the other engines.
            files |= {digests.of_file(embedding.file) for embedding in model.embeddings(component.part)}
    return origin._replace(request=ModelRequest(model.name, settings, working_folder()), embedding_files=files)


def of_bundle(bundle: bundles.Bundle, component: str, may_build: bool, here: Path) -> Origin:
    family, own = find_family(bundle.document["family"], bundle.record), bundle.components[component]
    parts = [entry["part"] for entry in bundle.components.values()]
    networks = {name: bundle.components[name] for name in bundle.networks}
    modules = [name for name, entry in networks.items() if not entry["network"] and entry["part"] not in family.parts]
    family = with_modules(family, modules, parts)
    safe = find_network(own["network"]).architecture.safe_to_ignore if own["network"] else ()
    project = Project(here / FILE_NAME, here, {})
    origin = Origin(own["artifact"], family, own["part"], bundle.document["configs"], safe, project, may_build)
    included = bundle.name if bundle.name in bundle.document.get("models", {}) else None
    files = {embedding["digest"] for entry in bundle.components.values() for embedding in entry.get("embeddings", ())}
    return origin._replace(included_model=included, embedding_files=files, ignored=own.get("ignore_tensors", ()))


def _opened(folder: Path, graph: object, bound: BoundWeights, what: str) -> WeightsFile:
    # The same tensors may be wired in another way, so the same layout is not enough.
    if graph != bound.graph:
        raise KilnError(
            f"{what} has another graph or layout than this engine: its config, its settings or the version of "
            "modelkiln differs. Load its own engine."
        )
    return WeightsFile(folder, bound.layout).checked()


def next_request(loaded: ModelRequest | None, now: Origin, model: str | None, given: Mapping[str, Any]) -> ModelRequest:
    """Returns what `set_weights` asks for. It builds on the call that `loaded` the engine, and on no earlier change."""
    if model is None:
        if now.request is None:
            raise KilnError("This engine's weights are a bundle's. Name a model of the project, or give bundle=FOLDER.")
        if not given:
            return now.request
        model = now.request.model
    if not isinstance(model, str) or any(sign in model for sign in "/*:"):
        raise KilnError(f"{str(model)!r} is not a model's name. For a checkpoint, call set_weights(source=…).")
    loaded = loaded or ModelRequest(model, {}, working_folder())
    dropped = [now.part] if "source" in given else []
    if model != loaded.model:
        dropped = weight_keys()
    kept = {key: value for key, value in loaded.settings.items() if key not in dropped}
    return ModelRequest(model, {**kept, "runtime_weights": True, **given}, loaded.folder)


def from_project(now: Origin, bound: BoundWeights, request: ModelRequest) -> tuple[WeightsFile, Origin]:
    """Returns the current weights of a model of the project."""
    may_build = now.may_build
    name = task_name("optimize", request.model, now.artifact)
    with planned(name, request.settings, may_build, request.folder) as (plan, task):
        artifact = plan.models[request.model].artifacts[now.artifact]

        def opened() -> tuple[WeightsFile, Origin]:
            digest = plan.executor.scan.output(task.steps[0]).digest
            file = _opened(task.folder, digest, bound, f"The {now.artifact} of model {request.model!r}")
            return file, of_artifact(artifact, request.settings, may_build)._replace(request=request)

        return open_fresh(plan, task.chain, may_build, opened)


def from_bundle(bound: BoundWeights, bundle: bundles.Bundle, component: str) -> WeightsFile:
    """Returns the weights.pb of a bundle's model. The one that the engine has is not read again."""
    built, what = next(iter(bundle.keys(component).values())), f"The {component} in {bundle.folder}"
    if not bundle.has_runtime_weights(component):
        raise KilnError(f"{what} has its weights embedded. Bundle it again with runtime_weights=true.")
    weights = bundle.file(bundle.weights(component))
    if (weights.digest, built["graph"]) == (bound.file.digest, bound.graph) and bound.file.is_as_opened():
        return bound.file
    with bundle.checked(bundle.weights_records(component)):
        return _opened(weights.path.parent, built["graph"], bound, what)
