"""Reads FLUX under its authors' names, which single files and kohya's LoRAs use."""

from collections.abc import Mapping
from typing import Any

from modelkiln.models import files, loras
from modelkiln.models.families.stable_diffusion.single_file import SHARED_FORMATS
from modelkiln.models.files import (
    Config,
    DiffusersConverter,
    FileFormat,
    LoraTarget,
    Shapes,
    SingleFiles,
    count,
    shape_of,
)
from modelkiln.models.networks import t5

# A fused layer stands for several, in the order of its rows.
DOUBLE: dict[str, tuple[str, ...]] = {
    "img_attn_qkv": ("attn_to_q", "attn_to_k", "attn_to_v"),
    "txt_attn_qkv": ("attn_add_q_proj", "attn_add_k_proj", "attn_add_v_proj"),
    "img_attn_proj": ("attn_to_out_0",),
    "txt_attn_proj": ("attn_to_add_out",),
    "img_mlp_0": ("ff_net_0_proj",),
    "img_mlp_2": ("ff_net_2",),
    "txt_mlp_0": ("ff_context_net_0_proj",),
    "txt_mlp_2": ("ff_context_net_2",),
    "img_mod_lin": ("norm1_linear",),
    "txt_mod_lin": ("norm1_context_linear",),
    **{f"img_attn_norm_{role}_norm": (f"attn_norm_{role[0]}",) for role in ("query", "key")},
    **{f"txt_attn_norm_{role}_norm": (f"attn_norm_added_{role[0]}",) for role in ("query", "key")},
}
SINGLE_NORMS = {"norm_query_norm": ("attn_norm_q",), "norm_key_norm": ("attn_norm_k",)}
_SINGLE: dict[str, tuple[str, ...]] = {
    "linear1": ("attn_to_q", "attn_to_k", "attn_to_v", "proj_mlp"),
    "linear2": ("proj_out",),
    "modulation_lin": ("norm_linear",),
    **SINGLE_NORMS,
}
# XLabs' trainer names the layers by its attention processors.
DOUBLE |= {
    f"{kind}_lora{n}": DOUBLE[f"{side}_attn_{kind}"] for n, side in ((1, "img"), (2, "txt")) for kind in ("qkv", "proj")
}
_SINGLE |= {"qkv": _SINGLE["linear1"][:3], "linear1_qkv": _SINGLE["linear1"][:3], "proj": _SINGLE["linear2"]}
ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer_linear": "proj_out"}
ENDS |= {
    f"{old}_in_{layer}_layer": f"time_text_embed_{new}_embedder_linear_{number}"
    for old, new in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
    for layer, number in (("in", 1), ("out", 2))
}
# FLUX stores this layer's shift before its scale, and diffusers after.
_SWAPPED = "final_layer_adaLN_modulation_1"
ENDS[_SWAPPED] = "norm_out_linear"
_LINEAR1_ROWS = 7 * 3072
ROOTS = (*ENDS, *ENDS.values(), "double_blocks", "single_blocks", "transformer_blocks", "single_transformer_blocks")
_BLOCKS = {"double_blocks": ("transformer_blocks", DOUBLE), "single_blocks": ("single_transformer_blocks", _SINGLE)}


def is_swapped(layer: str, _: Config) -> bool:
    return layer == _SWAPPED


def blocks_config(shapes: Shapes) -> dict[str, Any]:
    """Returns the keys that both versions of FLUX and the ControlNets share."""
    width, channels = shapes.get("img_in.weight") or shapes["x_embedder.weight"]
    (head_width,) = shape_of(shapes, "query_norm.scale", "norm_q.weight")
    return {
        "in_channels": channels,
        "num_layers": sum(name.endswith(("txt_attn.qkv.weight", "add_q_proj.weight")) for name in shapes),
        "num_single_layers": sum(
            name.endswith((".linear1.weight", "proj_mlp.weight", "qkv_mlp_proj.weight")) for name in shapes
        ),
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "joint_attention_dim": shape_of(shapes, "txt_in.weight", "context_embedder.weight")[1],
        "guidance_embeds": any("guidance_in." in name or "guidance_embedder." in name for name in shapes),
    }


