"""Declares the single files of Stable Diffusion and SDXL: how each part is found, configured and renamed.

What no shape shows, such as the number of attention heads, is taken to be as in the published models.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from modelkiln.models.shapes import count, shape_of
from modelkiln.models.spec import Config, FileFormat, Shapes, SingleFiles

_HEAD_WIDTH = 64
_SD2_BASE_STEPS = "875000"
Tensors = dict[str, Any]


def _one_if_equal(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _levels(shapes: Shapes) -> list[list[tuple[int, int]]]:
    """Returns each layer's channels and number of transformer blocks, for each resolution on the way down."""

    def layer(convolution: str, attention: str) -> tuple[int, int]:
        return shapes[convolution][0], count(shapes, attention + ".transformer_blocks.{}.norm1.weight")

    if "conv_in.weight" in shapes:
        blocks = [f"down_blocks.{level}" for level in range(count(shapes, "down_blocks.{}.resnets.0.conv2.weight"))]
        return [
            [
                layer(f"{block}.resnets.{index}.conv2.weight", f"{block}.attentions.{index}")
                for index in range(count(shapes, block + ".resnets.{}.conv2.weight"))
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


def _in_channels(shapes: Shapes) -> int:
    return (shapes.get("conv_in.weight") or shapes["input_blocks.0.0.weight"])[1]


def _way_down(shapes: Shapes) -> dict[str, Any]:
    levels = _levels(shapes)
    widths, depths = [level[0][0] for level in levels], [level[0][1] for level in levels]
    middle = max(
        count(shapes, f"{each}.transformer_blocks.{{}}.norm1.weight")
        for each in ("middle_block.1", "mid_block.attentions.0")
    )
    text_width, is_linear = shape_of(shapes, "attn2.to_k.weight")[1], len(shape_of(shapes, "proj_in.weight")) == 2
    config = {
        "in_channels": _in_channels(shapes),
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
    widths = [shapes[pattern.format(level, 0)][0] for level in range(count(shapes, pattern.format("{}", 0)))]
    return {
        "in_channels": shapes["encoder.conv_in.weight"][1],
        "out_channels": shapes["decoder.conv_out.weight"][0],
        "latent_channels": shapes["decoder.conv_in.weight"][1],
        "block_out_channels": widths,
        "layers_per_block": count(shapes, pattern.format(0, "{}")),
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
        "use_quant_conv": "quant_conv.weight" in shapes,
        "use_post_quant_conv": "post_quant_conv.weight" in shapes,
    }


def clip(shapes: Shapes) -> dict[str, Any]:
    vocabulary, width = shape_of(shapes, "token_embedding.weight")
    layers = sum(name.endswith(("mlp.fc1.weight", "mlp.c_fc.weight")) for name in shapes)
    # SD 2.x stores all 24 layers of OpenCLIP's ViT-H and stops before the last.
    is_sd2 = width == 1024
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shape_of(shapes, "mlp.fc1.weight", "mlp.c_fc.weight")[0],
        "max_position_embeddings": shape_of(shapes, "position_embedding.weight", "positional_embedding")[0],
        "num_hidden_layers": min(layers, 23) if is_sd2 else layers,
        "num_attention_heads": width // _HEAD_WIDTH,
        "hidden_act": "quick_gelu" if width == 768 else "gelu",
        "projection_dim": 512 if is_sd2 else width,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }


def _amend_unet(shapes: Shapes, stated: Config | None, prediction_type: str | None) -> Config:
    with contextlib.suppress(KeyError):
        if stated is not None:
            # An inpainting model's base is usually the plain one.
            return {"in_channels": _in_channels(shapes)}
        # SD 2.x comes as a 768-pixel model that predicts v and a 512-pixel one that does not.
        if shape_of(shapes, "attn2.to_k.weight")[1] == 1024 and prediction_type != "epsilon":
            return {"sample_size": 96}
    return {}


def _converters() -> Any:
    from diffusers.loaders import single_file_utils

    return single_file_utils


def _convert_unet(tensors: Tensors, config: Config) -> Any:
    prefixed = {_converters().LDM_UNET_KEY + name: tensor for name, tensor in tensors.items()}
    return _converters().convert_ldm_unet_checkpoint(prefixed, {"layers_per_block": 2, **config})


def _convert_controlnet(tensors: Tensors, config: Config) -> Any:
    # diffusers has these names of SDXL's, and its converter does not apply them.
    added = _converters().DIFFUSERS_TO_LDM_MAPPING["unet"]["addition_embed_type"]
    extra = {new: tensors[old] for new, old in added.items() if old in tensors}
    return _converters().convert_controlnet_checkpoint(tensors, {"layers_per_block": 2, **config}) | extra


def _convert_vae(tensors: Tensors, config: Config) -> Any:
    return _converters().convert_ldm_vae_checkpoint(tensors, config)


def _convert_open_clip(tensors: Tensors, _: Config) -> Any:
    model = SimpleNamespace(config=SimpleNamespace(hidden_size=tensors["token_embedding.weight"].shape[1]))
    prefixed = {f"clip.{name}": tensor for name, tensor in tensors.items()}
    return _converters().convert_open_clip_checkpoint(model, prefixed, prefix="clip.")


def _prediction_type(file: Path, shapes: Shapes, metadata: Mapping[str, str]) -> str | None:
    """Reads the marks that trainers and web UIs leave in a file or beside it."""
    if "v_pred" in shapes or metadata.get("ss_v_parameterization") == "True":
        return "v_prediction"
    if stated := metadata.get("modelspec.prediction_type"):
        return "v_prediction" if stated in ("v", "v_prediction") else "epsilon"
    with contextlib.suppress(OSError):
        if (yaml := file.with_suffix(".yaml")).is_file():
            is_v = re.search(rb"""^\s*parameterization:\s*["']?v\b""", yaml.read_bytes(), re.MULTILINE)
            return "v_prediction" if is_v else "epsilon"
    return "epsilon" if metadata.get("global_step") == _SD2_BASE_STEPS else None


def _ema_name(name: str) -> str:
    return "model_ema.diffusion_model" + name.replace(".", "")


def _not_read_by_sd2(shapes: Shapes) -> list[str]:
    """Returns patterns for OpenCLIP's causal mask, and for the last layer, before which SD 2.x stops."""
    last = count(shapes, "transformer.resblocks.{}.attn.in_proj_weight") - 1
    return ["attn_mask", f"*.resblocks.{last}.*"]


def _has_added_inputs(parts: Mapping[str, Shapes]) -> bool | None:
    """Tells SDXL from Stable Diffusion. Returns None for a file with no UNet and no ControlNet."""
    shapes = parts.get("unet") or parts.get("controlnet")
    return bool({"label_emb.0.0.weight", "add_embedding.linear_1.weight"} & set(shapes)) if shapes else None


_UNET, _CONTROLNET = ("unet", "UNet2DConditionModel"), ("controlnet", "ControlNetModel")
_VAE, _TEXT = ("vae", "AutoencoderKL"), ("text_encoder", "CLIPTextModel")
_TEXT_2 = ("text_encoder_2", "CLIPTextModelWithProjection")
DENOISER_PREFIXES = ("model.diffusion_model.", "")
_CLIP = (
    "cond_stage_model.transformer.",
    "conditioner.embedders.0.transformer.",
    "text_encoders.clip_l.transformer.",
    "",
)
_CLIP_G = ("conditioner.embedders.1.model.", "conditioner.embedders.0.model.")
_OPEN_CLIP = "transformer.resblocks.0.attn.in_proj_weight"

SHARED_FORMATS = (
    FileFormat(*_VAE, ("first_stage_model.", "vae.", ""), "decoder.mid.block_1.conv1.weight", vae, _convert_vae),
    FileFormat(*_VAE, ("",), "decoder.mid_block.resnets.0.conv1.weight", vae),
    FileFormat(*_TEXT, _CLIP, "text_model.embeddings.token_embedding.weight", clip),
    FileFormat(*_TEXT, _CLIP, "embeddings.token_embedding.weight", clip),
    FileFormat(
        *_TEXT, ("cond_stage_model.model.",), _OPEN_CLIP, clip, _convert_open_clip, safe_to_ignore=_not_read_by_sd2
    ),
    FileFormat(*_TEXT_2, _CLIP_G, _OPEN_CLIP, clip, _convert_open_clip, safe_to_ignore=lambda shapes: ["attn_mask"]),
)
_DENOISERS = (
    FileFormat(
        *_UNET, DENOISER_PREFIXES, "output_blocks.0.0.in_layers.0.weight", unet, _convert_unet, _amend_unet, _ema_name
    ),
    FileFormat(*_UNET, ("",), "up_blocks.0.resnets.0.time_emb_proj.weight", unet, None, _amend_unet, _ema_name),
    FileFormat(*_CONTROLNET, ("control_model.", ""), "input_hint_block.0.weight", controlnet, _convert_controlnet),
    FileFormat(*_CONTROLNET, ("",), "controlnet_cond_embedding.conv_in.weight", controlnet),
)
SD_FILES = SingleFiles(
    (*_DENOISERS, *SHARED_FORMATS),
    lambda parts: _has_added_inputs(parts) is False,
    {"difference": "holds only a ControlNet's difference from a UNet. Use the whole ControlNet."},
    _prediction_type,
)
SDXL_FILES = SD_FILES._replace(recognize=lambda parts: _has_added_inputs(parts) is True)
