"""Reads FLUX under its authors' names, which single files and kohya's LoRAs use."""

import re
from typing import Any

from modelkiln.models import loras
from modelkiln.models.families.stable_diffusion.single_file import DENOISER_PREFIXES, SHARED_FORMATS
from modelkiln.models.files import Config, FileFormat, LoraTarget, Shapes, SingleFiles
from modelkiln.models.networks import t5
from modelkiln.models.shapes import shape_of

# A fused layer stands for several, in the order of its rows.
_DOUBLE = {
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
_SINGLE = {
    "linear1": ("attn_to_q", "attn_to_k", "attn_to_v", "proj_mlp"),
    "linear2": ("proj_out",),
    "modulation_lin": ("norm_linear",),
    **{f"norm_{role}_norm": (f"attn_norm_{role[0]}",) for role in ("query", "key")},
}
# XLabs' trainer names the layers by its attention processors.
_DOUBLE |= {
    f"{kind}_lora{n}": _DOUBLE[f"{side}_attn_{kind}"]
    for n, side in ((1, "img"), (2, "txt"))
    for kind in ("qkv", "proj")
}
_SINGLE |= {"qkv": _SINGLE["linear1"][:3], "proj": _SINGLE["linear2"]}
_ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer_linear": "proj_out"}
_ENDS |= {
    f"{old}_in_{layer}_layer": f"time_text_embed_{new}_embedder_linear_{number}"
    for old, new in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
    for layer, number in (("in", 1), ("out", 2))
}
# FLUX stores this layer's shift before its scale, and diffusers after.
_SWAPPED = "final_layer_adaLN_modulation_1"
_ENDS[_SWAPPED] = "norm_out_linear"
_ROOTS = (*_ENDS, *_ENDS.values(), "double_blocks", "single_blocks", "transformer_blocks", "single_transformer_blocks")


def _modules_for(layer: str, _: Config) -> list[str]:
    if block := re.fullmatch(r"(double|single)_blocks_(\d+)_(.+)", layer):
        table, prefix = (_DOUBLE, "") if block[1] == "double" else (_SINGLE, "single_")
        return [f"{prefix}transformer_blocks_{block[2]}_{name}" for name in table.get(block[3], [block[3]])]
    return [_ENDS.get(layer, layer)]


def _load_lora(model: Any, part: str, tensors: dict[str, Any], name: str, metadata: Any) -> None:
    from diffusers import FluxPipeline

    state, alphas = FluxPipeline.lora_state_dict(tensors, return_alphas=True)
    loras.add_adapter(model, part, state, alphas, name, metadata)


def infer_config(shapes: Shapes) -> dict[str, Any]:
    width, channels = shape_of(shapes, "img_in.weight", "x_embedder.weight")
    (head_width,) = shape_of(shapes, "query_norm.scale", "norm_q.weight")
    out_channels = (shapes.get("final_layer.linear.weight") or shapes["proj_out.weight"])[0]
    return {
        "in_channels": channels,
        "out_channels": None if out_channels == channels else out_channels,
        "num_layers": sum(name.endswith(("txt_attn.qkv.weight", "add_q_proj.weight")) for name in shapes),
        "num_single_layers": sum(name.endswith((".linear1.weight", "proj_mlp.weight")) for name in shapes),
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "joint_attention_dim": shape_of(shapes, "txt_in.weight", "context_embedder.weight")[1],
        "pooled_projection_dim": shape_of(shapes, "vector_in.in_layer.weight", "text_embedder.linear_1.weight")[1],
        "guidance_embeds": any("guidance" in name for name in shapes),
    }


def _convert(tensors: dict[str, Any], _: Config) -> Any:
    from diffusers.loaders.single_file_utils import convert_flux_transformer_checkpoint_to_diffusers

    return convert_flux_transformer_checkpoint_to_diffusers(tensors)


_TRANSFORMER = ("transformer", "FluxTransformer2DModel")
_FORMATS = (
    FileFormat(
        *_TRANSFORMER,
        DENOISER_PREFIXES,
        ("double_blocks.0.img_attn.qkv.weight",),
        infer_config,
        _convert,
        renames=((r"(\.(query|key)_norm)\.weight$", r"\1.scale"),),
    ),
    FileFormat(
        *_TRANSFORMER,
        (*DENOISER_PREFIXES, "transformer."),
        ("single_transformer_blocks.0.proj_mlp.weight",),
        infer_config,
    ),
)
FILES = SingleFiles((*_FORMATS, *SHARED_FORMATS, *t5.FILE_FORMATS), lambda parts: "transformer" in parts)
LORAS = (
    *(each._replace(load=_load_lora) for each in loras.TEXT_ENCODERS),
    LoraTarget("transformer", _ROOTS, _load_lora, _modules_for, swapped=(_SWAPPED,), inputs=("x_embedder",)),
)
