"""Holds what the families' ways of drawing a picture have in common."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from modelkiln.errors import KilnError, suggest
from modelkiln.models import pictures
from modelkiln.models.dims import SIDES
from modelkiln.models.sample_settings import FOR_SOME_PIPELINES
from modelkiln.models.spec import Family, Model, SampleSettings, Sampling
from modelkiln.util.wording import quoted

FROM_TEXT, FROM_PICTURE, INPAINT, EDIT = "text2img", "img2img", "inpaint", "edit"
DENOISERS = ("unet", "transformer")
"""A model's first denoiser has one of these names."""
Size = dict[str, int]
AFTER_DENOISING = ("vae_decoder", "safety_checker")
"""A pipeline that is given no picture calls these components only after its last step."""
_ALIKE = {FROM_TEXT: ("text2video",), FROM_PICTURE: (EDIT, "img2video")}
"""A family that lacks a task may have one of these instead."""


class Pipelines(NamedTuple):
    """Names the class of diffusers' pipeline for each of the usual tasks."""

    text2img: str
    img2img: str
    inpaint: str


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
    sampling = family.sampling(model, settings := model.sample)
    if settings.vae_tiling and model.has("vae"):
        tiled = {"vae.enable_tiling": ()}
        sampling = sampling._replace(
            prepare={**sampling.prepare, **tiled},
            takes=(*sampling.takes, "vae_tiling"),
            then=sampling.then and sampling.then._replace(prepare=tiled),
        )
    idle = [name for name in FOR_SOME_PIPELINES if name not in sampling.takes]
    refuse(model, settings, f"draws with {sampling.pipeline}", *idle)
    return sampling


def choose_task(model: Model, settings: SampleSettings, *tasks: str) -> str:
    """Returns the one of a model's tasks that is named, or that the pictures call for, or else its first."""
    by_pictures = FROM_PICTURE if settings.image else tasks[0]
    asked = settings.task or (INPAINT if settings.mask else by_pictures)
    if found := next((task for task in (asked, *_ALIKE.get(asked, ())) if task in tasks), None):
        return found
    if settings.task:
        raise KilnError(f"Model {model.name!r} has no task {quoted(asked)}. {suggest(asked, tasks)}")
    return tasks[0]


def paints(settings: SampleSettings) -> bool:
    """Says whether the settings ask for inpainting, by its name or by a mask."""
    return settings.task == INPAINT if settings.task else bool(settings.mask)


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


def drawn_sizes(model: Model, denoiser: str) -> list[Size]:
    """Returns each height and width that a denoiser is built for."""
    return [{side: spec.opt_sizes[side] for side in SIDES} for spec in model.specs(denoiser)]


def drawn_size(model: Model, denoiser: str, settings: SampleSettings) -> Size:
    """Returns the height and width to draw at. Of several `sizes`, it is the one most like the given picture's."""
    sizes = drawn_sizes(model, denoiser)
    return closest_size(sizes, *pictures.size_of(settings.image[0])) if settings.image and sizes[1:] else sizes[0]


def if_set(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def text_to_image_arguments(model: Model, denoiser: str, settings: SampleSettings) -> dict[str, Any]:
    """Returns the arguments that every text-to-image pipeline takes. Those that are not set are left to it."""
    texts = if_set(prompt=settings.prompt, negative_prompt=settings.negative_prompt)
    numbers = if_set(num_inference_steps=settings.steps, guidance_scale=settings.guidance)
    return texts | numbers | drawn_size(model, denoiser, settings)


def text_to_image(pipeline: str, model: Model, settings: SampleSettings, *components: str) -> Sampling:
    """Returns the plain pipeline of a diffusion transformer, and refuses a model that lacks one of its components."""
    model.require(*components)
    return Sampling(pipeline, components, "transformer", text_to_image_arguments(model, "transformer", settings))


def for_task(plain: Sampling, pipelines: Pipelines, model: Model, settings: SampleSettings, task: str = "") -> Sampling:
    """Turns a text-to-image pipeline into the one of these that is for a task, by default the settings' own."""
    task = task or choose_task(model, settings, *Pipelines._fields)
    if task == FROM_TEXT:
        return plain._replace(pipeline=pipelines.text2img, spare=(*plain.spare, "vae_encoder"))
    return from_picture(plain, getattr(pipelines, task), task, model, settings)


def from_picture(plain: Sampling, pipeline: str, task: str, model: Model, settings: SampleSettings) -> Sampling:
    """Turns a text-to-image pipeline into one that changes a picture, or what a mask leaves of it."""
    model.require("vae_encoder")
    images = {"image": one_picture(settings, pipeline)}
    takes = ["image", "image_guidance" if task == EDIT else "strength"]
    more = if_set(image_guidance_scale=settings.image_guidance) if task == EDIT else if_set(strength=settings.strength)
    if task == INPAINT:
        images["mask_image"] = settings.mask or ()
        takes.append("mask")
    return plain._replace(
        pipeline=pipeline,
        components=tuple(dict.fromkeys((*plain.components, "vae_encoder"))),
        arguments={**plain.arguments, **more},
        images={**plain.images, **images},
        takes=(*plain.takes, *takes),
    )


def refuse(model: Model, settings: SampleSettings, why: str, *names: str) -> None:
    """Refuses those of these settings that are set. `why` completes "…on this model, which…"."""
    if given := list(filter(settings.is_set, names)):
        raise KilnError(f"{given[0]} can have no effect on model {model.name!r}, which {why}. Remove it.")


def refuse_hint(model: Model, settings: SampleSettings) -> None:
    refuse(model, settings, "takes no ControlNet", "hint", "conditioning_scale")


def refuse_idle_negative(model: Model, settings: SampleSettings, unguided: float = 1) -> None:
    """Refuses a negative prompt where the guidance is too low for the pipeline to read it."""
    if settings.guidance is not None and settings.guidance <= unguided:
        refuse(model, settings, "draws with no guidance", "negative_prompt")


def one_picture(settings: SampleSettings, pipeline: str) -> Sequence[str]:
    if len(settings.image or ()) > 1:
        raise KilnError(f"{pipeline} works from one picture, and `image` names several. Name one.")
    return settings.image or ()


def without_guidance(sampling: Sampling, model: Model, settings: SampleSettings) -> Sampling:
    """Marks the pipeline of a model that is distilled to need no guidance, and refuses a setting that asks for some."""
    if settings.guidance is not None and settings.guidance > 1:
        refuse(model, settings, "is distilled to need none", "guidance")
    return sampling._replace(ignores_guidance=True)
