"""Reads Stable Diffusion 3 under its authors' names, which single files and kohya's LoRAs use."""

import math
from typing import Any

from modelkiln.models import files, loras
from modelkiln.models.families.stable_diffusion import clip_files
from modelkiln.models.families.stable_diffusion.single_file import VAE_FORMATS
from modelkiln.models.files import Config, LoraTarget, Shapes, SingleFiles, count, shape_of
from modelkiln.models.networks import t5

_HEAD_WIDTH = 64
_IN_A_BLOCK = {
    "x_block_adaLN_modulation_1": ["norm1_linear"],
    "x_block_mlp_fc1": ["ff_net_0_proj"],
    "x_block_mlp_fc2": ["ff_net_2"],
    "context_block_adaLN_modulation_1": ["norm1_context_linear"],
    "context_block_mlp_fc1": ["ff_context_net_0_proj"],
    "context_block_mlp_fc2": ["ff_context_net_2"],
    "context_block_attn_qkv": [f"attn_add_{role}_proj" for role in "qkv"],
    "context_block_attn_proj": ["attn_to_add_out"],
    **{f"context_block_attn_ln_{role}": [f"attn_norm_added_{role}"] for role in "qk"},
    **{f"x_block_{name}_qkv": [f"{name}_to_{role}" for role in "qkv"] for name in ("attn", "attn2")},
    **{f"x_block_{name}_proj": [f"{name}_to_out_0"] for name in ("attn", "attn2")},
    **{f"x_block_{name}_ln_{role}": [f"{name}_norm_{role}"] for name in ("attn", "attn2") for role in "qk"},
}
_LAST_NORM = "final_layer_adaLN_modulation_1"
_ENDS = {"x_embedder_proj": "pos_embed_proj", "final_layer_linear": "proj_out", _LAST_NORM: "norm_out_linear"}
_ENDS |= {
    f"{old}_embedder_mlp_{index}": f"time_text_embed_{new}_embedder_linear_{number}"
    for old, new in (("t", "timestep"), ("y", "text"))
    for index, number in ((0, 1), (2, 2))
}
_ROOTS = (*_ENDS, *_ENDS.values(), "context_embedder", "joint_blocks", "transformer_blocks")
_NAMES = loras.LayerNames({"joint_blocks": ("transformer_blocks", _IN_A_BLOCK)}, _ENDS)


def _is_swapped(layer: str, config: Config) -> bool:
    """Says whether a layer gives only a shift and a scale, which diffusers has in the other order."""
    return layer in (_LAST_NORM, f"joint_blocks_{config['num_layers'] - 1}_context_block_adaLN_modulation_1")


def _infer(shapes: Shapes) -> dict[str, Any]:
    width, channels, patch, _ = shape_of(shapes, "x_embedder.proj.weight", "pos_embed.proj.weight")
    original_layers = count(shapes, "joint_blocks.{}.x_block.attn.qkv.weight")
    return {
        "in_channels": channels,
        "out_channels": (shapes.get("final_layer.linear.weight") or shapes["proj_out.weight"])[0] // patch**2,
        "patch_size": patch,
        "num_layers": original_layers or count(shapes, "transformer_blocks.{}.attn.to_q.weight"),
        "num_attention_heads": width // _HEAD_WIDTH,
        "caption_projection_dim": width,
        "joint_attention_dim": shapes["context_embedder.weight"][1],
        "pooled_projection_dim": shape_of(shapes, "y_embedder.mlp.0.weight", "text_embedder.linear_1.weight")[1],
        "pos_embed_max_size": math.isqrt(shape_of(shapes, "pos_embed")[-2]),
        "dual_attention_layers": sorted({int(name.split(".")[1]) for name in shapes if ".attn2." in name}),
        "qk_norm": "rms_norm" if any(name.endswith(("ln_q.weight", "norm_q.weight")) for name in shapes) else None,
    }


_FORMATS = files.transformer_formats(
    "SD3Transformer2DModel",
    original_markers=("joint_blocks.0.context_block.attn.qkv.weight",),
    diffusers_markers=("pos_embed.pos_embed", "context_embedder.weight", "proj_out.weight"),
    infer=_infer,
)
_T5_FORMATS = [file_format._replace(part="text_encoder_3") for file_format in t5.FILE_FORMATS]
FILES = SingleFiles((*_FORMATS, *_T5_FORMATS, *VAE_FORMATS, *clip_files.FORMATS), lambda parts: "transformer" in parts)

_LOAD = loras.loader_of("StableDiffusion3Pipeline")
_EITHER, _FIRST = (encoder._replace(load=_LOAD) for encoder in loras.TEXT_ENCODERS)
LORAS = (
    _EITHER._replace(part="text_encoder_3", roots=loras.T5_ROOTS, labels=("text_encoder_3", "te3", "t5xxl")),
    _EITHER._replace(roots=_FIRST.roots, labels=("text_encoder_2", "te2", "clip_g")),
    _FIRST,
    LoraTarget("transformer", _ROOTS, _LOAD, _NAMES, is_swapped=_is_swapped),
)
