"""Holds what the families' ways of drawing a picture have in common."""

import math
from collections.abc import Sequence
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import pictures
from modelkiln.models.dims import SIDES
from modelkiln.models.sample_settings import FOR_SOME_PIPELINES
from modelkiln.models.spec import Family, Model, Sampling

DENOISERS = ("unet", "transformer")
"""A model's first denoiser has one of these names."""
Size = dict[str, int]
AFTER_DENOISING = ("vae_decoder", "safety_checker")
"""A pipeline that is given no picture calls these components only after its last step."""


def sampling_of(family: Family, model: Model) -> Sampling:
    """Returns the pipeline that a model's settings ask for, and refuses the settings that it does not take."""
    if not family.pipelines:
        raise KilnError(
            f"Model {model.name!r} has only loose parts, and a picture needs a pipeline. "
            "Set source to a diffusers folder or hub id."
        )
    if family.sampling is None:
        raise KilnError(
            f"{family.name} declares no way to draw a picture. "
            "Call its engines from your own code, through modelkiln.load()."
        )
    sampling = family.sampling(model)
    if model.sample.vae_tiling and model.has("vae"):
        tiled = {"vae.enable_tiling": ()}
        sampling = sampling._replace(
            prepare={**sampling.prepare, **tiled},
            takes=(*sampling.takes, "vae_tiling"),
            then=sampling.then and sampling.then._replace(prepare=tiled),
        )
    idle = [name for name in FOR_SOME_PIPELINES if name not in sampling.takes]
    refuse(model, f"draws with {sampling.pipeline}", *idle)
    return sampling


def scheduler_name(model: Model) -> str:
    """Returns the scheduler that the settings name, or else the class of the first denoiser's."""
    return model.sample.scheduler or str((model.scheduler_config() or {}).get("_class_name"))


def short_scheduler_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "").removesuffix("scheduler")


def closest_size(sizes: Sequence[Size], height: int, width: int) -> Size:
    """Returns the one of these sizes that is closest in shape to a picture's."""

    def distance(size: Size) -> tuple[float, int]:
        return round(abs(math.log(size["height"] * width / (size["width"] * height))), 6), abs(size["height"] - height)

    return min(sizes, key=distance)


def size_to_draw(model: Model, sizes: Sequence[Size]) -> Size:
    """Returns the one of these sizes that suits the model's first `image`, or the first if it is given none."""
    if model.sample.image and len(sizes) > 1:
        return closest_size(sizes, *pictures.size_of(model.sample.image[0]))
    return sizes[0]


def drawn_sizes(model: Model, denoiser: str) -> list[Size]:
    """Returns each height and width that a denoiser is built for."""
    return [{side: spec.opt_sizes[side] for side in SIDES} for spec in model.specs(denoiser)]


def if_set(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def text_to_image_arguments(model: Model, denoiser: str) -> dict[str, Any]:
    """Returns the arguments that every text-to-image pipeline takes. Those that are not set are left to it."""
    settings, sizes = model.sample, drawn_sizes(model, denoiser)
    texts = if_set(prompt=settings.prompt, negative_prompt=settings.negative_prompt)
    numbers = if_set(num_inference_steps=settings.steps, guidance_scale=settings.guidance)
    return texts | numbers | size_to_draw(model, sizes)


def text_to_image(pipeline: str, model: Model, *components: str, unguided: float = 1) -> Sampling:
    """Returns the plain pipeline of a transformer that takes no ControlNet, if the model has these components."""
    refuse(model, "takes no ControlNet", "hint", "conditioning_scale")
    refuse_idle_negative(model, unguided)
    model.require(*components)
    return Sampling(pipeline, components, "transformer", text_to_image_arguments(model, "transformer"))


def refuse(model: Model, why: str, *names: str) -> None:
    """Refuses those of these settings that are set. `why` completes "…on this model, which…"."""
    if given := list(filter(model.sample.is_set, names)):
        raise KilnError(f"{given[0]} can have no effect on model {model.name!r}, which {why}. Remove it.")


def refuse_idle_negative(model: Model, unguided: float = 1) -> None:
    """Refuses a negative prompt where the guidance is too low for the pipeline to read it."""
    if model.sample.guidance is not None and model.sample.guidance <= unguided:
        refuse(model, "draws with no guidance", "negative_prompt")


def without_guidance(sampling: Sampling, model: Model) -> Sampling:
    """Marks the pipeline of a model that is distilled to need no guidance, and refuses a setting that asks for some."""
    if model.sample.guidance is not None and model.sample.guidance > 1:
        refuse(model, "is distilled to need none", "guidance")
    return sampling._replace(ignores_guidance=True)
