"""Reads what an engine or a bundle was built from, with no project and no checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.backends.base import figures_in
from modelkiln.errors import KilnError
from modelkiln.runtime import bundles
from modelkiln.store import manifest
from modelkiln.store.manifest import Manifest
from modelkiln.store.provenance import Report, findings_on, verdict_in, weights_of

_OF_WEIGHTS = ("sources", "checkpoint_digest", "loras", "embeddings", "ignore_tensors", "digest")
_NO_SETTINGS = ("graph", "layout", "weights", "export_version", "shapes", "output", "version", "compiler version")
"""These inputs of an engine's key are reported in other ways, or mean nothing to a user."""


def _build_of(record: Manifest) -> Report:
    built, graph = record.inputs, record.stats.get("graph_from", {})
    settings = {name: value for name, value in built.items() if name not in _NO_SETTINGS and value is not None}
    compiler = {str(built.get("backend")): built.get("compiler version")}
    return {
        "key": record.key,
        "bytes": record.size,
        "settings": graph.get("settings", {}) | settings,
        "versions": {"modelkiln": record.stats.get("modelkiln"), **graph.get("libraries", {}), **compiler},
        "stats": figures_in(record.stats),
    }


def of_engine(path: Path) -> Report:
    record = manifest.read(manifest.path_for(path))
    if record is None or record.stage != "compile":
        raise KilnError(
            f"{path} is no engine with a sound manifest beside it. Give an engine that modelkiln has built, with its "
            f"{manifest.SUFFIX} file, or a bundle's folder."
        )
    if damage := record.damage(path.parent):
        raise KilnError(f"{damage}, so its manifest does not describe it. Copy or build the engine again.")
    weights, component = weights_of(path, record), record.stats.get("graph_from", {}).get("component")
    found = findings_on(manifest.findings_beside(path, "verify"), record, weights.get("digest"))
    verified = found and verdict_in(found, record.outputs[path.name]["digest"])
    return {"engine": path.name, "component": component, "weights": weights, **_build_of(record), "verified": verified}


def _weights_in(entry: Mapping[str, Any]) -> Report:
    return {name: entry[name] for name in _OF_WEIGHTS if name in entry}


def _report_on(bundle: bundles.Bundle) -> Report:
    document, components = bundle.document, {}
    for name, entry in bundle.components.items():
        engines, verified = {}, entry.get("verified", {})
        if not entry["is_tokenizer"]:
            for path, record in bundle.records(name).items():
                engines[path] = _build_of(record) | {"verified": verified.get(path)}
        components[name] = {"artifact": entry["artifact"], "weights": _weights_in(entry), "engines": engines}
    models = {
        model: {
            name: {"weights": _weights_in(entry), "verified": entry.get("verified", {})}
            for name, entry in own["components"].items()
        }
        for model, own in document.get("models", {}).items()
    }
    heading = {name: document.get(name) for name in ("model", "family", "format", "layout", "modelkiln")}
    return heading | {"components": components, "models": models}


def of_bundle(folder: Path) -> Report:
    return bundles.read(folder, None, _report_on)
