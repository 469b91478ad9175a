"""Takes an existing ONNX file as a source. There is no trace, and `export` gathers the weights into one file."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln import installed
from modelkiln.backends.base import Shapes
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Stats, Step
from modelkiln.config.unused import check_onnx_source
from modelkiln.errors import KilnError, suggest
from modelkiln.graph import GraphFiles
from modelkiln.models import registry
from modelkiln.sources.trees import Location
from modelkiln.stages import Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.stages.checkpoint import notices
from modelkiln.stages.optimize import PlannedGraph, optimize_after
from modelkiln.store import code, digests
from modelkiln.store.files import require_file
from modelkiln.store.keys import File
from modelkiln.store.layout import CHECKPOINT, GRAPH, OPTIMIZED_GRAPH, WEIGHTS
from modelkiln.util.values import Range


class OnnxSourceRequest(NamedTuple):
    onnx_file: File
    data_files: Mapping[str, File] | None
    """With None, the file is only described."""


def _file(location: Location) -> File:
    require_file(location.path)
    return File(location.path, digests.of_file(location.path))


def _request(location: Location, data: list[str] | None) -> OnnxSourceRequest:
    others = {name: location.parent / name for name in data or ()}
    location.tree.require([file.path for file in (location, *others.values())], location)
    onnx_file, data_files = _file(location), {name: _file(other) for name, other in others.items()}
    return OnnxSourceRequest(onnx_file, None if data is None else data_files)


def _action(location: Location, data: list[str] | None) -> Action:
    request = _request(location, data)
    resources = Resources(300_000_000 + 3 * location.path.stat().st_size)
    return Action(__name__, code.digest("graph/onnx_source.py"), request, installed.versions("onnx-ir"), resources)


def _location(artifact: Artifact) -> Location:
    assert artifact.context.settings.source
    return artifact.context.locator.locate(artifact.context.settings.source)


def checkpoint(artifact: Artifact) -> Step:
    settings, location, folder = artifact.context.settings, artifact.get(_location), artifact.folder
    check_onnx_source(settings, str(location))
    refusal = None
    if location.path.resolve().is_relative_to(folder.resolve()):
        refusal = KilnError(f"{location} lies where its own outputs go. Move it out of {folder}.")
    outputs, sources = [folder / CHECKPOINT], [location.path]
    return Step("checkpoint", folder, outputs, lambda _: _action(location, None), sources=sources, refusal=refusal)


def _description(artifact: Artifact, scan: Scan) -> Any:
    return json.loads(scan.content(artifact.get(checkpoint)))


def export(artifact: Artifact) -> Step:
    location, described, folder = artifact.get(_location), artifact.get(checkpoint), artifact.folder

    def displaced(staging: Path) -> list[Path]:
        # The graph holds the layout, and no graph may sit beside a weights.pb of another.
        is_same = (folder / GRAPH).is_file() and digests.of_file(folder / GRAPH) == digests.read_whole(staging / GRAPH)
        return [] if is_same else [folder / OPTIMIZED_GRAPH]

    def action(scan: Scan) -> Action:
        found = _description(artifact, scan)
        asked, own = artifact.build.precision, found["precision"]
        if "precision" in artifact.context.settings.must_apply and asked != own:
            raise KilnError(
                f"precision = {asked}, but an ONNX source keeps its own, and {location} is {own or 'in another'}. "
                "Remove the setting, or export the file in that precision."
            )
        return _action(location, found["files"])

    def disk(scan: Scan) -> int:
        return int(_description(artifact, scan)["bytes"])

    outputs = [folder / GRAPH, folder / WEIGHTS]
    return Step("export", folder, outputs, action, [described], disk=disk, displaced=displaced, reuse="copy")


def original(artifact: Artifact, scan: Scan) -> tuple[OnnxSourceRequest, str | None]:
    """Returns the user's own files, and the precision of the weights in them."""
    found = _description(artifact, scan)
    return _request(artifact.get(_location), found["files"]), found["precision"]


def optimize(artifact: Artifact) -> Step:
    return optimize_after(artifact.get(export), portable=False)


def graph(artifact: Artifact) -> PlannedGraph:
    location, build = artifact.get(_location), artifact.build
    exported, optimized = artifact.get(export), artifact.get(optimize)
    sizes = {axis: build.sizes[axis] for axis in registry().axes if axis in build.sizes}

    def shapes(scan: Scan) -> Shapes:
        inputs: dict[str, list[Any]] = _description(artifact, scan)["inputs"]
        symbols = sorted({dim for dims in inputs.values() for dim in dims if isinstance(dim, str)})
        for name in build.shapes or {}:
            if name not in (known := [*inputs, *symbols]):
                raise KilnError(f"shapes: {location} has no input or dimension {name!r}. {suggest(name, known)}")
        ranges = {name: _resolve(name, dims, {**sizes, **(build.shapes or {})}) for name, dims in inputs.items()}
        return {name: [[size[corner] for size in shape] for corner in range(3)] for name, shape in ranges.items()}

    def files(scan: Scan) -> GraphFiles:
        return GraphFiles(scan.output(exported, WEIGHTS), None, scan.output(optimized))

    return PlannedGraph(exported, optimized, sizes, files, shapes, build.shapes)


def _resolve(name: str, dims: list[Any], given: dict[str, Any]) -> list[Range]:
    if isinstance(whole := given.get(name), list):
        if len(whole) != len(dims) or any(
            isinstance(dim, int) and size != Range.fixed(dim) for dim, size in zip(dims, whole, strict=True)
        ):
            raise KilnError(
                f"shapes: the input {name} is {dims}, and [{', '.join(map(str, whole))}] does not fit that. "
                "Give a size for each dimension, and keep those that are numbers already."
            )
        return whole
    sizes = []
    for dim in dims:
        size = Range.fixed(dim) if isinstance(dim, int) else given.get(dim) or given.get(str(dim).removesuffix("_size"))
        size = size or (Range.fixed(1) if dim in ("batch", "batch_size") else None)
        if not isinstance(size, Range):
            # MIGraphX would silently take it to be 1.
            raise KilnError(
                f"The input {name} is {dims}, and no setting gives the size of {dim or 'its unnamed dimension'}. "
                f'Add shapes = {{ "{name}" = [its sizes] }} to the settings.'
            )
        sizes.append(size)
    return sizes


def run(request: OnnxSourceRequest, folder: Path) -> Stats:
    from modelkiln.graph import onnx_source

    if request.data_files is None:
        onnx_source.describe(request.onnx_file.path, folder)
        return {}
    onnx_source.gather(request.onnx_file.path, request.data_files, folder)
    return {"bytes": (folder / WEIGHTS).stat().st_size}


STAGES = (
    Stage("checkpoint", ["onnx"], checkpoint, notices),
    Stage("export", ["onnx"], export),
    Stage("optimize", ["onnx"], optimize),
)
