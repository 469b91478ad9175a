"""optimize: a simpler graph over the same weights.pb."""

from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.stages.cached import CachedStep
from modelkiln.stages.step import Pending, Say, Step
from modelkiln.store import manifest
from modelkiln.store.layout import GRAPH, OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_MEMORY = 600_000_000


class Optimize(CachedStep):
    stage = "optimize"

    def __init__(self, folder: Path, trace: Step, portable: bool = True) -> None:
        """`trace` is the step that writes the graph. One that is not ours need not suit every compiler."""
        super().__init__(folder, [folder / OPTIMIZED_GRAPH], [trace])
        self.trace, self.portable = trace, portable

    def inputs(self) -> Inputs:
        return {
            "graph": self.trace.output_digest(GRAPH),
            **installed.versions("onnx", "onnx-ir", "onnxscript"),
            "recipe": installed.recipe("workers/optimize.py"),
        }

    def interface(self) -> dict[str, Any]:
        """The graph's inputs with their types and dimensions, and its outputs."""
        record = manifest.read(self.manifest_path)
        if record is None:
            raise Pending("optimize must run first")
        found: dict[str, Any] = record.stats["interface"]
        return found

    def make(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        request = {"graph": str(self.folder / GRAPH), "portable": self.portable}
        return self.work("optimize", request, staging, _MEMORY, say)
