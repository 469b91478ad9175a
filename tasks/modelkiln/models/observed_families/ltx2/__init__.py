"""Declares LTX-2 to 2.5, which make video with sound, in one pass or in two around a latent upsampler."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.any_pipeline import FRAMES
from modelkiln.models.dims import Limit, pixel_step
from modelkiln.models.files import Config
from modelkiln.models.observed_families import Checkpoint, ObservedFamily, Running, Sketch, Workflow
from modelkiln.models.observed_families.ltx2 import decoding, denoising, original
from modelkiln.models.tasks import PICTURE_TO_VIDEO, TEXT_TO_VIDEO

_FROM_TEXT, _FROM_PICTURE, _UPSAMPLER = "LTX2Pipeline", "LTX2ImageToVideoPipeline", "latent_upsampler"
# These rewrite the prompt and choose the number of frames, which only a call that asks for it does.
_UNCALLED = ("prompt_enhancer", "processor", "duration_head")
_UNGUIDED = {"guidance_scale": 1.0, "modality_scale": 1.0, "stg_scale": 0.0, "guidance_rescale": 0.0}


def _require_doubling(upsampler: Config, is_distilled: bool) -> None:
    if upsampler.get("temporal_upsample") or upsampler.get("rational_spatial_scale", 2) != 2:
        raise KilnError(f"The {_UPSAMPLER} does not double the height and the width. Name the spatial x2 one.")
    if not is_distilled:
        raise KilnError(
            f"The pass after the {_UPSAMPLER} needs distilled weights. Use those, or add the distilled LoRA and set "
            "distilled = true."
        )


def _running(checkpoint: Checkpoint) -> Running:
    from diffusers.pipelines.ltx2.utils import DISTILLED_SIGMA_VALUES

    # Distilled weights are published with a scheduler that leaves their noise levels as they are.
    is_stated = not checkpoint.scheduler.get("use_dynamic_shifting")
    is_distilled = is_stated if checkpoint.distilled is None else checkpoint.distilled
    if upsampler := checkpoint.configs.get(_UPSAMPLER):
        _require_doubling(upsampler, is_distilled)
    registers = (checkpoint.configs["connectors"] or {}).get("video_connector_num_learnable_registers", 128)
    running = Running(sizes={FRAMES: 121}, probing={"max_sequence_length": registers or 128})
    if is_distilled != is_stated:
        shifts = {"use_dynamic_shifting": not is_distilled, "shift_terminal": None if is_distilled else 0.1}
        running = running._replace(scheduler=shifts)
    unguided = _UNGUIDED | {f"audio_{name}": value for name, value in _UNGUIDED.items()}
    return running._replace(defaults={"sigmas": DISTILLED_SIGMA_VALUES, **unguided}) if is_distilled else running


def _limits(pipeline: Any, parts: Collection[str]) -> dict[str, Limit]:
    step = pipeline.vae_spatial_compression_ratio * (2 if _UPSAMPLER in parts else 1)
    return pixel_step(step) | {FRAMES: Limit(pipeline.vae_temporal_compression_ratio, 1)}


def _around(draw: Callable[..., Any], arguments: dict[str, Any], parts: Mapping[str, Any]) -> Any:
    """Draws at half the size, upsamples the latents and refines them. A call that brings latents is one pass."""
    from diffusers.pipelines.ltx2.utils import STAGE_2_DISTILLED_SIGMA_VALUES as SIGMAS

    if _UPSAMPLER not in parts or arguments.get("latents") is not None:
        return draw(**arguments)
    half = {side: arguments[side] // 2 for side in ("height", "width")}
    video, sound = draw(**arguments | half | {"output_type": "latent", "return_dict": False})
    start = {"latents": parts[_UPSAMPLER](video), "audio_latents": sound, "sigmas": SIGMAS, "noise_scale": SIGMAS[0]}
    return draw(**arguments | start)


def _sketch(config: Config) -> Sketch:
    widths = {"video": config["cross_attention_dim"], "audio": config["audio_cross_attention_dim"]}
    connectors = {"caption_channels": 8, "text_proj_in_factor": 2, "per_modality_projections": True}
    for stream, width in widths.items():
        width = config["caption_channels"] if config["use_prompt_embeddings"] else width
        connectors |= {f"{stream}_hidden_dim": width, f"{stream}_connector_attention_head_dim": width}
        connectors |= {f"{stream}_connector_num_attention_heads": 1, f"{stream}_connector_num_layers": 1}
    text = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8, "head_dim": 8}
    vae = {"latent_channels": config["in_channels"], "decoder_layers_per_block": [1] * 4, "layers_per_block": [1] * 5}
    vae |= {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
    parts = {
        "text_encoder": ("Gemma3TextModel", text),
        "tokenizer": ("PreTrainedTokenizerFast", None),
        "connectors": (original.CONNECTORS, connectors),
        "vae": (original.VAE, vae),
        "audio_vae": (
            original.AUDIO_VAE,
            {"latent_channels": config["audio_in_channels"] // 16, "base_channels": config["audio_in_channels"]},
        ),
        "vocoder": (original.VOCODER, {"hidden_channels": 32, "resnet_kernel_sizes": [3], "resnet_dilations": [[1]]}),
    }
    return Sketch(_FROM_TEXT, parts, scheduler={"use_dynamic_shifting": True})


FAMILY = ObservedFamily(
    "LTX-2",
    original.DENOISER,
    (_FROM_TEXT, _FROM_PICTURE),
    {TEXT_TO_VIDEO: Workflow(_FROM_TEXT, False, _UNCALLED), PICTURE_TO_VIDEO: Workflow(_FROM_PICTURE, True, _UNCALLED)},
    _running,
    _limits,
    _sketch,
    original.FORMATS,
    original.LORAS,
    _around,
    {original.DENOISER: denoising.FRONT, original.VAE: decoding.FRONT},
    keep_float=("to_gate_logits",),
    precisions={"audio_vae": "fp32", "vocoder": "fp32"},
    added_parts=(_UPSAMPLER,),
    has_distilled=True,
)
