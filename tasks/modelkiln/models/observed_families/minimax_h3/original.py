"""Reads MiniMax H3 under its authors' names, which ComfyUI's files and most LoRAs use."""

import re
from typing import Any

from modelkiln.models import loras
from modelkiln.models.files import VAE_PREFIXES, Config, DiffusersConverter, Shapes
from modelkiln.models.observed_families.single_files import blocks, denoiser_formats, shape, with_stated_config

PIPELINE, DENOISER = "MiniMaxH3ModularPipeline", "MiniMaxH3Transformer3DModel"
VAE, AUDIO_VAE = "AutoencoderKLMiniMaxH3", "AutoencoderKLMiniMaxH3Audio"
TABLE_ROWS, IS_FOLDED = "modulation_table_rows", "has_plain_weights"
"""These keys of a config ask for the variants that ComfyUI ships."""
_TABLE = "time_embedder.table"
_PATCH = 4


def _shown(shapes: Shapes) -> dict[str, Any]:
    width, channels = shape(shapes, "video_patch_proj.weight", "proj_in.weight")
    (head,) = shape(shapes, "blocks.0.attn.q_norm.weight", "transformer_blocks.0.attn.norm_q.weight")
    _, inner = shape(shapes, "blocks.0.attn.out_proj.weight", "transformer_blocks.0.attn.to_out.0.weight")
    config = {
        "hidden_size": width,
        "in_channels": channels // _PATCH,
        "audio_in_channels": shape(shapes, "audio_patch_proj.weight", "audio_proj_in.weight")[1],
        "text_dim": shape(shapes, "condition_proj.weight", "context_embedder.weight")[1],
        "attention_head_dim": head,
        "num_attention_heads": inner // head,
        "ffn_dim": shape(shapes, "blocks.0.mlp.fc2.weight", "transformer_blocks.0.ff.net.2.weight")[1],
        "num_layers": blocks(shapes, "blocks", "transformer_blocks"),
        "num_refiner_layers": blocks(shapes, "token_refiner.blocks", "token_refiner.refiner_blocks"),
        "time_embed_dim": shape(shapes, "final_layer.adaln_proj.linear.weight", "norm_out.linear.weight")[1],
    }
    if _TABLE in shapes:
        return config | {TABLE_ROWS: shapes[_TABLE][0]}
    hidden, frequencies = shape(shapes, "time_embedder.proj_in.weight", "time_embedder.linear_1.weight")
    return config | {"time_embed_hidden_dim": hidden, "freq_dim": frequencies}


