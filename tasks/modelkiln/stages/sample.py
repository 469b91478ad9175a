"""Draws a picture or a video with diffusers' own pipeline, through what was built."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from modelkiln import installed
from modelkiln.builder.scan import Scan
from modelkiln.builder.step import Action, Resources, Step
from modelkiln.errors import KilnError
from modelkiln.models.sample_settings import PICTURES
from modelkiln.models.sampling import sampling_of
from modelkiln.models.spec import SampleSettings, Sampling
from modelkiln.requests import PipelineCall, SampleRequest
from modelkiln.runtime.assembly import Assembly, Built
from modelkiln.runtime.targets import first_runnable
from modelkiln.sources.model import OpenModel
from modelkiln.stages import versions
from modelkiln.stages.compile import Engine, engines
from modelkiln.stages.sample_names import stem_of
from modelkiln.stages.tokenizer import export_tokenizer, final_vocabulary
from modelkiln.stages.weights import host_places
from modelkiln.store import digests
from modelkiln.store.keys import File, Flat

if TYPE_CHECKING:
    from modelkiln.plan import ModelPlan

_CODE = ("runtime/*.py",)
_BASE_MEMORY = 1_500_000_000


class Drawing(NamedTuple):
    """Holds what a model's pipeline is made of."""

    planned: "ModelPlan"
    model: OpenModel
    sampling: Sampling

    @property
    def passes(self) -> list[Sampling]:
        """Returns the pipelines that `sample` calls, in their order."""
        return [self.sampling, *filter(None, [self.sampling.then])]

    @property
    def components(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.passes for name in each.components))

    def engines(self, component: str) -> list[Engine]:
        """Returns a network's engine for each target and size, or nothing for a tokenizer."""
        return artifact.get(engines) if (artifact := self.planned.defaults[component]).precision else []

    def runnable(self, component: str, scan: Scan) -> tuple[list[Engine], str | None]:
        """Returns the engines of the first target that can run here, or else the first's and why they cannot."""
        return first_runnable(self.engines(component), lambda engine: scan.action(engine.step).inputs)

    def _built(self, component: str, scan: Scan) -> Built:
        chosen, why_not = self.runnable(component, scan)
        first = chosen[0]
        files, host = first.graph.files(scan), host_places(first.source, scan)
        opened = [files.graph] if why_not else [scan.output(engine.step) for engine in chosen]
        weights = files.weights if why_not or host or first.step.companions else None
        return Built(opened, weights, host, first.run_options, why_not)

    def assembly(self, sampling: Sampling, scan: Scan, spare: Collection[str] = ()) -> Assembly:
        model, artifacts = self.model, self.planned.defaults
        names = [name for name in (*sampling.components, *spare) if artifacts[name].precision]
        networks = {name: self._built(name, scan) for name in names}
        return Assembly.of(
            model.family, model, sampling, networks, lambda name: final_vocabulary(artifacts[name], scan)
        )


def drawing(planned: "ModelPlan", model: OpenModel) -> Drawing:
    sampling = sampling_of(model.family, model)
    if model.scheduler_config() is None:
        raise KilnError(
            "The model has no scheduler/scheduler_config.json, which a picture needs. Restore that file, or set "
            'base = "a diffusers folder or hub id" to take it from there.'
        )
    return Drawing(planned, model, sampling)


def why_not_drawn(sampling: Sampling, settings: SampleSettings) -> KilnError | None:
    if sampling.needs_prompt and settings.prompt is None:
        return KilnError('A picture needs a prompt. Add prompt="a lighthouse at dawn".')
    for name in PICTURES:
        if absent := next((path for path in getattr(settings, name) or () if not Path(path).is_file()), None):
            return KilnError(f"{absent} is not a file. Give the path of a picture, as in {name}=FILE.png.")
    if sampling.lacks:
        return KilnError(sampling.lacks)
    if not all(sampling.images.values()):
        wanted = " ".join(f"{name}=FILE.png" for name in ("image", "mask") if name in sampling.takes)
        return KilnError(f"{sampling.pipeline} works from a picture. Add {wanted}.")
    return None


def pipeline_call(assembly: Assembly, sampling: Sampling) -> PipelineCall:
    images = Flat[Sequence[File]]()
    for name, paths in sampling.images.items():
        images[name] = [File(path, digests.of_file(path)) for path in map(Path, paths)]
    return PipelineCall(assembly, Flat[Any](sampling.arguments), images, sampling.scaled_to, sampling.prepare)


def sample(drawn: Drawing, folder: Path) -> Step:
    model, sampling = drawn.model, drawn.sampling
    networks = [own for name in drawn.components if (own := drawn.engines(name))]
    artifacts = [drawn.planned.defaults[name] for name in drawn.components if drawn.engines(name)]
    refusal = why_not_drawn(sampling, model.sample)

    def paths() -> list[Path]:
        stem = "picture" if refusal else stem_of(model.sample, model.spec(sampling.denoiser).opt_sizes, artifacts)
        return [folder / f"{stem}{suffix}" for suffix in ((".mp4", ".png") if sampling.frame_rate else (".png",))]

    outputs = paths()

    def action(scan: Scan) -> Action:
        # A user's own task may have trained the model since the plan was made.
        outputs[:] = paths()
        first, *later = calls = [pipeline_call(drawn.assembly(each, scan), each) for each in drawn.passes]
        request = SampleRequest(first, later, model.sample.seed, outputs[-1].name, sampling.frame_rate)
        memory = _BASE_MEMORY + 3 * sum(own[0].graph.export.disk(scan) for own in networks)
        resources = Resources(memory, drawn.runnable(sampling.denoiser, scan)[0][0].placement.environment)
        version = versions.of(_CODE, *(member.network for each in calls for member in each.assembly.networks.values()))
        return Action("sample", version, request, installed.versions("diffusers"), resources)

    needs = [step for own in networks for engine in own for step in engine.steps]
    needs += [
        drawn.planned.defaults[name].get(export_tokenizer) for name in drawn.components if not drawn.engines(name)
    ]
    return Step("sample", folder, outputs, action, needs, refusal=refusal)
