"""Holds what the VAEs of Wan and of Qwen-Image have in common. They have the same layers, under two classes."""

from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import examples
from modelkiln.models.files import VAE_PREFIXES, Config, DiffusersConverter, FileFormat, Shapes, count
from modelkiln.models.spec import ModuleSpec

UNCLAMPED = "unclamped_sample"
"""A decoder has this last output, as diffusers blends tiles before it clamps their values."""


def unclamped(results: dict[str, Any], is_tiled: bool) -> Any:
    """Takes a decoder's frames out of its results. The library's `decode` clamps them where it should."""
    frames = results.pop("sample")
    if UNCLAMPED not in results and is_tiled and frames.abs().max() >= 1:
        raise KilnError(
            "This bundle's VAE clamps each tile before the tiles are blended, which leaves seams. Bundle the model "
            "again, or turn tiling off."
        )
    return results.pop(UNCLAMPED, frames)


def spatial_factor(config: Config) -> int:
    """Returns the number of pixels to a latent, along one side."""
    if config["attn_scales"]:
        raise KilnError("it has attn_scales, with which diffusers cannot run it either. Restore its config.json.")
    return int(config.get("patch_size") or 1) << (len(config["dim_mult"]) - 1)


def spatial_padding(layer: Any) -> tuple[int, int]:
    return layer._padding[2], layer._padding[0]


def shrink(module: ModuleSpec) -> ModuleSpec:
    widths = {key: 8 for key in ("base_dim", "decoder_base_dim") if module.config.get(key)}
    # No graph depends on the latents' statistics, and the class's defaults may be for other channels.
    return module.with_config(**widths, latents_mean=None, latents_std=None)


def example_latents(random: Any, shape: list[int], config: Config, _: Any) -> Any:
    values = random.standard_normal(shape).swapaxes(1, -1)
    return (values * (config["latents_std"] or 1) + (config["latents_mean"] or 0)).swapaxes(1, -1)


def example_frames(random: Any, shape: list[int], *_: Any) -> Any:
    return examples.picture(random, [shape[0], shape[1] * shape[2], *shape[3:]]).reshape(shape)


def inherited(config: Config, replaced: Config, is_own: bool) -> Config:
    is_alike = not is_own and config.get("z_dim", 16) == replaced.get("z_dim", 16)
    return {key: replaced[key] for key in ("latents_mean", "latents_std") if is_alike and key in replaced}


def _infer(shapes: Shapes) -> dict[str, Any]:
    """Works the config out. Its levels are taken to be as in the published models."""
    (width, channels, *_), latents = shapes["encoder.conv_in.weight"], shapes["post_quant_conv.weight"][0]
    found: dict[str, Any] = {"base_dim": width, "z_dim": latents}
    found["num_res_blocks"] = count(shapes, "decoder.up_blocks.0.resnets.{}.conv1.weight") - 1
    if latents != 16:  # No file has these, and the class's defaults are those of 16 channels.
        found |= {"latents_mean": None, "latents_std": None}
    if "encoder.down_blocks.0.resnets.0.conv1.weight" in shapes:
        found |= {"is_residual": True, "patch_size": 2, "scale_factor_spatial": 16, "in_channels": channels}
        found |= {"out_channels": channels, "decoder_base_dim": shapes["decoder.conv_out.weight"][1]}
    return found


def _infer_original(shapes: Shapes) -> dict[str, Any]:
    names = {"encoder.conv_in": "encoder.conv1", "post_quant_conv": "conv2", "decoder.conv_out": "decoder.head.2"}
    blocks = count(shapes, "decoder.upsamples.{}.residual.2.weight")
    first_level = {f"decoder.up_blocks.0.resnets.{index}.conv1.weight": () for index in range(blocks)}
    return _infer({**shapes, **first_level, **{f"{new}.weight": shapes[f"{old}.weight"] for new, old in names.items()}})


# diffusers' converter does not know the nested blocks of Wan 2.2's VAE.
_NESTED = r"\.(up|down)samples\.(\d+)\.(?:up|down)samples\.(\d+)\."
_IN_A_BLOCK = {"residual.0": "norm1", "residual.2": "conv1", "residual.3": "norm2", "residual.6": "conv2"}
_NESTED_NAMES = (
    *((f"{_NESTED}{old}\\.", rf".\1_blocks.\2.resnets.\3.{new}.") for old, new in _IN_A_BLOCK.items()),
    (f"{_NESTED}shortcut", r".\1_blocks.\2.resnets.\3.conv_shortcut"),
    (_NESTED, r".\1_blocks.\2.\1sampler."),
)


def sketch(channels: int) -> Config:
    """Returns the config of a narrow VAE that has the published sizes of latents, with so many channels."""
    statistics = {"latents_mean": [0.0] * channels, "latents_std": [1.0] * channels}
    return {"base_dim": 4, "num_res_blocks": 1, "z_dim": channels, **statistics}


def file_formats(class_name: str) -> tuple[FileFormat, ...]:
    plain = FileFormat("vae", class_name, VAE_PREFIXES, ("decoder.norm_out.gamma",), _infer)
    markers, convert = ("decoder.middle.0.residual.0.gamma",), DiffusersConverter("AutoencoderKLWan")
    return plain, plain._replace(markers=markers, infer=_infer_original, convert=convert, renames=_NESTED_NAMES)
