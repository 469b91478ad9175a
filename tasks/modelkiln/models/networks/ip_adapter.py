"""Declares IP-Adapter, base and Plus, whose layers go into the graph of the UNet that it is attached to."""

import copy
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.call import Patch, RunEngine, Tensors
from modelkiln.models.dims import BATCH, Input
from modelkiln.models.files import FileFormat, Shapes, count
from modelkiln.models.networks import clip
from modelkiln.models.spec import Architecture, Config, Model
from modelkiln.util.wording import one_line

PART, EMBEDS, SCALE = "ip_adapter", "image_embeds", "ip_adapter_scale"
_HEAD = 64
_RENAMES = (
    (r"^image_proj\.proj\.", "image_proj.image_embeds."),
    (r"(layers\.\d+)\.0\.norm1\.", r"\1.ln0."),
    (r"(layers\.\d+)\.0\.norm2\.", r"\1.ln1."),
    (r"(layers\.\d+)\.0\.to_out\.", r"\1.attn.to_out.0."),
    (r"(layers\.\d+)\.0\.to_", r"\1.attn.to_"),
    (r"(layers\.\d+)\.1\.0\.", r"\1.ff.0."),
    (r"(layers\.\d+)\.1\.1\.", r"\1.ff.1.net.0.proj."),
    (r"(layers\.\d+)\.1\.3\.", r"\1.ff.1.net.2."),
)


