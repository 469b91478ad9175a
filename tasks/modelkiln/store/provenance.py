"""Reads from the manifests around an engine where its weights came from, and what `verify` has found."""

from pathlib import Path
from typing import Any

from modelkiln.store import manifest
from modelkiln.store.layout import WEIGHTS
from modelkiln.store.manifest import Manifest

Report = dict[str, Any]
COMPILED_AGAIN = {"engine": {"result": "not run", "why": "it has been compiled again since"}}


def weights_of(path: Path, record: Manifest) -> Report:
    """Returns what the weights that an engine holds, or would take at run time, were made from."""
    if not record.inputs.get("runtime_weights"):
        return {**record.stats.get("weights_from", {}), "digest": record.inputs.get("weights")}
    if (exported := manifest.read(manifest.path_for(path.parents[1] / WEIGHTS))) is None:
        return {}
    tensors = exported.inputs.get("tensors")
    return {
        **exported.stats.get("weights_from", {}),
        "digest": tensors.get("digest") if isinstance(tensors, dict) else None,
    }


def findings_on(path: Path, engine: Manifest, weights: str | None) -> Manifest | None:
    """Returns the manifest of a file of `verify`, if that is about an engine's graph with these weights."""
    found = manifest.read(manifest.path_for(path))
    is_about = found and (found.inputs.get("graph"), found.inputs.get("weights")) == (
        engine.inputs.get("graph"),
        weights,
    )
    return found if is_about else None


def verdict_in(found: Manifest, engine: str) -> Report:
    """Returns what such findings say of the graph, and of the engine that has this digest."""
    verdict: Report = {name: found.stats[name] for name in ("onnx", "engine") if name in found.stats}
    if found.inputs.get("engine") != engine:
        return verdict | COMPILED_AGAIN
    # A quantized engine may also fail by its single layers.
    if (failure := found.stats.get("failure")) and all(check["result"] != "failed" for check in verdict.values()):
        verdict["engine"] = {"result": "failed", "why": failure}
    return verdict
