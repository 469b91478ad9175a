"""Writes a bundle's files, changing each graph whose signature differs from optimum's."""

import json
from pathlib import Path
from typing import Any

import onnx

from modelkiln.errors import KilnError
from modelkiln.models import find_network
from modelkiln.requests import BundleRequest, IncludedPipeline
from modelkiln.store import copies, open_files
from modelkiln.store.layout import TRITON_CONFIG


def _require_interchangeable(included: IncludedPipeline) -> None:
    # It imports diffusers, which a bundle of one model does not need.
    from modelkiln.runtime import interchange

    if difference := interchange.difference(included.ours, included.theirs):
        raise KilnError(
            f"Model {included.model!r} has {difference}. The bundle's pipeline could therefore not take its weights. "
            "Make that the same as in the main model, or take the model out of `include` and bundle it by itself."
        )


def run(request: BundleRequest, folder: Path) -> dict[str, Any]:
    for included in request.included.value:
        _require_interchangeable(included)
    for name in (*request.configs, *request.files, *request.graphs):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, document in request.configs.items():
        (folder / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8", newline="\n")
    for name, file in request.files.items():
        copies.clone(file.path, folder / name)
    for name, (network, file) in request.graphs.items():
        model = onnx.load(file.path, load_external_data=False)
        if network and (edit := find_network(network).edit_for_bundle):
            edit(model.graph)
        (folder / name).write_bytes(model.SerializeToString())
    for name, (file, places) in request.excerpts.items():
        with open_files.open_shared(file.path) as whole, (folder / name).open("wb") as excerpt:
            for place in places:
                whole.seek(place.offset)
                excerpt.write(whole.read(place.length))
    for name, served in request.triton_models.items():
        # It imports onnxscript, which no other layout needs.
        from modelkiln.stages.bundle import triton

        (folder / name / TRITON_CONFIG).write_text(triton.config_of(name, served), encoding="utf-8", newline="\n")
    stats: dict[str, Any] = {"bytes": sum(file.path.stat().st_size for file in request.files.values())}
    return stats | ({"warning": " ".join(request.warnings)} if request.warnings else {})
