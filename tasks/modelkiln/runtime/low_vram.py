"""Holds one engine at a time on the GPU, of those in this process that were loaded with `low_vram`."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from modelkiln.backends import buffers
from modelkiln.backends.base import Binding, Runner
from modelkiln.errors import KilnError
from modelkiln.store import open_files
from modelkiln.store.layout import Slot

_lock = threading.RLock()


class Unloadable(Protocol):
    def unload(self) -> object: ...


_members: weakref.WeakSet[Unloadable] = weakref.WeakSet()


def join(member: Unloadable) -> None:
    with _lock:
        _members.add(member)


def unload_all() -> None:
    with _lock:
        for member in list(_members):
            member.unload()


class LowVramRunner:
    """Loads its engine when it is called, once the others have been unloaded. Runtime weights wait on the host."""

    def __init__(self, path: Path, load: Callable[[Path], Runner]) -> None:
        # Held open, the engine stays the same when a build puts another in its place.
        self._path, self._file, self._load = path, open_files.open_shared(path), load
        weakref.finalize(self, self._file.close)
        self._stamp = self._stamp_now()
        self._slots: Sequence[Slot] = ()
        self._weights: Mapping[str, Any] = {}
        self._runner: Runner | None = None
        with _lock:
            join(self)
            self.device = self._loaded().device

    def _stamp_now(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _load_held(self) -> Runner:
        path = open_files.current_path(self._file, self._path)
        if path and self._stamp_now() == self._stamp:
            runner = self._load(path)
            if open_files.current_path(self._file, self._path) == path:
                return runner
        raise KilnError(f"{self._path} was overwritten while it was in use with low_vram. Load it again.")

    def _loaded(self) -> Runner:
        if self._runner is None:
            unload_all()
            runner = self._load_held()
            for name, array in (cast(Binding, runner).bind(self._slots) if self._slots else {}).items():
                buffers.fill(array, self._weights[name])
            self._runner = runner
        return self._runner

    def unload(self) -> None:
        with _lock:
            if self._runner is not None:
                device, self._runner = self._runner.device, None
                if device != "cpu":
                    # The next engine does not get its memory from torch.
                    sys.modules["torch"].cuda.empty_cache()

    def bind(self, slots: Sequence[Slot], shared: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        self.unload()
        self._slots, self._weights = slots, shared or buffers.on_host(slots)
        return self._weights

    def __call__(self, inputs: Mapping[str, Any]) -> list[Any]:
        with _lock:
            return self._loaded()(inputs)
