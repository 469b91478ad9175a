"""Reads from the manifests around an engine where its weights came from, and what `verify` has found."""

from pathlib import Path
from typing import Any

from modelkiln.store import manifest
from modelkiln.store.layout import WEIGHTS
from modelkiln.store.manifest import Manifest

Report = dict[str, Any]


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


def verdict_on(path: Path, record: Manifest, weights: str | None) -> Report | None:
    """Returns what `verify` has found of an engine, or of the graph and the weights that it was compiled from."""
    found = manifest.read(manifest.path_for(manifest.findings_beside(path, "verify")))
    if not found or (found.inputs.get("graph"), found.inputs.get("weights")) != (record.inputs.get("graph"), weights):
        return None
    verdict: Report = {name: found.stats[name] for name in ("onnx", "engine") if name in found.stats}
    if found.inputs.get("engine") != record.outputs[path.name]["digest"]:
        return verdict | {"engine": {"result": "not run", "why": "it has been compiled again since"}}
    # A quantized engine may also fail by its single layers.
    if (failure := found.stats.get("failure")) and all(check["result"] != "failed" for check in verdict.values()):
        verdict["engine"] = {"result": "failed", "why": failure}
    return verdict
