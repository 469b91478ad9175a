"""Draws one picture."""

import inspect
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from modelkiln.errors import KilnError
from modelkiln.runtime.pipeline import assemble

_KEYWORDS = {"prompt": "prompt", "negative_prompt": "negative_prompt"}
_KEYWORDS |= {"steps": "num_inference_steps", "guidance": "guidance_scale"}


def _hint(path: str) -> Any:
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except (OSError, Image.DecompressionBombError):
        raise KilnError(f"The hint {path} is not a picture that Pillow can read. Save it as a PNG.") from None


def run(
    folder: Path,
    output: str,
    assembly: dict[str, Any],
    picture: dict[str, Any],
    sizes: dict[str, int],
    clip_skip: int | None,
) -> dict[str, Any]:
    arguments = {keyword: picture[key] for key, keyword in _KEYWORDS.items() if picture[key] is not None}
    if picture["hint"]:
        arguments |= {"image": _hint(picture["hint"]), "controlnet_conditioning_scale": picture["conditioning_scale"]}
    pipeline = assemble(**assembly)
    accepted = inspect.signature(pipeline.__call__).parameters
    if "max_sequence_length" in accepted:
        arguments["max_sequence_length"] = sizes["sequence_length"]
    # SDXL's pipeline picks a layer itself. Stable Diffusion's graph has already done so.
    if "text_encoder_2" in assembly["networks"] and "clip_skip" in accepted:
        arguments["clip_skip"] = clip_skip
    generator = torch.Generator().manual_seed(picture["seed"])
    (image,) = pipeline(**arguments, height=sizes["height"], width=sizes["width"], generator=generator).images
    image.save(folder / output)
    return {}
