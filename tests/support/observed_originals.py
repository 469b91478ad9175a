"""Gives the observed families' tensors their authors' names and layouts, as ComfyUI's files have them."""

import re

import torch

_KREA2 = [
    (r"^img_in", "first"),
    (r"^time_embed.linear_1", "tmlp.0"),
    (r"^time_embed.linear_2", "tmlp.2"),
    (r"^time_mod_proj", "tproj.1"),
    (r"^txt_in.norm.weight", "txtmlp.0.scale"),
    (r"^txt_in.linear_1", "txtmlp.1"),
    (r"^txt_in.linear_2", "txtmlp.3"),
    (r"^text_fusion", "txtfusion"),
    (r"^transformer_blocks", "blocks"),
    (r"^final_layer.norm.weight", "last.norm.scale"),
    (r"^final_layer.scale_shift_table", "last.modulation.lin"),
    (r"^final_layer", "last"),
    (r"to_out.0", "wo"),
    (r"to_gate", "gate"),
    (r"to_([qkv])", r"w\1"),
    (r"norm_([qk]).weight", r"qknorm.\1norm.scale"),
    (r"\.ff\.", ".mlp."),
    (r"norm1.weight", "prenorm.scale"),
    (r"norm2.weight", "postnorm.scale"),
    (r"scale_shift_table", "mod.lin"),
]
_FLUX3 = [
    (r"^x_embedders", "emb_in"),
    (r"^context_embedder", "txt_in"),
    (r"^mode_blocks", "content_mode_blocks"),
    (r"^single_transformer_blocks", "single_blocks"),
    (r"^target_timestep", "ref_timestep"),
    (r"timestep_embedder.linear_1", "time_in.in_layer"),
    (r"timestep_embedder.linear_2", "time_in.out_layer"),
    (r"(modulations\.\w+)\.linear", r"\1.lin"),
    (r"^proj_out", "final_layer.image.linear"),
    (r"^norm_out.linear", "final_layer.image.adaLN_modulation.1"),
    (r"attn.to_out.0", "attn_out"),
    (r"attn.to_([qkv])", r"\1_proj"),
    (r"attn.norm_q.weight", "norm.query_norm.scale"),
    (r"attn.norm_k.weight", "norm.key_norm.scale"),
    (r"ff.linear_", "mlp_"),
]
_LTX2 = [
    (r"^(audio_)?proj_in", r"\1patchify_proj"),
    (r"^(audio_)?time_embed", r"\1adaln_single"),
    (r"^(audio_)?prompt_adaln", r"\1prompt_adaln_single"),
    (r"^av_cross_attn_(\w+)_scale_shift", r"av_ca_\1_scale_shift_adaln_single"),
    (r"^av_cross_attn_\w+_(a2v|v2a)_gate", r"av_ca_\1_gate_adaln_single"),
    (r"(video|audio)_a2v_cross_attn_scale_shift_table", r"scale_shift_table_a2v_ca_\1"),
    (r"norm_([qk])", r"\1_norm"),
]
_MINIMAX_H3 = [
    (r"^transformer_blocks", "blocks"),
    (r"refiner_blocks", "blocks"),
    (r"time_embedder.linear_1", "time_embedder.proj_in"),
    (r"time_embedder.linear_2", "time_embedder.proj_out"),
    (r"^proj_in", "video_patch_proj"),
    (r"^audio_proj_in", "audio_patch_proj"),
    (r"^context_embedder", "condition_proj"),
    (r"^norm_out.norm", "final_layer.norm"),
    (r"^norm_out.linear", "final_layer.adaln_proj.linear"),
    (r"^proj_out", "final_layer.video_out"),
    (r"^audio_proj_out", "final_layer.audio_out"),
    (r"norm_([qk])", r"\1_norm"),
    (r"to_out.0", "out_proj"),
    (r"ff.net.0.proj", "mlp.fc1"),
    (r"ff.net.2", "mlp.fc2"),
]
_STATISTICS = [(r"^latents_(mean|std)", r"per_channel_statistics.\1-of-means")]


def renamed(tensors, rules):
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): tensor for name, tensor in tensors.items()}
    return tensors


def _swapped(tensors, word):
    return {name: torch.cat(tensor.chunk(2)[::-1]) if word in name else tensor for name, tensor in tensors.items()}


def _fused(tensors, words, fused, head=None):
    """Joins the rows of layers whose names differ by these words, whole or head by head."""
    tensors = dict(tensors)
    for name in [name for name in tensors if words[0] in name]:
        layers = [tensors.pop(name.replace(words[0], word)) for word in words]
        heads = [layer.unflatten(0, (-1, head or len(layer))) for layer in layers]
        tensors[name.replace(words[0], fused)] = torch.cat(heads, 1).flatten(0, 1)
    return tensors


def krea2(tensors):
    named = renamed(tensors, _KREA2)
    return {name: tensor.flatten() if name.endswith(".mod.lin") else tensor for name, tensor in named.items()}


def qwen_image21(tensors):
    return _fused(tensors, ("img_mlp.gate_layer", "img_mlp.proj"), "img_mlp.gate_up")


def flux3(tensors):
    return renamed(_swapped(tensors, "norm_out.linear"), _FLUX3)


def ltx2(tensors):
    return renamed(tensors, _LTX2)


