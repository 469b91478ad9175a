"""Tensors under their original authors' names: the reverse of diffusers' converters, which check it."""

import json
import re

import torch
from safetensors.torch import load_file

from support import miniatures

RESNET = {"norm1": "in_layers.0", "conv1": "in_layers.2", "norm2": "out_layers.0", "conv2": "out_layers.3"}
RESNET |= {"time_emb_proj": "emb_layers.1", "conv_shortcut": "skip_connection"}
ENDS = {
    "conv_in": "input_blocks.0.0",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "time_embedding.cond_proj": "time_embedding.cond_proj",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "controlnet_mid_block": "middle_block_out.0",
    "controlnet_cond_embedding.conv_in": "input_hint_block.0",
    "controlnet_cond_embedding.conv_out": "input_hint_block.14",
    **{f"controlnet_cond_embedding.blocks.{index}": f"input_hint_block.{2 * index + 2}" for index in range(6)},
    **{f"controlnet_down_blocks.{index}": f"zero_convs.{index}.0" for index in range(12)},
}


def unet_layer(name, config):
    if name in ENDS:
        return ENDS[name]
    way, level, kind, index, rest = re.fullmatch(r"(down|mid|up)_blocks?\.(?:(\d)\.)?(\w+)\.(\d)\.(.+)", name).groups()
    rest = RESNET[rest] if kind == "resnets" else rest
    if way == "mid":
        return f"middle_block.{2 * int(index) if kind == 'resnets' else 1}.{rest}"
    layers = config.get("layers_per_block", 2)
    first, blocks = int(level) * (layers + 1) + (way == "down"), "input_blocks" if way == "down" else "output_blocks"
    if kind == "downsamplers":
        return f"{blocks}.{first + layers}.0.op"
    if kind == "upsamplers":
        return f"{blocks}.{first + layers}.{1 + ('Attn' in config['up_block_types'][int(level)])}.conv"
    return f"{blocks}.{first + int(index)}.{int(kind == 'attentions')}.{rest}"


def unet(tensors, config):
    return {f"{unet_layer(n.rpartition('.')[0], config)}.{n.rpartition('.')[2]}": t for n, t in tensors.items()}


def vae(tensors, config):
    last = len(config["block_out_channels"]) - 1
    rules = [
        (r"up_blocks\.(\d)", lambda match: f"up.{last - int(match[1])}"),
        (r"mid_block\.resnets\.(\d)", lambda match: f"mid.block_{int(match[1]) + 1}"),
        (r"mid_block\.attentions\.0", "mid.attn_1"),
        (r"(down|up)samplers\.0", r"\1sample"),
        (r"to_out\.0", "proj_out"),
        *{"down_blocks": "down", "resnets": "block", "to_": "", "group_norm": "norm"}.items(),
        *{"conv_shortcut": "nin_shortcut", "conv_norm_out": "norm_out"}.items(),
    ]
    original = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        original[name] = tensor[:, :, None, None] if tensor.ndim == 2 else tensor
    return original


def open_clip(tensors):
    names = {"text_model.": "", "embeddings.position_embedding.weight": "positional_embedding", "embeddings.": ""}
    names |= {"encoder.layers": "transformer.resblocks", "final_layer_norm": "ln_final", "layer_norm": "ln_"}
    names |= {"self_attn": "attn", "fc1": "c_fc", "fc2": "c_proj", "q_proj.": "in_proj_"}
    original = {}
    for name, tensor in tensors.items():
        if "q_proj" in name:
            tensor = torch.cat([tensors[name.replace("q_proj", f"{each}_proj")] for each in "qkv"])
        elif name == "text_projection.weight":
            name, tensor = "text_projection", tensor.T.contiguous()
        elif "k_proj" in name or "v_proj" in name:
            continue
        for old, new in names.items():
            name = name.replace(old, new)
        original[name] = tensor
    return original


