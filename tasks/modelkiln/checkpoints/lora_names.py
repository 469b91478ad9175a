"""Which layer a LoRA's key is meant for, in kohya's, diffusers' and PEFT's spellings.

kohya writes underscores for dots, which cannot be undone, so layers are compared with all dots flattened.
"""

import re
from typing import NamedTuple

from modelkiln.models.declaration import Config

DENOISER = "denoiser"
_KEY = re.compile(
    r"(?P<layer>.+?)("
    r"[._](lora|lora_linear_layer)[._](?P<role>down|up|A|B)(\.[\w-]+)?\.weight"
    r"|\.(?P<alpha>alpha))"
)
_PARTS = (
    ("text_encoder_2", ("lora_te2_", "lora_te3_", "text_encoder_2_")),
    ("text_encoder", ("lora_te_", "lora_te1_", "text_encoder_")),
    (DENOISER, ("lora_unet_", "lora_transformer_", "unet_", "diffusion_model_")),
)
KINDS = {
    "DoRA": ("dora_scale", "magnitude"),
    "LoHa": ("hada_",),
    "LoKr": ("lokr_",),
    "a Tucker decomposition": ("lora_mid",),
    "OFT": ("oft_",),
    "a plain difference": (".diff",),
    "a LoRA with biases": (".bias",),
}

_UNET_ENDS = {"input_blocks_0_0": "conv_in", "out_2": "conv_out"}
_UNET_ENDS |= {"time_embed_0": "time_embedding_linear_1", "time_embed_2": "time_embedding_linear_2"}
_UNET_ENDS |= {"label_emb_0_0": "add_embedding_linear_1", "label_emb_0_2": "add_embedding_linear_2"}
_RESNET = {"in_layers_2": "conv1", "out_layers_3": "conv2", "emb_layers_1": "time_emb_proj"}
_RESNET |= {"skip_connection": "conv_shortcut"}

# A fused layer stands for several, in the order of its rows.
_FLUX_DOUBLE = {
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
}
_FLUX_SINGLE = {
    "linear1": ("attn_to_q", "attn_to_k", "attn_to_v", "proj_mlp"),
    "linear2": ("proj_out",),
    "modulation_lin": ("norm_linear",),
}
_FLUX_ENDS = {"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer_linear": "proj_out"}
_FLUX_ENDS |= {
    f"{old}_in_{layer}_layer": f"time_text_embed_{new}_embedder_linear_{number}"
    for old, new in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
    for layer, number in (("in", 1), ("out", 2))
}
SWAPPED_HALVES = "final_layer_adaLN_modulation_1"
"""FLUX stores this layer's shift before its scale, and diffusers after."""
_FLUX_ENDS[SWAPPED_HALVES] = "norm_out_linear"


class Key(NamedTuple):
    part: str
    layer: str
    role: str
    """down, up or alpha."""


def flatten(name: str) -> str:
    return name.replace(".", "_")


def parse(key: str) -> Key | None:
    if not (match := _KEY.fullmatch(key)):
        return None
    role = match["alpha"] or {"A": "down", "B": "up"}.get(match["role"], match["role"])
    layer = flatten(re.sub(r"^(base_model\.model\.)?(transformer\.)?", "", match["layer"]))
    layer = re.sub(r"_to_out$", "_to_out_0", layer.replace("_processor_", "_"))
    for part, prefixes in _PARTS:
        for prefix in prefixes:
            if layer.startswith(prefix):
                return Key(part, layer.removeprefix(prefix).removeprefix("text_model_"), role)
    if layer.startswith(("text_model_", "encoder_layers_")):
        return Key("text_encoder", layer.removeprefix("text_model_"), role)
    return Key(DENOISER, layer, role)


def _in_unet(layer: str, config: Config) -> str:
    if middle := re.fullmatch(r"middle_block_([012])_(.+)", layer):
        place, rest = int(middle[1]), middle[2]
        return f"mid_block_attentions_0_{rest}" if place == 1 else f"mid_block_resnets_{place // 2}_{_RESNET.get(rest)}"
    block = re.fullmatch(r"(input|output)_blocks_(\d{1,3})_(\d)_(.+)", layer)
    if not block or not isinstance(config.get("layers_per_block"), int):
        return layer
    way, rest = "down" if block[1] == "input" else "up", block[4]
    level, index = divmod(int(block[2]) - (way == "down"), config["layers_per_block"] + 1)
    if rest in ("op", "conv"):
        return f"{way}_blocks_{level}_{way}samplers_0_conv"
    inner = f"resnets_{index}_{_RESNET.get(rest)}" if block[3] == "0" else f"attentions_{index}_{rest}"
    return f"{way}_blocks_{level}_{inner}"


def modules_for(layer: str, config: Config) -> list[str]:
    """The flattened names that diffusers gives to a layer, which may have its original name."""
    if block := re.fullmatch(r"(double|single)_blocks_(\d+)_(.+)", layer):
        table, prefix = (_FLUX_DOUBLE, "") if block[1] == "double" else (_FLUX_SINGLE, "single_")
        return [f"{prefix}transformer_blocks_{block[2]}_{name}" for name in table.get(block[3], [block[3]])]
    return [_UNET_ENDS.get(layer) or _FLUX_ENDS.get(layer) or _in_unet(layer, config)]
