"""Chooses what a pattern stands for: a run's newest whole checkpoint, or the final save that came after it."""

from pathlib import Path
from typing import NamedTuple

from modelkiln.errors import KilnError
from modelkiln.sources.training.final_saves import FinalSave, final_save
from modelkiln.sources.training.runs import TrainingRun, first_sentence
from modelkiln.sources.trees import ListedTree, Location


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
