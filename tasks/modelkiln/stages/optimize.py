"""optimize: a simpler graph over the same weights.pb."""

from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.stages.cached import CachedStep
from modelkiln.stages.step import Say
from modelkiln.stages.trace import Trace
from modelkiln.store.layout import GRAPH, OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_MEMORY = 600_000_000


class Optimize(CachedStep):
    stage = "optimize"

    def __init__(self, folder: Path, trace: Trace) -> None:
        super().__init__(folder, [folder / OPTIMIZED_GRAPH], [trace])
        self.trace = trace

    def inputs(self) -> Inputs:
        return {
            "graph": self.trace.output_digest(GRAPH),
            **installed.versions("onnx", "onnx-ir", "onnxscript"),
            "recipe": installed.recipe("workers/optimize.py"),
        }

    def make(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        return self.work("optimize", {"graph": str(self.folder / GRAPH)}, staging, _MEMORY, say)
