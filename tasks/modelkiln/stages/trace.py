"""trace: the graph and the layout of its weights, from the config alone."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.checkpoints import defaults
from modelkiln.checkpoints.code import code_of
from modelkiln.cluster.nodes import Node
from modelkiln.errors import KilnError
from modelkiln.progress import Say
from modelkiln.stages.checkpoint import Checkpoint
from modelkiln.stages.graph_step import GraphStep
from modelkiln.stages.shared import Order
from modelkiln.store import digests, folders, manifest
from modelkiln.store.layout import GRAPH, LAYOUT, OPTIMIZED_GRAPH, WEIGHTS, Slot, parse_layout
from modelkiln.store.manifest import Inputs

_MEMORY = 1_200_000_000
# By digest: the models of one architecture share theirs.
_layouts: dict[str, list[Slot]] = {}


class Trace(GraphStep):
    stage = "trace"

    def __init__(self, folder: Path, checkpoint: Checkpoint, precision: str) -> None:
        super().__init__(folder, [folder / GRAPH, folder / LAYOUT])
        self.subject, self.precision = checkpoint.subject, precision
        self._checkpoint, self._declaration = checkpoint, self.subject.network.declaration
        self._code_files = code_of(Path(self._declaration["file"])).files if self._declaration else []

    @cached_property
    def settings(self) -> dict[str, Any]:
        build, network = self.subject.build, self.subject.network
        by_default = network.keep_fp32_in_fp16 if self.precision == "fp16" else ()
        kept = by_default if build.keep_fp32 is None else build.keep_fp32
        return {
            "precision": self.precision,
            "keep_fp32": [] if self.precision == "fp32" else sorted(kept),
            # ONNX defines bf16 convolutions only from opset 22.
            "opset": build.opset or (22 if self.precision == "bf16" else 18),
        }

    @cached_property
    def options(self) -> dict[str, Any]:
        return {name: getattr(self.subject.build, name) for name in self.subject.network.options}

    def sources(self) -> Sequence[Path]:
        # It reads only the config, so new weights arriving meanwhile do not concern it.
        return [*self._checkpoint.outputs, *self._code_files]

    def check(self) -> None:
        layers = sum(name.startswith("hidden_states.") for name in self.subject.signature.outputs) - 1
        if (skip := self.options.get("clip_skip")) and skip >= layers:
            raise KilnError(f"clip_skip = {skip}, but {self.subject.component.name} has {layers} layers. Lower it.")

    def inputs(self) -> Inputs:
        if self._declaration is None:
            return self._inputs
        code = code_of(Path(self._declaration["file"]))
        declared = {key: value for key, value in self._declaration.items() if key != "file"}
        return {**code.libraries, **self._inputs, **declared, "the module's code": code.digest}

    @cached_property
    def _inputs(self) -> Inputs:
        """All were read when the plan was made."""
        network = self.subject.network
        declared_in = installed.source_file(network.forward.__module__)
        return {
            "network": network.name,
            **{f"config.{key}": value for key, value in self.subject.config.items()},
            **self.settings,
            **self.options,
            **installed.versions("torch", *network.architecture.libraries, "onnx-ir", "onnxscript"),
            "recipe": installed.recipe("workers/trace/*.py", "store/layout.py", "models/declaration.py", declared_in),
        }

    def can_be_made_by(self, node: Node) -> bool:
        return self._declaration is None and node.has_libraries_of(self.inputs())

    def order(self, inputs: Inputs) -> Order:
        subject = self.subject
        request = {
            "network": subject.network.handle,
            "config": subject.config,
            "filled_config": defaults.filled(subject.network.architecture, subject.config),
            "latent_factor": subject.latent_factor,
            "options": self.options,
            **self.settings,
        }
        return Order(request, _MEMORY)

    def make(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        with self.reading(self._code_files, inputs):
            return super().make(staging, inputs, say)

    def before_commit(self, staging: Path) -> None:
        # No graph may ever sit beside a weights.pb of another layout, so the files of any other go first.
        layout = digests.read_whole(staging / LAYOUT)
        weights = manifest.read(manifest.path_for(self.folder / WEIGHTS))
        same = (self.folder / LAYOUT).is_file() and digests.read_whole(self.folder / LAYOUT) == layout
        if not same and not (weights and weights.inputs.get("layout") == layout and not weights.damage(self.folder)):
            for name in (WEIGHTS, OPTIMIZED_GRAPH):
                (self.folder / name).unlink(missing_ok=True)
            folders.sync(self.folder)

    def layout(self) -> tuple[str, list[Slot]]:
        """With its digest."""
        digest = self.output_digest(LAYOUT)
        if digest not in _layouts:
            _layouts[digest] = parse_layout(json.loads(self.sound_output(LAYOUT)))
        return digest, _layouts[digest]
