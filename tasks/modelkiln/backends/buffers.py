"""Holds an engine's runtime weights in one buffer, laid out as weights.pb is."""

import ctypes
import mmap
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelkiln.backends.base import FEWER_WEIGHTS
from modelkiln.errors import KilnError
from modelkiln.store.layout import Slot, total_size
from modelkiln.util.arrays import is_tensor, numpy_dtype, to_torch
from modelkiln.util.dtypes import DTYPES
from modelkiln.util.wording import human_size

_MFD_CLOEXEC = 1


def memory_file() -> int:
    """Returns the descriptor of a new, empty file that lies in memory and has no path."""
    # conda-forge builds Python for an old C library, and so without os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"weights", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _on_device(size: int, device: str) -> Any:
    import torch

    # A tensor or a view that is made in inference mode cannot be written outside it.
    with torch.inference_mode(False):
        return torch.empty(size, dtype=torch.uint8, device=device)


def allocate(size: int, device: str) -> Any:
    """Returns bytes on a device: a NumPy array for "cpu", and otherwise a torch tensor."""
    return np.empty(size, np.uint8) if device == "cpu" else _on_device(size, device)


def views(buffer: Any, slots: Sequence[Slot]) -> dict[str, Any]:
    """Returns each slot's part of some bytes, in its type and shape."""
    if not is_tensor(buffer):
        return {slot.name: np.ndarray(slot.shape, numpy_dtype(slot.dtype), buffer, slot.offset) for slot in slots}
    torch = sys.modules["torch"]
    with torch.inference_mode(False):
        return {
            slot.name: buffer.narrow(0, slot.offset, slot.length)
            .view(getattr(torch, DTYPES[slot.dtype].name))
            .view(slot.shape)
            for slot in slots
        }


def on_host(slots: Sequence[Slot], descriptor: int = -1) -> dict[str, Any]:
    """Returns an array for each slot. Processes that give the same file's descriptor share the memory."""
    # Windows has no fork to keep the memory from, and would reserve a copy's memory twice.
    is_private = descriptor < 0 and sys.platform != "win32"
    buffer = mmap.mmap(descriptor, total_size(slots) or 1, access=mmap.ACCESS_COPY if is_private else mmap.ACCESS_WRITE)
    return views(buffer, slots)


def on_device(slots: Sequence[Slot], device: str) -> dict[str, Any]:
    """Returns a torch tensor for each slot."""
    import torch

    try:
        return views(_on_device(total_size(slots), device), slots)
    except torch.OutOfMemoryError:
        size = human_size(total_size(slots))
        raise KilnError(f"The GPU has no room for {size} of weights. {FEWER_WEIGHTS}") from None


def fill(array: Any, values: Any) -> None:
    """Copies a NumPy array into one that `on_host` or `on_device` gave."""
    if is_tensor(array) and array.is_cuda:
        # A call that was made on another stream may still be reading the old values.
        sys.modules["torch"].cuda.synchronize(array.device)
    array[...] = to_torch(values, "cpu") if is_tensor(array) else values
