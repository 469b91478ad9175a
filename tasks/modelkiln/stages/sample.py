"""Draws a picture or a video with diffusers' own pipeline, through what was built."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from modelkiln import installed
from modelkiln.builder.action import Action, Resources, Step
from modelkiln.builder.scan import Scan
from modelkiln.errors import KilnError
from modelkiln.models.spec import Config, Sampling
from modelkiln.requests import SampleRequest
from modelkiln.runtime.assembly import Assembly, Member
from modelkiln.stages import versions
from modelkiln.stages.compile import Engine, engines
from modelkiln.stages.model import OpenModel
from modelkiln.stages.tokenizer import vocabulary_files
from modelkiln.store import digests
from modelkiln.store.keys import File, Flat

if TYPE_CHECKING:
    from modelkiln.stages.plan import ModelPlan

_CODE = ("runtime/*.py", "workers/sample.py")
_FOR_SOME_PIPELINES = ("image", "mask", "control_mode")
_BASE_MEMORY = 1_500_000_000


class Drawing(NamedTuple):
    """Holds what a model's pipeline is made of. Each network has an engine for each target."""

    model: OpenModel
    sampling: Sampling
    scheduler: Config
    engines: Mapping[str, Sequence[Engine]]

    def engine(self, component: str, scan: Scan) -> tuple[Engine, str | None]:
        """Returns the first engine that can run here, or else the first and why it cannot."""
        pairs = [(engine, engine.why_not_runnable(scan)) for engine in self.engines[component]]
        return next((pair for pair in pairs if pair[1] is None), pairs[0])

    def assembly(self, scan: Scan) -> Assembly:
        networks = Flat[Member]()
        for name in self.engines:
            spec, (engine, why_not) = self.model.spec(name), self.engine(name, scan)
            config, files = {**spec.full_config, **self.sampling.configs.get(name, {})}, engine.graph.files(scan)
            file = files.graph if why_not else scan.output(engine.step)
            weights = files.weights if why_not or engine.step.companions else None
            networks[name] = Member(
                str(spec.module.network),
                spec.part,
                config,
                file,
                weights,
                why_not,
                engine.run_options,
                spec.module.options,
            )
        others = [self.model.components[name] for name in self.sampling.components if name not in self.engines]
        tokenizers = Flat[Mapping[str, File]](
            {each.part: vocabulary_files(self.model.part(each.part)) for each in others}
        )
        sampling = self.sampling
        return Assembly(
            self.model.family.name,
            sampling.pipeline,
            networks,
            tokenizers,
            self.scheduler,
            sampling.options,
            sampling.defaults,
        )


def drawing(planned: "ModelPlan") -> Drawing:
    family, settings = (model := planned.open()).family, planned.settings.sample
    if not family.pipelines:
        raise KilnError(f"Model {model.name!r} has only loose parts, and a picture needs a pipeline. Set source.")
    if family.sampling is None:
        raise KilnError(f"{family.name} declares no way to draw a picture. Use modelkiln.load().")
    sampling = family.sampling(model, settings)
    for name in _FOR_SOME_PIPELINES:
        if getattr(settings, name) is not None and name not in sampling.takes:
            raise KilnError(
                f"{name} can have no effect on model {model.name!r}, which draws with {sampling.pipeline}. Remove it."
            )
    if (scheduler := model.scheduler_config()) is None:
        raise KilnError("The model has no scheduler/scheduler_config.json. Restore it, or set base.")
    scheduler["_class_name"] = settings.scheduler or scheduler.get("_class_name")
    networks = [name for name in sampling.components if model.components[name].networks]
    return Drawing(model, sampling, scheduler, {name: planned.defaults[name].get(engines) for name in networks})


def _refusal(drawn: Drawing) -> KilnError | None:
    if drawn.sampling.needs_prompt and drawn.model.settings.sample.prompt is None:
        return KilnError('A picture needs a prompt. Add prompt="a lighthouse at dawn".')
    if (hint := drawn.model.sample.hint) and not Path(hint).is_file():
        return KilnError(f"The hint {hint} is not a file. Name a picture, such as a map of edges.")
    for path in drawn.model.sample.pictures:
        if not Path(path).is_file():
            return KilnError(f"{path} is not a file. Name a picture.")
    if drawn.sampling.lacks:
        return KilnError(drawn.sampling.lacks)
    if not all(drawn.sampling.images.values()):
        wanted = " ".join(f"{name}=FILE.png" for name in ("image", "mask") if name in drawn.sampling.takes)
        return KilnError(f"{drawn.sampling.pipeline} works from a picture. Add {wanted}.")
    return None


def sample(drawn: Drawing, folder: Path) -> Step:
    settings, sampling = drawn.model.settings.sample, drawn.sampling
    words = "-".join(re.findall(r"[a-z0-9]+", (settings.prompt or "").lower()))[:40] or "picture"
    given = settings._asdict() | {"hint": Path(settings.hint or "").name}
    given |= {"image": settings.image and [Path(each).name for each in settings.image]}
    given |= {"mask": settings.mask and Path(settings.mask).name}
    # The names that the first release gave depend on none of these.
    given = {name: value for name, value in given.items() if value is not None or name not in _FOR_SOME_PIPELINES}
    stem = f"{words}-{digests.of_json([given, drawn.model.spec(sampling.denoiser).opt_sizes])[:8]}"
    outputs = [folder / f"{stem}{suffix}" for suffix in ((".mp4", ".png") if sampling.frame_rate else (".png",))]

    def action(scan: Scan) -> Action:
        assembly, images = drawn.assembly(scan), Flat[Sequence[File]]()
        for name, paths in sampling.images.items():
            images[name] = [File(path, digests.of_file(path)) for path in map(Path, paths)]
        arguments = Flat[Any](sampling.arguments)
        request = SampleRequest(assembly, arguments, images, settings.seed, outputs[-1].name, sampling.frame_rate)
        memory = _BASE_MEMORY + 3 * sum(each[0].graph.export.disk(scan) for each in drawn.engines.values())
        resources = Resources(memory, drawn.engine(sampling.denoiser, scan)[0].placement.environment)
        version = versions.of(_CODE, *(member.network for member in assembly.networks.values()))
        return Action("sample", version, request, installed.versions("diffusers"), resources)

    needs = [step for each in drawn.engines.values() for engine in each for step in engine.steps]
    return Step("sample", folder, outputs, action, needs, refusal=_refusal(drawn))
