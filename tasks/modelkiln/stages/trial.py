"""What verify and bench share: an engine, its graph, and the PyTorch module that they came from."""

from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.stages.compile import Compile, model_inputs
from modelkiln.stages.export import Export
from modelkiln.stages.step import Step
from modelkiln.store.layout import OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_BASE_MEMORY = 1_500_000_000


def findings_beside(tried: Path, stage: str) -> Path:
    return tried.with_name(f"{tried.name}.{stage}.json")


class Trial(Step):
    def __init__(self, compile_step: Compile, export: Export) -> None:
        self.compile, self.export, self.subject = compile_step, export, export.subject
        self.sizes = {axis: size.best for axis, size in self.subject.sizes.items()}
        folder, self.engine = compile_step.folder, compile_step.outputs[0]
        self.has_engine = compile_step.precision in compile_step.backend.precisions
        beside = self.engine if self.has_engine else folder / OPTIMIZED_GRAPH
        needs = [export, compile_step.optimize, *[compile_step] * self.has_engine]
        super().__init__(folder, [findings_beside(beside, self.stage)], needs)

    @property
    def graph(self) -> Path:
        return self.compile.optimize.outputs[0]

    @property
    def memory(self) -> int:
        return _BASE_MEMORY + 6 * self.export.size()

    def why_not_run(self) -> str | None:
        if not self.has_engine:
            return f"{self.compile.backend.name} builds no {self.compile.precision} engine"
        return self.compile.backend.why_not_runnable(self.compile.inputs())

    def inputs(self) -> Inputs:
        return {
            **model_inputs(self.export, self.compile.optimize),
            "engine": self.compile.output_digest(self.engine.name) if self.has_engine else None,
            "engine can run": self.why_not_run() is None,
            **self.sizes,
            **installed.versions("torch", "onnxruntime", *self.subject.network.architecture.libraries),
            "recipe": installed.recipe("workers/verify/*.py", "runtime/rounding.py", "runtime/examples.py"),
        }

    def example(self) -> dict[str, Any]:
        shapes = {tensor.name: tensor.sized(self.sizes) for tensor in self.subject.signature.inputs}
        if self.subject.network.declaration:
            return {"shapes": shapes, "dtypes": {each.name: each.dtype for each in self.subject.signature.inputs}}
        return {"shapes": shapes, "config": self.subject.full_config, "sizes": self.sizes}

    def reference(self) -> dict[str, Any]:
        return {
            "network": self.subject.network.handle,
            "part": self.subject.component.part,
            "weights": self.subject.part.for_the_library(),
            "loras": [[str(lora.place.path), lora.is_peft_folder, lora.scale] for lora in self.subject.loras],
            "options": self.export.trace.options,
        }
