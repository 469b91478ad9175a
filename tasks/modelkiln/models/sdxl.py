"""Stable Diffusion XL and its refiner."""

from modelkiln.models import clip, unet, vae
from modelkiln.models.declaration import Component, Family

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
        Component("tokenizer", "tokenizer"),
        Component("tokenizer_2", "tokenizer_2"),
        Component("text_encoder", "text_encoder", (clip.SDXL_TEXT,)),
        Component("text_encoder_2", "text_encoder_2", (clip.PROJECTED_TEXT,)),
        *unet.COMPONENTS,
        *vae.COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    controlled_pipeline="StableDiffusionXLControlNetPipeline",
    image_size=1024,
    # The stock VAE gives black pictures in fp16. Those retrained for fp16 turn this key off.
    wide_vae=lambda config: bool(config["force_upcast"]),
)
