"""Declares the family of a model made of parts alone, which several pipelines could have."""

from modelkiln.models import loras
from modelkiln.models.families import sdxl, stable_diffusion
from modelkiln.models.families.stable_diffusion import single_file
from modelkiln.models.networks import clip, t5, unet
from modelkiln.models.spec import Component, Family, SingleFiles

FAMILY = Family(
    name="loose parts",
    pipelines=(),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder"),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2"),
        Component("text_encoder", "text_encoder", (clip.TEXT,)),
        Component("text_encoder_2", "text_encoder_2", (clip.PROJECTED_TEXT, t5.TEXT)),
        *unet.COMPONENTS,
        # A lone VAE may be SDXL's.
        *sdxl.VAE_COMPONENTS,
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    sizes=stable_diffusion.FAMILY.sizes,
    single_files=SingleFiles((*single_file.SHARED_FORMATS, t5.FILE_FORMAT), lambda parts: bool(parts)),
    loras=(*loras.TEXT_ENCODERS, stable_diffusion.UNET_LORAS),
)
