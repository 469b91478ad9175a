"""Declares CLIP's networks: the text encoders, IP-Adapter's image encoder and the safety checker."""

from collections.abc import Mapping
from typing import Any

from modelkiln import values
from modelkiln.models import examples
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Limit, Signature
from modelkiln.models.spec import Architecture, Component, Config, Network, RunEngine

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
        {SEQUENCE.name: Limit(max=config["max_position_embeddings"])},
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
    return Input(name, (BATCH, config["num_channels"], config["image_size"], config["image_size"]))


def _encode_image(encoder: Any, pixel_values: Any) -> list[Any]:
    result = encoder(pixel_values, output_hidden_states=True)
    return [result.image_embeds, result.hidden_states[-2]]


class _NoImages:
    """Takes the place of the pictures that the checker blacks out, which are not in the graph."""

    def __setitem__(self, index: Any, value: Any) -> None:
        pass


def _too_few_layers(config: Config, options: Mapping[str, Any]) -> str | None:
    skip, layers = options.get("clip_skip"), config["num_hidden_layers"]
    return f"clip_skip = {skip}, but it has {layers} layers. Lower it." if skip and skip >= layers else None


def _example_ids(random: Any, shape: list[int], config: Config, _: Any) -> Any:
    # The start and end tokens close the vocabulary, though published configs give 2 as the end.
    end = config["eos_token_id"] if config["eos_token_id"] != 2 else config["vocab_size"] - 1
    ids = examples.prompts(random, shape, config["vocab_size"], end, padding=end)
    ids[:, 0] = end - 1
    return ids


def _stand_in(module: Any, run: RunEngine) -> None:
    from transformers.modeling_outputs import BaseModelOutputWithPooling
    from transformers.models.clip.modeling_clip import CLIPTextModelOutput

    def forward(input_ids: Any, attention_mask: Any = None, **_: Any) -> Any:
        results = run({"input_ids": input_ids})
        layers = tuple(results.pop(name) for name in list(results) if name.startswith("hidden_states."))
        kind = CLIPTextModelOutput if "text_embeds" in results else BaseModelOutputWithPooling
        return kind(**results, hidden_states=layers)

    module.forward = forward


TEXT = Network(
    "clip_text",
    _TEXT_MODEL,
    lambda config, _: _text_signature(config, "pooler_output"),
    _encode_for_sd,
    options=(values.Setting("clip_skip", values.whole(0, 64)),),
    why_refused=_too_few_layers,
    examples={"input_ids": _example_ids},
    stand_in=_stand_in,
)
POOLED_TEXT = TEXT._replace(name="clip_pooled_text", forward=_encode, options=())
SDXL_TEXT = TEXT._replace(name="clip_sdxl_text", forward=_encode_for_sdxl)
PROJECTED_TEXT = SDXL_TEXT._replace(
    name="clip_projected_text",
    architecture=_PROJECTED_TEXT_MODEL,
    signature=lambda config, _: _text_signature(config, "text_embeds"),
    # SDXL's pipeline takes the first output for the pooled one.
    edit_for_bundle=lambda graph: graph.output.sort(key=lambda value: value.name != "text_embeds"),
)
VISION = Network(
    "clip_vision",
    _VISION_MODEL,
    lambda config, _: Signature((_image_input("pixel_values", config),), ("image_embeds", "penultimate_hidden_state")),
    _encode_image,
    examples={"pixel_values": examples.picture},
)
SAFETY = Network(
    "safety_checker",
    _SAFETY_CHECKER,
    lambda config, _: Signature((_image_input("clip_input", config["vision_config"]),), ("has_nsfw_concepts",)),
    lambda checker, clip_input: [checker.forward_onnx(clip_input, _NoImages())[1]],
    examples={"clip_input": examples.picture},
)

IMAGE_ENCODER = Component("image_encoder", "image_encoder", (VISION,))
SAFETY_CHECKER = Component("safety_checker", "safety_checker", (SAFETY,))
