"""Draws one picture."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from modelkiln.errors import KilnError
from modelkiln.requests import SampleRequest
from modelkiln.runtime.pipeline import assemble


def _picture(path: Path) -> Any:
    try:
        return ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except (OSError, Image.DecompressionBombError):
        raise KilnError(f"The hint {path} is not a picture that Pillow can read. Save it as a PNG.") from None


def run(request: SampleRequest, folder: Path) -> dict[str, Any]:
    images = {name: _picture(file.path) for name, file in request.images.items()}
    generator = torch.Generator().manual_seed(request.seed)
    (image,) = assemble(request.assembly)(**request.arguments, **images, generator=generator).images
    image.save(folder / request.output)
    return {}
