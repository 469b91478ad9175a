"""What all the steps of one plan work with."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from pathlib import Path

from modelkiln.backends.placement import Placement, place
from modelkiln.cluster.fleet import Fleet
from modelkiln.config.settings import Project
from modelkiln.sharing.cache import SharedCache
from modelkiln.store import running
from modelkiln.store.cache import cache_root


class Workshop:
    def __init__(self, project: Project, builds: bool) -> None:
        self.memory = project.memory
        self.cache = SharedCache(project.cache) if project.cache else None
        self.fleet = Fleet(project.cluster, may_remember=not builds) if project.cluster else None
        self.place: Callable[[str, str], Placement] = functools.cache(self.fleet.place if self.fleet else place)
        self._held, self._lock = contextlib.ExitStack(), threading.Lock()
        self._turns: dict[Path, threading.Lock] = {}
        self._occupied: set[Path] = set()
        weakref.finalize(self, self._held.close)

    def occupy(self, folder: Path) -> None:
        """Keeps `gc` out of this folder and of the user's cache, between steps too."""
        with self._lock:
            for each in {folder, cache_root()} - self._occupied:
                self._held.enter_context(running.marked(each))
                self._occupied.add(each)

    def turn_at(self, folder: Path) -> threading.Lock:
        """Taken before the folder's own lock, so that this build's threads do not report each other as strangers."""
        return self._turns.setdefault(folder, threading.Lock())

    def leave(self) -> None:
        with self._lock:
            self._held.close()
            self._occupied.clear()
