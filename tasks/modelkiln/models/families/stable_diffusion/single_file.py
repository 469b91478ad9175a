"""Declares the single files of Stable Diffusion and SDXL: how each part is found, configured and renamed.

What no shape shows, such as the number of attention heads, is taken to be as in the published models.
"""

import re
from collections.abc import Mapping
from typing import Any

from modelkiln.models.call import Tensors
from modelkiln.models.families.stable_diffusion import clip_files, metadata, unet_shapes
from modelkiln.models.files import DENOISER_PREFIXES, Config, DiffusersConverter, FileFormat, Shapes, SingleFiles, count


def vae(shapes: Shapes) -> dict[str, Any]:
    pattern = "encoder.down.{}.block.{}.conv2.weight"
    if pattern.format(0, 0) not in shapes:
        pattern = "encoder.down_blocks.{}.resnets.{}.conv2.weight"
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


def _tiny_vae(shapes: Shapes) -> dict[str, Any]:
    width, channels, *_ = shapes["encoder.layers.0.weight"]
    latent_channels = shapes["decoder.layers.0.weight"][1]
    widths = dict.fromkeys(("encoder_block_out_channels", "decoder_block_out_channels"), [width] * 4)
    # TAESD takes latents as the denoiser gives them.
    unscaled = {"scaling_factor": 1.0, "shift_factor": 0.0}
    return {"in_channels": channels, "out_channels": channels, "latent_channels": latent_channels, **widths, **unscaled}


def _convert_tiny_vae(tensors: Tensors, _: Config) -> Any:
    """Renumbers the decoder, whose first layer has no weights and is no layer in diffusers."""

    def renamed(name: str) -> str:
        found = re.fullmatch(r"decoder\.layers\.(\d+)(\..+)", name)
        return f"decoder.layers.{int(found[1]) - 1}{found[2]}" if found else name

    return {renamed(name): tensor for name, tensor in tensors.items()}


def _amend_unet(shapes: Shapes, stated: Config | None, prediction_type: str | None) -> Config:
    config = {} if stated is None else dict(unet_shapes.differences(shapes, stated))
    # SD 2.x comes as a 768-pixel model that predicts v and a 512-pixel one that does not.
    if unet_shapes.text_width(shapes) == 1024 and (stated is None or prediction_type):
        config["sample_size"] = 64 if prediction_type == "epsilon" else 96
    return config


def _amend_controlnet(shapes: Shapes, stated: Config | None, _: str | None) -> Config:
    return unet_shapes.differences(shapes, stated) if stated is not None else {}


def _convert_unet(tensors: Tensors, config: Config) -> Any:
    from diffusers.loaders.single_file_utils import LDM_UNET_KEY, convert_ldm_unet_checkpoint

    prefixed = {LDM_UNET_KEY + name: tensor for name, tensor in tensors.items()}
    # An LCM's layer has no original name, and diffusers' converter drops it.
    extra = {name: tensors[name] for name in ["time_embedding.cond_proj.weight"] if name in tensors}
    return convert_ldm_unet_checkpoint(prefixed, {"layers_per_block": 2, **config}) | extra


def _convert_controlnet(tensors: Tensors, config: Config) -> Any:
    from diffusers.loaders.single_file_utils import DIFFUSERS_TO_LDM_MAPPING, convert_controlnet_checkpoint

    # diffusers has these names of SDXL's, and its converter does not apply them.
    added = DIFFUSERS_TO_LDM_MAPPING["unet"]["addition_embed_type"]
    extra = {new: tensors[old] for new, old in added.items() if old in tensors}
    return convert_controlnet_checkpoint(tensors, {"layers_per_block": 2, **config}) | extra


def _ema_name(name: str) -> str:
    return "model_ema.diffusion_model" + name.replace(".", "")


def _is_sdxl(parts: Mapping[str, Shapes]) -> bool:
    """Says whether a file's UNet or ControlNet has the added inputs that tell SDXL from Stable Diffusion."""
    return unet_shapes.added_inputs(parts.get("unet") or parts.get("controlnet", {})) is not None


def _is_stable_diffusion(parts: Mapping[str, Shapes]) -> bool:
    return ("unet" in parts or "controlnet" in parts) and not _is_sdxl(parts)


_VAE = FileFormat(
    "vae",
    "AutoencoderKL",
    ("first_stage_model.", "vae.", ""),
    ("decoder.mid.block_1.conv1.weight",),
    vae,
    DiffusersConverter("AutoencoderKL"),
    read_metadata=metadata.of_vae,
)
_UNET = FileFormat(
    "unet",
    "UNet2DConditionModel",
    DENOISER_PREFIXES,
    ("output_blocks.0.0.in_layers.0.weight",),
    unet_shapes.unet,
    _convert_unet,
    renames=((r"^time_embed\.(0\.)?cond_proj\.", "time_embedding.cond_proj."),),
    amend=_amend_unet,
    read_metadata=metadata.of_unet,
    ema_name=_ema_name,
)
_CONTROLNET = FileFormat(
    "controlnet",
    "ControlNetModel",
    ("control_model.", ""),
    ("input_hint_block.0.weight",),
    unet_shapes.controlnet,
    _convert_controlnet,
    amend=_amend_controlnet,
    read_metadata=metadata.of_controlnet,
    safe_to_ignore=lambda shapes: ["difference"],
)
_TINY_VAE = FileFormat(
    "vae", "AutoencoderTiny", _VAE.prefixes, ("decoder.layers.0.weight", "encoder.layers.0.weight"), _tiny_vae
)
VAE_FORMATS = (
    _VAE,
    _VAE._replace(markers=("decoder.mid_block.resnets.0.conv1.weight",), convert=None),
    _TINY_VAE,
    _TINY_VAE._replace(
        markers=("taesd_decoder.1.weight", "taesd_encoder.0.weight"),
        infer=lambda shapes: _tiny_vae(_convert_tiny_vae(dict(shapes), {})),
        convert=_convert_tiny_vae,
        renames=((r"^taesd_(\w+)\.", r"\1.layers."),),
    ),
)
SHARED_FORMATS = (*VAE_FORMATS, *clip_files.FORMATS)
_DENOISERS = (
    _UNET,
    _UNET._replace(
        prefixes=(*DENOISER_PREFIXES, "unet."),
        markers=("up_blocks.0.resnets.0.time_emb_proj.weight",),
        convert=None,
        renames=(),
    ),
    _CONTROLNET,
    _CONTROLNET._replace(markers=("controlnet_cond_embedding.conv_in.weight",), convert=None),
)
SD_FILES = SingleFiles((*_DENOISERS, *SHARED_FORMATS), _is_stable_diffusion)
SDXL_FILES = SD_FILES._replace(recognize=_is_sdxl)
