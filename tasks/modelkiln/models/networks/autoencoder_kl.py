"""Declares the VAE of the latent image models. Latents are unscaled."""

from collections.abc import Callable
from typing import Any

from modelkiln import values
from modelkiln.models import examples
from modelkiln.models.dims import BATCH, HEIGHT, WIDTH, Dim, Input, Signature, pixel_step
from modelkiln.models.files import Marks
from modelkiln.models.spec import LEFTOVERS, Architecture, Component, Config, Model, Network, RunEngine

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
    return 1 << (len(config["block_out_channels"]) - 1) if config else 8


def with_latents(**keys: float) -> Callable[[str, Config, Model], Marks]:
    """Returns the `usual` of a family whose denoisers take latents of this scale and shift."""
    return lambda part, config, model: Marks({"vae": keys})


def _inherited(config: Config, replaced: Config, is_own: bool) -> Config:
    if config.get("latent_channels", 4) != replaced.get("latent_channels", 4):
        return {}
    # No ordinary VAE's config knows the statistics that Playground's denoiser was trained with.
    if is_own and not (replaced.get("latents_mean") and not config.get("latents_mean")):
        return {key: replaced[key] for key in _LATENTS if key in replaced and key not in config}
    is_alike = not is_own and config.get("block_out_channels") == replaced.get("block_out_channels")
    groups = {key: replaced[key] for key in ["norm_num_groups"] if is_alike and key in replaced}
    return {key: replaced.get(key, default) for key, default in _LATENTS.items()} | groups


def latents(factor: int) -> tuple[Dim, Dim]:
    return (HEIGHT // factor).named("latent_height"), (WIDTH // factor).named("latent_width")


def _decoder_signature(config: Config, model: Model) -> Signature:
    latent = Input("latent_sample", (BATCH, config["latent_channels"], *latents(factor := latent_factor(model))))
    return Signature((latent,), ("sample",), pixel_step(factor))


def _encoder_signature(config: Config, model: Model) -> Signature:
    image = Input("sample", (BATCH, config["in_channels"], HEIGHT, WIDTH))
    return Signature((image,), ("latent_parameters",), pixel_step(latent_factor(model)))


def _encode(vae: Any, sample: Any) -> list[Any]:
    hidden = vae.encoder(sample)
    return [hidden if vae.quant_conv is None else vae.quant_conv(hidden)]


def _example_latents(random: Any, shape: list[int], config: Config, _: Any) -> Any:
    return random.standard_normal(shape) / config["scaling_factor"] + (config["shift_factor"] or 0)


def _stand_in(module: Any, run: RunEngine) -> None:
    from diffusers.models.autoencoders.vae import DecoderOutput

    def decode(latents: Any, return_dict: bool = True, generator: Any = None) -> Any:
        sample = run({"latent_sample": latents})["sample"]
        return DecoderOutput(sample) if return_dict else (sample,)

    module.decode = decode


DECODER = Network(
    "vae_decoder",
    _AUTOENCODER,
    _decoder_signature,
    lambda vae, latent_sample: [vae.decode(latent_sample)[0]],
    lambda vae, latent_sample: {"sample": vae.decode(latent_sample).sample},
    examples={"latent_sample": _example_latents},
    stand_in=_stand_in,
)
ENCODER = Network(
    "vae_encoder",
    _AUTOENCODER,
    _encoder_signature,
    _encode,
    lambda vae, sample: {"latent_parameters": vae.encode(sample).latent_dist.parameters},
    examples={"sample": examples.picture},
)

COMPONENTS = tuple(
    Component(
        network.name,
        "vae",
        (network,),
        overrides=(values.Setting("scaling_factor", values.positive), values.Setting("shift_factor", values.number)),
        # It is the denoiser that was trained on latents of a certain scale.
        marked_by=("unet",),
        inherit=_inherited,
    )
    for network in (DECODER, ENCODER)
)
