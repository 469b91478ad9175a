"""Says what an artifact is made from, for its manifests and for bundles. It gives no absolute path."""

import os
from pathlib import Path, PurePosixPath
from typing import Any

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Stats, Step
from modelkiln.models import registry
from modelkiln.sources.trees import ListedTree, Location
from modelkiln.stages.artifact import Artifact
from modelkiln.store import digests

LIBRARIES = ("torch", "diffusers", "transformers", "tokenizers", "onnx", "onnxscript", "onnxruntime-extensions")
_GRAPH_SETTINGS = ("precision", "opset", "keep_fp32")
_USUAL_STEMS = ("pytorch_lora_weights", "adapter_model", "diffusion_pytorch_model", "model")


def source_entry(location: Location, artifact: Artifact) -> dict[str, str]:
    """Names a source by its path in the project. Of one that lies elsewhere, it gives only what tells it apart."""
    if commit := location.tree.version():
        return {"source": str(location), "commit": commit}
    if isinstance(location.tree, ListedTree):  # Its files lie in a cache, and it has a name of its own.
        return {"source": str(location)}
    path, project = Path(os.path.normpath(location.path)), artifact.context.project.folder
    if project in path.parents and project != project.parent:
        return {"source": path.relative_to(project).as_posix()}
    if location.is_file() and path.stem not in _USUAL_STEMS:
        return {"source": path.name}
    names = PurePosixPath(location.tree.root.name, location.relative).parts
    is_any_models = names[0] in registry().components or PurePosixPath(names[0]).stem in _USUAL_STEMS
    return {"source": "/".join(path.parts[1:][-len(names) - is_any_models :])}


def of_weights(artifact: Artifact) -> dict[str, Any]:
    """Returns the sources of a network's or an ONNX file's weights, with all that has been merged into them."""
    context = artifact.context
    if context.is_onnx:
        assert context.settings.source
        location = context.locator.locate(context.settings.source)
        return {"sources": [source_entry(location, artifact) | {"digest": digests.of_file(location.path)}]}
    model, part = artifact.model, artifact.spec.part
    found: dict[str, Any] = {
        "sources": [source_entry(stored.location, artifact) for stored in model.parts_of(artifact.spec)],
        "checkpoint_digest": model.tensors(artifact.spec).summary.digest,
        "loras": [
            source_entry(lora.location, artifact)
            | {"scale": lora.scale(part), "digest": digests.of_file(lora.files[0])}
            for lora in model.loras(part)
            if part in lora.parts()
        ],
    }
    if artifact.build.ignore_tensors:
        found["ignore_tensors"] = artifact.build.ignore_tensors
    for embedding in model.embeddings(part):
        entry = {"source": embedding.file.name, "token": embedding.token, "digest": digests.of_file(embedding.file)}
        found.setdefault("embeddings", []).append(entry)
    return found


def of_component(artifact: Artifact, digest: str | None) -> dict[str, Any]:
    """Returns a component's sources, with the digest of the tensors that they come to. A tokenizer has none."""
    if artifact.kind == "tokenizer":
        return {"sources": [source_entry(artifact.model.part(artifact.declared.part).location, artifact)]}
    found = of_weights(artifact)
    if artifact.quantization:
        from modelkiln.stages.quantization import origin_of_ranges

        found |= {"quantization": artifact.quantization, "calibration": artifact.get(origin_of_ranges)}
    return found | {"digest": digest}


def of_graph(artifact: Artifact, optimized: Step, scan: Scan) -> Stats:
    """Returns the settings and the libraries that an optimized graph was made with."""
    facts: dict[str, Any] = {}
    for step in (*optimized.needs, optimized):
        facts |= scan.action(step).inputs
    settings = {name: facts[name] for name in (*_GRAPH_SETTINGS, *registry().options) if facts.get(name) is not None}
    if artifact.quantization:
        settings |= {"quantization": artifact.quantization, "keep_float": artifact.build.keep_float}
    libraries = {name: facts[name] for name in LIBRARIES if facts.get(name)}
    return {"component": artifact.component, "settings": settings, "libraries": libraries}


def own_version() -> dict[str, str | None]:
    return installed.versions("modelkiln")
