"""Declares Stable Diffusion XL and its refiner."""

from modelkiln.errors import KilnError
from modelkiln.models.families import stable_diffusion
from modelkiln.models.families.stable_diffusion import single_file
from modelkiln.models.networks import autoencoder_kl, clip, unet
from modelkiln.models.spec import Component, Family, Model, SampleSettings, Sampling

# The stock VAE gives black pictures in fp16. Those retrained for fp16 turn this key off.
VAE_COMPONENTS = tuple(
    component._replace(overflows_fp16=lambda config: bool(config["force_upcast"]))
    for component in autoencoder_kl.COMPONENTS
)


def shared_clip_skip(model: Model) -> int | None:
    skips: list[int | None] = [
        model.spec(name).module.options["clip_skip"] for name in ("text_encoder", "text_encoder_2")
    ]
    if skips[1] not in (None, skips[0]):
        raise KilnError("The pipeline has one clip_skip for both text encoders. Give both the same.")
    return skips[0]


def _sampling(model: Model, settings: SampleSettings) -> Sampling:
    text = ("tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2")
    sampling = stable_diffusion.unet_sampling(model, settings, "StableDiffusionXL", text)
    return sampling._replace(
        # This pipeline picks the layer itself, among the encoders' hidden states.
        defaults={"clip_skip": shared_clip_skip(model)},
        options={"force_zeros_for_empty_prompt": model.index.get("force_zeros_for_empty_prompt", True)},
    )


FAMILY = Family(
    name="SDXL",
    pipelines=(
        "StableDiffusionXLPipeline",
        "StableDiffusionXLImg2ImgPipeline",
        "StableDiffusionXLInpaintPipeline",
        "StableDiffusionXLControlNetPipeline",
        "StableDiffusionXLControlNetImg2ImgPipeline",
        "StableDiffusionXLControlNetInpaintPipeline",
    ),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder"),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2"),
        Component("text_encoder", "text_encoder", (clip.SDXL_TEXT,)),
        Component("text_encoder_2", "text_encoder_2", (clip.PROJECTED_TEXT,)),
        *unet.COMPONENTS,
        *VAE_COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    sizes=lambda model: unet.default_sizes(model, 1024),
    sampling=_sampling,
    single_files=single_file.SDXL_FILES,
    usual=autoencoder_kl.with_latents(scaling_factor=0.13025),
    loras=stable_diffusion.FAMILY.loras,
)
