"""CLIP: the text encoders, IP-Adapter's image encoder and the safety checker."""

from typing import Any

from modelkiln.models.declaration import (
    BATCH,
    SEQUENCE,
    Architecture,
    Component,
    Config,
    Input,
    Network,
    Signature,
)

_MODULE = "transformers.models.clip.modeling_clip"
_CONFIGS = "transformers.models.clip.configuration_clip"

_TEXT_MODEL = Architecture("CLIPTextModel", _MODULE, f"{_CONFIGS}.CLIPTextConfig", ((r"^text_model\.", ""),))
_PROJECTED_TEXT_MODEL = Architecture("CLIPTextModelWithProjection", _MODULE, f"{_CONFIGS}.CLIPTextConfig")
_VISION_MODEL = Architecture("CLIPVisionModelWithProjection", _MODULE, f"{_CONFIGS}.CLIPVisionConfig")
_SAFETY_CHECKER = Architecture(
    "StableDiffusionSafetyChecker",
    "diffusers.pipelines.stable_diffusion.safety_checker",
    f"{_CONFIGS}.CLIPConfig",
    ((r"^vision_model\.vision_model\.", "vision_model."),),
)


def _text_signature(config: Config, pooled: str) -> Signature:
    layers = [f"hidden_states.{index}" for index in range(config["num_hidden_layers"] + 1)]
    return Signature(
        (Input("input_ids", (BATCH, SEQUENCE), "int32"),),
        ("last_hidden_state", pooled, *layers),
        longest_sequence=config["max_position_embeddings"],
    )


def _encode(encoder: Any, input_ids: Any) -> list[Any]:
    result = encoder(input_ids, output_hidden_states=True)
    pooled = result.text_embeds if "text_embeds" in result else result.pooler_output
    return [result.last_hidden_state, pooled, *result.hidden_states]


def _encode_for_sd(encoder: Any, input_ids: Any, clip_skip: int | None = None) -> list[Any]:
    outputs = _encode(encoder, input_ids)
    if clip_skip is not None:
        outputs[0] = encoder.final_layer_norm(outputs[-(clip_skip + 1)])
    return outputs


def _encode_for_sdxl(encoder: Any, input_ids: Any, clip_skip: int | None = None) -> list[Any]:
    outputs = _encode(encoder, input_ids)
    if clip_skip is not None:
        outputs[0] = outputs[-(clip_skip + 2)]
    return outputs


def _image_input(name: str, config: Config) -> Input:
    side = config.get("image_size", 224)
    return Input(name, (BATCH, config.get("num_channels", 3), side, side))


def _encode_image(encoder: Any, pixel_values: Any) -> list[Any]:
    result = encoder(pixel_values, output_hidden_states=True)
    return [result.image_embeds, result.hidden_states[-2]]


class _NoImages:
    """Takes the place of the pictures that the checker blacks out, which are not in the graph."""

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


TEXT = Network(
    "clip_text",
    _TEXT_MODEL,
    lambda config, _: _text_signature(config, "pooler_output"),
    _encode_for_sd,
    options=("clip_skip",),
)
POOLED_TEXT = Network("clip_pooled_text", _TEXT_MODEL, TEXT.signature, _encode)
SDXL_TEXT = Network("clip_sdxl_text", _TEXT_MODEL, TEXT.signature, _encode_for_sdxl, options=("clip_skip",))
PROJECTED_TEXT = Network(
    "clip_projected_text",
    _PROJECTED_TEXT_MODEL,
    lambda config, _: _text_signature(config, "text_embeds"),
    _encode_for_sdxl,
    options=("clip_skip",),
)
VISION = Network(
    "clip_vision",
    _VISION_MODEL,
    lambda config, _: Signature((_image_input("pixel_values", config),), ("image_embeds", "penultimate_hidden_state")),
    _encode_image,
)
SAFETY = Network(
    "safety_checker",
    _SAFETY_CHECKER,
    lambda config, _: Signature((_image_input("clip_input", config["vision_config"] or {}),), ("has_nsfw_concepts",)),
    lambda checker, clip_input: [checker.forward_onnx(clip_input, _NoImages())[1]],
)

IMAGE_ENCODER = Component("image_encoder", "image_encoder", (VISION,))
SAFETY_CHECKER = Component("safety_checker", "safety_checker", (SAFETY,))
