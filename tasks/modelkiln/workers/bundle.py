"""Writes a bundle's files, changing each graph whose signature differs from optimum's."""

import json
from pathlib import Path
from typing import Any

import onnx

from modelkiln.models import find_network
from modelkiln.requests import BundleRequest
from modelkiln.store import copies


def run(request: BundleRequest, folder: Path) -> dict[str, Any]:
    for name in (*request.configs, *request.files, *request.graphs):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, document in request.configs.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
    for name, file in request.files.items():
        copies.clone(file.path, folder / name)
    for name, (network, file) in request.graphs.items():
        model = onnx.load(file.path, load_external_data=False)
        if network and (edit := find_network(network).edit_for_bundle):
            edit(model.graph)
        (folder / name).write_bytes(model.SerializeToString())
    stats: dict[str, Any] = {"bytes": sum(file.path.stat().st_size for file in request.files.values())}
    if request.lacking:
        stats["warning"] = (
            f"The bundle has no {' and no '.join(request.lacking)}, so it cannot draw a picture by itself. "
            'A single file holds none of that: set base = "a diffusers folder or hub id".'
        )
    return stats
