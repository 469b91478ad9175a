"""Keeps the results of the links that read no latents, for inputs that come again."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

from modelkiln.util.arrays import is_tensor

Tensors = Mapping[str, Any]


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _moved(tensors: Tensors, device: str, **options: bool) -> Tensors:
    return {name: tensor.to(device, **options) if is_tensor(tensor) else tensor for name, tensor in tensors.items()}


class KeptResults:
    """Holds results within a bound, and drops first those that were used longest ago."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Tensors] = OrderedDict()
        self._bound, self._home, self.size = 0, "cpu", 0

    def limit(self, bound: int, home: str) -> None:
        """Keeps results on this device from now on, in this many bytes."""
        self._bound, self._home = bound, home
        self._trim(bound)
        for key, tensors in self._entries.items():
            self._entries[key] = _moved(tensors, home)

    def move_to_host(self) -> None:
        self.limit(self._bound, "cpu")

    def _trim(self, size: int) -> None:
        while self._entries and self.size > size:
            self.size -= _size(self._entries.popitem(last=False)[1])

    def clear(self) -> None:
        self._entries, self.size = OrderedDict(), 0

    def get(self, key: Hashable, device: str) -> Tensors | None:
        if key not in self._entries:
            return None
        self._entries.move_to_end(key)
        return _moved(self._entries[key], device)

    def put(self, key: Hashable, tensors: Tensors) -> None:
        if (size := _size(tensors)) <= self._bound:
            self._trim(self._bound - size)
            # MIGraphX's result may be a view of the caller's own input.
            self._entries[key] = _moved(tensors, self._home, copy=True)
            self.size += size
