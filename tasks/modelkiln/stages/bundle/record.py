"""Describes a model in the JSON files of a bundle: its configs, and where its weights came from."""

from typing import Any

from modelkiln.models.sampling import DENOISERS
from modelkiln.sources.model import OpenModel
from modelkiln.stages.artifact import Artifact
from modelkiln.store.layout import INDEX, SCHEDULER_CONFIG

_SCHEDULER = f"scheduler/{SCHEDULER_CONFIG}"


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
