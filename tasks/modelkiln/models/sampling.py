"""Holds what the families' ways of drawing a picture have in common."""

from collections.abc import Sequence
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.spec import Model, SampleSettings


def short_scheduler_name(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "").removesuffix("scheduler")


def check_hint(model: Model, settings: SampleSettings) -> None:
    if settings.hint and not model.has("controlnet"):
        raise KilnError(f'A hint needs a ControlNet, and model {model.name!r} has none. Set controlnet = "…".')


def text_to_image_arguments(model: Model, denoiser: str, settings: SampleSettings) -> dict[str, Any]:
    """Returns the arguments that every text-to-image pipeline takes. Those that are not set are left to it."""
    sizes = model.spec(denoiser).opt_sizes
    arguments = {"prompt": settings.prompt, "negative_prompt": settings.negative_prompt}
    numbers = {"num_inference_steps": settings.steps, "guidance_scale": settings.guidance}
    given = {name: value for name, value in {**arguments, **numbers}.items() if value is not None}
    return given | {"height": sizes["height"], "width": sizes["width"]}


def refuse(model: Model, settings: SampleSettings, why: str, *names: str) -> None:
    """Refuses those of these settings that are set. `why` goes on from "which"."""
    if given := [name for name in names if getattr(settings, name) != getattr(SampleSettings(), name)]:
        raise KilnError(f"{given[0]} can have no effect on model {model.name!r}, which {why}. Remove it.")


def refuse_hint(model: Model, settings: SampleSettings) -> None:
    refuse(model, settings, "takes no ControlNet", "hint", "conditioning_scale")


def one_picture(settings: SampleSettings, pipeline: str) -> Sequence[str]:
    if len(settings.image or ()) > 1:
        raise KilnError(f"{pipeline} works from one picture, and `image` names several. Name one.")
    return settings.image or ()


def longest_prompt(model: Model, most: int = 65536) -> dict[str, int]:
    """Returns the length at which a pipeline whose denoiser masks its padding is to cut a prompt.

    It is never below diffusers' own, so that an engine for short prompts refuses a long one and does not cut it.
    """
    return {"max_sequence_length": min(max(512, model.spec("transformer").sizes["sequence_length"].max), most)}
