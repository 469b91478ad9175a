"""Declares the family of a model made of parts alone, which several pipelines could have."""

from modelkiln.models import loras
from modelkiln.models.families import flux, flux2, qwen_image, sdxl, stable_diffusion
from modelkiln.models.families.stable_diffusion import single_file
from modelkiln.models.families.wan import clip_file
from modelkiln.models.files import Metadata, SingleFiles
from modelkiln.models.networks import autoencoder_kl, causal_vae, clip, ip_adapter, language, t5, unet
from modelkiln.models.spec import Component, Config, Family, Model


def _usual(part: str, config: Config, model: Model) -> Metadata:
    """Gives a VAE the latents of the family that the UNet beside it is from, or else of the likeliest one."""
    if part != "vae":
        return Metadata()
    if denoiser := model.config_if_sound("unet"):
        family = sdxl.FAMILY if denoiser["addition_embed_type"] == "text_time" else stable_diffusion.FAMILY
        return family.usual(part, config, model)
    family = flux.FAMILY if config["latent_channels"] == 16 else stable_diffusion.FAMILY
    metadata = family.usual(part, config, model)
    latents = {key: value for key, value in metadata.configs[part].items() if key != "sample_size"}
    settings = " and ".join(f"{key} = {value}" for key, value in latents.items())
    guess = f"Nothing says which family it is from, so it has {family.name}'s {settings}, which no engine depends on."
    return metadata._replace(guesses={"scaling_factor": guess})


# Where two formats could take one file, the one that asks more of it comes first.
_FORMATS = (
    *flux2.original.VAE_FORMATS,
    *single_file.SHARED_FORMATS,
    *causal_vae.file_formats("AutoencoderKLWan"),
    *t5.FILE_FORMATS,
    *t5.UMT5_FORMATS,
    *language.QWEN3_FILES,
    *language.MISTRAL_FILES,
    *qwen_image.encoders.FILE_FORMATS,
    clip_file.FORMAT,
    *ip_adapter.FORMATS,
)

FAMILY = Family(
    name="loose parts",
    pipelines=(),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder"),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2"),
        stable_diffusion.TEXT_ENCODER,
        Component("text_encoder_2", "text_encoder_2", (clip.PROJECTED_TEXT, t5.TEXT), token_table=sdxl.SECOND_TABLE),
        *unet.COMPONENTS,
        # A lone VAE may be SDXL's.
        *(component._replace(overrides=autoencoder_kl.OVERRIDES) for component in sdxl.VAE_COMPONENTS),
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    sizes=stable_diffusion.FAMILY.sizes,
    single_files=SingleFiles(_FORMATS, lambda parts: bool(parts)),
    usual=_usual,
    loras=(*loras.TEXT_ENCODERS, stable_diffusion.UNET_LORAS),
)
