"""Makes one picture, video or sound."""

import gc
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps

from modelkiln.models.any_pipeline import PRODUCTS, declared_in
from modelkiln.models.pictures import in_eight_bits, opened
from modelkiln.runtime.any_pipeline import parameters_of, products_of
from modelkiln.runtime.assembly import PipelineCall
from modelkiln.runtime.pipeline import assemble


def _picture(path: Path, mode: str) -> Any:
    with opened(path) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        return in_eight_bits(picture).convert(mode)


def _add_sound(container: Any, codec: str, sound: Any, sample_rate: int) -> None:
    """Writes some channels of samples as a container's last stream."""
    import av

    channels = torch.as_tensor(sound).float().cpu().clamp(-1, 1).reshape(-1, sound.shape[-1]).contiguous().numpy()
    layout = {1: "mono", 2: "stereo"}.get(len(channels), f"{len(channels)}c")
    frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
    frame.sample_rate = sample_rate
    # AAC has only a few rates, and the encoder resamples to this one.
    stream = container.add_stream(codec, 48_000 if codec == "aac" else sample_rate, layout=layout)
    container.mux([*stream.encode(frame), *stream.encode(None)])


def _write_mp4(frames: Sequence[Any], path: Path, frame_rate: float, sound: Any, sample_rate: int | None) -> None:
    import av

    with path.open("wb") as file, av.open(file, "w", "mp4") as container:
        rate = Fraction(frame_rate).limit_denominator(1001)
        # Players agree on this pixel format.
        stream = container.add_stream("libx264", rate, {"crf": "14"}, pix_fmt="yuv420p")
        stream.width, stream.height = frames[0].size
        if sample_rate:
            _add_sound(container, "aac", sound, sample_rate)
        for frame in (*map(av.VideoFrame.from_image, frames), None):
            container.mux(stream.encode(frame))


def _write_wav(sound: Any, path: Path, sample_rate: int) -> None:
    import av

    with path.open("wb") as file, av.open(file, "w", "wav") as container:
        _add_sound(container, "pcm_s16le", sound, sample_rate)


def drawer(call: PipelineCall, pipeline: Any) -> Callable[..., Any]:
    """Returns a function that makes the call, with any further arguments that it is given."""
    images, family = {}, declared_in(call.assembly.record or {})
    for name, files in call.images.items():
        pictures = [_picture(file.path, family.picture_mode if family else "RGB") for file in files]
        if size := call.scaled_to.get(name):
            pictures = [picture.resize(size, Image.Resampling.LANCZOS) for picture in pictures]
        images[name] = pictures if len(pictures) > 1 else pictures[0]
    for method, arguments in call.prepare.items():
        operator.attrgetter(method)(pipeline)(*arguments)

    def draw(**more: Any) -> Any:
        if not call.assembly.record:
            return pipeline(**{**call.arguments, **images, **more}, return_dict=False)[0]
        if family and more.get("output_type") == "latent":
            more["output_type"] = family.latent_output
        taken = {name: value for name, value in more.items() if name in parameters_of(pipeline)}
        # Some pipelines draw part of their noise without their generator.
        torch.manual_seed(more["generator"].initial_seed())
        return products_of(pipeline(**{**call.arguments, **images, **taken}))

    return draw


def _draw(call: PipelineCall, **more: Any) -> Any:
    return drawer(call, assemble(call.assembly).pipeline)(**more)


def write_sample(
    calls: Sequence[PipelineCall], seed: int, frame_rate: float | None, sample_rate: int | None, output: Path
) -> None:
    """Makes the calls in turn, each from the latents of the one before, and writes what the last one makes."""
    given: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed)}
    *earlier, last = calls
    for call in earlier:
        given["image"] = _draw(call, **given, output_type="latent")
        gc.collect()  # A pipeline's engines leave the GPU only when it is collected.
    made: Any = _draw(last, **given, output_type="np" if sample_rate and not frame_rate else "pil")
    if not isinstance(made, dict):
        made = {PRODUCTS[bool(frame_rate)]: made}
    pictures, video, sound = map(made.get, PRODUCTS)
    if frame_rate:
        frames = video[0]
        _write_mp4(frames, output.with_suffix(".mp4"), frame_rate, sound, sample_rate)
        frames[0].save(output, save_all=True, append_images=frames[1:], duration=1000 / frame_rate)
    elif sample_rate:
        _write_wav(sound[0], output, sample_rate)
    else:
        pictures[0].save(output)
