"""What all the steps of one plan work with."""

import contextlib
import threading
import weakref
from pathlib import Path

from modelkiln.store import running
from modelkiln.store.cache import cache_root


class Workshop:
    def __init__(self, memory: int | None = None) -> None:
        self.memory = memory
        self._held, self._lock = contextlib.ExitStack(), threading.Lock()
        self._occupied: set[Path] = set()
        weakref.finalize(self, self._held.close)

    def occupy(self, folder: Path) -> None:
        """Keeps `gc` out of this folder and of the user's cache, between steps too."""
        with self._lock:
            for each in {folder, cache_root()} - self._occupied:
                self._held.enter_context(running.marked(each))
                self._occupied.add(each)

    def leave(self) -> None:
        with self._lock:
            self._held.close()
            self._occupied.clear()
