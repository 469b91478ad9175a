"""Says how trainers name a LoRA's keys for each kind of part, and how diffusers loads them."""

import re
from collections.abc import Callable
from typing import Any

from modelkiln.models.files import LoraTarget

OTHER_PARTS = frozenset(("control", "controlnet", "vae", "stage", "image", "vision", "visual", "prior", "refiner"))
"""A prefix with one of these words in it is for a part that takes no LoRAs."""
OTHER_NETWORKS = {"a Control-LoRA or ControlNet-LLLite": r"^(lora_controlnet$|lllite_)"}
"""These have keys much like a LoRA's, and are networks of their own."""


def add_adapter(model: Any, part: str, state: Any, alphas: Any, name: str, metadata: Any) -> None:
    """Has diffusers load the keys that it has given this part's prefix."""
    from diffusers import StableDiffusionXLPipeline as Loader

    if hasattr(model, "load_lora_adapter"):
        model.load_lora_adapter(state, prefix=part, network_alphas=alphas, adapter_name=name, metadata=metadata)
    else:
        Loader.load_lora_into_text_encoder(state, alphas, model, prefix=part, adapter_name=name, metadata=metadata)


def load_as_sd_does(model: Any, part: str, tensors: dict[str, Any], name: str, metadata: Any) -> None:
    from diffusers import StableDiffusionXLPipeline as Loader

    state, alphas = Loader.lora_state_dict(tensors, unet_config=model.config if part == "unet" else None)
    add_adapter(model, part, state, alphas, name, metadata)


def loader_of(pipeline: str) -> Callable[[Any, str, dict[str, Any], str, Any], None]:
    """Returns the `load` of a family whose LoRAs this pipeline of diffusers reads."""

    def load(model: Any, part: str, tensors: dict[str, Any], name: str, metadata: Any) -> None:
        import diffusers

        # diffusers gives the keys of a second denoiser the first one's prefix.
        tensors = {re.sub(r"^transformer_2\.", "transformer.", key): each for key, each in tensors.items()}
        metadata = metadata and {
            re.sub(r"^transformer_2\.", "transformer.", key): each for key, each in metadata.items()
        }
        state = getattr(diffusers, pipeline).lora_state_dict(tensors)
        add_adapter(model, "transformer" if part == "transformer_2" else part, state, None, name, metadata)

    return load


def _in_text_encoder(layer: str, _: Any) -> list[str]:
    # diffusers' first format has the names of its own attention class.
    layer = re.sub(r"self_attn_to_(q|k|v|out)(_0)?$", r"self_attn_\1_proj", layer.removeprefix("text_model_"))
    return ["shared" if layer == "encoder_embed_tokens" else layer]


_CLIP = ("text_model", "encoder_layers", "embeddings", "final_layer_norm", "text_projection")
T5_ROOTS = ("encoder_block", "encoder_final_layer_norm", "encoder_embed_tokens", "shared")
_FIRST = LoraTarget(
    "text_encoder",
    _CLIP,
    load_as_sd_does,
    _in_text_encoder,
    labels=("text_encoder_1", "text_encoder", "te", "te1", "clip_l", "clip_h", "cond_stage_model", "embedders_0"),
    width=lambda config: config.get("hidden_size"),
    reads_text=True,
)
TEXT_ENCODERS = (
    _FIRST._replace(
        part="text_encoder_2",
        roots=_CLIP + T5_ROOTS,
        labels=("text_encoder_2", "te2", "te3", "clip_g", "t5xxl", "embedders_1"),
        width=lambda config: config.get("d_model") or config.get("hidden_size"),
    ),
    _FIRST,
)
