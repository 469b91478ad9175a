"""bundle: a folder that runs with no checkpoint, in optimum's layout."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.config.settings import Model
from modelkiln.progress import Say
from modelkiln.stages.product import Product, subject_of
from modelkiln.stages.subject import Context
from modelkiln.stages.task import Task
from modelkiln.store import digests, folders, manifest
from modelkiln.store.layout import BUNDLE, BUNDLE_FORMAT, GRAPH, WEIGHTS
from modelkiln.store.manifest import Inputs

_MEMORY = 300_000_000
_CONFIG, _SCHEDULER, _INDEX = "config.json", "scheduler/scheduler_config.json", "model_index.json"


class Bundle(Product):
    stage = "bundle"

    def __init__(self, folder: Path, model: Model, context: Context, built: Mapping[str, Task]) -> None:
        self._copies: dict[str, Path] = {}
        self._graphs: dict[str, Path] = {}
        self._contents: dict[str, dict[str, Any]] = {}
        for name, tokenizer in self.tokenizers(built).items():
            files = [*tokenizer.vocabulary.part.files, *tokenizer.outputs]
            self._copies |= {f"{name}/{file.name}": file for file in files}
            self._contents[name] = {"artifact": name, "engines": [f"{name}/{GRAPH}"]}
        for name, steps in self.networks(built).items():
            self._graphs[f"{name}/{GRAPH}"] = steps[0].optimize.outputs[0]
            self._copies[f"{name}/{WEIGHTS}"] = steps[0].export.outputs[0]
            places = {
                file: f"{name}/{file.parent.name}/{file.name}" for s in steps for file in (*s.outputs, s.manifest_path)
            }
            self._copies |= {place: file for file, place in places.items()}
            self._contents[name] = {"artifact": steps[0].folder.name, "engines": [places[s.outputs[0]] for s in steps]}
        self.context = context
        documents = [BUNDLE, *(f"{name}/{_CONFIG}" for name in self.networks(built))]
        documents += [_SCHEDULER] * bool(self.scheduler_config()) + [_INDEX] * bool(context.folder)
        names = [*documents, *self._graphs, *self._copies]
        super().__init__(folder, [folder / name for name in names], context, built)

    def _documents(self) -> dict[str, Any]:
        documents: dict[str, Any] = {BUNDLE: {"format": BUNDLE_FORMAT, "components": self._contents}}
        index = {key: value for key, value in self.pipeline_index().items() if key != "_name_or_path"}
        for name, steps in self.networks(self.members).items():
            subject = subject_of(steps[0])
            config = {key: value for key, value in subject.full_config.items() if key != "_name_or_path"}
            documents[f"{name}/{_CONFIG}"] = config
        if scheduler := self.scheduler_config():
            documents[_SCHEDULER] = scheduler
        if index:
            # optimum runs no safety checker, and would look for its picture processor.
            documents[_INDEX] = index | {
                key: [None, None] for key in ("safety_checker", "feature_extractor") if key in index
            }
        return documents

    def inputs(self) -> Inputs:
        made = {step.outputs[0]: step.output_digest(step.outputs[0].name) for step in self.needs}
        return {
            "the engines and graphs": digests.of_json([[step.inputs(), made[step.outputs[0]]] for step in self.needs]),
            "the configs": digests.of_json(self._documents()),
            "recipe": installed.recipe("stages/bundle.py", "workers/bundle.py"),
        }

    def disk_needed(self) -> int:
        return sum(step.disk_needed() for step in self.needs)

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        size = sum(file.stat().st_size for file in self._copies.values())
        folders.require_space(staging, size, "the bundle")
        for output in self.outputs:
            (staging / output.relative_to(self.folder)).parent.mkdir(parents=True, exist_ok=True)
        for name, document in self._documents().items():
            (staging / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
        for name, file in self._copies.items():
            shutil.copyfile(file, staging / name)
        self.work("bundle", {"graphs": {name: str(file) for name, file in self._graphs.items()}}, staging, _MEMORY, say)
        return {"bytes": size}

    def before_commit(self, staging: Path) -> None:
        # What the last bundle had and this one has not, and every graph before any weights.pb changes.
        old = manifest.read(self.manifest_path)
        for name in sorted({*(old.outputs if old else ()), *self._graphs}, key=lambda name: name != BUNDLE):
            if self.folder / name not in self.outputs or name in (BUNDLE, *self._graphs):
                (self.folder / name).unlink(missing_ok=True)
                folders.remove_if_empty((self.folder / name).parent)
