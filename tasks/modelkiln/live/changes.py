"""Rewrites some tensors of loaded engines: all of them, or on a failure none."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelkiln.runtime.weights import BoundWeights, WeightsFile
from modelkiln.store import folders, memo, slots
from modelkiln.store.layout import Region
from modelkiln.util.threads import in_threads
from modelkiln.weights.arrange import arranged
from modelkiln.weights.expression import Tensor


def _staging(size: int, on_disk: bool) -> Any:
    """Returns room for the new values: in memory or, if they would take over half of what is free, on the disk."""
    if size <= (0 if on_disk else slots.machine_memory()[1] // 2):
        return np.empty(size, np.uint8)
    folders.require_space(Path(tempfile.gettempdir()), size, "the change of weights")
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.uint8, "w+", shape=size)


class StagedWeights:
    """Works out each tensor that differs from an engine's own. Nothing is written until `commit`."""

    def __init__(self, bound: BoundWeights, file: WeightsFile, tensors: Mapping[str, Tensor]) -> None:
        self.bound, self._file, self._tensors = bound, file, tensors
        due = [region for region in file.regions if tensors[region.name].digest != bound.digests[region.name]]
        staged = [region for region in due if not (bound.reads_its_file and self._is_in_file(region))]
        ends = np.cumsum([0, *(region.length for region in staged)])
        rooms = np.split(_staging(int(ends[-1]), bound.stages_on_disk), ends[1:])
        self._due, self._rooms = due, {region.name: room for region, room in zip(staged, rooms, strict=False)}
        in_threads(self._fill, staged, rooms)

    def _is_in_file(self, region: Region) -> bool:
        return self._tensors[region.name].digest == self._file.digests[region.name]

    def _fill(self, region: Region, room: Any) -> None:
        if self._is_in_file(region):
            self._file.read_into(region, room)
            return
        for piece in arranged(region, self._tensors[region.name]):
            room[: len(piece)], room = piece, room[len(piece) :]

    def write(self) -> None:
        for region in self._due:
            self.bound.write(region, self._rooms.get(region.name), self._tensors[region.name].digest)
        self.bound.file = self._file


def commit(changes: Sequence[StagedWeights]) -> None:
    """Writes the changes. If that is interrupted, their engines refuse to run until another change has finished."""
    for change in changes:
        change.bound.is_whole = False
    for change in changes:
        change.write()
    for change in changes:
        change.bound.is_whole = True
    memo.trim()
