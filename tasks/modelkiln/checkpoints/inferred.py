"""The config of a part that came without one, from its tensors' names and shapes.

What no shape shows, such as the number of attention heads, is taken to be as in the published models.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

Shapes = Mapping[str, Sequence[int]]
_HEAD_WIDTH = 64


def _count(shapes: Shapes, pattern: str) -> int:
    return next(index for index in itertools.count() if pattern.format(index) not in shapes)


def _shape(shapes: Shapes, *endings: str) -> Sequence[int]:
    """Of the first tensor that has either name: the original one or diffusers'."""
    if not (found := [shape for name, shape in shapes.items() if name.endswith(endings)]):
        raise KeyError(endings[0])
    return found[0]


def _one_if_equal(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _levels(shapes: Shapes) -> list[list[tuple[int, int]]]:
    """For each resolution on the way down, each layer's channels and number of transformer blocks."""

    def layer(convolution: str, attention: str) -> tuple[int, int]:
        return shapes[convolution][0], _count(shapes, attention + ".transformer_blocks.{}.norm1.weight")

    if "conv_in.weight" in shapes:
        blocks = [f"down_blocks.{level}" for level in range(_count(shapes, "down_blocks.{}.resnets.0.conv2.weight"))]
        return [
            [
                layer(f"{block}.resnets.{index}.conv2.weight", f"{block}.attentions.{index}")
                for index in range(_count(shapes, block + ".resnets.{}.conv2.weight"))
            ]
            for block in blocks
        ]
    levels: list[list[tuple[int, int]]] = [[]]
    for block in (f"input_blocks.{index}" for index in itertools.count(1)):
        if f"{block}.0.op.weight" in shapes:
            levels.append([])
        elif f"{block}.0.out_layers.3.weight" in shapes:
            levels[-1].append(layer(f"{block}.0.out_layers.3.weight", f"{block}.1"))
        else:
            break
    return levels


def in_channels(shapes: Shapes) -> int:
    return (shapes.get("conv_in.weight") or shapes["input_blocks.0.0.weight"])[1]


def _way_down(shapes: Shapes) -> dict[str, Any]:
    levels = _levels(shapes)
    widths, depths = [level[0][0] for level in levels], [level[0][1] for level in levels]
    middle = max(
        _count(shapes, f"{each}.transformer_blocks.{{}}.norm1.weight")
        for each in ("middle_block.1", "mid_block.attentions.0")
    )
    text_width, is_linear = _shape(shapes, "attn2.to_k.weight")[1], len(_shape(shapes, "proj_in.weight")) == 2
    config = {
        "in_channels": in_channels(shapes),
        "block_out_channels": widths,
        "layers_per_block": len(levels[0]),
        "down_block_types": ["CrossAttnDownBlock2D" if depth else "DownBlock2D" for depth in depths],
        "transformer_layers_per_block": _one_if_equal([depth or 1 for depth in depths[:-1]] + [middle]),
        "cross_attention_dim": text_width,
        "use_linear_projection": is_linear,
        # diffusers' name for the number of heads: eight in SD 1.x, and later as many as fit.
        "attention_head_dim": [width // _HEAD_WIDTH for width in widths] if text_width != 768 else 8,
        "upcast_attention": text_width == 1024,
    }
    if added := shapes.get("label_emb.0.0.weight") or shapes.get("add_embedding.linear_1.weight"):
        config |= {"addition_embed_type": "text_time", "addition_time_embed_dim": 256}
        config["projection_class_embeddings_input_dim"] = added[1]
    return config


def unet(shapes: Shapes) -> dict[str, Any]:
    config = _way_down(shapes)
    config["up_block_types"] = [kind.replace("Down", "Up") for kind in reversed(config["down_block_types"])]
    config["out_channels"] = (shapes.get("conv_out.weight") or shapes["out.2.weight"])[0]
    if guidance := shapes.get("time_embedding.cond_proj.weight"):
        config["time_cond_proj_dim"] = guidance[1]
    return config


def controlnet(shapes: Shapes) -> dict[str, Any]:
    if "input_hint_block.0.weight" in shapes:
        names = [f"input_hint_block.{index}" for index in (0, 4, 8, 12)]
    else:
        names = [f"controlnet_cond_embedding.{name}" for name in ("conv_in", "blocks.1", "blocks.3", "blocks.5")]
    hint = [shapes[f"{name}.weight"] for name in names]
    return _way_down(shapes) | {
        "conditioning_channels": hint[0][1],
        "conditioning_embedding_out_channels": [shape[0] for shape in hint],
    }


def vae(shapes: Shapes) -> dict[str, Any]:
    is_original = "encoder.down.0.block.0.conv2.weight" in shapes
    pattern = (
        "encoder.down.{}.block.{}.conv2.weight" if is_original else "encoder.down_blocks.{}.resnets.{}.conv2.weight"
    )
    widths = [shapes[pattern.format(level, 0)][0] for level in range(_count(shapes, pattern.format("{}", 0)))]
    return {
        "in_channels": shapes["encoder.conv_in.weight"][1],
        "out_channels": shapes["decoder.conv_out.weight"][0],
        "latent_channels": shapes["decoder.conv_in.weight"][1],
        "block_out_channels": widths,
        "layers_per_block": _count(shapes, pattern.format(0, "{}")),
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "use_quant_conv": "quant_conv.weight" in shapes,
        "use_post_quant_conv": "post_quant_conv.weight" in shapes,
    }


def clip(shapes: Shapes) -> dict[str, Any]:
    vocabulary, width = _shape(shapes, "token_embedding.weight")
    layers = sum(name.endswith(("mlp.fc1.weight", "mlp.c_fc.weight")) for name in shapes)
    # SD 2.x stores all 24 layers of OpenCLIP's ViT-H and stops before the last.
    is_sd2 = width == 1024
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": _shape(shapes, "mlp.fc1.weight", "mlp.c_fc.weight")[0],
        "max_position_embeddings": _shape(shapes, "position_embedding.weight", "positional_embedding")[0],
        "num_hidden_layers": min(layers, 23) if is_sd2 else layers,
        "num_attention_heads": width // _HEAD_WIDTH,
        "hidden_act": "quick_gelu" if width == 768 else "gelu",
        "projection_dim": 512 if is_sd2 else width,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }


def t5(shapes: Shapes) -> dict[str, Any]:
    vocabulary, width = _shape(shapes, "shared.weight", "embed_tokens.weight")
    buckets, heads = _shape(shapes, "relative_attention_bias.weight")
    return {
        "vocab_size": vocabulary,
        "d_model": width,
        "d_ff": _shape(shapes, "wi_0.weight")[0],
        "d_kv": _shape(shapes, "SelfAttention.q.weight")[0] // heads,
        "num_heads": heads,
        "num_layers": _count(shapes, "encoder.block.{}.layer.0.SelfAttention.q.weight"),
        "relative_attention_num_buckets": buckets,
        "feed_forward_proj": "gated-gelu",
    }


def flux(shapes: Shapes) -> dict[str, Any]:
    width, channels = _shape(shapes, "img_in.weight", "x_embedder.weight")
    (head_width,) = _shape(shapes, "query_norm.scale", "norm_q.weight")
    out_channels = (shapes.get("final_layer.linear.weight") or shapes["proj_out.weight"])[0]
    return {
        "in_channels": channels,
        "out_channels": None if out_channels == channels else out_channels,
        "num_layers": sum(name.endswith(("txt_attn.qkv.weight", "add_q_proj.weight")) for name in shapes),
        "num_single_layers": sum(name.endswith((".linear1.weight", "proj_mlp.weight")) for name in shapes),
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "joint_attention_dim": _shape(shapes, "txt_in.weight", "context_embedder.weight")[1],
        "pooled_projection_dim": _shape(shapes, "vector_in.in_layer.weight", "text_embedder.linear_1.weight")[1],
        "guidance_embeds": any("guidance" in name for name in shapes),
    }
