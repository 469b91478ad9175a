"""Reads Z-Image under the names that ComfyUI's files and most LoRAs use."""

import re
from typing import Any

from modelkiln.models import files, loras
from modelkiln.models.families.stable_diffusion.single_file import VAE_FORMATS
from modelkiln.models.files import Config, LoraTarget, Shapes, SingleFiles, count, shape_of
from modelkiln.models.networks import language

_ATTENTION = {"qkv": ("to_q", "to_k", "to_v"), "out": ("to_out_0",), "q_norm": ("norm_q",), "k_norm": ("norm_k",)}
_ENDS = ("x_embedder", "final_layer")
_BLOCKS = ("layers", "noise_refiner", "context_refiner")
_ROOTS = (*_BLOCKS, "t_embedder", "cap_embedder", *_ENDS, *(f"all_{end}" for end in _ENDS))


def _modules_for(layer: str, _: Config) -> list[str]:
    if found := re.fullmatch(rf"(.+_attention_)({'|'.join(_ATTENTION)})", layer):
        return [found[1] + name for name in _ATTENTION[found[2]]]
    return [re.sub(f"^({'|'.join(_ENDS)})", r"all_\1_2-1", layer)]


def _infer(shapes: Shapes) -> dict[str, Any]:
    width, text_width = shapes["cap_embedder.1.weight"]
    heads = width // shape_of(shapes, "q_norm.weight", "norm_q.weight")[0]
    return {
        "in_channels": shape_of(shapes, "x_embedder.weight", "x_embedder.2-1.weight")[1] // 4,
        "dim": width,
        "n_layers": count(shapes, "layers.{}.ffn_norm1.weight"),
        "n_refiner_layers": count(shapes, "noise_refiner.{}.ffn_norm1.weight"),
        "n_heads": heads,
        "n_kv_heads": heads,
        "cap_feat_dim": text_width,
        "axes_lens": [1536, 512, 512],
    }


_FORMATS = files.transformer_formats(
    "ZImageTransformer2DModel",
    original_markers=("cap_pad_token", "x_embedder.weight"),
    diffusers_markers=("cap_pad_token", "all_x_embedder.2-1.weight"),
    infer=_infer,
    # Some fine-tunes have this norm of the model that Z-Image descends from. No forward calls it.
    safe_to_ignore=lambda shapes: ["norm_final.weight"],
)
FILES = SingleFiles((*_FORMATS, *language.QWEN3_FILES, *VAE_FORMATS), lambda parts: "transformer" in parts)
LORAS = (LoraTarget("transformer", _ROOTS, loras.loader_of("ZImagePipeline"), _modules_for),)
