"""A tokenizer's two stages. It has no weights and no engine: `export` writes the whole model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.checkpoints.files import require_file
from modelkiln.checkpoints.parts import Part
from modelkiln.config.settings import Build
from modelkiln.progress import Say
from modelkiln.stages import checkpoint
from modelkiln.stages.graph_step import GraphStep
from modelkiln.stages.step import Pending, Step
from modelkiln.store import digests, memo
from modelkiln.store.layout import GRAPH
from modelkiln.store.manifest import Inputs

_MEMORY = 500_000_000


def _content(path: Path) -> str:
    """A digest that reformatting does not change."""
    data = path.read_bytes()
    try:
        return digests.of_json(json.loads(data) if path.suffix == ".json" else data.decode("utf-8-sig").splitlines())
    except (ValueError, RecursionError):
        return digests.of_bytes(data)


class Vocabulary(Step):
    stage = "checkpoint"

    def __init__(self, folder: Path, part: Part) -> None:
        super().__init__(folder, [folder / checkpoint.FILE_NAME])
        self.part = part

    def sources(self) -> Sequence[Path]:
        return self.part.files

    def fetch(self, say: Say) -> None:
        self.part.fetch(say)

    def inputs(self) -> Inputs:
        if self.part.is_awaited():
            raise Pending("its vocabulary has not been fetched yet")
        for file in self.part.files:
            require_file(file)
        return {file.name: memo.remembered(file, "content", _content) for file in self.part.files}

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        document = {"format": checkpoint.FORMAT, "files": inputs}
        (staging / checkpoint.FILE_NAME).write_text(json.dumps(document), encoding="utf-8")
        return {}


class ExportTokenizer(GraphStep):
    stage = "export"

    def __init__(self, folder: Path, vocabulary: Vocabulary, build: Build, length: int) -> None:
        super().__init__(folder, [folder / GRAPH], [vocabulary])
        self.vocabulary = vocabulary
        self.settings = {"sequence_length": length, "padding": build.padding, "offsets": build.offsets}

    def inputs(self) -> Inputs:
        return {
            **self.vocabulary.inputs(),
            **self.settings,
            **installed.versions("onnx", "onnxruntime-extensions", "transformers", "tokenizers", "regex"),
            "recipe": installed.recipe("workers/tokenizer/*.py", "workers/export_tokenizer.py"),
        }

    def make(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        part = self.vocabulary.part
        request = {"vocabulary": str(part.place.path), **self.settings}
        with self.reading(part.files, inputs):
            return self.work("export_tokenizer", request, staging, _MEMORY, say)
