"""Draws one picture or one video."""

import gc
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from modelkiln.models.pictures import in_eight_bits, opened
from modelkiln.runtime.assembly import PipelineCall
from modelkiln.runtime.pipeline import assemble


def _picture(path: Path) -> Any:
    with opened(path) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        return in_eight_bits(picture).convert("RGB")


def _write_mp4(frames: Sequence[Any], path: Path, frame_rate: int) -> None:
    import av

    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        # Players agree on this pixel format.
        stream = container.add_stream("libx264", frame_rate, {"crf": "14"}, pix_fmt="yuv420p")
        stream.width, stream.height = frames[0].size
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))


def drawer(call: PipelineCall, pipeline: Any) -> Callable[..., Any]:
    """Returns a function that makes the call, with any further arguments that it is given."""
    images = {}
    for name, files in call.images.items():
        pictures = [_picture(file.path) for file in files]
        if size := call.scaled_to.get(name):
            pictures = [picture.resize(size, Image.Resampling.LANCZOS) for picture in pictures]
        images[name] = pictures if len(pictures) > 1 else pictures[0]
    for method, arguments in call.prepare.items():
        operator.attrgetter(method)(pipeline)(*arguments)
    return lambda **more: pipeline(**{**call.arguments, **images, **more}, return_dict=False)[0]


def _draw(call: PipelineCall, **more: Any) -> Any:
    return drawer(call, assemble(call.assembly).pipeline)(**more)


def write_sample(calls: Sequence[PipelineCall], seed: int, frame_rate: int | None, output: Path) -> None:
    """Makes the calls in turn, each from the latents of the one before, and writes what the last one draws."""
    given = {"generator": torch.Generator().manual_seed(seed)}
    *earlier, last = calls
    for call in earlier:
        given["image"] = _draw(call, **given, output_type="latent")
        gc.collect()  # A pipeline's engines leave the GPU only when it is collected.
    (result,) = _draw(last, **given, output_type="pil")
    if frame_rate:
        _write_mp4(result, output.with_suffix(".mp4"), frame_rate)
        result[0].save(output, save_all=True, append_images=result[1:], duration=1000 / frame_rate)
    else:
        result.save(output)
