"""bench: an engine's latency and memory beside PyTorch's."""

import json
from pathlib import Path
from typing import Any

from modelkiln.progress import Say
from modelkiln.stages.trial import Trial
from modelkiln.store import slots
from modelkiln.store.manifest import Inputs
from modelkiln.units import human_size

FORMAT = 1


class Bench(Trial):
    stage = "bench"
    always_runs = True

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        if reason := self.why_not_run():
            say(f"the engine cannot run here ({reason}), so this measures the optimized ONNX on the CPU")
        device = "cpu" if reason else self.compile.backend.device(self.compile.target.name)
        types = {name: dtype for name, (dtype, _) in self.compile.optimize.interface()["inputs"].items()}
        ours = {"path": str(self.graph if reason else self.engine), "is_engine": not reason}
        contenders: dict[str, dict[str, Any]] = {
            "optimized ONNX" if reason else self.compile.backend.name: ours,
            "PyTorch": {"reference": self.reference(), "types": types},
        }
        common, gpu = {"example": self.example(), "device": device}, self.compile.gpu
        with slots.gpu(gpu.identity if gpu else None, say):
            results = {
                name: self.work("bench", common | own, staging, self.memory, say, self.compile.environment)
                for name, own in contenders.items()
            }
        document = {"format": FORMAT, "sizes": self.sizes, "results": results}
        (staging / self.outputs[0].name).write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
        return {"results": results}

    def summary(self, stats: dict[str, Any]) -> list[str]:
        results, width = stats["results"], max(map(len, stats["results"]))
        return [
            f"{name:{width}} {each['median_ms']:9.1f} ms {human_size(each['memory_bytes']):>8} on {each['device']}, "
            f"{results['PyTorch']['median_ms'] / each['median_ms']:.2f}× PyTorch's speed (median of {each['runs']})"
            for name, each in results.items()
        ]
