"""Copies weights into a device's buffers, in a thread of its own, while the device computes."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

from modelkiln.store.slots import free_memory

Read = Callable[[int, Any], None]
"""Fills an array of bytes with a source's, from a position on."""
# torch rounds each pinned allocation up to a power of two.
_CHUNK = 2**26
# The rest is left for inputs, outputs and the libraries' own needs. A CPU's compiler does not report its activations.
_SHARE_OF_A_GPU, _SHARE_OF_THE_HOST = 0.9, 0.5


class HostCopier:
    """Serves the CPU, which reads its weights where they are put, and has finished when a call returns."""

    def room(self) -> int:
        """Returns how much of the device's free memory an engine may take."""
        return int(_SHARE_OF_THE_HOST * free_memory())

    def mark(self) -> Any:
        """Returns an event that follows all the work which this thread has given the device."""

    def finish(self) -> None:
        """Waits for all of the device's work."""

    def hold(self, sources: Mapping[Hashable, int]) -> None:
        """Chooses the sources to have at hand from now on, given their sizes. The first ones are preferred."""

    def forget(self, sources: Collection[Hashable]) -> None:
        """Has these sources read again when they are next copied."""

    def copy(self, read: Read, target: Any, after: Any, source: Hashable = None) -> None:
        """Fills a buffer once the event `after` has passed, and returns when it is full."""
        read(0, target)


@functools.cache
def _pinnable_bytes() -> int:
    # It is asked once, as torch keeps the pinned memory that it is given back.
    return int(_SHARE_OF_THE_HOST * free_memory())


_gpu_copiers: "weakref.WeakSet[GpuCopier]" = weakref.WeakSet()


class GpuCopier(HostCopier):
    """Copies on a second stream, from pinned memory. What the host has no room to pin is read a chunk at a time."""

    def __init__(self, device: str) -> None:
        import torch

        # torch gives out the 32 streams of each priority in turn, so one of the usual priority could be a piece's own.
        self._torch, self._device, self._stream = torch, device, torch.cuda.Stream(device, priority=-1)
        self._pinned: dict[Hashable, list[Any]] = {}
        self._pinned_bytes = 0
        _gpu_copiers.add(self)

    def room(self) -> int:
        self._torch.cuda.empty_cache()
        return int(_SHARE_OF_A_GPU * self._torch.cuda.mem_get_info(self._device)[0])

    def mark(self) -> Any:
        return self._torch.cuda.current_stream(self._device).record_event()

    def finish(self) -> None:
        self._torch.cuda.synchronize(self._device)

    def hold(self, sources: Mapping[Hashable, int]) -> None:
        self._pinned, self._pinned_bytes = {}, 0
        room = _pinnable_bytes() - sum(copier._pinned_bytes for copier in _gpu_copiers)
        for source, size in sources.items():
            if self._pinned_bytes + size <= room:
                self._pinned[source] = []
                self._pinned_bytes += size

    def forget(self, sources: Collection[Hashable]) -> None:
        self._pinned |= {source: [] for source in sources if source in self._pinned}

    def _chunks(self, read: Read, size: int) -> Iterator[Any]:
        for start in range(0, size, _CHUNK):
            # torch gives a chunk out again only when the copy that reads it has finished.
            chunk = self._torch.empty(min(_CHUNK, size - start), dtype=self._torch.uint8, pin_memory=True)
            read(start, chunk.numpy())
            yield chunk

    def copy(self, read: Read, target: Any, after: Any, source: Hashable = None) -> None:
        if source in self._pinned and not self._pinned[source]:
            self._pinned[source] = list(self._chunks(read, len(target)))
        # This thread waits, and not the stream, so that it never reads more than one buffer ahead of the GPU.
        after.synchronize()
        chunks = self._pinned.get(source) or self._chunks(read, len(target))
        try:
            with self._torch.cuda.stream(self._stream):
                for index, chunk in enumerate(chunks):
                    target[index * _CHUNK :][: len(chunk)].copy_(chunk, non_blocking=True)
        finally:
            self._stream.synchronize()


def copier_for(device: str) -> HostCopier:
    return HostCopier() if device == "cpu" else GpuCopier(device)
