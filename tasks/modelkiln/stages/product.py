"""What sample and bundle share: several of a model's components, with its scheduler."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modelkiln.checkpoints.files import read_json
from modelkiln.stages.compile import Compile
from modelkiln.stages.export import Export
from modelkiln.stages.step import Step
from modelkiln.stages.subject import Context, Subject
from modelkiln.stages.task import Task
from modelkiln.stages.tokenizer import ExportTokenizer


def subject_of(step: Compile) -> Subject:
    assert isinstance(step.export, Export)
    return step.export.subject


class Product(Step):
    def __init__(self, folder: Path, outputs: Sequence[Path], context: Context, members: Mapping[str, Task]) -> None:
        self.context, self.members = context, members
        needs = [step for task in members.values() for step in task.steps]
        needs += [earlier for steps in self.networks(members).values() for earlier in steps[0].needs]
        super().__init__(folder, outputs, needs)

    @staticmethod
    def networks(members: Mapping[str, Task]) -> dict[str, list[Compile]]:
        """Each has a step for each target."""
        for task in members.values():
            if task.problem:
                raise task.problem
        steps = {name: [step for step in task.steps if isinstance(step, Compile)] for name, task in members.items()}
        return {name: each for name, each in steps.items() if each}

    @staticmethod
    def tokenizers(members: Mapping[str, Task]) -> dict[str, ExportTokenizer]:
        return {name: s for name, task in members.items() for s in task.steps if isinstance(s, ExportTokenizer)}

    def pipeline_index(self) -> dict[str, Any]:
        folder = self.context.folder
        return read_json((folder / "model_index.json").path) if folder else {}

    def scheduler_config(self) -> dict[str, Any] | None:
        folder = self.context.folder and self.context.folder / "scheduler"
        if not folder or "scheduler_config.json" not in folder.names():
            return None
        config = read_json((folder / "scheduler_config.json").path)
        if self.context.has("unet"):
            config["prediction_type"] = self.context.prediction_type(self.context.config("unet"))
        return config
