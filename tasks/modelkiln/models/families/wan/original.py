"""Reads Wan under its authors' names, which single files and most LoRAs use."""

import math
from typing import Any

from modelkiln.models import files, loras
from modelkiln.models.families.wan import clip_file
from modelkiln.models.files import Config, LoraTarget, Shapes, SingleFiles, count, shape_of
from modelkiln.models.networks import causal_vae, t5

_HEAD_WIDTH = 128
_PROJECTIONS = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out_0", "k_img": "add_k_proj", "v_img": "add_v_proj"}
_PROJECTIONS |= {"norm_q": "norm_q", "norm_k": "norm_k", "norm_k_img": "norm_added_k"}
# The one norm with weights is the authors' third and diffusers' second.
_IN_A_BLOCK = {"ffn_0": "ffn_net_0_proj", "ffn_2": "ffn_net_2", "norm3": "norm2", "modulation": "scale_shift_table"}
_IN_A_BLOCK |= {
    f"{kind}_attn_{old}": f"attn{number}_{new}"
    for number, kind in ((1, "self"), (2, "cross"))
    for old, new in _PROJECTIONS.items()
}
_EMBEDDERS = {
    "time_embedding_0": "time_embedder_linear_1",
    "time_embedding_2": "time_embedder_linear_2",
    "text_embedding_0": "text_embedder_linear_1",
    "text_embedding_2": "text_embedder_linear_2",
    "time_projection_1": "time_proj",
    "img_emb_proj_0": "image_embedder_norm1",
    "img_emb_proj_1": "image_embedder_ff_net_0_proj",
    "img_emb_proj_3": "image_embedder_ff_net_2",
    "img_emb_proj_4": "image_embedder_norm2",
}
_ENDS = {old: f"condition_embedder_{new}" for old, new in _EMBEDDERS.items()}
_ENDS |= {"head_head": "proj_out", "head_modulation": "scale_shift_table"}
_ROOTS = ("blocks", "patch_embedding", "condition_embedder", "proj_out", "scale_shift_table", *_ENDS)
_NAMES = loras.LayerNames({"blocks": ("blocks", {old: [new] for old, new in _IN_A_BLOCK.items()})}, _ENDS)


def _infer(shapes: Shapes) -> dict[str, Any]:
    # GGUF may have this kernel with four axes.
    (width,) = shapes["patch_embedding.bias"]
    channels = math.prod(shapes["patch_embedding.weight"]) // (4 * width)
    picture = shapes.get("img_emb.proj.0.weight") or shapes.get("condition_embedder.image_embedder.norm1.weight")
    return {
        "num_attention_heads": width // _HEAD_WIDTH,
        "in_channels": channels,
        "out_channels": shape_of(shapes, "head.head.weight", "proj_out.weight")[0] // 4,
        "text_dim": shape_of(shapes, "text_embedding.0.weight", "text_embedder.linear_1.weight")[1],
        "freq_dim": shape_of(shapes, "time_embedding.0.weight", "time_embedder.linear_1.weight")[1],
        "ffn_dim": shape_of(shapes, "ffn.0.weight", "ffn.net.0.proj.weight")[0],
        "num_layers": count(shapes, "blocks.{}.modulation") or count(shapes, "blocks.{}.scale_shift_table"),
        "image_dim": picture and picture[0],
        "added_kv_proj_dim": picture and width,
    }


def _spare(config: Config) -> tuple[str, ...]:
    """Wan 2.2 goes from a picture without the layers through which 2.1 sees it, whose LoRAs it otherwise shares."""
    takes_picture = config.get("in_channels") != config.get("out_channels")
    return ("*.image_embedder.*", "*.add_?_proj.*", "*.norm_added_k.*") if takes_picture else ()


_FIRST = files.transformer_formats(
    "WanTransformer3DModel",
    original_markers=("head.modulation", "patch_embedding.weight"),
    diffusers_markers=("condition_embedder.time_proj.weight", "patch_embedding.weight"),
    infer=_infer,
)
# Nothing in a file says which of Wan 2.2's two transformers it holds.
_SECOND = tuple(first._replace(part="transformer_2", is_usual=lambda shapes: False) for first in _FIRST)
_FORMATS = (*_FIRST, *_SECOND, *t5.UMT5_FORMATS, *causal_vae.file_formats("AutoencoderKLWan"), clip_file.FORMAT)
_ENCODERS = {
    "text_encoder": "models_t5_umt5-xxl-enc-bf16.pth",
    "tokenizer": "google/umt5-xxl",
    "image_encoder": "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth",
}
_REPOSITORIES = (
    {"transformer": "high_noise_model", "transformer_2": "low_noise_model", "vae": "Wan2.1_VAE.pth", **_ENCODERS},
    *({"transformer": "", "vae": f"Wan{version}_VAE.pth", **_ENCODERS} for version in ("2.1", "2.2")),
)
FILES = SingleFiles(_FORMATS, lambda parts: "transformer" in parts, _REPOSITORIES)
_LORAS = LoraTarget(
    "transformer",
    _ROOTS,
    loras.loader_of("WanPipeline"),
    _NAMES,
    has_twin=True,
    inputs=("patch_embedding",),
    spare=_spare,
)
LORAS = (_LORAS, _LORAS._replace(part="transformer_2", labels=("transformer_2",)))
