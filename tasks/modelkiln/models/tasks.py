"""Chooses the `task` of a pipeline, such as drawing from text or inpainting, and gives it the pictures for that."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from modelkiln.errors import KilnError, suggest
from modelkiln.models.sampling import if_set
from modelkiln.models.spec import Model, SampleSettings, Sampling
from modelkiln.util.wording import quoted

FROM_TEXT, FROM_PICTURE, INPAINT, EDIT = "text2img", "img2img", "inpaint", "edit"
TEXT_TO_VIDEO, PICTURE_TO_VIDEO = "text2video", "img2video"
_ALIKE = {FROM_TEXT: (TEXT_TO_VIDEO,), FROM_PICTURE: (PICTURE_TO_VIDEO, EDIT)}
"""A family that lacks a task may have one of these instead."""


class Pipelines(NamedTuple):
    """Names the class of diffusers' pipeline for each of the usual tasks."""

    text2img: str
    img2img: str
    inpaint: str


class _Asking(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def sample(self) -> SampleSettings: ...


def choose_task(model: _Asking, *tasks: str) -> str:
    """Returns the one of a model's tasks that is named, or that the pictures call for, or else its first."""
    by_pictures = FROM_PICTURE if model.sample.image else tasks[0]
    asked = model.sample.task or (INPAINT if model.sample.mask else by_pictures)
    if found := next((task for task in (asked, *_ALIKE.get(asked, ())) if task in tasks), None):
        return found
    if model.sample.task:
        raise KilnError(f"Model {model.name!r} has no workflow {quoted(asked)}. {suggest(asked, tasks)}")
    return tasks[0]


def paints(model: Model) -> bool:
    """Says whether the settings ask for inpainting, by its name or by a mask."""
    return model.sample.task == INPAINT if model.sample.task else bool(model.sample.mask)


def for_task(plain: Sampling, pipelines: Pipelines, model: Model, task: str = "") -> Sampling:
    """Turns a text-to-image pipeline into the one of these that is for a task, by default the settings' own."""
    task = task or choose_task(model, *Pipelines._fields)
    if task == FROM_TEXT:
        return plain._replace(pipeline=pipelines.text2img, spare=(*plain.spare, "vae_encoder"))
    return from_picture(plain, getattr(pipelines, task), task, model)


def from_picture(plain: Sampling, pipeline: str, task: str, model: Model) -> Sampling:
    """Turns a text-to-image pipeline into one that changes a picture, or what a mask leaves of it."""
    model.require("vae_encoder")
    settings = model.sample
    images = {"image": one_picture(model, pipeline)}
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


def one_picture(model: Model, pipeline: str) -> Sequence[str]:
    if len(model.sample.image or ()) > 1:
        raise KilnError(f"{pipeline} works from one picture, and `image` names several. Name one.")
    return model.sample.image or ()
