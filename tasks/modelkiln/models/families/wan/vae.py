"""Declares Wan's VAE as graphs of one chunk: one latent frame, which is four frames of video.

Its convolutions look two frames back. Those frames go in as `cache_N` and come out as `out_cache_N`, so a video of any
length is a loop over one engine. The first chunk is a single frame. It is computed as the last of four, with zeros
for the three before it.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from modelkiln.errors import KilnError
from modelkiln.models import examples
from modelkiln.models.call import Call, RunEngine, whole_forward
from modelkiln.models.dims import BATCH, HEIGHT, WIDTH, Dim, Input, Signature, pixel_step
from modelkiln.models.networks import autoencoder_kl, causal_vae
from modelkiln.models.spec import Architecture, Component, Config, Model, ModuleSpec, Network

CHUNK = 4


class _Cache(NamedTuple):
    channels: int
    factor: int
    """One of its values covers this many pixels, along one side."""
    frames: int = 2


def _in_blocks(first: int, width: int, count: int, factor: int) -> list[_Cache]:
    return [_Cache(first, factor), *[_Cache(width, factor)] * (2 * count - 1)]


def _decoder_caches(config: Config) -> list[_Cache]:
    """Lists what each convolution reads, in the order in which they run."""
    base = config["decoder_base_dim"] or config["base_dim"]
    widths = [base * multiple for multiple in reversed(config["dim_mult"])]
    factor, channels = causal_vae.spatial_factor(config), widths[0]
    caches = [_Cache(config["z_dim"], factor), *_in_blocks(channels, channels, 2, factor)]
    for width, is_temporal in itertools.zip_longest(widths, reversed(config["temperal_downsample"])):
        caches += _in_blocks(channels, width, config["num_res_blocks"] + 1, factor)
        if is_temporal:
            caches.append(_Cache(width, factor))
        factor, channels = factor // 2, width if config["is_residual"] else width // 2
    return [*caches, _Cache(widths[-1], config["patch_size"] or 1)]


def _encoder_caches(config: Config) -> list[_Cache]:
    factor, channels = config["patch_size"] or 1, config["base_dim"]
    caches = [_Cache(config["in_channels"], factor)]
    for multiple, is_temporal in itertools.zip_longest(config["dim_mult"], config["temperal_downsample"]):
        width = config["base_dim"] * multiple
        caches += _in_blocks(channels, width, config["num_res_blocks"], factor)
        channels = width
        factor *= 1 if is_temporal is None else 2
        if is_temporal:
            caches.append(_Cache(channels, factor, frames=1))
    return [*caches, *_in_blocks(channels, channels, 2, factor), _Cache(channels, factor)]


def _sides(factor: int) -> list[Dim]:
    return [(side // factor).named(f"{side.name}_by_{factor}") if factor > 1 else side for side in (HEIGHT, WIDTH)]


def _signature(config: Config, chunk: Input, result: str, caches: Sequence[_Cache]) -> Signature:
    halvings = config["temperal_downsample"]
    if 2 ** sum(halvings) != CHUNK or len(halvings) != len(config["dim_mult"]) - 1:
        raise KilnError(
            f"its temperal_downsample is {halvings}, and must make one latent frame of {CHUNK} frames. "
            "Restore its config.json."
        )
    inputs = [chunk, Input("is_first", (1,), "int32")]
    for index, (channels, factor, frames) in enumerate(caches):
        inputs.append(Input(f"cache_{index}", (BATCH, channels, frames, *_sides(factor))))
    outputs = (result, *(f"out_{cache.name}" for cache in inputs[2:]))
    return Signature(tuple(inputs), outputs, pixel_step(causal_vae.spatial_factor(config)))


def _decoder_signature(config: Config, _: Model | None = None) -> Signature:
    sides = _sides(causal_vae.spatial_factor(config))
    latents = Input("latent_sample", (BATCH, config["z_dim"], 1, *sides))
    signature = _signature(config, latents, "sample", _decoder_caches(config))
    return signature._replace(outputs=(*signature.outputs, causal_vae.UNCLAMPED))


def _encoder_signature(config: Config, _: Model | None = None) -> Signature:
    frames = Input("sample", (BATCH, config["in_channels"] // (config["patch_size"] or 1) ** 2, CHUNK, HEIGHT, WIDTH))
    return _signature(config, frames, "latent_parameters", _encoder_caches(config))


class _Stream:
    """Has the layers of a VAE's half, which is then called with no cache of its own, read and write these caches."""

    def __init__(self, half: Any, is_first: Any, caches: Iterable[Any]) -> None:
        self._is_first, self._old, self.new = is_first, iter(caches), list[Any]()
        for layer in half.modules():
            if hasattr(layer, "_padding"):
                layer.forward = partial(self._convolve, layer)
            elif getattr(layer, "mode", None) == "upsample3d":
                layer.register_forward_pre_hook(self._double_frames)
            elif getattr(layer, "mode", None) == "downsample3d":
                layer.register_forward_hook(self._halve_frames)
            elif hasattr(layer, "group_size"):  # It averages pairs of frames.
                layer.register_forward_pre_hook(lambda _, given: self._real(given[0]))

    def _real(self, frames: Any, in_first: int = 1) -> Any:
        """Makes all but the last frames of the first chunk zeros, as the padding before a video is."""
        import torch

        is_early = (torch.arange(frames.shape[2]) < frames.shape[2] - in_first).int()
        return torch.where((self._is_first * is_early > 0)[:, None, None], 0, frames)

    def _convolve(self, layer: Any, frames: Any, in_first: int = 1) -> Any:
        import torch

        if layer.kernel_size[0] > 1:
            frames = self._real(torch.cat([cache := next(self._old), frames], 2), in_first)
            self.new.append(frames[:, :, -cache.shape[2] :])
        padding = (0, *causal_vae.spatial_padding(layer))
        return torch.nn.functional.conv3d(frames, layer.weight, layer.bias, layer.stride, padding)

    def _double_frames(self, layer: Any, given: tuple[Any]) -> Any:
        import torch

        # The first frame goes round this convolution, and is not remembered by it.
        (frames,), (batch, channels, count, *sides) = given, given[0].shape
        pairs = layer.time_conv(frames, 0).reshape(batch, 2, channels, count, *sides).permute(0, 2, 3, 1, 4, 5)
        doubled = pairs.reshape(batch, channels, 2 * count, *sides)
        return torch.where(self._is_first > 0, frames.repeat_interleave(2, 2), doubled)

    def _halve_frames(self, layer: Any, _: Any, frames: Any) -> Any:
        import torch

        return torch.where(self._is_first > 0, frames[:, :, 1::2], layer.time_conv(frames))


