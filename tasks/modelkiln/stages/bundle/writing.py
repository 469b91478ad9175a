"""Stages the files of a bundle, but for those that its folder has already."""

import json
from collections.abc import Iterator
from pathlib import Path

from modelkiln.builder.step import Stats
from modelkiln.models import find_network
from modelkiln.stages.bundle.changes import changes
from modelkiln.stages.bundle.contents import BundleRequest
from modelkiln.stages.bundle.gate import Excerpt
from modelkiln.store import bundle_folders, copies, digests, open_files
from modelkiln.store.files import read_json
from modelkiln.store.layout import BUNDLE, TRITON_CONFIG
from modelkiln.util import progress


def _answers(excerpt: Excerpt) -> bytes:
    if excerpt.field is None:
        return excerpt.file.path.read_bytes()
    return json.dumps(read_json(excerpt.file.path)["answers"][excerpt.field]).encode()


def _small_files(request: BundleRequest) -> Iterator[tuple[str, bytes]]:
    """Yields the files that are no copies."""
    for name, document in request.configs.items():
        yield name, (json.dumps(document, indent=2) + "\n").encode()
    yield from ((name, _answers(excerpt)) for name, excerpt in request.answers.items())
    for name, (network, file) in request.graphs.items():
        import onnx

        model = onnx.load(file.path, load_external_data=False)
        if network and (edit := find_network(network).edit_for_bundle):
            edit(model.graph)
        yield name, model.SerializeToString()
    for name, (file, regions) in request.excerpts.items():
        with open_files.open_shared(file.path) as whole:
            parts = []
            for region in regions:
                whole.seek(region.offset)
                parts.append(whole.read(region.length))
        yield name, b"".join(parts)
    for name, served in request.triton_models.items():
        # It imports onnxscript, which no other layout needs.
        from modelkiln.stages.bundle.triton import config_of

        yield f"{name}/{TRITON_CONFIG}", config_of(name, served).encode()


def write(request: BundleRequest, staging: Path) -> Stats:
    small = dict(_small_files(request))
    coming = {name: digests.of_file(file.path) for name, file in request.files.items()}
    coming |= {name: digests.of_bytes(data) for name, data in small.items()}
    unchanged = bundle_folders.unchanged(staging.parent, coming)
    for name in coming.keys() - unchanged.keys():
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        if name in small:
            (staging / name).write_bytes(small[name])
        else:
            copies.clone(request.files[name].path, staging / name)
    for line in changes(staging.parent, request.configs[BUNDLE], coming):
        progress.info(line)
    for fault in request.faults.value:
        progress.warn(fault)
    stats: Stats = {"bytes": sum(file.path.stat().st_size for file in request.files.values()), "unchanged": unchanged}
    if request.warnings:
        stats["warning"] = " ".join(request.warnings)
    if request.broken:
        outcomes = " ".join(f"Model {name!r} {outcome}." for name, outcome in request.broken.items())
        stats["failure"] = f"{outcomes} The rest is bundled. Mend what has failed, and run again."
    return stats
