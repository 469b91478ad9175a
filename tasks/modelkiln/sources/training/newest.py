"""Chooses what a pattern stands for: a run's newest whole checkpoint, or the final save that came after it."""

import fnmatch
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models import registry
from modelkiln.models.files import class_in
from modelkiln.sources import folder
from modelkiln.sources.pipeline import lone_folder
from modelkiln.sources.training import runs
from modelkiln.sources.training.runs import EMA_SUFFIX, TrainingRun, first_sentence
from modelkiln.sources.trees import LinkedTree, ListedTree, Location
from modelkiln.store.layout import INDEX
from modelkiln.weights import loras
from modelkiln.weights.formats.index import header_of

_CHECKPOINT_FOLDERS = ("checkpoint-*", "checkpoint*")
_STEP_IN_A_NAME = "-steps-*"


class FinalSave(NamedTuple):
    location: Location
    """The location is laid out as the run's checkpoints are, so the same settings read both."""
    files: list[Path]
    """These files hold the trained weights."""
    is_ema: bool = False
    """The trainer has saved only the average of the weights."""

    @property
    def saved_at(self) -> int:
        return min(file.stat().st_mtime_ns for file in self.files)


def _require_configs(saved: Location, like: Location) -> None:
    if absent := set(fnmatch.filter(like.names(), "*config.json")) - set(saved.names()):
        raise KilnError(f"{saved} has no {min(absent)} yet")


def _require_index(run: Location, files: list[Path]) -> None:
    """Refuses a pipeline whose index, which diffusers writes last, is absent or has been written amid these files."""
    if INDEX not in run.names():
        raise KilnError(f"it has no {INDEX} yet")
    written = (run / INDEX).path.stat().st_mtime_ns
    times = [file.stat().st_mtime_ns for file in files]
    if min(times) <= written < max(times):
        raise KilnError("only some of its weights have been saved again")


def _of_files(location: Location, files: list[Location]) -> FinalSave:
    for file in files:
        header_of(file.path)
    return FinalSave(location, [file.path for file in files])


def _of_parts(run: Location, parts: Mapping[str, Location]) -> FinalSave:
    files = [file for part in parts.values() for file in runs.whole_files(part)]
    return FinalSave(Location(LinkedTree(run.path, parts)), files)


def _is_same_network(first: Location, second: Location) -> bool:
    configs = [first.json("config.json"), second.json("config.json")]
    return None not in configs and len({class_in(config or {}) for config in configs}) == 1


def _like_folders(run: Location, checkpoint: Location, names: list[str]) -> FinalSave | None:
    """Finds the final save of a run whose checkpoints have a folder for each part."""
    averages = [name for name in names if name.endswith(EMA_SUFFIX) and name not in run.names()]
    # With EMA, the average is saved under the part's plain name, and the plain weights are not saved.
    parts = {name: run / name.removesuffix(EMA_SUFFIX) for name in averages} or {name: run / name for name in names}
    if len(names) == 1 and folder.has_weights(run) and _is_same_network(run, checkpoint / names[0]):
        return _of_parts(run, {names[0]: run})
    if not any(part.names() for part in parts.values()):
        return None
    if averages and len(names) != 2 * len(averages):
        return None  # The parts that have no average would come from another step.
    for name, part in parts.items():
        _require_configs(part, checkpoint / name)
    found = _of_parts(run, parts)
    if all(part.path.name in registry().parts and part.json("config.json") for part in parts.values()):
        _require_index(run, found.files)
    if averages:
        plain = {name: checkpoint / name for name in names}
        return FinalSave(Location(LinkedTree(run.path, plain | parts)), found.files, is_ema=True)
    return found._replace(location=run) if INDEX in checkpoint.names() else found


def _like(run: Location, checkpoint: Location) -> FinalSave | None:
    files = runs.own_files(checkpoint)
    if not files and (folders := runs.folders_of_weights(checkpoint)):
        return _like_folders(run, checkpoint, folders)
    files = files or folder.weight_files(checkpoint)
    if not set(files) <= set(run.names()):
        return None
    _require_configs(run, checkpoint)
    return _of_files(run, [run / name for name in files])


def _without_checkpoints(run: Location) -> FinalSave | None:
    """Finds the final save of a run that ended before its first checkpoint."""
    names = run.names()
    if files := [run / name for name in loras.SAVED_AS if name in names]:
        return _of_files(run, files[:1])
    if folder.has_weights(run):
        return _of_parts(run, dict.fromkeys(lone_folder(run, None).parts, run))
    if not (parts := {name: run / name for name in registry().parts if folder.has_weights(run / name)}):
        return None
    found = _of_parts(run, parts)
    _require_index(run, found.files)
    return found


def final_save(run: Location, pattern: str, checkpoint: Location | None) -> FinalSave | None:
    """Returns the final save that goes with a pattern and its newest `checkpoint`, or refuses a partial one."""
    if _STEP_IN_A_NAME in pattern:
        file = run / pattern.replace(_STEP_IN_A_NAME, "")
        return _of_files(file, [file]) if file.path.is_file() else None
    if pattern not in _CHECKPOINT_FOLDERS or (checkpoint and checkpoint.is_file()):
        return None
    return _like(run, checkpoint) if checkpoint else _without_checkpoints(run)


class NewestSave(NamedTuple):
    location: Location
    notice: str
    checkpoint: Location | None
    """The newest whole checkpoint is given even if the final save has been chosen."""
    deciding: list[Path]
    """These files and folders are what was chosen, and the newer checkpoints that were skipped."""


def _current_final_save(run: TrainingRun, checkpoint: Location | None) -> tuple[FinalSave | None, str]:
    """Returns the final save if it is whole and no checkpoint is later, or else a sentence on why it is unused."""
    if isinstance(run.folder.tree, ListedTree):
        return None, ""  # The hub gives no times.
    try:
        final = final_save(run.folder, run.pattern, checkpoint)
        if final and (later := run.saved_after(final.saved_at)):
            return None, f" The final save in {run.folder} is older than {later.path.name}."
    except (KilnError, OSError) as error:
        return None, f" The final save in {run.folder} is not whole: {first_sentence(error)}."
    return final, ""


def newest(folder: Location, pattern: str) -> NewestSave:
    run = TrainingRun(folder, pattern)
    checkpoint, skipped, deciding = None, "", []
    for index, candidate in enumerate(run.checkpoints):
        deciding.append(candidate.path)
        if (why := run.why_not_whole(index)) is None:
            checkpoint = candidate
            break
        skipped = skipped or f" {candidate.path.name} is not whole: {why}."
    final, unusable = _current_final_save(run, checkpoint)
    if final:
        chosen = f"the final save in {folder}"
        if final.is_ema:
            chosen = f"{chosen} for EMA weights, which are all that it has, and {checkpoint} for the others"
        deciding += dict.fromkeys(file if file == final.location.path else file.parent for file in final.files)
        return NewestSave(final.location, f"{pattern} is {chosen}.{skipped}", checkpoint, deciding)
    if checkpoint is None:
        raise KilnError(
            f"{folder / pattern} matches no whole checkpoint with a number.{skipped}{unusable} "
            "Wait for one, or check the path."
        )
    return NewestSave(checkpoint, f"{pattern} is {checkpoint}.{skipped}{unusable}", checkpoint, deciding)