@whole_forward
def _decoder_caches_as_inputs(vae: Any, latent_sample: Any, is_first: Any, **caches: Any) -> list[Any]:
    """Makes one graph serve every chunk. diffusers branches in Python on what its list of caches holds."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    stream = _Stream(vae.decoder, is_first, caches.values())
    frames = unpatchify(vae.decoder(vae.post_quant_conv(latent_sample)), vae.config.patch_size or 1)
    return [frames.clamp(-1, 1), *stream.new, frames]


@whole_forward
def _encoder_caches_as_inputs(vae: Any, sample: Any, is_first: Any, **caches: Any) -> list[Any]:
    """Does for the encoder what `_decoder_caches_as_inputs` does for the decoder."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

    stream = _Stream(vae.encoder, is_first, caches.values())
    return [vae.quant_conv(vae.encoder(patchify(sample, vae.config.patch_size or 1))), *stream.new]


def _decode(vae: Any, latent_sample: Any, is_first: Any, **caches: Any) -> list[Any]:
    """Decodes a chunk that is not the first, by the library's own caching."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    remembered = list(caches.values())
    patches = vae.decoder(vae.post_quant_conv(latent_sample), feat_cache=remembered, feat_idx=[0])
    frames = unpatchify(patches, vae.config.patch_size or 1)
    return [frames.clamp(-1, 1), *remembered, frames]


def _encode(vae: Any, sample: Any, is_first: Any, **caches: Any) -> list[Any]:
    """Encodes a chunk that is not the first, by the library's own caching."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify

    remembered = list(caches.values())
    hidden = vae.encoder(patchify(sample, vae.config.patch_size or 1), feat_cache=remembered, feat_idx=[0])
    return [vae.quant_conv(hidden), *remembered]


def _shrink(signature: Callable[[Config], Signature], module: ModuleSpec) -> ModuleSpec:
    module = causal_vae.shrink(module)
    return module._replace(signature=signature(module.config))


