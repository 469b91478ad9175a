"""Declares the VAE of the latent image models, and TAESD, which can take its place. Latents are unscaled."""

from collections.abc import Callable
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import examples, references
from modelkiln.models.call import Call, RunEngine
from modelkiln.models.dims import BATCH, HEIGHT, WIDTH, Dim, Input, Signature, pixel_step
from modelkiln.models.files import Metadata
from modelkiln.models.spec import LEFTOVERS, Architecture, Component, Config, Model, Network
from modelkiln.util import values

_OLD_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
OLD_ATTENTION_NAMES = tuple((rf"(\.attentions\.\d+)\.{old}\.", rf"\1.{new}.") for old, new in _OLD_NAMES.items())
_AUTOENCODER = Architecture(
    "AutoencoderKL",
    "diffusers.models.autoencoders.autoencoder_kl",
    renames=OLD_ATTENTION_NAMES,
    safe_to_ignore=(*LEFTOVERS, "loss.*"),
)
# These are diffusers' defaults.
_LATENTS = {"scaling_factor": 0.18215, "shift_factor": None, "latents_mean": None, "latents_std": None}


def latent_factor(model: Model) -> int:
    """Returns the number of pixels to a latent, along one side."""
    config = model.config_if_sound("vae")
    levels = config.get("num_decoder_blocks", config.get("block_out_channels"))
    return 1 << (len(levels) - 1) if levels else 8


def usual_keys(tile: int, **latents: float) -> Callable[[str, Config, Model], Metadata]:
    """Returns the `usual` of a family whose VAE has tiles of so many pixels, and latents of this scale and shift."""

    def usual(part: str, config: Config, model: Model) -> Metadata:
        is_tiny = "encoder_block_out_channels" in config
        return Metadata({"vae": latents if is_tiny else {**latents, "sample_size": tile}})

    return usual


def _inherited(config: Config, replaced: Config, is_own: bool) -> Config:
    if config.get("latent_channels", 4) != replaced.get("latent_channels", 4):
        return {}
    tiles = inherited_tiles(config, replaced, is_own)
    # No ordinary VAE's config knows the statistics that Playground's denoiser was trained with.
    if is_own and not (replaced.get("latents_mean") and not config.get("latents_mean")):
        return {key: replaced[key] for key in _LATENTS if key in replaced and key not in config}
    is_alike = not is_own and config.get("block_out_channels") == replaced.get("block_out_channels")
    groups = {key: replaced[key] for key in ["norm_num_groups"] if is_alike and key in replaced}
    return {key: replaced.get(key, default) for key, default in _LATENTS.items()} | groups | tiles


def inherited_tiles(config: Config, replaced: Config, is_own: bool) -> dict[str, Any]:
    """Returns the size of the tiles for a VAE that has no config of its own."""
    return {key: replaced[key] for key in ["sample_size"] if key in replaced and not is_own}


def latents(factor: int) -> tuple[Dim, Dim]:
    return (HEIGHT // factor).named("latent_height"), (WIDTH // factor).named("latent_width")


def _decoder_signature(config: Config, model: Model) -> Signature:
    latent = Input("latent_sample", (BATCH, config["latent_channels"], *latents(factor := latent_factor(model))))
    return Signature((latent,), ("sample",), pixel_step(factor))


def _encoder_signature(config: Config, model: Model) -> Signature:
    image = Input("sample", (BATCH, config["in_channels"], *(sides := references.encoded_sides(model))))
    return Signature((image,), ("latent_parameters",), pixel_step(latent_factor(model), sides))


def _tiny_decoder_signature(config: Config, model: Model) -> Signature:
    encoder, decoder = config["num_encoder_blocks"], config["num_decoder_blocks"]
    if config["upsampling_scaling_factor"] != 2 or len(encoder) != len(decoder):
        raise KilnError(
            "its decoder does not double a size as often as its encoder halves one, which is not supported. "
            "Restore its config.json, or set `vae` to another VAE."
        )
    return _decoder_signature(config, model)


def _example_latents(random: Any, shape: list[int], config: Config, _: Any) -> Any:
    return random.standard_normal(shape) / config.get("scaling_factor", 1) + (config.get("shift_factor") or 0)


def _unchanged(tensor: Any) -> Any:
    return tensor


def decode_from_engine(module: Any, run: RunEngine) -> None:
    """Replaces the layers with the engine, so that the library's own `decode` slices and tiles around it."""
    vars(module).update(post_quant_conv=_unchanged, decoder=lambda z, **_: run({"latent_sample": z})["sample"])


def encode_from_engine(module: Any, run: RunEngine) -> None:
    vars(module).update(quant_conv=_unchanged, encoder=lambda x, **_: next(iter(run({"sample": x}).values())))


DECODER = Network(
    "vae_decoder",
    _AUTOENCODER,
    _decoder_signature,
    Call("decode", {"z": "latent_sample"}),
    examples={"latent_sample": _example_latents},
    stand_in=decode_from_engine,
    allows=("decode", "tiled_decode", "blend_?", "*_tiling", "*_slicing", "tile_*", "clear_cache"),
    pipeline_keys=(*_LATENTS, "sample_size"),
)
ENCODER = Network(
    "vae_encoder",
    _AUTOENCODER,
    _encoder_signature,
    # `encode` would go on to compute a distribution, and those nodes would shift the names of later ones.
    Call("_encode", {"x": "sample"}),
    examples={"sample": examples.picture},
    stand_in=encode_from_engine,
    allows=("encode", "tiled_encode"),
)
_TINY = Architecture("AutoencoderTiny", "diffusers.models.autoencoders.autoencoder_tiny")
_TINY_DECODER = DECODER._replace(
    name="tiny_vae_decoder",
    architecture=_TINY,
    signature=_tiny_decoder_signature,
    call=Call("decode", {"x": "latent_sample"}),
)
_TINY_ENCODER = ENCODER._replace(
    name="tiny_vae_encoder",
    architecture=_TINY,
    signature=lambda config, model: _encoder_signature(config, model)._replace(outputs=("latents",)),
    call=Call("encode", {"x": "sample"}),
)

_SCALE = values.Setting("scaling_factor", values.positive)
OVERRIDES = (_SCALE, values.Setting("shift_factor", values.number))
COMPONENTS = tuple(
    # It is the denoiser that was trained on latents of a certain scale.
    Component(networks[0].name, "vae", networks, overrides=OVERRIDES, metadata_from=("unet",), inherit=_inherited)
    for networks in ((DECODER, _TINY_DECODER), (ENCODER, _TINY_ENCODER))
)
UNSHIFTED_COMPONENTS = tuple(component._replace(overrides=(_SCALE,)) for component in COMPONENTS)
"""These are for the pipelines that take no notice of a VAE's `shift_factor`."""
