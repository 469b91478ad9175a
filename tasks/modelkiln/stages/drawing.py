"""Chooses the pipelines that a model draws with, whether its networks are to run as engines or in PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models.sample_settings import PICTURES
from modelkiln.models.sampling import sampling_of
from modelkiln.models.spec import SampleSettings, Sampling
from modelkiln.runtime.assembly import Assembly, PipelineCall
from modelkiln.sources.model import OpenModel
from modelkiln.stages.artifact import ModelContext
from modelkiln.store import digests
from modelkiln.store.keys import File, Flat


class Drawing(NamedTuple):
    """Holds what a model's pipeline is made of."""

    context: ModelContext
    model: OpenModel
    sampling: Sampling

    @property
    def passes(self) -> list[Sampling]:
        """Returns the pipelines that `sample` calls, in their order."""
        return [self.sampling, *filter(None, [self.sampling.then])]

    @property
    def components(self) -> list[str]:
        return list(dict.fromkeys(name for sampling in self.passes for name in sampling.components))


def drawing(context: ModelContext, model: OpenModel) -> Drawing:
    sampling = sampling_of(model.family, model)
    if model.scheduler_config() is None and not model.family.record:
        raise KilnError(
            "The model has no scheduler/scheduler_config.json, which a picture needs. Restore that file, or set "
            'base = "a diffusers folder or hub id" to take it from there.'
        )
    return Drawing(context, model, sampling)


def own_drawing(context: ModelContext, controlled: bool = False) -> Drawing:
    """Returns what a model draws with under its own settings."""
    model = context.open()
    model.require_optional_parts()
    return drawing(context, model.drawing(model.sample._replace(controlled=True)) if controlled else model)


def why_not_drawn(sampling: Sampling, settings: SampleSettings) -> KilnError | None:
    if sampling.needs_prompt and settings.prompt is None:
        return KilnError('A picture needs a prompt. Add prompt="a lighthouse at dawn".')
    for name in PICTURES:
        if absent := next((path for path in getattr(settings, name) or () if not Path(path).is_file()), None):
            return KilnError(f"{absent} is not a file. Give the path of a picture, as in {name}=FILE.png.")
    if sampling.products is not None and not (
        "pictures" in sampling.products or sampling.frame_rate or sampling.sample_rate
    ):
        return KilnError(
            f"{sampling.pipeline} returns no picture, video or sound. Call it through modelkiln.pipeline()."
        )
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
