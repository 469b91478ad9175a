"""Declares the denoiser and the VAE of FLUX.2."""

from typing import Any

from modelkiln.models.call import Call, RunEngine, Tensors, answering
from modelkiln.models.families.flux import transformer as first
from modelkiln.models.networks import autoencoder_kl
from modelkiln.models.spec import Architecture, Config, Model, Network

_VAE = Architecture("AutoencoderKLFlux2", "diffusers.models.autoencoders.autoencoder_kl_flux2")
# The pipeline scales its latents by these. They are weights, so no config has them, and the decoder gives them out.
_STATISTICS = ("running_mean", "running_var")


@answering
def _stand_in(module: Any, run: RunEngine, inputs: Tensors) -> Tensors:
    # The library reads only the first of a batch of positions.
    return run(inputs | {name: inputs[name][0] for name in ("img_ids", "txt_ids") if inputs[name].ndim == 3})


def _decoder_signature(config: Config, model: Model) -> Any:
    return autoencoder_kl.DECODER.signature(config, model)._replace(outputs=("sample", *_STATISTICS))


def _decode(vae: Any, latent_sample: Any) -> list[Any]:
    sample, batch = vae.decode(latent_sample).sample, latent_sample.shape[0]
    return [sample, *(getattr(vae.bn, name)[None].expand(batch, -1) for name in _STATISTICS)]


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


TRANSFORMER = first.TRANSFORMER._replace(
    name="flux2_transformer",
    architecture=Architecture("Flux2Transformer2DModel", "diffusers.models.transformers.transformer_flux2"),
    stand_in=_stand_in,
)
DECODER = Network(
    "flux2_vae_decoder",
    _VAE,
    _decoder_signature,
    Call(_decode),
    stand_in=_decoder_stand_in,
    allows=autoencoder_kl.DECODER.allows,
)
ENCODER = autoencoder_kl.ENCODER._replace(name="flux2_vae_encoder", architecture=_VAE)
