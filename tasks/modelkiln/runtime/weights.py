"""Gives an engine that takes its weights at run time the weights.pb that lies beside it."""

import os
import sys
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from modelkiln.backends import buffers
from modelkiln.backends.base import Binding
from modelkiln.errors import KilnError
from modelkiln.quantize.layout import Layout
from modelkiln.runtime.low_vram import LowVramRunner
from modelkiln.store import digests, manifest, open_files
from modelkiln.store.files import read_small
from modelkiln.store.layout import LAYOUT, WEIGHTS, Region, parse_layout
from modelkiln.util.arrays import numpy_dtype

_CURE = "Build it again, or copy the whole bundle."


class HeldFile:
    """Holds a file open, so that it stays the same when a build puts another in its place."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path, self.digest = path, digest
        self._file, self._lock = open_files.open_shared(path), threading.Lock()
        weakref.finalize(self, self._file.close)
        self._stamp = self._stamp_now()

    def _stamp_now(self) -> tuple[int, int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def _changed(self) -> KilnError:
        return KilnError(f"{self.path} was changed after it was built. {_CURE}")

    def read_at(self, offset: int, data: Any) -> Any:
        room = memoryview(data)
        while len(room):
            if not (length := self._read_some(offset, room)):
                raise self._changed()
            offset, room = offset + length, room[length:]
        return data

    def _read_some(self, offset: int, room: memoryview) -> int:
        if sys.platform != "win32":
            # Processes that are forked from this one share the file's position.
            return os.preadv(self._file.fileno(), [room], offset)
        with self._lock:
            self._file.seek(offset)
            return self._file.readinto(room)

    def is_as_opened(self) -> bool:
        """Says whether nothing has been written to the file, as far as its size and its time of change tell."""
        return self._stamp_now()[:2] == self._stamp[:2]

    def require_unchanged(self) -> None:
        """Refuses a file that has been written to. One that was only renamed, linked or touched is read once more."""
        if (stamp := self._stamp_now()) != self._stamp:
            whole, size = digests.new(), stamp[0]
            for start in range(0, size, digests.PIECE):
                whole.update(self.read_at(start, bytearray(min(digests.PIECE, size - start))))
            if whole.hexdigest() != self.digest:
                raise self._changed()
            self._stamp = stamp


class WeightsFile(HeldFile):
    """Holds a weights.pb open, and knows its layout."""

    def __init__(self, folder: Path, layout_digest: str) -> None:
        """Refuses weights that are not in the layout of this digest."""
        path = folder / WEIGHTS
        record = manifest.read(manifest.path_for(path))
        absent = next((file for file in (path, folder / LAYOUT) if not file.is_file()), None)
        if absent or record is None:
            lacking = f"{absent} is missing" if absent else f"{manifest.path_for(path)} is missing or damaged"
            raise KilnError(f"The engine takes its weights at run time, and {lacking}. {_CURE}")
        self.layout = Layout(read_small(folder / LAYOUT))
        if {record.inputs.get("layout"), self.layout.key()} != {layout_digest}:
            raise KilnError(f"The weights in {folder} have another layout than the engine takes. {_CURE}")
        self.slots, self.regions = parse_layout(self.layout.document), self.layout.regions
        self.digests: dict[str, str] = {}
        super().__init__(path, record.outputs[WEIGHTS]["digest"])

    def read_through(self) -> Iterator[tuple[Region, Any]]:
        """Yields each tensor's bytes and notes their digest. It fails after the last if the file is damaged."""
        whole, end = digests.new(), 0
        buffer = np.empty(max((region.length for region in self.regions), default=0), np.uint8)
        for region in self.regions:
            whole.update(self.read_at(end, bytearray(region.offset - end)))
            data = self.read_at(region.offset, buffer[: region.length])
            whole.update(data)
            self.digests[region.name], end = digests.of_bytes(data), region.offset + region.length
            yield region, data
        if whole.hexdigest() != self.digest:
            raise self._changed()

    def checked(self) -> Self:
        """Reads the file through, for the digests alone."""
        for _ in self.read_through():
            pass
        return self

    def read_into(self, region: Region, data: Any) -> Any:
        """Reads again the bytes that `read_through` gave."""
        if digests.of_bytes(self.read_at(region.offset, data)) != self.digests[region.name]:
            raise self._changed()
        return data


class BoundWeights(ABC):
    """Stands for the weights that an engine reads at each of its sizes, and knows what each tensor now is."""

    reads_its_file = False
    """`write` is given no data for a tensor that `file` has."""
    stages_on_disk = False
    """The new values of a change may not wait in memory."""

    def __init__(self, folder: Path, built: Mapping[str, Any]) -> None:
        self.layout, self.graph = built["layout"], built["graph"]
        self.file = WeightsFile(folder, self.layout)
        self.slot_of = {name: slot for slot in self.file.slots for name in slot.parts or [slot.name]}
        self.digests: dict[str, str | None] = {}
        self.is_whole = True
        """This is False from the first write of a change to the last."""

    @abstractmethod
    def write(self, region: Region, data: Any, digest: str) -> None:
        """Gives a tensor new bytes, which have this digest."""

    @abstractmethod
    def read(self, name: str) -> Any:
        """Returns the current values of a tensor that has a slot to itself."""


class WholeWeights(BoundWeights):
    """Holds all of an engine's weights on its device."""

    def __init__(self, runners: Sequence[Binding], folder: Path, built: Mapping[str, Any]) -> None:
        super().__init__(folder, built)
        self._runners, first = runners, runners[0].bind(self.file.slots)
        others = [runner.bind(self.file.slots, first) for runner in runners[1:]]
        self._copies = [first, *(arrays for arrays in others if arrays is not first)]
        # The pipeline reads these, and no graph does.
        if unbound := [slot for slot in self.file.slots if not any(slot.name in arrays for arrays in self._copies)]:
            self._copies.append({slot.name: np.empty(slot.shape, numpy_dtype(slot.dtype)) for slot in unbound})
        for region, data in self.file.read_through():
            self.write(region, data, self.file.digests[region.name])

    def write(self, region: Region, data: Any, digest: str) -> None:
        slot = self.slot_of[region.name]
        self.digests[region.name] = None
        for runner in self._runners:
            if isinstance(runner, LowVramRunner):
                runner.unload()  # It has its own copy of the weights while it is loaded.
        for array in (arrays[slot.name] for arrays in self._copies if slot.name in arrays and region.length):
            if region.length < slot.length:
                row = slot.length // slot.shape[0]
                array = array[(region.offset - slot.offset) // row :][: region.length // row]
            buffers.fill(array, data.view(numpy_dtype(region.dtype)).reshape(tuple(array.shape)))
        self.digests[region.name] = digest

    def read(self, name: str) -> Any:
        return next(arrays[name] for arrays in self._copies if name in arrays)
