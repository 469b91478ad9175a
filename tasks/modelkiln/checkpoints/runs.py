"""Knows the checkpoints that a training run saves: which parts one has, and which is the newest whole one."""

import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

from modelkiln.checkpoints import folder
from modelkiln.checkpoints.index import header_of
from modelkiln.checkpoints.trees import ListedTree, Location
from modelkiln.errors import KilnError, explain
from modelkiln.models import registry

EMA_SUFFIX = "_ema"
WRITTEN_LAST = ("random_states_*.pkl", "rng_state*.pth")
"""accelerate and transformers' Trainer write these after all the weights of a checkpoint."""


class Choice(NamedTuple):
    location: Location
    notice: str


def numbered(names: Sequence[str], pattern: str) -> list[str]:
    """Returns the names that match a pattern with numbers where it has stars, the highest first."""
    found, expression = {}, re.compile("(.*?)".join(map(re.escape, re.split(r"\*+", pattern))))
    for match in filter(None, map(expression.fullmatch, names)):
        numbers = re.findall(r"[0-9]+", " ".join(match.groups()))
        if numbers and not match[0].startswith(".") and not match[0].endswith(("tmp", ".part", ".partial")):
            found[match[0]] = list(map(int, numbers))
    return sorted(found, key=lambda name: (found[name], -len(name), name), reverse=True)


def _has_finished(checkpoint: Location) -> bool:
    return any(fnmatch.filter(checkpoint.names(), pattern) for pattern in WRITTEN_LAST)


def trained_parts(location: Location) -> list[str]:
    """Returns the parts that a trainer's checkpoint has folders for, or none if it is no such checkpoint."""
    if folder.weight_files(location) and not _has_finished(location):
        return []  # It is a single file, which has been published with some parts' folders.
    folders = {name: name.removesuffix(EMA_SUFFIX) for name in location.names() if not (location / name).is_file()}
    names = set(folders.values()) & set(registry().parts)
    if not any("config.json" in (location / name).names() for name, part in folders.items() if part in names):
        return []
    # Under the usual names of weights, accelerate saves a second copy of a part.
    others = [name for name in folder.weight_files(location) if not folder.has_usual_name(re.sub(r"_\d+\.", ".", name))]
    others += [name for name, part in folders.items() if part not in names and folder.has_weights(location / name)]
    if others:
        raise KilnError(
            f"{location} has {others[0]}, which is no part of a known pipeline. To go without it, name the other parts "
            f'one by one, as in {min(names)} = "{location}".'
        )
    return sorted(names)


def _entries(checkpoint: Location) -> set[str]:
    """Returns what holds its weights or lists them. A file's name may have the step in it, so numbers are left out."""
    folders = {name for name in checkpoint.names() if folder.weight_files(checkpoint / name)}
    files = [*folder.weight_files(checkpoint), *fnmatch.filter(checkpoint.names(), "*index.json")]
    return folders | {re.sub(r"[0-9]+", "N", name) for name in files}


def _require_whole(checkpoint: Location, older: Sequence[Location]) -> None:
    if checkpoint.is_file():
        if checkpoint.path.suffix != ".onnx":
            header_of(checkpoint.path)
        return
    if not (entries := _entries(checkpoint)):
        raise KilnError("it has no weights yet")
    if not _has_finished(checkpoint):
        if any(map(_has_finished, older)):
            raise KilnError("the trainer has not yet written its random states, which come last")
        expected = {name.removesuffix(EMA_SUFFIX) for name in entries} | (_entries(older[0]) if older else set())
        if absent := sorted(expected - entries):
            raise KilnError(f"it has no {absent[0]} yet")
    for each in (checkpoint, *(checkpoint / name for name in checkpoint.names())):
        files = [(each / name).path for name in folder.weight_files(each) if not name.endswith(".onnx")]
        is_part = "config.json" in each.names() and (each is not checkpoint or folder.has_weights(each))
        if is_part or (each is not checkpoint and any("-of-" in file.name for file in files)):
            files = list(folder.network_part(each, None).files)
        for file in files:
            header_of(file)


def newest(run: Location, pattern: str) -> Choice:
    candidates, skipped = [run / name for name in numbered(run.names(), pattern)], ""
    for index, each in enumerate(candidates):
        try:
            # A commit on the hub is whole.
            if not isinstance(run.tree, ListedTree):
                _require_whole(each, candidates[index + 1 :])
        except (KilnError, OSError) as error:
            skipped = (
                skipped or f" {each.path.name} is not whole: {str(explain(error)).partition('. ')[0].rstrip('.')}."
            )
        else:
            return Choice(each, f"{pattern} is {each}.{skipped}")
    raise KilnError(
        f"{run / pattern} matches no whole checkpoint with a number.{skipped} Wait for one, or check the path."
    )
