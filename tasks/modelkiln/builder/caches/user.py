"""Keeps graphs and weightless engines in the user cache, where every checkpoint of one architecture finds them."""

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from modelkiln.builder.caches import Cache, Candidate
from modelkiln.builder.step import Step
from modelkiln.store import copies, digests, folders, manifest, slots
from modelkiln.store.cache import cache_folder


def _entry(step: Step, key: str) -> Path:
    """Returns the manifest of an entry, which has a folder to itself."""
    return cache_folder(f"{step.shared_as}s") / digests.of_json([step.stage, key]) / step.manifest_path.name


class UserCache(Cache):
    def serves(self, step: Step) -> bool:
        return step.is_in_user_cache

    def find(self, step: Step, key: str) -> Iterator[Candidate]:
        if (record := manifest.read(entry := _entry(step, key))) and step.is_described_by(record, key):
            os.utime(entry)  # `gc` goes by this time.
            yield Candidate(partial(copies.clone_outputs, record, entry.parent))

    def reserved(self, step: Step, key: str) -> contextlib.AbstractContextManager[None]:
        return slots.alone([step.stage, key], f"waiting for another build of the same {step.shared_as}")

    def store(self, step: Step, replace: bool) -> None:
        # Every project trusts an entry, so none comes from another cache, or from a file that was changing.
        if not (record := manifest.read(step.manifest_path)) or record.stats.get("cached"):
            return
        entry = _entry(step, record.key)
        with folders.claimed(entry.parent) as staging:
            old = manifest.read(entry)
            is_sound = old and step.is_described_by(old, record.key) and not old.damage(entry.parent)
            if (replace or not is_sound) and copies.clone_outputs(record, step.outputs[0].parent, staging):
                outputs = [entry.with_name(output.name) for output in step.outputs]
                folders.commit(staging, outputs, step.stage, record.inputs, record.stats)
