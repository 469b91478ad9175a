"""Holds a split engine's weights within a budget, and brings in the others just before their block runs."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modelkiln.backends import buffers, residency
from modelkiln.backends.base import LOW_VRAM, WEIGHTS_MEMORY
from modelkiln.backends.copying import copier_for
from modelkiln.errors import KilnError
from modelkiln.runtime import low_vram
from modelkiln.runtime.kept import KeptResults
from modelkiln.runtime.weights import BoundWeights
from modelkiln.store.chain import Chain, Link
from modelkiln.store.layout import Region, Slot, regions, total_size
from modelkiln.store.slots import free_memory
from modelkiln.util.wording import gigabytes_up, human_size

_LEAST_KEPT, _MOST_KEPT = 64 * 10**6, 4 * 10**9
_engines: "weakref.WeakSet[StreamedWeights]" = weakref.WeakSet()
Names = tuple[str, ...]


class _OnDevice(NamedTuple):
    memory: Any
    slots: Mapping[str, Slot]
    """These say where the resident weights lie in that memory."""
    arrays: Mapping[str, Any]
    buffer: Any
    """The other weights pass through these bytes."""


def make_room(device: str) -> bool:
    """Takes the weights of every split engine that is not running off a device. Says whether there were any."""
    unloaded = [engine.unload() for engine in list(_engines) if engine.device == device]
    return any(unloaded)


class StreamedWeights(BoundWeights):
    """Treats the device's memory as a cache of weights.pb, and of the tensors that a change has put in its place."""

    reads_its_file = True

    def __init__(
        self, chains: Sequence[Chain], device: str, activations: int, folder: Path, built: Mapping[str, Any]
    ) -> None:
        super().__init__(folder, built)
        self.kept, self.copier = KeptResults(), copier_for(device)
        self.device, self._activations, self._is_low_vram = device, activations, bool(built.get(LOW_VRAM.name))
        self._links = [link for chain in chains for link in chain.links]
        self._slots = {slot.name: slot for slot in self.file.slots}
        self._lengths = {name: self._slots[name].length for link in self._links for name in link.weights}
        self._kept_weights = max(sum(self._lengths[name] for name in chain.kept_weights()) for chain in chains)
        self._least = residency.least_bytes(self._links, self._lengths)
        self._budget = round(built[WEIGHTS_MEMORY.name] * 1e9) if built.get(WEIGHTS_MEMORY.name) else None
        if self._budget is not None and self._budget < self._least:
            raise KilnError(
                f"The weights in {folder} need {human_size(self._least)} at once, to copy one block in while another "
                f"runs. Set weights_memory_gb = {gigabytes_up(self._least)} or more, or build a quantization."
            )
        self.stages_on_disk = device == "cpu" and self._budget is not None
        self._lock = threading.RLock()
        self._placed: _OnDevice | None = None
        self._last_read: Any = None
        """After this event, the device has done with all that the buffer has held."""
        self._changed: dict[str, Any] = {}
        self._outdated: set[str] = set()
        self.digests |= self.file.checked().digests
        # A buffer that went back to torch while the GPU was reading it could be given to another stream.
        weakref.finalize(self, _finish, self.copier.finish).atexit = False
        _engines.add(self)
        if self._is_low_vram:
            low_vram.join(self)

    def write(self, region: Region, data: Any, digest: str) -> None:
        with self._lock:
            if data is None:
                self._changed.pop(region.name, None)
            else:
                self._changed[region.name] = data
            self._outdated.add(self.slot_of[region.name].name)
            self.digests[region.name] = digest

    def read(self, name: str) -> Any:
        (slot,) = slots = self._laid_out([name])
        self._read(slots, 0, data := np.empty(slot.length, np.uint8))
        return buffers.views(data, slots)[name]

    def _laid_out(self, names: Sequence[str]) -> list[Slot]:
        found: list[Slot] = []
        for name in names:
            found.append(self._slots[name]._replace(offset=residency.padded(total_size(found))))
        return found

    def _read(self, slots: Sequence[Slot], start: int, data: Any) -> None:
        """Fills an array with the current bytes of some slots, from a position in their layout on."""
        for slot in slots:
            for region, stored in zip(regions([slot]), regions([self._slots[slot.name]]), strict=True):
                first, end = max(region.offset, start), min(region.offset + region.length, start + len(data))
                if first >= end:
                    continue
                skipped, room = first - region.offset, data[first - start : end - start]
                if region.name in self._changed:
                    room[:] = self._changed[region.name][skipped:][: len(room)]
                else:
                    self.file.read_at(stored.offset + skipped, room)
        self.file.require_unchanged()

    def _room(self, weights: int) -> int:
        """Returns the memory that the engine may take. Other split engines leave, if its weights would not fit."""
        if self._is_low_vram:
            low_vram.unload_all()
        free, wanted = self.copier.room(), min(weights, self._budget or weights)
        if free - self._activations < wanted and make_room(self.device):
            free = self.copier.room()
        if free < self._least:
            raise KilnError(
                f"The {'machine' if self.device == 'cpu' else 'GPU'} has room for {human_size(free)} of weights, and "
                f"two blocks of {self.file.path} take {human_size(self._least)}. Free its memory, set split = "
                '"blocks" for the other components too, or build a quantization, such as w8a8 or w4.'
            )
        # The activations' figure is for the largest size, so a smaller call may fit where that would not.
        return max(self._least, min(self._budget or free, free - self._activations))

    def _place(self) -> _OnDevice:
        total = sum(map(residency.padded, self._lengths.values()))
        for_results = min(max(self._kept_weights, _LEAST_KEPT), _MOST_KEPT, free_memory() // 4)
        for_results = for_results if self._kept_weights else 0
        room = self._room(total)
        home = self.device if room >= total + for_results else "cpu"
        if self.device == "cpu":
            for_results = min(for_results, max(room - total, (room - self._least) // 2))
            room -= for_results
        self.kept.limit(for_results, home)
        chosen = residency.within(room, self._links, self._lengths)
        assert chosen
        slots = self._laid_out(chosen.resident)
        memory = buffers.allocate(total_size(slots), self.device)
        buffer, self._last_read = buffers.allocate(chosen.buffer_bytes, self.device), self.copier.mark()
        by_name = {slot.name: slot for slot in slots}
        placed = _OnDevice(memory, by_name, buffers.views(memory, slots), buffer)
        lacking = (_lacking(link, placed) for link in sorted(self._links, key=lambda link: bool(link.kept_for)))
        self.copier.hold({names: total_size(self._laid_out(names)) for names in lacking if names})
        return placed

    def _fill(self, placed: _OnDevice, names: Sequence[str]) -> None:
        self.copier.finish()
        done = self.copier.mark()
        for slot in (placed.slots[name] for name in names if name in placed.slots):
            read = functools.partial(self._read, self._laid_out([slot.name]))
            self.copier.copy(read, placed.memory[slot.offset :][: slot.length], done)

    def unload(self) -> bool:
        """Gives the device's memory back, unless another thread is calling the engine. Says whether it has."""
        if not self._placed or not self._lock.acquire(blocking=False):
            return False
        try:
            self.copier.finish()
            self.kept.move_to_host()
            self.copier.hold({})
            self._placed = None
            self.copier.room()  # That has torch give it back to the driver.
        finally:
            self._lock.release()
        return True

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Has the device hold the current weights, and keeps them there for one call."""
        with self._lock:
            if self._outdated:
                self.copier.finish()
                self.kept.clear()
                if placed := self._placed:
                    self._fill(placed, list(self._outdated))
                    sources = (_lacking(link, placed) for link in self._links)
                    self.copier.forget([names for names in sources if self._outdated.intersection(names)])
                self._outdated.clear()
            if not self._placed:
                self._fill(placed := self._place(), list(placed.slots))
                self._placed = placed
            yield

    def run(self, links: Sequence[Link], run_link: Callable[[int, list[Any]], None]) -> None:
        """Calls a function with each link's position and weights, while the next one's are copied in."""
        placed = self._placed
        assert placed
        lacking = [_lacking(link, placed) for link in links]
        queue = [self._laid_out(names) for names in lacking if names]
        sizes = [residency.padded(total_size(slots)) for slots in queue]

        def copied(turn: int, after: Any) -> dict[str, Any]:
            # The links take the two ends of the buffer in turn.
            start, slots = len(placed.buffer) - sizes[turn] if turn % 2 else 0, queue[turn]
            room, source = placed.buffer[start:][: total_size(slots)], tuple(slot.name for slot in slots)
            self.copier.copy(functools.partial(self._read, slots), room, after, source)
            return buffers.views(room, slots)

        with ThreadPoolExecutor(1) as pool:
            turn, coming = 0, None
            for index, link in enumerate(links):
                if not lacking[index]:
                    run_link(index, [placed.arrays[name] for name in link.weights])
                    continue
                own, coming = coming or pool.submit(copied, turn, self._last_read), None
                turn += 1
                if turn < len(queue) and sizes[turn - 1] + sizes[turn] <= len(placed.buffer):
                    coming = pool.submit(copied, turn, self._last_read)
                arrays = own.result()
                try:
                    run_link(index, [arrays[name] if name in arrays else placed.arrays[name] for name in link.weights])
                finally:
                    self._last_read = self.copier.mark()


def _lacking(link: Link, placed: _OnDevice) -> Names:
    return tuple(name for name in link.weights if name not in placed.slots)


def _finish(wait: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # After a fork or a fault, there is nothing to wait for.
        wait()