def _infer(shapes: Shapes) -> dict[str, Any]:
    # The file numbers every attention of the UNet, and has the odd ones, which read the text.
    layers = [shapes[name] for name in (f"ip_adapter.{2 * n + 1}.to_k_ip.weight" for n in range(256)) if name in shapes]
    config: dict[str, Any] = {"widths": [shape[0] for shape in layers], "text_width": layers[0][1]}
    if base := shapes.get("image_proj.proj.weight"):
        return config | {"image_width": base[1], "tokens": base[0] // config["text_width"], "resampler": None}
    _, tokens, width = shapes["image_proj.latents"]
    resampler = {
        "hidden_dims": width,
        "depth": count(shapes, "image_proj.layers.{}.0.to_q.weight"),
        "heads": shapes["image_proj.layers.0.0.to_q.weight"][0] // _HEAD,
    }
    return config | {"image_width": shapes["image_proj.proj_in.weight"][1], "tokens": tokens, "resampler": resampler}


def _convert(tensors: dict[str, Any], _: Config) -> dict[str, Any]:
    found = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        if layer := re.fullmatch(r"ip_adapter\.(\d*[13579])\.(to_[kv]_ip)\.weight", name):
            found[f"layers.{int(layer[1]) // 2}.{layer[2]}.0.weight"] = tensor
        elif ".to_kv." in name:
            found[name.replace("to_kv", "to_k")], found[name.replace("to_kv", "to_v")] = tensor.chunk(2)
        else:
            found[name] = tensor
    return found


class _Layers(Architecture):
    """Stands for the layers that diffusers adds to a UNet for one adapter. It has no class for them."""

    def instantiate(self, config: Config) -> Any:
        from diffusers.models import attention_processor, embeddings
        from torch import nn

        widths, tokens = (config["image_width"], config["text_width"]), config["tokens"]
        module = nn.Module()
        module.image_proj = (
            embeddings.IPAdapterPlusImageProjection(*widths, num_queries=tokens, **config["resampler"])
            if config["resampler"]
            else embeddings.ImageProjection(*widths, tokens)
        )
        module.layers = nn.ModuleList(
            attention_processor.IPAdapterAttnProcessor2_0(width, widths[1], tokens) for width in config["widths"]
        )
        return module.eval()


def _load_into(unet: Any, tensors: dict[str, Any]) -> None:
    halves: dict[str, dict[str, Any]] = {"image_proj": {}, "ip_adapter": {}}
    for name, tensor in tensors.items():
        half, _, key = name.partition(".")
        halves.setdefault(half, {})[key] = tensor
    unet._load_ip_adapter_weights(halves, low_cpu_mem_usage=False)


ARCHITECTURE = _Layers("IPAdapter", "diffusers", load_into=_load_into, is_own=True)
_FIRST_LAYER = "ip_adapter.1.to_k_ip.weight"
FORMATS = tuple(
    FileFormat(PART, ARCHITECTURE.name, ("",), (_FIRST_LAYER, marker), _infer, _convert, is_usual=lambda shapes: False)
    for marker in ("image_proj.proj.weight", "image_proj.latents")
)


def inputs(unet: Config, model: Model) -> tuple[Input, ...]:
    config, encoder = model.config(PART), model.config_if_sound("image_encoder")
    if unet["encoder_hid_dim"] or unet["addition_embed_type"] == "text":
        raise KilnError(
            "its UNet transforms the text before it reads it, and so takes no IP-Adapter. Remove `ip_adapter`."
        )
    if config["text_width"] != unet["cross_attention_dim"]:
        raise KilnError(
            f"the IP-Adapter is for a UNet whose text is {config['text_width']} wide, and this one's is "
            f"{unet['cross_attention_dim']}. Choose an adapter trained for this model's family."
        )
    width = encoder.get("hidden_size" if config["resampler"] else "projection_dim")
    if encoder and width != config["image_width"]:
        raise KilnError(
            f"the IP-Adapter reads {config['image_width']} channels of its image encoder, and image_encoder gives "
            f"{width}. Set image_encoder to the encoder that the adapter was trained with."
        )
    patches = clip.picture_tokens(model)
    shape = (BATCH, patches, config["image_width"]) if config["resampler"] else (BATCH, config["image_width"])
    return Input(EMBEDS, shape), Input(SCALE, (len(config["widths"]),))


def _cross_attentions(unet: Any) -> list[Any]:
    """Returns the attentions that read the text, in the order in which diffusers gives them an adapter's layers."""
    names = [name.removesuffix(".processor") for name in unet.attn_processors if not name.startswith(PART)]
    return [unet.get_submodule(name) for name in names if name.endswith(".attn2")]


class _Scale:
    """Holds a scale that is an input. diffusers compares a scale with 0, which a graph cannot."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __mul__(self, other: Any) -> Any:
        return self._value * other


@Patch
def adapter_scales_as_inputs(unet: Any, inputs: Tensors) -> None:
    """Attaches the adapter's layers with scales that are tensors. diffusers' loader needs weights, and fixes them."""
    adapter, attentions = getattr(unet, PART), _cross_attentions(unet)
    scales = inputs.pop(SCALE)
    if [layer.hidden_size for layer in adapter.layers] != [attention.inner_dim for attention in attentions]:
        raise KilnError(
            f"The IP-Adapter's layers are not as wide as the UNet's cross-attentions, or not as many: it has "
            f"{len(adapter.layers)} and the UNet {len(attentions)}. Choose an adapter trained for this kind of UNet."
        )
    for index, (attention, layer) in enumerate(zip(attentions, adapter.layers, strict=True)):
        layer.scale = [_Scale(scales[index : index + 1])]
        vars(attention)["processor"] = layer
    tokens = adapter.image_proj(inputs.pop(EMBEDS))
    inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"], [tokens]


def denoise(unet: Any, **arguments: Any) -> Any:
    """Calls a UNet with an adapter as diffusers' pipelines do, unless the patch has taken the adapter's inputs."""
    from diffusers.models.embeddings import MultiIPAdapterImageProjection

    if SCALE not in arguments:
        return unet(**arguments)
    if hasattr(unet, PART):  # Seeded layers come from no file, so diffusers' loader has not attached them.
        for attention, layer in zip(_cross_attentions(unet), getattr(unet, PART).layers, strict=True):
            attention.set_processor(layer)
        unet.encoder_hid_proj = MultiIPAdapterImageProjection([getattr(unet, PART).image_proj])
        unet.register_to_config(encoder_hid_dim_type="ip_image_proj")
    for attention, scale in zip(_cross_attentions(unet), arguments.pop(SCALE).tolist(), strict=True):
        attention.processor.scale = [scale]
    arguments["added_cond_kwargs"][EMBEDS] = [arguments.pop(EMBEDS)[:, None]]
    return unet(**arguments)


def stand_in(module: Any, run: RunEngine) -> Callable[[Any], dict[str, Any]]:
    """Has a UNet show its adapter to pipelines. Returns what makes the engine's inputs of their `image_embeds`."""
    from diffusers.loaders import IPAdapterMixin

    adapter = ARCHITECTURE.without_weights(run.attached[PART])
    vars(module)["encoder_hid_proj"] = SimpleNamespace(image_projection_layers=[adapter.image_proj])
    # This one keeps its layers, so that diffusers can work out which of them a scale is for.
    whole = copy.copy(module)
    vars(whole)["_modules"] = dict(module._modules)
    for attention, layer in zip(_cross_attentions(whole), adapter.layers, strict=True):
        attention.set_processor(layer)

    def set_scale(scale: Any) -> None:
        try:
            IPAdapterMixin.set_ip_adapter_scale(SimpleNamespace(unet=whole), scale)
        except ValueError as error:
            raise KilnError(f"{one_line(error)}. Give one number, or diffusers' table of blocks.") from None

    def engine_inputs(embeds: Any) -> dict[str, Any]:
        if embeds is None:
            return {EMBEDS: run.zeros(EMBEDS), SCALE: [0.0] * len(adapter.layers)}
        if len(embeds) != 1 or embeds[0].shape[1] != 1:
            raise KilnError("This UNet's engine has one IP-Adapter, which takes one picture. Give one.")
        return {EMBEDS: embeds[0][:, 0], SCALE: [layer.scale[0] for layer in adapter.layers]}

    run.offer("set_ip_adapter_scale", set_scale)
    return engine_inputs