def flux_layers(config):
    """Each original layer → the diffusers layers whose rows it holds."""
    layers = {"img_in": ["x_embedder"], "txt_in": ["context_embedder"], "final_layer.linear": ["proj_out"]}
    layers["final_layer.adaLN_modulation.1"] = ["norm_out.linear"]
    for old, new in [("time", "timestep"), ("vector", "text"), ("guidance", "guidance")][
        : 2 + config.get("guidance_embeds", 0)
    ]:
        for side, number in (("in", 1), ("out", 2)):
            layers[f"{old}_in.{side}_layer"] = [f"time_text_embed.{new}_embedder.linear_{number}"]
    double = {
        "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
        "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
        "img_attn.proj": "attn.to_out.0",
        "txt_attn.proj": "attn.to_add_out",
        "img_mod.lin": "norm1.linear",
        "txt_mod.lin": "norm1_context.linear",
        **{f"img_mlp.{n}": f"ff.net.{new}" for n, new in ((0, "0.proj"), (2, 2))},
        **{f"txt_mlp.{n}": f"ff_context.net.{new}" for n, new in ((0, "0.proj"), (2, 2))},
        **{f"img_attn.norm.{role}_norm": f"attn.norm_{role[0]}" for role in ("query", "key")},
        **{f"txt_attn.norm.{role}_norm": f"attn.norm_added_{role[0]}" for role in ("query", "key")},
    }
    single = {
        "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
        "linear2": "proj_out",
        "modulation.lin": "norm.linear",
    }
    single |= {f"norm.{role}_norm": f"attn.norm_{role[0]}" for role in ("query", "key")}
    for kind, prefix, table, count in (
        ("double", "", double, config["num_layers"]),
        ("single", "single_", single, config["num_single_layers"]),
    ):
        for index in range(count):
            for old, new in table.items():
                layers[f"{kind}_blocks.{index}.{old}"] = [
                    f"{prefix}transformer_blocks.{index}.{n}" for n in new.split()
                ]
    return layers


def flux(tensors, config):
    original = {}
    for old, new in flux_layers(config).items():
        for role in ("weight", "bias"):
            if f"{new[0]}.{role}" in tensors:
                joined = torch.cat([tensors[f"{name}.{role}"] for name in new])
                joined = joined.roll(len(joined) // 2, 0) if "adaLN" in old else joined
                original[f"{old}.{'scale' if old.endswith('_norm') else role}"] = joined
    return original


def under(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


def whole(name, tensors_of, configs):
    """One file's tensors for the family `name`."""
    original = under("model.diffusion_model.", unet(tensors_of("unet"), configs["unet"]))
    original |= under("first_stage_model.", vae(tensors_of("vae"), configs["vae"]))
    if "controlnet" in configs:
        original |= under("control_model.", unet(tensors_of("controlnet"), configs["controlnet"]))
    if name == "sd1":
        return original | under("cond_stage_model.transformer.", tensors_of("text_encoder"))
    if name == "sd2":
        return original | under("cond_stage_model.model.", open_clip(tensors_of("text_encoder")))
    original |= under("conditioner.embedders.0.transformer.", tensors_of("text_encoder"))
    return original | under("conditioner.embedders.1.model.", open_clip(tensors_of("text_encoder_2")))


def of_miniature(name, folder):
    return whole(name, lambda part: load_file(miniatures.weights_file(folder / part)), miniatures.PIPELINES[name][1])


def as_bytes(document):
    return torch.tensor(list(json.dumps(document).encode()), dtype=torch.uint8)


def scaled_fp8(tensors, layout, prefix=""):
    """Returns a file's tensors and metadata, and the values that they stand for."""
    stored, meant, layers = dict(tensors), dict(tensors), {}
    kind = "float8_e5m2" if layout == "rows" else "float8_e4m3fn"
    for name, weight in tensors.items():
        if weight.ndim > 1 and name.startswith(prefix) and name.endswith(".weight"):
            layer, peaks = name.removesuffix(".weight"), weight.abs().flatten(1).amax(1)
            scale = (peaks if layout == "rows" else peaks.max()) / 448
            spread = scale.reshape(-1, *[1] * (weight.ndim - 1))
            stored[name] = (weight / spread).to(getattr(torch, kind))
            meant[name] = stored[name].float() * spread
            names = ("scale_weight", "scale_input") if layout == "older" else ("weight_scale", "input_scale")
            stored |= {f"{layer}.{names[0]}": scale, f"{layer}.{names[1]}": torch.tensor(3.0)}
            layers[layer] = {"format": kind}
            if layout == "comfy_quant":
                stored |= {name: stored[name].view(torch.uint8), f"{layer}.comfy_quant": as_bytes(layers[layer])}
    stored |= {f"{prefix}scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)} if layout == "older" else {}
    return stored, {"_quantization_metadata": json.dumps({"layers": layers})} if layout == "metadata" else None, meant
