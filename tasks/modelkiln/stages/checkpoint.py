"""checkpoint: fetches a component's files, checks them, and writes down its config and tensors."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln.progress import Say
from modelkiln.stages.step import Step
from modelkiln.stages.subject import Subject
from modelkiln.store import digests
from modelkiln.store.manifest import Inputs

FILE_NAME = "checkpoint.json"
FORMAT = 1


class Checkpoint(Step):
    stage = "checkpoint"

    def __init__(self, folder: Path, subject: Subject) -> None:
        super().__init__(folder, [folder / FILE_NAME])
        self.subject = subject

    def sources(self) -> Sequence[Path]:
        return self.subject.part.files

    def fetch(self, say: Say) -> None:
        self.subject.part.fetch(say)

    def disk_needed(self) -> int:
        return self.subject.part.place.tree.bytes_awaited(self.subject.part.files)

    def inputs(self) -> Inputs:
        tensors = self.subject.tensors()
        return {
            "architecture": self.subject.network.architecture.name,
            "config": digests.of_json(self.subject.config),
            "prediction_type": self.subject.prediction_type,
            "tensors": {name: tensor.identity for name, tensor in tensors.items()},
            "shapes": digests.of_json([tensors[name].shape for name in sorted(tensors)]),
        }

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        tensors = self.subject.tensors()
        document = {
            "format": FORMAT,
            "architecture": inputs["architecture"],
            "config": self.subject.config,
            "prediction_type": inputs["prediction_type"],
            "tensors": {
                name: {"dtype": tensor.dtype, "shape": tensor.shape, "identity": tensor.identity}
                for name, tensor in sorted(tensors.items())
            },
        }
        (staging / FILE_NAME).write_text(json.dumps(document), encoding="utf-8")
        return {"tensors": len(tensors)}
