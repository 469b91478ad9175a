"""Reads FLUX.2 under its authors' names, which single files and most LoRAs use."""

from typing import Any

from modelkiln.models import files, loras
from modelkiln.models.families.flux import original as first
from modelkiln.models.families.stable_diffusion import single_file
from modelkiln.models.files import Config, DiffusersConverter, FileFormat, LoraTarget, Shapes, SingleFiles, shape_of
from modelkiln.models.networks import language

_DOUBLE = first.DOUBLE | {
    f"{side}_mlp_{number}": (f"{module}_linear_{end}",)
    for side, module in (("img", "ff"), ("txt", "ff_context"))
    for number, end in ((0, "in"), (2, "out"))
}
# diffusers' own name for a single block's last layer has no number, unlike a double block's.
_UNNUMBERED = {"attn_to_out_0": ("attn_to_out",)}
_SINGLE = {"linear1": ("attn_to_qkv_mlp_proj",), "linear2": ("attn_to_out",), **first.SINGLE_NORMS, **_UNNUMBERED}
_BLOCKS: dict[str, tuple[str, loras.Modules]] = {
    "double_blocks": ("transformer_blocks", _DOUBLE),
    "single_blocks": ("single_transformer_blocks", _SINGLE),
    "single_transformer_blocks": ("single_transformer_blocks", _UNNUMBERED),
    # Some converters cut these letters off with the prefix.
    "sformer_blocks": ("transformer_blocks", {}),
}
_ENDS = {old: new.replace("time_text_embed", "time_guidance_embed") for old, new in first.ENDS.items()}
_ENDS |= {
    f"{name}_lin": f"{name}_linear"
    for name in ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")
}


def _infer(shapes: Shapes) -> dict[str, Any]:
    width, inner = shape_of(shapes, "img_mlp.2.weight", "ff.linear_out.weight")
    _, frequencies = shape_of(shapes, "time_in.in_layer.weight", "timestep_embedder.linear_1.weight")
    return first.blocks_config(shapes) | {"mlp_ratio": inner / width, "timestep_guidance_channels": frequencies}


def _infer_vae(shapes: Shapes) -> dict[str, Any]:
    config = single_file.vae(shapes)
    # The small decoder is narrower than its encoder.
    pattern = "decoder.up.{}.block.0.conv2.weight"
    levels = range(len(config["block_out_channels"]))
    if pattern.format(0) not in shapes:
        pattern, levels = "decoder.up_blocks.{}.resnets.0.conv2.weight", levels[::-1]
    widths = [shapes[pattern.format(level)][0] for level in levels]
    return config | ({} if widths == config["block_out_channels"] else {"decoder_block_out_channels": widths})


def _convert_vae(tensors: dict[str, Any], config: Config) -> Any:
    statistics = {name: tensor for name, tensor in tensors.items() if name.startswith("bn.")}
    return DiffusersConverter("AutoencoderKL")(tensors, {"down_block_types": [None] * 4, **config}) | statistics


_VAE_MARKERS = ("decoder.mid_block.resnets.0.conv1.weight", "bn.running_mean")
_VAE = FileFormat("vae", "AutoencoderKLFlux2", files.VAE_PREFIXES, _VAE_MARKERS, _infer_vae)
VAE_FORMATS = (
    _VAE,
    _VAE._replace(
        markers=("decoder.mid.block_1.conv1.weight", "bn.running_mean"),
        convert=_convert_vae,
        renames=((r"^(?:en|de)coder\.((post_)?quant_conv\.)", r"\1"),),
    ),
)
_FORMATS = files.transformer_formats(
    "Flux2Transformer2DModel",
    original_markers=("double_stream_modulation_img.lin.weight",),
    diffusers_markers=("double_stream_modulation_img.linear.weight",),
    infer=_infer,
    renames=first.NORM_NAMES,
)
FILES = SingleFiles(
    (*_FORMATS, *language.QWEN3_FILES, *language.MISTRAL_FILES, language.BARE_MISTRAL_FILE, *VAE_FORMATS),
    lambda parts: "transformer" in parts,
)
_ROOTS = (*first.ROOTS, "sformer_blocks", *_ENDS, *_ENDS.values())
_NAMES = loras.LayerNames(_BLOCKS, _ENDS)
LORAS = (LoraTarget("transformer", _ROOTS, loras.loader_of("Flux2Pipeline"), _NAMES, is_swapped=first.is_swapped),)
