"""Describes a model in the JSON files of a bundle: its configs, and where its weights came from."""

from pathlib import PurePosixPath
from typing import Any

from modelkiln.builder.scan import Scan
from modelkiln.models.sampling import DENOISERS
from modelkiln.sources.model import OpenModel
from modelkiln.sources.trees import Location
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.compile import engines
from modelkiln.stages.quantization import origin_of_ranges
from modelkiln.stages.tokenizer import part_of
from modelkiln.store import digests
from modelkiln.store.layout import INDEX, SCHEDULER_CONFIG

_SCHEDULER = f"scheduler/{SCHEDULER_CONFIG}"
_USUAL_STEMS = ("pytorch_lora_weights", "adapter_model", "diffusion_pytorch_model", "model")


def configs_of(model: OpenModel) -> dict[str, Any]:
    """Returns the JSON files that a pipeline's folder has, by their paths."""
    networks = [name for name, component in model.components.items() if component.networks]
    configs: dict[str, Any] = {f"{name}/config.json": model.spec(name).full_config for name in networks}
    configs |= {path: found for path in model.family.documents if (found := model.document(path))}
    if scheduler := model.scheduler_config():
        configs[_SCHEDULER] = scheduler
        for name in networks:
            if model.components[name].like in DENOISERS:
                configs[f"{name}/{SCHEDULER_CONFIG}"] = model.scheduler_config(name)
    if index := {key: value for key, value in model.index.items() if key != "_name_or_path"}:
        for name in model.family.parts.keys() & index.keys():
            if model.family.parts[name].is_optional and name not in model.components:
                index[name] = [None, None]
        stored = model.stored_scheduler() or {}
        if scheduler and scheduler.get("_class_name") != stored.get("_class_name"):
            index["scheduler"] = ["diffusers", scheduler["_class_name"]]
        configs[INDEX] = index | {key: [None, None] for key in model.family.not_in_bundle_index if key in index}
    return configs


def why_incomplete(model: OpenModel) -> str | None:
    """Says what a pipeline of the model's family would look for in its bundle, and not find."""
    tokenizers = [known.name for known in model.family.components if known.feeds in model.components]
    lacking = [name for name in tokenizers if name not in model.components]
    if model.scheduler_config() is None:
        lacking.append("scheduler")
    if not model.index:
        lacking.append(INDEX)
    if not model.family.pipelines or model.family.record or not lacking:
        return None
    return (
        f"The bundle has no {' and no '.join(lacking)}, so it cannot draw a picture by itself. "
        'A single file holds none of that: set base = "a diffusers folder or hub id".'
    )


def _source(location: Location) -> dict[str, str]:
    """Names a source by what the user called it. Those who are shipped the bundle need not know the folders above."""
    if commit := location.tree.version():
        return {"source": str(location), "commit": commit}
    if location.is_file() and location.path.stem not in _USUAL_STEMS:
        return {"source": location.path.name}
    return {"source": PurePosixPath(location.tree.root.name, location.relative).as_posix()}


def provenance(artifact: Artifact, scan: Scan) -> dict[str, Any]:
    """Returns a component's sources, and the digest of the tensors that they come to."""
    context = artifact.context
    if context.is_onnx:
        assert context.settings.source
        found: dict[str, Any] = {"sources": [_source(context.locator.locate(context.settings.source))]}
    elif not artifact.precision:
        return {"sources": [_source(part_of(artifact).location)]}
    else:
        model, part = artifact.model, artifact.spec.part
        found = {"sources": [_source(stored.location) for stored in model.parts_of(artifact.spec)]}
        found["loras"] = [
            _source(lora.location) | {"scale": lora.scale(part), "digest": digests.of_file(lora.files[0])}
            for lora in model.loras(part)
            if part in lora.parts()
        ]
        if artifact.build.ignore_tensors:
            found["ignore_tensors"] = artifact.build.ignore_tensors
        for embedding in model.embeddings(part):
            entry = {"source": embedding.file.name, "token": embedding.token, "digest": digests.of_file(embedding.file)}
            found.setdefault("embeddings", []).append(entry)
        if artifact.quantization:
            found |= {"quantization": artifact.quantization, "calibration": artifact.get(origin_of_ranges)}
    return found | {"digest": artifact.get(engines)[0].graph.files(scan).weights.digest}


def how_it_is_called(artifact: Artifact) -> dict[str, Any]:
    """Returns what a pipeline needs to know of a network besides its config."""
    module, specs = artifact.spec.module, artifact.model.specs(artifact.component)
    return {
        "part": artifact.spec.part,
        "precision": artifact.precision,
        "network": module.network if isinstance(module.network, str) else None,
        "options": module.options,
        "attached": module.attached,
        "sizes": [spec.sizes for spec in specs],
    }
