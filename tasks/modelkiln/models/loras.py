"""Says how trainers name a LoRA's keys for each kind of part, and how diffusers loads them."""

from typing import Any

from modelkiln.models.spec import LoraTarget

DENOISER_PREFIXES = ("lora_unet_", "lora_transformer_", "unet_", "diffusion_model_")


def load_into_denoiser(model: Any, part: str, state: Any, alphas: Any, name: str, metadata: Any) -> None:
    prefix = part if any(key.startswith(f"{part}.") for key in state) else None
    model.load_lora_adapter(state, prefix=prefix, network_alphas=alphas, adapter_name=name, metadata=metadata)


def load_into_unet(model: Any, part: str, tensors: dict[str, Any], name: str, metadata: Any) -> None:
    from diffusers import StableDiffusionXLPipeline

    state, alphas = StableDiffusionXLPipeline.lora_state_dict(tensors, unet_config=model.config)
    load_into_denoiser(model, part, state, alphas, name, metadata)


def _load_into_text_encoder(model: Any, part: str, tensors: dict[str, Any], name: str, metadata: Any) -> None:
    from diffusers import StableDiffusionXLPipeline as Loader

    state, alphas = Loader.lora_state_dict(tensors, unet_config=model.config)
    Loader.load_lora_into_text_encoder(state, alphas, model, prefix=part, adapter_name=name, metadata=metadata)


def _in_text_encoder(layer: str, _: Any) -> list[str]:
    return [layer.removeprefix("text_model_")]


TEXT_ENCODERS = (
    LoraTarget(
        "text_encoder_2",
        ("lora_te2_", "lora_te3_", "text_encoder_2_"),
        _load_into_text_encoder,
        modules=_in_text_encoder,
    ),
    LoraTarget(
        "text_encoder",
        ("lora_te_", "lora_te1_", "text_encoder_"),
        _load_into_text_encoder,
        bare=("text_model_", "encoder_layers_"),
        modules=_in_text_encoder,
    ),
)
