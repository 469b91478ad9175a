"""Steps whose outputs hold no weights, and so are shared between checkpoints through the user's cache."""

import os
import shutil
from abc import abstractmethod
from pathlib import Path
from typing import Any

from modelkiln.stages.step import Say, Step
from modelkiln.store import digests, folders, manifest
from modelkiln.store.cache import cache_folder
from modelkiln.store.manifest import Inputs


class CachedStep(Step):
    @abstractmethod
    def make(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        """`produce`, for when the cache has no sound entry."""

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        entry = cache_folder("graphs") / digests.of_json([self.stage, inputs])
        cached = [entry / output.name for output in self.outputs]
        read = self.stamps_of_needs()
        with folders.claimed(entry, lambda: say("waiting for another build of the same graph")) as work:
            record = manifest.read(manifest.path_for(cached[0]))
            if record and record.inputs == inputs and not record.damage(entry):
                say("taken from the cache")
                stats = {**record.stats, "cached": True}
                # `gc` goes by this time.
                os.utime(manifest.path_for(cached[0]))
            else:
                stats = {**self.make(work, inputs, say), "cached": False}
                # Every project would trust this entry, so it must not come from a file that was changing.
                self.require_unchanged(read)
                folders.commit(work, cached, self.stage, inputs, stats)
            for file in cached:
                shutil.copyfile(file, staging / file.name)
        return stats
