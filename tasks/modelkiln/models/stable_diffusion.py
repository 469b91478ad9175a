"""Stable Diffusion 1.x and 2.x, with their inpainting and LCM variants."""

from modelkiln.models import clip, unet, vae
from modelkiln.models.declaration import Component, Family

FAMILY = Family(
    name="Stable Diffusion",
    pipelines=(
        "StableDiffusionPipeline",
        "StableDiffusionImg2ImgPipeline",
        "StableDiffusionInpaintPipeline",
        "StableDiffusionInstructPix2PixPipeline",
        "StableDiffusionControlNetPipeline",
        "StableDiffusionControlNetImg2ImgPipeline",
        "StableDiffusionControlNetInpaintPipeline",
        "LatentConsistencyModelPipeline",
        "LatentConsistencyModelImg2ImgPipeline",
    ),
    components=(
        Component("tokenizer", "tokenizer"),
        Component("text_encoder", "text_encoder", (clip.TEXT,)),
        *unet.COMPONENTS,
        *vae.COMPONENTS,
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    controlled_pipeline="StableDiffusionControlNetPipeline",
    image_size=512,
)
