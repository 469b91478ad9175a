"""Steps whose outputs hold no weights, and so are also shared between checkpoints, through the user's cache."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

from modelkiln.progress import Say
from modelkiln.stages.shared import SharedStep
from modelkiln.store import digests, folders, manifest
from modelkiln.store.cache import cache_folder
from modelkiln.store.manifest import Inputs


class GraphStep(SharedStep):
    def make(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        """`produce`, for when no cache has it."""
        order = self.order(inputs)
        return self.work(self.stage, order.request, staging, order.memory, say)

    def _entry(self, inputs: Inputs) -> Path:
        return cache_folder("graphs") / digests.of_json([self.stage, inputs])

    def _copy(self, entry: Path, staging: Path, inputs: Inputs) -> dict[str, Any] | None:
        """For the holder of the entry's lock. None if it is not sound."""
        record = manifest.read(path := manifest.path_for(entry / self.outputs[0].name))
        if record is None or record.inputs != inputs or record.damage(entry):
            return None
        for output in self.outputs:
            shutil.copyfile(entry / output.name, staging / output.name)
        os.utime(path)  # `gc` goes by this time.
        return {**record.stats, "cached": True}

    def take(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any] | None:
        stats = None
        if (entry := self._entry(inputs)).is_dir():
            with folders.claimed(entry, lambda: say("waiting for another build of the same graph")):
                stats = self._copy(entry, staging, inputs)
        return stats or super().take(staging, inputs, say)

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        entry, read = self._entry(inputs), self.stamps_of_needs()
        with folders.claimed(entry, lambda: say("waiting for another build of the same graph")) as work:
            if stats := self._copy(entry, staging, inputs):
                say(f"{self.label} taken from the cache")
                return stats
            started = time.monotonic()
            stats = {**self.make(work, inputs, say), "cached": False}
            stats["seconds"] = round(time.monotonic() - started, 3)
            # Every project would trust this entry, so it must not come from a file that was changing.
            self.require_unchanged(read)
            folders.commit(work, [entry / output.name for output in self.outputs], self.stage, inputs, stats)
            self._copy(entry, staging, inputs)
        return stats