def minimax_h3(tensors, head=None):
    fused = _fused(_swapped(tensors, "ff.net.0"), ("attn.to_q", "attn.to_k", "attn.to_v"), "attn.qkv_proj", head)
    return renamed(fused, _MINIMAX_H3)


DENOISERS = {"krea2": krea2, "qwen_image21": qwen_image21, "flux3_distilled": flux3, "minimax_h3": minimax_h3}
DENOISERS |= {"ltx2": ltx2, "ltx2_5": ltx2}


def ltx2_whole(parts):
    """Returns the one file that has all of LTX-2 but its text encoder."""

    def level(match):
        return (
            f"{match[1]}_blocks.{2 * int(match[2]) + (bool(match[3]) if match[1] == 'down' else 2 - bool(match[3]))}."
        )

    vae = [(r"(down|up)_blocks\.(\d)\.(\w+samplers\.0\.)?", level), ("resnets", "res_blocks"), *_STATISTICS]
    vae += [("^encoder.mid_block", "encoder.down_blocks.8"), ("^decoder.mid_block", "decoder.up_blocks.0")]
    vocoder = [
        ("upsamplers", "ups"),
        ("resnets", "resblocks"),
        ("conv_in", "conv_pre"),
        (r"(conv|act)_out", r"\1_post"),
    ]
    vocoder += [(r"downsample\.", "downsample.lowpass.")]
    connectors = [(r"^(\w+)_connector", r"model.diffusion_model.\1_embeddings_connector"), (r"norm_([qk])", r"\1_norm")]
    connectors += [("transformer_blocks", "transformer_1d_blocks")]
    connectors += [(r"^(\w*)text_proj_in", r"text_embedding_projection.\1aggregate_embed")]
    return {
        **renamed(ltx2(parts["transformer"]), [("^", "model.diffusion_model.")]),
        **renamed(parts["vae"], [*vae, ("^", "vae.")]),
        "vae.per_channel_statistics.channel": torch.arange(4.0),
        **renamed(parts["audio_vae"], [*_STATISTICS, ("^", "audio_vae.")]),
        **renamed(parts["vocoder"], [*vocoder, ("^", "vocoder.")]),
        **renamed(parts["connectors"], connectors),
    }


def gemma(tensors):
    rules = [(r"^model\.language_model", "model"), (r"^model\.vision_tower(\.vision_model)?", "vision_model")]
    named = renamed(tensors, [*rules, (r"^model\.multi_modal", "multi_modal")])
    named.pop("lm_head.weight")
    return named | {"spiece_model": torch.zeros(4, dtype=torch.uint8)}


def qwen3_vl(tensors):
    return renamed(tensors, [(r"^(model\.)?language_model", "model"), (r"^(model\.)?visual", "model.visual")])


def qwen3_vl_of_50_layers(tensors):
    """MiniMax H3 reads nothing past those, so ComfyUI's file ends there."""
    named = renamed(qwen3_vl(tensors), [(r"^model\.visual", "visual")])
    return {name: one for name, one in named.items() if not name.startswith(("model.layers.50.", "model.norm", "lm_"))}


def minimax_h3_vae(tensors):
    fused = _fused(_swapped(tensors, "ff.net.0"), ("to_q.", "to_k.", "to_v."), "to_qkv.", head=16)
    rules = [
        (r"down_blocks\.(\d)\.resnets", r"down.\1.block"),
        (r"down_blocks\.(\d)\.downsamplers\.0", r"down.\1.downsample"),
    ]
    rules += [("conv_shortcut", "nin_shortcut"), ("proj_in", "x_embedder"), ("to_out.0", "to_out")]
    rules += [("ff.net.0.proj", "ff.w1"), ("ff.net.2", "ff.w2")]
    return renamed(fused, rules) | {"decoder.mask_token": torch.zeros(1, 1, 32), "latents_mean": torch.zeros(4)}


def without_weight_norm(tensors):
    tensors = dict(tensors)
    for name in [name for name in tensors if name.endswith("weight_g")]:
        tensors[name[:-2]] = torch._weight_norm(tensors.pop(f"{name[:-1]}v"), tensors.pop(name), 0)
    return tensors


def qwen_image21_vae(tensors):
    layers = {"norm1": 0, "conv1": 2, "norm2": 3, "conv2": 6}
    rules = [(rf"(resnets\.\d)\.{name}", rf"\1.residual.{index}") for name, index in layers.items()]
    rules += [(r"mid_block.resnets.1", "middle.2"), (r"mid_block.resnets.0", "middle.0"), ("conv_shortcut", "shortcut")]
    rules += [(r"mid_block.attentions.0", "middle.1"), ("^quant_conv", "conv1"), ("^post_quant_conv", "conv2")]
    rules += [(r"\.conv_in", ".conv1"), ("norm_out", "head.0"), ("conv_out", "head.2")]
    rules += [(r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples")]
    rules += [(r"down_blocks\.(\d)\.downsampler", r"downsamples.\1.downsamples.1")]
    rules += [(r"up_blocks\.(\d)\.upsampler", r"upsamples.\1.upsamples.2")]
    flat = ("resample", "to_qkv", ".proj.")
    return {
        name: tensor[:, :, None] if tensor.ndim == 4 and "weight" in name and not any(map(name.count, flat)) else tensor
        for name, tensor in renamed(tensors, rules).items()
    }
