"""Declares the denoiser and the VAE of FLUX.2."""

from typing import Any

from modelkiln.models.families.flux import transformer as first
from modelkiln.models.networks import autoencoder_kl, denoiser
from modelkiln.models.spec import Architecture, Config, Model, Network, RunEngine

_VAE = Architecture("AutoencoderKLFlux2", "diffusers.models.autoencoders.autoencoder_kl_flux2")
# The pipeline scales its latents by these. They are weights, so no config has them, and the decoder gives them out.
_STATISTICS = ("running_mean", "running_var")


def _denoise(transformer: Any, **inputs: Any) -> Any:
    def times_in_fp32(*_: Any) -> tuple[Any, ...]:
        return tuple(inputs[name] * 1000 if name in inputs else None for name in ("timestep", "guidance"))

    first.rotate_in_fp32(transformer.pos_embed)
    with transformer.time_guidance_embed.register_forward_pre_hook(times_in_fp32):
        return transformer(**inputs, return_dict=False)


def _stand_in(module: Any, run: RunEngine) -> None:
    def prepare(inputs: dict[str, Any]) -> dict[str, Any]:
        # The library reads only the first of a batch of positions.
        return inputs | {name: inputs[name][0] for name in ("img_ids", "txt_ids") if inputs[name].ndim == 3}

    denoiser.answer_from_engine(module, run, prepare)


def _decoder_signature(config: Config, model: Model) -> Any:
    return autoencoder_kl.DECODER.signature(config, model)._replace(outputs=("sample", *_STATISTICS))


def _statistics(vae: Any, batch: Any) -> dict[str, Any]:
    return {name: getattr(vae.bn, name)[None].expand(batch, -1) for name in _STATISTICS}


class _Statistics:
    def __init__(self, run: RunEngine) -> None:
        self._run = run

    def __getattr__(self, name: str) -> Any:
        if name not in _STATISTICS:
            raise AttributeError(name)
        return self._run.constant(name)


def _decoder_stand_in(module: Any, run: RunEngine) -> None:
    autoencoder_kl.decode_from_engine(module, run)
    vars(module)["bn"] = _Statistics(run)


TRANSFORMER = Network(
    "flux2_transformer",
    Architecture("Flux2Transformer2DModel", "diffusers.models.transformers.transformer_flux2"),
    first.signature,
    _denoise,
    denoiser.plain_call,
    examples=first.TRANSFORMER.examples,
    stand_in=_stand_in,
    quantizing=denoiser.QUANTIZING,
)
DECODER = Network(
    "flux2_vae_decoder",
    _VAE,
    _decoder_signature,
    lambda vae, latent_sample: [vae.decode(latent_sample)[0], *_statistics(vae, latent_sample.shape[0]).values()],
    lambda vae, latent_sample: {"sample": vae.decode(latent_sample).sample, **_statistics(vae, len(latent_sample))},
    stand_in=_decoder_stand_in,
    allows=autoencoder_kl.DECODER.allows,
)
ENCODER = autoencoder_kl.ENCODER._replace(name="flux2_vae_encoder", architecture=_VAE)