def _parted(fused: Any, head: int) -> dict[str, Any]:
    """Returns the queries', keys' and values' rows of a layer that has them head by head."""
    import torch

    pieces = fused.split([head] * (fused.shape[0] // head))
    return {letter: torch.cat(pieces[at::3]) for at, letter in enumerate("qkv")}


def _convert_shards(tensors: dict[str, Any], config: Config) -> Any:
    fused = {name: tensors.pop(name) for name in list(tensors) if ".qkv_proj." in name}
    named = DiffusersConverter(DENOISER)(tensors, config)
    for name, tensor in fused.items():
        name = re.sub(r"^blocks\.", "transformer_blocks.", name).replace("refiner.blocks.", "refiner.refiner_blocks.")
        parted = _parted(tensor, config["attention_head_dim"])
        named |= {name.replace("qkv_proj", f"to_{letter}"): rows for letter, rows in parted.items()}
    return named


def _convert_vae(tensors: dict[str, Any], config: Config) -> dict[str, Any]:
    """Parts each attention's layer, and swaps the halves of each gated layer."""
    import torch

    named, head = dict[str, Any](), config.get("decoder_attention_head_dim", 64)
    for name, tensor in tensors.items():
        if ".to_qkv." in name:
            named |= {name.replace("qkv", letter): rows for letter, rows in _parted(tensor, head).items()}
        elif name != "decoder.mask_token" and not name.startswith("latents_"):
            named[name] = torch.cat(tensor.chunk(2)[::-1]) if ".ff.net.0." in name else tensor
    return named


_VAE_NAMES = (
    (r"^encoder\.down\.(\d+)\.block\.", r"encoder.down_blocks.\1.resnets."),
    (r"^encoder\.down\.(\d+)\.downsample\.", r"encoder.down_blocks.\1.downsamplers.0."),
    ("nin_shortcut", "conv_shortcut"),
    ("x_embedder", "proj_in"),
    (r"\.to_out\.", ".to_out.0."),
    (r"\.ff\.w1\.", ".ff.net.0.proj."),
    (r"\.ff\.w2\.", ".ff.net.2."),
)
_ORIGINAL, _RENAMED = denoiser_formats(
    DENOISER,
    ("video_patch_proj.weight", "transformer_blocks.0.adaln_proj.linear.weight"),
    _shown,
    renames=((r"^adaln_t_table$", _TABLE),),
    safe_to_ignore=lambda _: ("rope.inv_freq",),
)
FORMATS = (
    _ORIGINAL._replace(architectures=("MiniMaxH3DiTModel",), convert=_convert_shards),
    _ORIGINAL,
    _RENAMED,
    with_stated_config(
        "vae",
        VAE,
        VAE_PREFIXES,
        "decoder.x_embedder.weight",
        convert=_convert_vae,
        renames=_VAE_NAMES,
        safe_to_ignore=lambda _: ("decoder.mask_token", "latents_*"),
    ),
    with_stated_config(
        "audio_vae",
        AUDIO_VAE,
        ("audio_vae.", ""),
        "decoder.conv_pre.bias",
        amend=lambda shapes, *_: {IS_FOLDED: True} if "decoder.conv_pre.weight" in shapes else {},
        safe_to_ignore=lambda _: ("latents_*",),
    ),
)

_IN_A_BLOCK = {
    "attn_qkv_proj": ("attn_to_q", "attn_to_k", "attn_to_v"),
    "attn_out_proj": ("attn_to_out_0",),
    "mlp_fc1": ("ff_net_0_proj",),
    "mlp_fc2": ("ff_net_2",),
}
_BLOCKS: dict[str, tuple[str, loras.Modules]] = {
    "blocks": ("transformer_blocks", _IN_A_BLOCK),
    "token_refiner_blocks": ("token_refiner_refiner_blocks", _IN_A_BLOCK),
}
_ENDS = {
    "video_patch_proj": "proj_in",
    "audio_patch_proj": "audio_proj_in",
    "condition_proj": "context_embedder",
    "time_embedder_proj_in": "time_embedder_linear_1",
    "time_embedder_proj_out": "time_embedder_linear_2",
    "final_layer_adaln_proj_linear": "norm_out_linear",
    "adaln_t_table": "time_embedder_table",
    "final_layer_video_out": "proj_out",
    "final_layer_audio_out": "audio_proj_out",
}


def _is_swapped(layer: str, _: Config) -> bool:
    return layer.endswith("mlp_fc1")


def _interleaved_rows(key: str, config: Config) -> int | None:
    """DiffSynth, which leaves PEFT's adapter name in its keys, trains on weights whose rows go head by head."""
    return config.get("attention_head_dim", 128) if re.search(r"qkv_proj\.lora_[AB]\.default\.", key) else None


def _cure_for_misfit(module: str, config: Config) -> str | None:
    if not module.endswith(("adaln_proj.linear", "norm_out.linear")):
        return None
    kind, other = ("pruned", "whole") if config.get(TABLE_ROWS) else ("whole", "pruned")
    return f"The denoiser's modulation is {kind}. Use the {other} denoiser, or a LoRA that was made for the {kind} one."


_TARGET = loras.by_layer_names("transformer", PIPELINE, _BLOCKS, _ENDS)._replace(
    is_swapped=_is_swapped,
    interleaved_rows=_interleaved_rows,
    reads_metadata_alpha=True,
    cure_for_misfit=_cure_for_misfit,
)
LORAS = (_TARGET._replace(part="transformer_ref", labels=("transformer_ref",)), _TARGET)
