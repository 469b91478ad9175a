"""optimize: a simpler graph over the same weights.pb."""

from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.cluster.nodes import Node
from modelkiln.stages.graph_step import GraphStep
from modelkiln.stages.shared import Order
from modelkiln.stages.step import Pending, Step
from modelkiln.store import manifest
from modelkiln.store.layout import GRAPH, OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_MEMORY = 600_000_000


class Optimize(GraphStep):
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

    def can_be_made_by(self, node: Node) -> bool:
        # The graph of an ONNX source is stored with its weights, which are not worth sending.
        return isinstance(self.trace, GraphStep) and node.has_libraries_of(self.inputs())

    def order(self, inputs: Inputs) -> Order:
        return Order({"graph": str(self.folder / GRAPH), "portable": self.portable}, _MEMORY)
