"""Draws one picture or one video."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import ImageOps

from modelkiln.models.pictures import opened
from modelkiln.requests import SampleRequest
from modelkiln.runtime.pipeline import assemble


def _picture(path: Path) -> Any:
    with opened(path) as picture:
        return ImageOps.exif_transpose(picture).convert("RGB")


def _write_mp4(frames: Sequence[Any], path: Path, frame_rate: int) -> None:
    import av

    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        # Players agree on this pixel format.
        stream = container.add_stream("libx264", frame_rate, {"crf": "14"}, pix_fmt="yuv420p")
        stream.width, stream.height = frames[0].size
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))


def run(request: SampleRequest, folder: Path) -> dict[str, Any]:
    lists = {name: [_picture(file.path) for file in files] for name, files in request.images.items()}
    images = {name: each if len(each) > 1 else each[0] for name, each in lists.items()}
    generator, output = torch.Generator().manual_seed(request.seed), folder / request.output
    pipeline = assemble(request.assembly)
    ((result,),) = pipeline(**request.arguments, **images, generator=generator, output_type="pil").values()
    if request.frame_rate:
        _write_mp4(result, output.with_suffix(".mp4"), request.frame_rate)
        result[0].save(output, save_all=True, append_images=result[1:], duration=1000 / request.frame_rate)
    else:
        result.save(output)
    return {}
