"""Declares CLIP's networks: the text encoders, IP-Adapter's image encoder and the safety checker."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

from modelkiln.models import examples
from modelkiln.models.call import Call, RunEngine, Tensors, whole_forward
from modelkiln.models.dims import BATCH, SEQUENCE, Input, Limit, Signature
from modelkiln.models.networks.text import Layers, answer_from_engine
from modelkiln.models.spec import LEFTOVERS, Architecture, Component, Config, Model, ModuleSpec, Network, Quantizing
from modelkiln.util import progress, values
from modelkiln.util.wording import count

_MODULE = "transformers.models.clip.modeling_clip"
_CONFIGS = "transformers.models.clip.configuration_clip"

# A file may have all of CLIP: both towers, their projections, and the scale of their product.
_TEXT_TOWER = (*LEFTOVERS, "logit_scale", "text_model.*", "text_projection*")
_VISION_TOWER = (*LEFTOVERS, "logit_scale", "vision_model.*", "visual_projection.*")

_LAST_NORM = ("final_layer_norm.weight", "final_layer_norm.bias")
TOKEN_TABLE = "embeddings.token_embedding.weight"
_USUAL_PICTURE_TOKENS = 257

_PROJECTED_TEXT_MODEL = Architecture(
    "CLIPTextModelWithProjection", _MODULE, f"{_CONFIGS}.CLIPTextConfig", safe_to_ignore=_VISION_TOWER
)
_TEXT_MODEL = _PROJECTED_TEXT_MODEL._replace(
    name="CLIPTextModel", renames=((r"^text_model\.", ""),), safe_to_ignore=(*_VISION_TOWER, "text_projection*")
)
_VISION_MODEL = Architecture(
    "CLIPVisionModelWithProjection", _MODULE, f"{_CONFIGS}.CLIPVisionConfig", safe_to_ignore=_TEXT_TOWER
)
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


def _text_call(method: str | Callable[..., Any], names: Collection[str]) -> Call:
    """Returns the call of a text encoder, whose graph gives the hidden states of every layer."""
    if "text_embeds" in names:
        fields, result_class = ("text_embeds", "last_hidden_state"), "CLIPTextModelOutput"
    else:
        fields, result_class = ("last_hidden_state", "pooler_output"), "BaseModelOutputWithPooling"
    layers = tuple(name for name in names if name.startswith("hidden_states."))
    results = {**{name: name for name in fields}, "hidden_states": layers}
    return Call(method, {}, {"output_hidden_states": True}, results, f"{_MODULE}.{result_class}")


def _encode_for_sd(encoder: Any, clip_skip: int | None, **arguments: Any) -> Tensors:
    result = dict(encoder(**arguments))
    if clip_skip is not None:
        result["last_hidden_state"] = encoder.final_layer_norm(result["hidden_states"][-(clip_skip + 1)])
    return result


def _encode_for_sdxl(encoder: Any, clip_skip: int | None, **arguments: Any) -> Tensors:
    result = dict(encoder(**arguments))
    if clip_skip is not None:
        result["last_hidden_state"] = result["hidden_states"][-(clip_skip + 2)]
    # An encoder with no projection gives its pooled result under either name.
    return {"text_embeds": result.get("pooler_output"), **result}


def _check_pictures(checker: Any, clip_input: Any) -> Any:
    _, flags = checker(clip_input, images=clip_input.clone())
    return clip_input.new_tensor(flags).bool()


@whole_forward
def _flags_without_numpy(checker: Any, clip_input: Any) -> list[Any]:
    """Takes the library's method for exporters, as its `forward` loops over NumPy's values."""
    # The method also blacks out the pictures, which are not in the graph, so it gets something else to assign to.
    return [checker.forward_onnx(clip_input, images={})[1]]


def _shrink_checker(module: ModuleSpec) -> ModuleSpec:
    narrow = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    return module.with_config(vision_config=module.config["vision_config"] | narrow)


def _image_input(name: str, config: Config) -> Input:
    return Input(name, (BATCH, config["num_channels"], config["image_size"], config["image_size"]))


def picture_tokens(model: Model) -> int:
    """Returns how many tokens the model's image encoder makes of a picture: one for each patch, and one for all."""
    encoder = model.config_if_sound("image_encoder")
    return int(encoder["image_size"] // encoder["patch_size"]) ** 2 + 1 if encoder else _USUAL_PICTURE_TOKENS


def _encode_image(encoder: Any, pixel_values: Any) -> list[Any]:
    result = encoder(pixel_values, output_hidden_states=True)
    return [result.image_embeds, result.hidden_states[-2]]


def _too_few_layers(config: Config, options: Mapping[str, Any]) -> str | None:
    skip, layers = options.get("clip_skip"), config["num_hidden_layers"]
    if skip and skip >= layers:
        return f"clip_skip = {skip}, but it has {count(layers, 'layer')}. Lower it to {layers - 1} or less."
    return None


def _example_ids(random: Any, shape: list[int], config: Config, _: Any) -> Any:
    # The start and end tokens close the vocabulary, though published configs give 2 as the end.
    end = config["eos_token_id"] if config["eos_token_id"] != 2 else config["vocab_size"] - 1
    ids = examples.prompts(random, shape, config["vocab_size"], end, padding=end)
    ids[:, 0] = end - 1
    return ids


def _sd_stand_in(module: Any, run: RunEngine) -> None:
    """Leaves `clip_skip` to the pipeline, which skips layers for the prompt and none for the negative prompt."""
    from torch.nn import functional

    def normalized(states: Any) -> Any:
        weight, bias = (run.weight(name).to(states.device) for name in _LAST_NORM)
        return functional.layer_norm(states, states.shape[-1:], weight, bias, module.config.layer_norm_eps)

    def with_every_layer(results: Tensors) -> Tensors:
        last = results[f"hidden_states.{module.config.num_hidden_layers}"]
        return results | {"last_hidden_state": normalized(last)} if run.options.get("clip_skip") else results

    answer_from_engine(module, run, with_every_layer)
    vars(module).update(final_layer_norm=normalized, text_model=SimpleNamespace(final_layer_norm=normalized))


def _checker_stand_in(module: Any, run: RunEngine) -> None:
    def forward(clip_input: Any, images: Any) -> tuple[Any, list[bool]]:
        flags = run({"clip_input": clip_input}, as_is=["has_nsfw_concepts"])["has_nsfw_concepts"].bool().tolist()
        for index in (index for index, is_flagged in enumerate(flags) if is_flagged):
            images[index] = 0
        if any(flags):
            progress.warn('The safety checker has blanked a picture. Try another seed, or set safety_checker = "none".')
        return images, flags

    module.forward = forward


def _vision_stand_in(module: Any, run: RunEngine) -> None:
    import torch
    from transformers.models.clip.modeling_clip import CLIPVisionModelOutput

    def forward(pixel_values: Any, output_hidden_states: bool = False, **named: Any) -> Any:
        results = run({"pixel_values": pixel_values, **named})
        layers = Layers(module.config.num_hidden_layers, {-2: results["penultimate_hidden_state"]})
        return CLIPVisionModelOutput(image_embeds=results["image_embeds"], hidden_states=layers)

    module.forward = forward
    # Pipelines take the type of their pictures from the first of these.
    module.parameters = lambda: iter([torch.zeros(0)])


TEXT = Network(
    "clip_text",
    _TEXT_MODEL,
    lambda config, _: _text_signature(config, "pooler_output"),
    partial(_text_call, _encode_for_sd),
    options=(values.Setting("clip_skip", values.whole(0, 64)),),
    why_refused=_too_few_layers,
    examples={"input_ids": _example_ids},
    stand_in=_sd_stand_in,
    host_weights=_LAST_NORM,
    quantizing=Quantizing(("text_projection",), is_denoiser=False),
)
_PENULTIMATE = TEXT._replace(call=partial(_text_call, _encode_for_sdxl), stand_in=answer_from_engine, host_weights=())
SDXL_TEXT = _PENULTIMATE._replace(
    name="clip_sdxl_text", idle_weights=lambda config: (f"*layers.{config['num_hidden_layers'] - 1}.*", *_LAST_NORM)
)
POOLED_TEXT = _PENULTIMATE._replace(name="clip_pooled_text", call=partial(_text_call, "__call__"), options=())
PROJECTED_TEXT = _PENULTIMATE._replace(
    name="clip_projected_text",
    architecture=_PROJECTED_TEXT_MODEL,
    signature=lambda config, _: _text_signature(config, "text_embeds"),
    # SDXL's pipeline takes the first output for the pooled one.
    edit_for_bundle=lambda graph: graph.output.sort(key=lambda value: value.name != "text_embeds"),
)
UNPROJECTED_TEXT = PROJECTED_TEXT._replace(name="clip_unprojected_text", architecture=_TEXT_MODEL)
"""This encoder stands where a projection is expected, in a pipeline that was trained with none."""
VISION = Network(
    "clip_vision",
    _VISION_MODEL,
    lambda config, _: Signature((_image_input("pixel_values", config),), ("image_embeds", "penultimate_hidden_state")),
    Call(_encode_image),
    examples={"pixel_values": examples.picture},
    stand_in=_vision_stand_in,
)
SAFETY = Network(
    "safety_checker",
    _SAFETY_CHECKER,
    lambda config, _: Signature((_image_input("clip_input", config["vision_config"]),), ("has_nsfw_concepts",)),
    Call(_check_pictures),
    (_flags_without_numpy,),
    _shrink_checker,
    examples={"clip_input": examples.picture},
    stand_in=_checker_stand_in,
)

IMAGE_ENCODER = Component("image_encoder", "image_encoder", (VISION,))
SAFETY_CHECKER = Component("safety_checker", "safety_checker", (SAFETY,), is_optional=True)