def _with_pooled_text(shapes: Shapes) -> dict[str, Any]:
    width = shape_of(shapes, "vector_in.in_layer.weight", "text_embedder.linear_1.weight")[1]
    return blocks_config(shapes) | {"pooled_projection_dim": width}


def infer_config(shapes: Shapes) -> dict[str, Any]:
    config = _with_pooled_text(shapes)
    out_channels = (shapes.get("final_layer.linear.weight") or shapes["proj_out.weight"])[0]
    return config | {"out_channels": None if out_channels == config["in_channels"] else out_channels}


def _infer_controlnet(shapes: Shapes) -> dict[str, Any]:
    config = _with_pooled_text(shapes)
    if modes := shapes.get("controlnet_mode_embedder.weight"):
        config["num_mode"] = modes[0]
    if last := shapes.get("input_hint_block.conv_out.weight"):
        config |= {"conditioning_embedding_channels": last[0], "patch_size": 2}
    return config


def _convert_controlnet(tensors: dict[str, Any], config: Config) -> Any:
    """Has diffusers' converter rename XLabs' blocks. The single block and last layer that it needs are dummies."""
    import torch

    own = {name: tensor for name, tensor in tensors.items() if name.startswith(("controlnet_", "input_hint_block."))}
    layers = [f"single_blocks.0.{name}" for name in ("modulation.lin", "linear1", "linear2")]
    layers += ["final_layer.linear", "final_layer.adaLN_modulation.1"]
    names = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
    names += [f"single_blocks.0.norm.{role}_norm.scale" for role in ("query", "key")]
    dummies = dict.fromkeys(names, torch.empty(_LINEAR1_ROWS, device="meta"))
    converted = DiffusersConverter(_ORIGINAL.class_name)(tensors | dummies, config)
    from_dummies = ("single_", "proj_out", "norm_out")
    return {name: tensor for name, tensor in converted.items() if not name.startswith(from_dummies)} | own


def _is_no_controlnet(shapes: Shapes) -> bool:
    return not count(shapes, "controlnet_blocks.{}.weight")


def _is_first_version(parts: Mapping[str, Shapes]) -> bool:
    shapes = parts.get("transformer") or parts.get("controlnet", {})
    return bool(shapes) and not any(name.startswith("double_stream_modulation_img.") for name in shapes)


_HINT_LAYERS = ("conv_in", *(f"blocks.{index}" for index in range(6)), "conv_out")
NORM_NAMES = ((r"(\.(query|key)_norm)\.weight$", r"\1.scale"),)
_XLABS_NAMES = (
    *NORM_NAMES,
    (r"^pos_embed_input\.", "controlnet_x_embedder."),
    *((rf"^input_hint_block\.{2 * index}\.", f"input_hint_block.{name}.") for index, name in enumerate(_HINT_LAYERS)),
)
_CONTROLNET_MARKERS = ("controlnet_x_embedder.weight", "time_text_embed.text_embedder.linear_1.weight")
_CONTROLNET = FileFormat("controlnet", "FluxControlNetModel", ("",), _CONTROLNET_MARKERS, _infer_controlnet)
_ORIGINAL, _RENAMED = files.transformer_formats(
    "FluxTransformer2DModel",
    original_markers=("double_blocks.0.img_attn.qkv.weight",),
    diffusers_markers=("single_transformer_blocks.0.proj_mlp.weight",),
    infer=infer_config,
    renames=NORM_NAMES,
    is_usual=_is_no_controlnet,
)
_FORMATS = (
    _ORIGINAL,
    _RENAMED._replace(prefixes=(*_RENAMED.prefixes, "transformer.")),
    _CONTROLNET,
    _CONTROLNET._replace(
        markers=("pos_embed_input.weight", "img_in.weight"), convert=_convert_controlnet, renames=_XLABS_NAMES
    ),
)
FILES = SingleFiles((*_FORMATS, *SHARED_FORMATS, *t5.FILE_FORMATS), _is_first_version)
_LOAD = loras.loader_of("FluxPipeline", return_alphas=True)
_NAMES = loras.LayerNames(_BLOCKS, ENDS)
LORAS = (
    *(encoder._replace(load=_LOAD) for encoder in loras.TEXT_ENCODERS),
    LoraTarget("transformer", ROOTS, _LOAD, _NAMES, is_swapped=is_swapped, inputs=("x_embedder",)),
)
