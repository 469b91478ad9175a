"""Declares MiniMax H3, which makes video with sound from text, from a first and a last frame, or from references."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.any_pipeline import FRAMES
from modelkiln.models.dims import Limit, pixel_step
from modelkiln.models.files import Config
from modelkiln.models.fronts import Front
from modelkiln.models.observed_families import Checkpoint, ObservedFamily, Running, Sketch, Workflow, qwen3_vl
from modelkiln.models.observed_families.minimax_h3 import denoising, original
from modelkiln.models.tasks import EDIT, PICTURE_TO_VIDEO, TEXT_TO_VIDEO

_FROM_REFERENCES = "transformer_ref"
_TEXT_LAYERS = 51
"""The pipeline reads the states after the 50th, and refuses a text encoder that ends there."""


def _running(_: Checkpoint) -> Running:
    # The pipeline takes no video shorter than 5 seconds.
    return Running(sizes={FRAMES: 124}, probing={"reference_image_short_edge": 256}, probe_frames=(124, 141, 158))


def _limits(pipeline: Any, _: Collection[str]) -> dict[str, Limit]:
    frames = Limit(pipeline.vae_frames_per_chunk, pipeline.vae_latents_per_chunk)
    return pixel_step(pipeline.canvas_multiple) | {FRAMES: frames}


def _around(draw: Callable[..., Any], arguments: dict[str, Any], parts: Mapping[str, Any]) -> Any:
    """Takes `image` as the references of a model that was built for those, and else as the first and the last frame."""
    from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference

    pictures = arguments.pop("image", None)
    if not isinstance(pictures, list):
        pictures = [] if pictures is None else [pictures]
    if _FROM_REFERENCES in parts:
        named = {"references": [*map(MiniMaxH3ImageReference, pictures), *arguments.pop("references", ())]}
    elif len(pictures) + ("last_image" in arguments) > 2:
        raise KilnError("A video has one first and one last frame. Give at most two pictures, or use task=edit.")
    else:
        named = dict(zip(("image", "last_image"), pictures, strict=False))
    return draw(**arguments, **named)


def _sketch(config: Config) -> Sketch:
    def latents(channels: int) -> Config:
        return {"latent_channels": channels, "latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}

    vae = {**latents(config["in_channels"]), "decoder_num_layers": 1, "layers_per_block": 1}
    audio = {**latents(config["audio_in_channels"]), "resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]}
    parts = {
        "text_encoder": (qwen3_vl.CLASS, qwen3_vl.config_of(config["text_dim"], _TEXT_LAYERS)),
        "tokenizer": ("PreTrainedTokenizerFast", None),
        "processor": (qwen3_vl.PROCESSOR, None),
        "vae": (original.VAE, vae),
        "audio_vae": (original.AUDIO_VAE, audio),
        "audio_scheduler": ("MiniMaxH3Scheduler", None),
    }
    return Sketch(original.PIPELINE, parts, scheduler={"_class_name": "MiniMaxH3Scheduler"})


def _prune(model: Any, rows: int) -> None:
    from modelkiln.models.observed_families.minimax_h3 import variants

    variants.prune(model, rows)


def _fold(model: Any, _: bool) -> None:
    from modelkiln.models.observed_families.minimax_h3 import variants

    variants.fold_weight_norms(model)


FAMILY = ObservedFamily(
    "MiniMax H3",
    original.DENOISER,
    (original.PIPELINE,),
    {
        TEXT_TO_VIDEO: Workflow(without=(_FROM_REFERENCES,)),
        PICTURE_TO_VIDEO: Workflow(has_pictures=True, without=(_FROM_REFERENCES,)),
        EDIT: Workflow(has_pictures=True, without=("transformer",)),
    },
    _running,
    _limits,
    _sketch,
    (*original.FORMATS, *qwen3_vl.FORMATS),
    original.LORAS,
    _around,
    # The VAE's own loops over tiles and clips stay on the host, so that its engines see only one of those.
    qwen3_vl.FRONTS | {original.DENOISER: denoising.FRONT, original.VAE: Front({"decode": None, "encode": None})},
    keep_float=("token_refiner",),
    precisions={"audio_vae": "fp32"},
    variant_words={"transformer": "ref2va", _FROM_REFERENCES: "fl2va"},
    latent_output="pt",
    variants={original.TABLE_ROWS: _prune, original.IS_FOLDED: _fold},
)
