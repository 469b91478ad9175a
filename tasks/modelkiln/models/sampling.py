"""Holds what the families' ways of drawing a picture have in common."""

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
