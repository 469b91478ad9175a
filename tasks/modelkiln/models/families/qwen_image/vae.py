"""Declares Qwen-Image's VAE, which is a video VAE that is given one frame."""

from functools import partial
from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models import references
from modelkiln.models.call import Call, Patch, RunEngine, Tensors, whole_forward
from modelkiln.models.dims import BATCH, Input, Signature, pixel_step
from modelkiln.models.networks import autoencoder_kl, causal_vae
from modelkiln.models.spec import Architecture, Component, Config, Model

_VAE = Architecture("AutoencoderKLQwenImage", "diffusers.models.autoencoders.autoencoder_kl_qwenimage")


def _decoder_signature(config: Config, _: Model) -> Signature:
    latents = autoencoder_kl.latents(factor := causal_vae.spatial_factor(config))
    inputs = (Input("latent_sample", (BATCH, config["z_dim"], 1, *latents)),)
    return Signature(inputs, ("sample", causal_vae.UNCLAMPED), pixel_step(factor))


def _encoder_signature(config: Config, model: Model) -> Signature:
    picture = Input("sample", (BATCH, config["input_channels"], 1, *(sides := references.encoded_sides(model))))
    return Signature((picture,), ("latent_parameters",), pixel_step(causal_vae.spatial_factor(config), sides))


def _convolve_one_frame(layer: Any, frame: Any) -> Any:
    from torch.nn import functional

    padding = causal_vae.spatial_padding(layer)
    return functional.conv2d(frame.squeeze(2), layer.weight[:, :, -1], layer.bias, padding=padding).unsqueeze(2)


@Patch
def _convolutions_in_2d(vae: Any, _: Tensors) -> None:
    """Leaves out the two thirds of each kernel that would meet only the zeros before the first frame."""
    for layer in vae.modules():
        if hasattr(layer, "_padding"):
            layer.forward = partial(_convolve_one_frame, layer)


@whole_forward
def _decode_without_cache(vae: Any, latent_sample: Any) -> list[Any]:
    """Skips the library's loop over frames and its cache, of which one frame needs neither."""
    frame = vae.decoder(vae.post_quant_conv(latent_sample))
    return [frame.clamp(-1, 1), frame]


@whole_forward
def _encode_without_cache(vae: Any, sample: Any) -> list[Any]:
    """Skips the library's loop over frames and its cache, of which one frame needs neither."""
    return [vae.quant_conv(vae.encoder(sample))]


def _decode(vae: Any, latent_sample: Any) -> dict[str, Any]:
    frames: list[Any] = []
    with vae.decoder.register_forward_hook(lambda _, __, frame: frames.append(frame)):
        return {"sample": vae.decode(latent_sample).sample, causal_vae.UNCLAMPED: frames[0]}


def _decoder_stand_in(module: Any, run: RunEngine) -> None:
    def decoder(latents: Any, feat_cache: list[Any], **_: Any) -> Any:
        if feat_cache[0] is not None:
            raise KilnError("This VAE's engine decodes pictures, and the latents have several frames. Give it one.")
        feat_cache[0] = latents
        return causal_vae.unclamped(run({"latent_sample": latents}), module.use_tiling)

    # The library would count the layers in order to make a cache, of which one frame needs none.
    module.clear_cache()
    module.clear_cache = lambda: vars(module).update(_feat_map=[None])
    autoencoder_kl.decode_from_engine(module, run)
    vars(module)["decoder"] = decoder


DECODER = autoencoder_kl.DECODER._replace(
    name="qwen_image_vae_decoder",
    architecture=_VAE,
    signature=_decoder_signature,
    call=Call(_decode),
    patches=(_convolutions_in_2d, _decode_without_cache),
    shrink=causal_vae.shrink,
    examples={"latent_sample": causal_vae.example_latents},
    stand_in=_decoder_stand_in,
)
ENCODER = autoencoder_kl.ENCODER._replace(
    name="qwen_image_vae_encoder",
    architecture=_VAE,
    signature=_encoder_signature,
    call=Call("encode", {"x": "sample"}, results={"latent_dist": {"parameters": "latent_parameters"}}),
    patches=(_convolutions_in_2d, _encode_without_cache),
    shrink=causal_vae.shrink,
    examples={"sample": causal_vae.example_frames},
)
COMPONENTS = tuple(
    Component(name, "vae", (network,), inherit=causal_vae.inherited)
    for name, network in (("vae_decoder", DECODER), ("vae_encoder", ENCODER))
)
FILE_FORMATS = causal_vae.file_formats(_VAE.name)
