"""Turns the original names of a UNet's layers, which kohya's LoRAs use, into diffusers'."""

import re

from modelkiln.models.spec import Config

ROOTS = tuple(
    """conv_in conv_norm_out conv_out time_embedding add_embedding encoder_hid_proj down_blocks mid_block up_blocks
    time_embed label_emb input_blocks middle_block output_blocks out_0 out_2""".split()  # noqa: SIM905
)
_UNET_ENDS = {"input_blocks_0_0": "conv_in", "out_0": "conv_norm_out", "out_2": "conv_out"}
_UNET_ENDS |= {"time_embed_0": "time_embedding_linear_1", "time_embed_2": "time_embedding_linear_2"}
_UNET_ENDS |= {"label_emb_0_0": "add_embedding_linear_1", "label_emb_0_2": "add_embedding_linear_2"}
_RESNET = {"in_layers_2": "conv1", "out_layers_3": "conv2", "emb_layers_1": "time_emb_proj"}
_RESNET |= {"skip_connection": "conv_shortcut", "in_layers_0": "norm1", "out_layers_0": "norm2"}


def _in_unet(layer: str, config: Config) -> str:
    if middle := re.fullmatch(r"middle_block_([012])_(.+)", layer):
        index, rest = int(middle[1]), middle[2]
        return f"mid_block_attentions_0_{rest}" if index == 1 else f"mid_block_resnets_{index // 2}_{_RESNET.get(rest)}"
    block = re.fullmatch(r"(input|output)_blocks_(\d{1,3})_(\d)_(.+)", layer)
    if not block or not isinstance(config.get("layers_per_block"), int):
        return layer
    # The first of the input blocks is conv_in.
    way, number = ("down", int(block[2]) - 1) if block[1] == "input" else ("up", int(block[2]))
    level, index = divmod(number, config["layers_per_block"] + 1)
    rest = block[4]
    if rest in ("op", "conv"):
        return f"{way}_blocks_{level}_{way}samplers_0_conv"
    inner = f"resnets_{index}_{_RESNET.get(rest)}" if block[3] == "0" else f"attentions_{index}_{rest}"
    return f"{way}_blocks_{level}_{inner}"


def modules_for(layer: str, config: Config) -> list[str]:
    return [_UNET_ENDS.get(layer) or _in_unet(layer, config)]
