"""Keeps graphs and weightless engines in the user cache, where every checkpoint of one architecture finds them."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from modelkiln.builder.step import Action, Stats, Step
from modelkiln.store import digests, folders, manifest
from modelkiln.store.cache import cache_folder
from modelkiln.util import progress


class Entry:
    def __init__(self, step: Step, action: Action) -> None:
        self._kind = step.shared_as
        self.folder = cache_folder(f"{self._kind}s") / digests.of_json([step.stage, action.key])
        self._stage, self._action, self._names = step.stage, action, [output.name for output in step.outputs]

    @contextlib.contextmanager
    def claimed(self) -> Iterator[Path]:
        waiting = f"waiting for another build of the same {self._kind}"
        with folders.claimed(self.folder, lambda: progress.info(waiting)) as work:
            yield work

    def copy_to(self, staging: Path) -> Stats | None:
        """Copies a claimed entry's files. Returns None if it is not sound."""
        record = manifest.read(path := manifest.path_for(self.folder / self._names[0]))
        if record is None or record.key != self._action.key or record.damage(self.folder):
            return None
        for name in self._names:
            shutil.copyfile(self.folder / name, staging / name)
        os.utime(path)  # `gc` goes by this time.
        return {**record.stats, "cached": True}

    def store(self, work: Path, stats: Stats, staging: Path) -> None:
        """Commits the files in `work` to a claimed entry, and copies them to `staging`."""
        for name in self._names:
            shutil.copyfile(work / name, staging / name)
        folders.commit(work, [self.folder / name for name in self._names], self._stage, self._action.inputs, stats)
