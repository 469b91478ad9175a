"""An existing ONNX file as a source. It needs no trace, and `export` gathers its weights into one file."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.checkpoints.files import refuse_impostor, require_file
from modelkiln.checkpoints.trees import Place
from modelkiln.config.settings import Build
from modelkiln.config.values import Range
from modelkiln.errors import KilnError, suggest
from modelkiln.models.declaration import AXES
from modelkiln.progress import Say
from modelkiln.stages import checkpoint
from modelkiln.stages.exported import Exported, Shapes
from modelkiln.stages.step import Pending, Step
from modelkiln.store import digests, folders
from modelkiln.store.layout import GRAPH, OPTIMIZED_GRAPH, WEIGHTS
from modelkiln.store.manifest import Inputs


def _memory(graph: Path) -> int:
    return 300_000_000 + 3 * graph.stat().st_size


def _digest(place: Place) -> str:
    if place.tree.awaits([place.path]):
        raise Pending(f"{place} has not been downloaded yet")
    require_file(place.path)
    return digests.of_file(place.path)


class OnnxCheckpoint(Step):
    stage = "checkpoint"

    def __init__(self, folder: Path, place: Place) -> None:
        super().__init__(folder, [folder / checkpoint.FILE_NAME])
        self.place = place

    def sources(self) -> Sequence[Path]:
        return [self.place.path]

    def check(self) -> None:
        if self.place.path.resolve().is_relative_to(self.folder.resolve()):
            raise KilnError(f"{self.place} lies where its own outputs go. Move it out of {self.folder}.")

    def fetch(self, say: Say) -> None:
        self.place.tree.fetch([self.place.path], say)

    def inputs(self) -> Inputs:
        return {"the ONNX file": _digest(self.place), "recipe": installed.recipe("workers/onnx_source.py")}

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        path = self.place.path
        with path.open("rb") as file:
            refuse_impostor(path, file.read(256))
        with self.reading([path], inputs):
            found = self.work("onnx_source", {"source": str(path), "gather": False}, staging, _memory(path), say)
        (staging / checkpoint.FILE_NAME).write_text(
            json.dumps({"format": checkpoint.FORMAT, **found}), encoding="utf-8"
        )
        return {}

    def findings(self) -> dict[str, Any]:
        """The graph's inputs, and the files that hold its weights."""
        document: dict[str, Any] = json.loads(self.sound_output(checkpoint.FILE_NAME))
        return document


class OnnxExport(Exported):
    def __init__(self, folder: Path, source: OnnxCheckpoint, build: Build) -> None:
        super().__init__(folder, [folder / GRAPH, folder / WEIGHTS], [source])
        self.source, self.build, self.shapes_setting = source, build, build.shapes
        self.sizes = {axis: getattr(build, axis) for axis in AXES if getattr(build, axis)}

    def _data_files(self) -> dict[str, Place]:
        return {name: self.source.place.parent / name for name in self.source.findings()["files"]}

    def fetch(self, say: Say) -> None:
        self.source.place.tree.fetch([place.path for place in self._data_files().values()], say)

    def inputs(self) -> Inputs:
        data = digests.of_json({name: _digest(place) for name, place in self._data_files().items()})
        return {**self.source.inputs(), "its weights": data, **installed.versions("onnx-ir")}

    def size(self) -> int:
        return int(self.source.findings()["bytes"])

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        path = self.source.place.path
        folders.require_space(staging, self.size(), WEIGHTS)
        with self.reading([path, *(place.path for place in self._data_files().values())], inputs):
            self.work("onnx_source", {"source": str(path), "gather": True}, staging, _memory(path), say)
        return {"bytes": (staging / WEIGHTS).stat().st_size}

    def before_commit(self, staging: Path) -> None:
        # The graph holds the layout, and no graph may sit beside a weights.pb of another.
        old = self.folder / GRAPH
        if not old.is_file() or digests.of_file(old) != digests.read_whole(staging / GRAPH):
            (self.folder / OPTIMIZED_GRAPH).unlink(missing_ok=True)

    def input_shapes(self) -> Shapes:
        inputs: dict[str, list[Any]] = self.source.findings()["inputs"]
        given = {**self.sizes, **(self.build.shapes or {})}
        symbols = sorted({dim for dims in inputs.values() for dim in dims if isinstance(dim, str)})
        for name in self.build.shapes or {}:
            if name not in (known := [*inputs, *symbols]):
                raise KilnError(
                    f"shapes: {self.source.place} has no input or dimension {name!r}. {suggest(name, known)}"
                )
        shapes = {name: _resolve(name, dims, given) for name, dims in inputs.items()}
        return {name: [[size[corner] for size in sizes] for corner in range(3)] for name, sizes in shapes.items()}


def _resolve(name: str, dims: list[Any], given: dict[str, Any]) -> list[Range]:
    if isinstance(whole := given.get(name), list):
        if len(whole) != len(dims) or any(
            isinstance(dim, int) and size != Range.fixed(dim) for dim, size in zip(dims, whole, strict=True)
        ):
            raise KilnError(
                f"shapes: the input {name} is {dims}, and [{', '.join(map(str, whole))}] does not fit that."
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
