"""sample: a picture drawn by diffusers' own pipeline, through what was built."""

import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from modelkiln import installed
from modelkiln.checkpoints.files import require_file
from modelkiln.config.settings import Model
from modelkiln.errors import KilnError
from modelkiln.progress import Say
from modelkiln.stages.compile import Compile
from modelkiln.stages.product import Product, subject_of
from modelkiln.stages.subject import Context
from modelkiln.stages.task import Task
from modelkiln.store import digests
from modelkiln.store.layout import OPTIMIZED_GRAPH
from modelkiln.store.manifest import Inputs

_BASE_MEMORY = 1_500_000_000
_NOT_DRAWN_WITH = ("vae_encoder", "image_encoder", "safety_checker")


class Sample(Product):
    stage = "sample"

    def __init__(self, folder: Path, model: Model, context: Context, built: Mapping[str, Task]) -> None:
        self.picture, family = model.picture, context.family
        if not family.pipelines:
            raise KilnError(f"Model {model.name!r} has only loose parts, and a picture needs a pipeline. Set source.")
        unused = ("unet",) if self.picture.hint else ("controlnet", "unet_controlled")
        names = [each.name for each in family.components if each.name not in (*_NOT_DRAWN_WITH, *unused)]
        if self.picture.hint and "controlnet" not in built:
            raise KilnError(f'A hint needs a ControlNet, and model {model.name!r} has none. Set controlnet = "…".')
        if absent := [name for name in names if name not in built]:
            raise KilnError(f"A picture needs {', '.join(absent)}, which model {model.name!r} lacks. Set base.")
        members = {name: built[name] for name in names}
        sizes = {name: subject_of(steps[0]).sizes for name, steps in self.networks(members).items()}
        self._denoiser = next(name for name in sizes if name in ("unet", "unet_controlled", "transformer"))
        self.sizes = {axis: size.best for axis, size in sizes[self._denoiser].items()}
        words = "-".join(re.findall(r"[a-z0-9]+", (self.picture.prompt or "").lower()))[:40] or "picture"
        key = digests.of_json([asdict(self.picture) | {"hint": Path(self.picture.hint or "").name}, self.sizes])
        super().__init__(folder, [folder / f"{words}-{key[:8]}.png"], context, members)

    def check(self) -> None:
        if self.picture.prompt is None:
            raise KilnError('A picture needs a prompt. Add prompt="a lighthouse at dawn".')
        self.check_pipeline()
        if self.picture.hint and not Path(self.picture.hint).is_file():
            raise KilnError(f"The hint {self.picture.hint} is not a file. Name a picture, such as a map of edges.")

    def check_pipeline(self) -> None:
        if self.scheduler_config() is None:
            raise KilnError("The model has no scheduler/scheduler_config.json. Restore it, or set base.")
        if (
            self.context.has("unet")
            and self.context.config("unet")["in_channels"] != self.context.config("unet")["out_channels"]
        ):
            raise KilnError("This UNet edits pictures, and `sample` draws from text alone. Use modelkiln.load().")

    def _engine(self, steps: list[Compile]) -> tuple[Compile, str | None]:
        """The first that can run here, or else the first and why it cannot."""
        reasons = [(step, step.backend.why_not_runnable(step.inputs())) for step in steps]
        return next((pair for pair in reasons if pair[1] is None), reasons[0])

    def inputs(self) -> Inputs:
        inputs = {**asdict(self.picture), **self.sizes, "scheduler config": digests.of_json(self.scheduler_config())}
        if self.picture.hint:
            require_file(Path(self.picture.hint))
            inputs["hint"] = digests.of_file(Path(self.picture.hint))
        for name, tokenizer in self.tokenizers(self.members).items():
            inputs[name] = digests.of_json(tokenizer.vocabulary.inputs())
        for name, steps in self.networks(self.members).items():
            step, reason = self._engine(steps)
            inputs[name] = digests.of_json([step.inputs(), reason is None, subject_of(step).full_config])
        recipe = installed.recipe("runtime/*.py", "workers/sample.py")
        return {
            **inputs,
            "index": digests.of_json(self.pipeline_index()),
            **installed.versions("diffusers"),
            "recipe": recipe,
        }

    def assembly(self, say: Say) -> dict[str, Any]:
        """The arguments of runtime.pipeline.assemble."""
        networks = {}
        reasons: dict[str, list[str]] = {}
        for name, steps in self.networks(self.members).items():
            step, reason = self._engine(steps)
            subject = subject_of(step)
            networks[name] = {
                "network": subject.network.name,
                "config": subject.part.config,
                "path": str(step.optimize.folder / OPTIMIZED_GRAPH if reason else step.outputs[0]),
                "is_engine": reason is None,
            }
            if reason:
                reasons.setdefault(reason, []).append(name)
        for reason, names in reasons.items():
            say(f"using the optimized ONNX for {', '.join(names)}, as the engine cannot run here: {reason}")
        family, scheduler = self.context.family, self.scheduler_config() or {}
        scheduler["_class_name"] = self.picture.scheduler or scheduler.get("_class_name")
        return {
            "class_name": family.controlled_pipeline if self.picture.hint else family.pipelines[0],
            "networks": networks,
            "tokenizers": {
                name: str(s.vocabulary.part.place.path) for name, s in self.tokenizers(self.members).items()
            },
            "scheduler": scheduler,
            "index": self.pipeline_index(),
        }

    def produce(self, staging: Path, inputs: Inputs, say: Say) -> dict[str, Any]:
        networks = self.networks(self.members)
        request = {
            "output": self.outputs[0].name,
            "assembly": self.assembly(say),
            "picture": asdict(self.picture),
            "sizes": self.sizes,
            "clip_skip": networks["text_encoder"][0].build.clip_skip,
        }
        memory = _BASE_MEMORY + 3 * sum(steps[0].export.size() for steps in networks.values())
        return self.work("sample", request, staging, memory, say, self._engine(networks[self._denoiser])[0].environment)
