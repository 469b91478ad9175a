"""Gives the tensors of the diffusion transformers, and of their other parts, the names that single files have."""

import re

import torch

from support import originals


def _renamed(tensors, *rules):
    found = {}
    for name, tensor in tensors.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        found[name] = tensor
    return found


def _fused(tensors, parts, whole):
    """Joins the rows of the layers whose names end in these parts."""
    found = dict(tensors)
    for name in (name for name in tensors if f".{parts[0]}." in name):
        found[name.replace(parts[0], whole)] = torch.cat([found.pop(name.replace(parts[0], each)) for each in parts])
    return found


def _swapped(tensors, *layers):
    return {name: each.roll(len(each) // 2, 0) if name.startswith(layers) else each for name, each in tensors.items()}


def _qkv(pattern):
    return [pattern.format(role) for role in "qkv"]


def z_image(tensors, _):
    rules = (r"^all_(\w+)\.2-1", r"\1"), (r"to_out\.0", "out"), (r"norm_([qk])\.", r"\1_norm.")
    return _renamed(_fused(tensors, _qkv("to_{}"), "qkv"), *rules)


def wan(tensors, _):
    return _renamed(
        tensors,
        (r"^condition_embedder\.", ""),
        (r"(time|text)_embedder\.linear_(\d)", lambda found: f"{found[1]}_embedding.{2 * int(found[2]) - 2}"),
        ("time_proj", "time_projection.1"),
        *(
            (f"image_embedder.{new}", f"img_emb.proj.{old}")
            for old, new in {0: "norm1", 1: "ff.net.0.proj", 3: "ff.net.2", 4: "norm2"}.items()
        ),
        ("^scale_shift_table", "head.modulation"),
        *{
            "scale_shift_table": "modulation",
            "^proj_out": "head.head",
            "attn1": "self_attn",
            "attn2": "cross_attn",
        }.items(),
        *{r"to_out\.0": "o", r"to_([qkv])": r"\1", r"add_(\w)_proj": r"\1_img", "norm_added_k": "norm_k_img"}.items(),
        *{r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1", "norm2": "norm3"}.items(),
    )


def flux2(tensors, _):
    tensors = _fused(_fused(tensors, _qkv("attn.to_{}"), "img_attn.qkv"), _qkv("attn.add_{}_proj"), "txt_attn.qkv")
    return _renamed(
        _swapped(tensors, "norm_out."),
        *{"^single_transformer_blocks": "single_blocks", "^transformer_blocks": "double_blocks"}.items(),
        *{r"attn\.to_qkv_mlp_proj": "linear1", r"attn\.to_out\.0": "img_attn.proj", r"attn\.to_out": "linear2"}.items(),
        *{r"attn\.to_add_out": "txt_attn.proj", r"ff\.": "img_mlp.", "ff_context": "txt_mlp"}.items(),
        *{"linear_in": "0", "linear_out": "2", r"attn\.norm_added_": "txt_attn.norm_"}.items(),
        *{r"^(double_blocks\.\d+)\.attn": r"\1.img_attn", r"\.attn\.norm_": ".norm_"}.items(),
        *{r"norm_q\.weight": "norm.query_norm.scale", r"norm_k\.weight": "norm.key_norm.scale"}.items(),
        *{
            r"time_guidance_embed\.(time|guidance)\w*": r"\1_in",
            "linear_1": "in_layer",
            "linear_2": "out_layer",
        }.items(),
        *{"^x_embedder": "img_in", "^context_embedder": "txt_in", r"(modulation\w*)\.linear": r"\1.lin"}.items(),
        *{"^proj_out": "final_layer.linear", r"^norm_out\.linear": "final_layer.adaLN_modulation.1"}.items(),
    )


def sd3(tensors, config):
    tensors = _swapped(tensors, "norm_out.", f"transformer_blocks.{config['num_layers'] - 1}.norm1_context.")
    tensors = _fused(_fused(tensors, _qkv("to_{}"), "qkv"), _qkv("attn.add_{}_proj"), "context_block.attn.qkv")
    return _renamed(
        tensors,
        *{r"attn\.to_add_out": "context_block.attn.proj", r"attn\.norm_added_": "context_block.attn.ln_"}.items(),
        *{r"norm1_context\.linear": "context_block.adaLN_modulation.1", "ff_context": "context_block.ff"}.items(),
        *{
            r"^transformer_blocks\.(\d+)\.(?!context_block)": r"joint_blocks.\1.x_block.",
            "^transformer_": "joint_",
        }.items(),
        *{r"to_out\.0": "proj", r"\.norm_([qk])": r".ln_\1", r"norm1\.linear": "adaLN_modulation.1"}.items(),
        *{r"ff\.net\.0\.proj": "mlp.fc1", r"ff\.net\.2": "mlp.fc2", r"^pos_embed\.proj": "x_embedder.proj"}.items(),
        *{r"^pos_embed\.": "", "time_text_embed.timestep": "t", "time_text_embed.text": "y"}.items(),
        *{"linear_1": "mlp.0", "linear_2": "mlp.2"}.items(),
        *{"^proj_out": "final_layer.linear", r"^norm_out\.linear": "final_layer.adaLN_modulation.1"}.items(),
    )


def xlabs(tensors, config):
    own = {name: each for name, each in tensors.items() if name.startswith(("controlnet_", "input_hint"))}
    rules = {"controlnet_x_embedder": "pos_embed_input", "conv_in": "0", "conv_out": "14"}.items()
    own = _renamed(own, *rules, (r"\.blocks\.(\d)", lambda found: f".{2 * int(found[1]) + 2}"))
    return originals.flux(tensors, config) | own


def causal_vae(tensors, config):
    if config.get("is_residual"):
        blocks = config["num_res_blocks"]
        levels = (
            (r"(up|down)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
            (r"down_blocks\.(\d)\.downsampler", rf"downsamples.\1.downsamples.{blocks}"),
            (r"up_blocks\.(\d)\.upsampler", rf"upsamples.\1.upsamples.{blocks + 1}"),
        )
    else:
        levels = (
            ("down_blocks", "downsamples"),
            (r"up_blocks\.(\d)\.resnets\.(\d)", lambda found: f"upsamples.{4 * int(found[1]) + int(found[2])}"),
            (r"up_blocks\.(\d)\.upsamplers\.0", lambda found: f"upsamples.{4 * int(found[1]) + 3}"),
        )
    return _renamed(
        tensors,
        *levels,
        *{
            r"mid_block\.resnets\.0": "middle.0",
            r"mid_block\.attentions\.0": "middle.1",
            r"mid_block\.resnets\.1": "middle.2",
        }.items(),
        *{"norm1": "residual.0", "conv1": "residual.2", "norm2": "residual.3", "conv2": "residual.6"}.items(),
        *{"conv_shortcut": "shortcut", "conv_in": "conv1", "norm_out": "head.0", "conv_out": "head.2"}.items(),
        *{"^quant_conv": "conv1", "^post_quant_conv": "conv2"}.items(),
    )


def flux2_vae(tensors, config):
    return _renamed(originals.vae(tensors, config), ("^quant", "encoder.quant"), ("^post_quant", "decoder.post_quant"))


def mistral(tensors, _):
    """As ComfyUI stores it, with no head and no last norm."""
    kept = {name: each for name, each in tensors.items() if not name.endswith(("lm_head.weight", "model.norm.weight"))}
    return _renamed(kept, (r"^language_model\.", "")) | {"tekken_model": torch.zeros(9, dtype=torch.uint8)}


def taesd(tensors, _):
    renumbered = (r"^decoder\.layers\.(\d+)", lambda found: f"taesd_decoder.{int(found[1]) + 1}")
    return _renamed(tensors, renumbered, (r"^encoder\.layers", "taesd_encoder"))


BY_CLASS = {
    "ZImageTransformer2DModel": z_image,
    "WanTransformer3DModel": wan,
    "Flux2Transformer2DModel": flux2,
    "FluxTransformer2DModel": originals.flux,
    "SD3Transformer2DModel": sd3,
    "AutoencoderKLWan": causal_vae,
    "AutoencoderKLQwenImage": causal_vae,
    "AutoencoderKLFlux2": flux2_vae,
    "AutoencoderKL": originals.vae,
    "AutoencoderTiny": taesd,
    "Mistral3ForConditionalGeneration": mistral,
}


def of(tensors, config):
    if config.get("conditioning_embedding_channels"):
        return xlabs(tensors, config)
    convert = BY_CLASS.get(config.get("_class_name") or config["architectures"][0])
    return convert(tensors, config) if convert else tensors