def _run_chunk(
    run: RunEngine, name: str, chunk: Any, caches: Sequence[_Cache], factor: int, memory: list[Any]
) -> dict[str, Any]:
    """Runs the engine on a chunk, each of whose values covers `factor` pixels. `memory[0]` is None before the first."""
    (batch, _, _, height, width), is_first = chunk.shape, memory[0] is None
    if is_first:
        memory[0] = [
            chunk.new_zeros(()).expand(batch, channels, frames, height * factor // own, width * factor // own)
            for channels, own, frames in caches
        ]
    inputs = {f"cache_{index}": cache for index, cache in enumerate(memory[0])}
    results = run({name: chunk, "is_first": [int(is_first)], **inputs}, as_is=[f"out_{cache}" for cache in inputs])
    memory[0] = [results.pop(f"out_{cache}") for cache in inputs]
    return results


def _decoder_stand_in(module: Any, run: RunEngine) -> None:
    from diffusers.models.autoencoders.autoencoder_kl_wan import patchify
    from diffusers.models.autoencoders.vae import DecoderOutput

    config, by_the_library = module.config, module.decode

    def frames_of(chunk: Any, memory: list[Any]) -> Any:
        start = CHUNK - 1 if memory[0] is None else 0
        factor = causal_vae.spatial_factor(config)
        results = _run_chunk(run, "latent_sample", chunk, _decoder_caches(config), factor, memory)
        return causal_vae.unclamped(results, module.use_tiling)[:, :, start:]

    def decode(z: Any, return_dict: bool = True) -> Any:
        if module.use_tiling or module.use_slicing:
            return by_the_library(z, return_dict)
        # The library would copy the whole video for each chunk.
        memory: list[Any] = [None]
        first = frames_of(z[:, :, :1], memory)
        video = first.new_empty(*first.shape[:2], CHUNK * (z.shape[2] - 1) + 1, *first.shape[3:])
        video[:, :, :1] = first
        for index in range(1, z.shape[2]):
            video[:, :, CHUNK * (index - 1) + 1 : CHUNK * index + 1] = frames_of(z[:, :, index : index + 1], memory)
        video.clamp_(-1, 1)
        return DecoderOutput(video) if return_dict else (video,)

    autoencoder_kl.decode_from_engine(module, run)
    vars(module)["decoder"] = lambda z, feat_cache, **_: patchify(frames_of(z, feat_cache), config.patch_size or 1)
    module.decode = decode


def _encoder_stand_in(module: Any, run: RunEngine) -> None:
    from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

    def encoder(x: Any, feat_cache: list[Any], **_: Any) -> Any:
        chunk = unpatchify(x, module.config.patch_size or 1).expand(-1, -1, CHUNK, -1, -1)
        return _run_chunk(run, "sample", chunk, _encoder_caches(module.config), 1, feat_cache)["latent_parameters"]

    autoencoder_kl.encode_from_engine(module, run)
    vars(module)["encoder"] = encoder


DECODER = Network(
    "wan_vae_decoder",
    Architecture("AutoencoderKLWan", "diffusers.models.autoencoders.autoencoder_kl_wan"),
    _decoder_signature,
    Call(_decode),
    (_decoder_caches_as_inputs,),
    partial(_shrink, _decoder_signature),
    examples={"latent_sample": causal_vae.example_latents, "is_first": examples.constant(0)},
    stand_in=_decoder_stand_in,
    allows=autoencoder_kl.DECODER.allows,
    pipeline_keys=autoencoder_kl.DECODER.pipeline_keys,
)
ENCODER = Network(
    "wan_vae_encoder",
    DECODER.architecture,
    _encoder_signature,
    Call(_encode),
    (_encoder_caches_as_inputs,),
    partial(_shrink, _encoder_signature),
    examples={"sample": causal_vae.example_frames, "is_first": examples.constant(0)},
    stand_in=_encoder_stand_in,
    allows=autoencoder_kl.ENCODER.allows,
)
# Its authors and diffusers both run it in fp32.
COMPONENTS = tuple(
    Component(name, "vae", (network,), precision="fp32", inherit=causal_vae.inherited)
    for name, network in (("vae_decoder", DECODER), ("vae_encoder", ENCODER))
)
