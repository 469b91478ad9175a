"""Declares the self-test's miniatures. Their attention heads are wide enough for the compilers' fused kernels."""

from typing import Any

from modelkiln.models.miniature import CONFIGS

_UNET = CONFIGS["unet"] | {
    "block_out_channels": [32, 64],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "norm_num_groups": 8,
}
PIPELINE = CONFIGS | {"text_encoder": CONFIGS["text_encoder"] | {"num_attention_heads": 2}, "unet": _UNET}
DENOISER = "unet"
_FLUX = {
    "_class_name": "FluxTransformer2DModel",
    "num_layers": 1,
    "num_single_layers": 1,
    "attention_head_dim": 32,
    "num_attention_heads": 2,
    "axes_dims_rope": [8, 12, 12],
    "joint_attention_dim": 64,
    "pooled_projection_dim": 32,
}
IN_BLOCKS = "deep"
"""The `LOOSE` model of this name has repeated blocks."""
LOOSE: dict[str, tuple[str, dict[str, Any]]] = {
    "upcast": ("unet", _UNET | {"use_linear_projection": True, "upcast_attention": True}),
    "flux": ("transformer", _FLUX),
    IN_BLOCKS: ("transformer", _FLUX | {"num_single_layers": 4}),
}
"""Each of these models has one part, which is also its component."""
SIZES = {"height": 64, "width": 96}
