"""Reads Qwen-Image's single files and LoRAs, whose denoiser has diffusers' own names."""

from typing import Any

from modelkiln.models import loras
from modelkiln.models.families.qwen_image import encoders, vae
from modelkiln.models.files import DENOISER_PREFIXES, FileFormat, LoraTarget, Metadata, Shapes, SingleFiles, count

# ComfyUI's files have an empty tensor of this name where the config has `zero_cond_t`.
_ZERO_TIME = "__index_timestep_zero__"
_ROOTS = ("transformer_blocks", "img_in", "txt_in", "txt_norm", "time_text_embed", "norm_out", "proj_out")


def _infer(shapes: Shapes) -> dict[str, Any]:
    width, channels = shapes["img_in.weight"]
    (head_width,) = shapes["transformer_blocks.0.attn.norm_q.weight"]
    return {
        "in_channels": channels,
        "out_channels": shapes["proj_out.weight"][0] // 4,
        "num_layers": count(shapes, "transformer_blocks.{}.img_mod.1.weight"),
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "joint_attention_dim": shapes["txt_in.weight"][1],
    }


_TRANSFORMER = FileFormat(
    "transformer",
    "QwenImageTransformer2DModel",
    (*DENOISER_PREFIXES, "transformer."),
    ("txt_norm.weight", "transformer_blocks.0.img_mod.1.weight"),
    _infer,
    read_metadata=lambda file, shapes: Metadata({"transformer": {"zero_cond_t": True}} if _ZERO_TIME in shapes else {}),
    safe_to_ignore=lambda shapes: [_ZERO_TIME],
)
FILES = SingleFiles((_TRANSFORMER, *encoders.FILE_FORMATS, *vae.FILE_FORMATS), lambda parts: "transformer" in parts)
LORAS = (LoraTarget("transformer", _ROOTS, loras.loader_of("QwenImagePipeline")),)
