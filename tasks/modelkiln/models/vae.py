"""The autoencoder that every family has. Latents are unscaled."""

from typing import Any

from modelkiln.models.declaration import (
    BATCH,
    PIXELS,
    Architecture,
    Component,
    Config,
    Input,
    Network,
    Signature,
    latents,
)

_OLD_ATTENTION_NAMES = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}
AUTOENCODER = Architecture(
    "AutoencoderKL",
    "diffusers.models.autoencoders.autoencoder_kl",
    renames=tuple((rf"(\.attentions\.\d+)\.{old}\.", rf"\1.{new}.") for old, new in _OLD_ATTENTION_NAMES.items()),
)


def latent_factor(config: Config) -> int:
    """The number of pixels to a latent, along one side."""
    return 1 << (len(config["block_out_channels"]) - 1)


def _decoder_signature(config: Config, factor: int) -> Signature:
    latent = Input("latent_sample", (BATCH, config["latent_channels"], *latents(factor)))
    return Signature((latent,), ("sample",), size_step=factor)


def _encoder_signature(config: Config, factor: int) -> Signature:
    image = Input("sample", (BATCH, config["in_channels"], *PIXELS))
    return Signature((image,), ("latent_parameters",), size_step=factor)


def _encode(vae: Any, sample: Any) -> list[Any]:
    hidden = vae.encoder(sample)
    return [hidden if vae.quant_conv is None else vae.quant_conv(hidden)]


DECODER = Network(
    "vae_decoder", AUTOENCODER, _decoder_signature, lambda vae, latent_sample: [vae.decode(latent_sample)[0]]
)
ENCODER = Network("vae_encoder", AUTOENCODER, _encoder_signature, _encode)

COMPONENTS = (Component("vae_decoder", "vae", (DECODER,)), Component("vae_encoder", "vae", (ENCODER,)))
