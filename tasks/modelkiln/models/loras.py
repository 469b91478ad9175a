"""Says how trainers name a LoRA's keys for each kind of part, and how diffusers loads them."""

from typing import Any

from modelkiln.models.spec import LoraTarget

DENOISER_PREFIXES = ("lora_unet_", "lora_transformer_", "unet_", "diffusion_model_")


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


def _in_text_encoder(layer: str, _: Any) -> list[str]:
    return [layer.removeprefix("text_model_")]


TEXT_ENCODERS = (
    LoraTarget(
        "text_encoder_2",
        ("lora_te2_", "lora_te3_", "text_encoder_2_"),
        load_as_sd_does,
        modules=_in_text_encoder,
    ),
    LoraTarget(
        "text_encoder",
        ("lora_te_", "lora_te1_", "text_encoder_"),
        load_as_sd_does,
        bare=("text_model_", "encoder_layers_"),
        modules=_in_text_encoder,
    ),
)
