"""Fetches a component's files, checks them, and writes down its config and tensors."""

import json
from pathlib import Path
from typing import NamedTuple

from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Stats, Step
from modelkiln.models.spec import Config
from modelkiln.stages import Stage
from modelkiln.stages.artifact import Artifact
from modelkiln.store.layout import CHECKPOINT, CHECKPOINT_FORMAT
from modelkiln.weights.summary import Tensors

VERSION = 1


class _Request(NamedTuple):
    architecture: str
    config: Config
    prediction_type: str | None
    tensors: Tensors
    shapes: str


def _write(request: _Request, staging: Path) -> Stats:
    document = {
        "format": CHECKPOINT_FORMAT,
        "architecture": request.architecture,
        "config": request.config,
        "prediction_type": request.prediction_type,
        "tensors": {
            name: {"dtype": tensor.dtype, "shape": tensor.shape, "identity": tensor.digest}
            for name, tensor in sorted(request.tensors.by_name.items())
        },
    }
    (staging / CHECKPOINT).write_text(json.dumps(document), encoding="utf-8")
    return {"tensors": len(request.tensors.by_name)}


def notices(artifact: Artifact) -> list[str]:
    return artifact.context.notices


def checkpoint(artifact: Artifact) -> Step:
    model, spec, folder = artifact.model, artifact.spec, artifact.folder

    def action(_: Scan) -> Action:
        tensors, architecture = model.tensors(spec), artifact.network.architecture
        request = _Request(architecture.name, spec.module.config, spec.prediction_type, tensors, tensors.summary.shapes)
        return Action(_write, VERSION, request)

    outputs, sources = [folder / CHECKPOINT], model.files_of(spec)
    return Step("checkpoint", folder, outputs, action, sources=sources, warnings=lambda: model.guesses(spec))


STAGE = Stage("checkpoint", ["component"], checkpoint, notices)
