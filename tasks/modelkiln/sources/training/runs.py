"""Knows the checkpoints that a training run saves: which parts one has, and whether it is whole."""

import fnmatch
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from modelkiln.errors import KilnError, explain
from modelkiln.models import registry
from modelkiln.sources import folder
from modelkiln.sources.trees import ListedTree, Location
from modelkiln.weights.formats.index import header_of

EMA_SUFFIX = "_ema"
WRITTEN_LAST = ("random_states_*.pkl", "rng_state*.pth")
"""accelerate and transformers' Trainer write these files after all the weights of a checkpoint."""


def numbered(names: Sequence[str], pattern: str) -> list[str]:
    """Returns the names that match a pattern with numbers where it has stars, the highest first."""
    found = {}
    expression = re.compile("(.*?)".join(map(re.escape, re.split(r"\*+", pattern))))
    for match in filter(None, map(expression.fullmatch, names)):
        numbers = re.findall(r"[0-9]+", " ".join(match.groups()))
        if numbers and not match[0].startswith(".") and not match[0].endswith(("tmp", ".part", ".partial")):
            found[match[0]] = list(map(int, numbers))
    return sorted(found, key=lambda name: (found[name], -len(name), name), reverse=True)


def _written_last(checkpoint: Location) -> list[str]:
    names = checkpoint.names()
    return [name for pattern in WRITTEN_LAST for name in fnmatch.filter(names, pattern)]


def own_files(checkpoint: Location) -> list[str]:
    """Returns a checkpoint's weights files, without accelerate's second copies of parts, which have the usual names."""
    return [name for name in folder.weight_files(checkpoint) if not folder.has_usual_name(re.sub(r"_\d+\.", ".", name))]


def folders_of_weights(checkpoint: Location) -> list[str]:
    return [name for name in checkpoint.names() if folder.weight_files(checkpoint / name)]


def trained_parts(location: Location) -> list[str]:
    """Returns the parts that a trainer's checkpoint has folders for, or none if it is no such checkpoint."""
    if folder.weight_files(location) and not _written_last(location):
        return []  # It is a single file, which has been published with some parts' folders.
    folders = {name: name.removesuffix(EMA_SUFFIX) for name in location.names() if not (location / name).is_file()}
    names = set(folders.values()) & set(registry().parts)
    if not any("config.json" in (location / name).names() for name, part in folders.items() if part in names):
        return []
    others = own_files(location)
    others += [name for name, part in folders.items() if part not in names and folder.has_weights(location / name)]
    if others:
        raise KilnError(
            f"{location} has {others[0]}, which is no part of a known pipeline. To go without it, name the other parts "
            f'one by one, as in {min(names)} = "{location}".'
        )
    return sorted(names)


def _entries(checkpoint: Location) -> set[str]:
    """Returns the names of a checkpoint's weights and indexes, without numbers, as a name may have the step in it."""
    files = [*folder.weight_files(checkpoint), *fnmatch.filter(checkpoint.names(), "*index.json")]
    return {*folders_of_weights(checkpoint), *(re.sub(r"[0-9]+", "N", name) for name in files)}


def whole_files(location: Location, is_checkpoint: bool = False) -> list[Path]:
    """Returns the weights files of a part's folder or of a checkpoint's top, or refuses a partial one."""
    files = [(location / name).path for name in folder.weight_files(location) if not name.endswith(".onnx")]
    is_part = "config.json" in location.names() and (not is_checkpoint or folder.has_weights(location))
    if is_part or (not is_checkpoint and any("-of-" in file.name for file in files)):
        files = list(folder.network_part(location, None).files)
    for file in files:
        header_of(file)
    return files


def _saved_at(checkpoint: Location) -> int:
    """Returns when a checkpoint was written. A folder's own time would change with any file that a user removes."""
    if checkpoint.is_file():
        return checkpoint.path.stat().st_mtime_ns
    if not (files := [checkpoint / name for name in _written_last(checkpoint)]):
        folders = [checkpoint, *(checkpoint / name for name in folders_of_weights(checkpoint))]
        files = [location / name for location in folders for name in folder.weight_files(location)]
    return max((file.path.stat().st_mtime_ns for file in files), default=0)


def first_sentence(error: Exception) -> str:
    return str(explain(error)).partition(". ")[0].rstrip(".")


class TrainingRun:
    """Holds the checkpoints in a folder that match a pattern, the highest first."""

    def __init__(self, location: Location, pattern: str) -> None:
        self.folder, self.pattern = location, pattern
        self.checkpoints = [location / name for name in numbered(location.names(), pattern)]

    @cached_property
    def _oldest_finished(self) -> int:
        """Returns the index of the oldest checkpoint that has random states, or -1."""
        indices = reversed(range(len(self.checkpoints)))
        return next((index for index in indices if _written_last(self.checkpoints[index])), -1)

    def _require_whole(self, index: int) -> None:
        checkpoint = self.checkpoints[index]
        if checkpoint.is_file():
            if checkpoint.path.suffix != ".onnx":
                header_of(checkpoint.path)
            return
        if not (entries := _entries(checkpoint)):
            raise KilnError("it has no weights yet")
        if not _written_last(checkpoint):
            if index < self._oldest_finished:
                raise KilnError("the trainer has not yet written its random states, which come last")
            previous = self.checkpoints[index + 1 : index + 2]
            expected = {name.removesuffix(EMA_SUFFIX) for name in entries}.union(*map(_entries, previous))
            if absent := sorted(expected - entries):
                raise KilnError(f"it has no {absent[0]} yet")
        whole_files(checkpoint, is_checkpoint=True)
        for name in checkpoint.names():
            whole_files(checkpoint / name)

    def why_not_whole(self, index: int) -> str | None:
        try:
            # A commit on the hub is whole.
            if not isinstance(self.folder.tree, ListedTree):
                self._require_whole(index)
        except (KilnError, OSError) as error:
            return first_sentence(error)
        return None

    def saved_after(self, time: int) -> Location | None:
        """Returns a whole checkpoint that was written after a time. A new run in the folder may have any number."""
        for index, checkpoint in enumerate(self.checkpoints):
            if _saved_at(checkpoint) > time and self.why_not_whole(index) is None:
                return checkpoint
        return None
