"""Holds the caches on this machine: the project's other models, and the user cache."""

import contextlib
import glob
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from modelkiln.builder.caches import Cache, Hit
from modelkiln.builder.step import Step
from modelkiln.store import copies, digests, folders, manifest, slots
from modelkiln.store.cache import cache_folder


class TwinCache(Cache):
    """Takes a step's outputs from a twin: another model of the project that has built the very same ones."""

    def serves(self, step: Step) -> bool:
        return step.reuse is not None

    def find(self, step: Step, key: str) -> Iterator[Hit]:
        own_model = step.folder.parent
        inside = step.manifest_path.relative_to(own_model)
        for name in sorted(glob.glob("*", root_dir=own_model.parent)):  # noqa: PTH207 (it leaves out hidden folders)
            path = own_model.parent / name / inside
            if name != own_model.name and (record := manifest.read(path)) and step.is_described_by(record, key):
                fetch = partial(copies.clone_outputs, record, path.parent, may_link=step.reuse == "link")
                yield Hit(fetch, f"model {name!r}, which has the same")

    def reserved(self, step: Step, key: str) -> contextlib.AbstractContextManager[None]:
        waiting = f"waiting for another build, which is making the same {step.outputs[0].name}"
        return slots.alone([str(step.folder.parents[1].resolve()), key], waiting)


def _entry(step: Step, key: str) -> Path:
    """Returns the manifest of an entry, which has a folder to itself."""
    return cache_folder(f"{step.shared_as}s") / digests.of_json([step.stage, key]) / step.manifest_path.name


class UserCache(Cache):
    """Keeps graphs and weightless engines where every checkpoint of one architecture finds them."""

    def serves(self, step: Step) -> bool:
        return step.is_in_user_cache

    def find(self, step: Step, key: str) -> Iterator[Hit]:
        if (record := manifest.read(entry := _entry(step, key))) and step.is_described_by(record, key):
            os.utime(entry)  # `gc` goes by this time.
            yield Hit(partial(copies.clone_outputs, record, entry.parent))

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
