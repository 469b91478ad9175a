"""verify: how far the optimized graph and the engine are from PyTorch."""

from pathlib import Path
from typing import Any

from modelkiln.progress import Say
from modelkiln.stages.trial import Trial
from modelkiln.store.manifest import Inputs

# Relative L2 error. bf16 has three bits fewer than fp16, so its bound is eight times fp16's.
TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 8e-2}
_SUBJECTS = {"onnx": "optimized ONNX", "engine": "engine"}


class Verify(Trial):
    stage = "verify"

    def inputs(self) -> Inputs:
        return {
            **super().inputs(),
            "tolerance": self.subject.build.tolerance or TOLERANCES[str(self.compile.precision)],
        }

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        request = {
            "record": self.outputs[0].name,
            "reference": self.reference(),
            "example": self.example(),
            "sizes": self.sizes,
            "graph": str(self.graph),
            "interface": self.compile.optimize.interface(),
            "engine": str(self.engine),
            "not_run": self.why_not_run(),
            "tolerance": inputs["tolerance"],
        }
        return self.work("verify", request, staging, self.memory, say, self.compile.environment)

    def summary(self, stats: dict[str, Any]) -> list[str]:
        return [f"{what}: {stats[key]['result']} ({stats[key]['why']})" for key, what in _SUBJECTS.items()]

    def failure(self, stats: dict[str, Any]) -> str | None:
        failed = next((key for key in _SUBJECTS if stats[key]["result"] == "failed"), None)
        if failed is None:
            return None
        if overflow := stats["overflow"]:
            kept = ", ".join(f'"{each}"' for each in (*self.export.trace.settings["keep_fp32"], overflow["keep_fp32"]))
            cure = (
                f"fp16 overflows first in {overflow['module'] or 'the top module'}, at {overflow['magnitude']:.3g}. "
                f"Set keep_fp32 = [{kept}] under [components.{self.subject.component.name}], or build in bf16."
            )
        elif self.compile.precision == "fp32":
            cure = "Rounding cannot explain that: do not ship it, and please report it."
        else:
            cure = "Verify fp32 too: if that passes, widen some layers with keep_fp32, or raise `tolerance`."
        return f"The {_SUBJECTS[failed]} does not match PyTorch: {stats[failed]['why']}. {cure}"
