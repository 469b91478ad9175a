"""Finds the newest whole checkpoint among those that a training run has saved."""

import fnmatch
import re
from collections.abc import Sequence
from typing import NamedTuple

from modelkiln.checkpoints import folder
from modelkiln.checkpoints.index import header_of
from modelkiln.checkpoints.trees import ListedTree, Location
from modelkiln.errors import KilnError, explain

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


def has_finished(checkpoint: Location) -> bool:
    return any(fnmatch.filter(checkpoint.names(), pattern) for pattern in WRITTEN_LAST)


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
    if not has_finished(checkpoint):
        if any(map(has_finished, older)):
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
