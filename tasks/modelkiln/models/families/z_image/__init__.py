"""Declares Z-Image and Z-Image-Turbo."""

from modelkiln.models.families import flux
from modelkiln.models.families.z_image import original
from modelkiln.models.families.z_image.transformer import TRANSFORMER
from modelkiln.models.networks import autoencoder_kl, language
from modelkiln.models.sampling import (
    FROM_PICTURE,
    FROM_TEXT,
    INPAINT,
    choose_task,
    for_task,
    refuse_hint,
    refuse_idle_negative,
    text_to_image_arguments,
)
from modelkiln.models.spec import Component, Family, Model, SampleSettings, Sampling

PIPELINES = {FROM_TEXT: "ZImagePipeline", FROM_PICTURE: "ZImageImg2ImgPipeline", INPAINT: "ZImageInpaintPipeline"}


def _sampling(model: Model, settings: SampleSettings) -> Sampling:
    refuse_hint(model, settings)
    refuse_idle_negative(model, settings, unguided=0)
    components = ("tokenizer", "text_encoder", "transformer", "vae_decoder")
    model.require(*components)
    arguments = text_to_image_arguments(model, "transformer", settings)
    longest = {"max_sequence_length": model.spec("transformer").sizes["sequence_length"].max}
    plain = Sampling(PIPELINES[FROM_TEXT], components, "transformer", arguments, defaults=longest)
    return for_task(plain, PIPELINES, choose_task(model, settings, *PIPELINES), model, settings)


FAMILY = Family(
    name="Z-Image",
    pipelines=tuple(PIPELINES.values()),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder", has_graph=False),
        Component("text_encoder", "text_encoder", (language.QWEN3_PENULTIMATE,)),
        Component("transformer", "transformer", (TRANSFORMER,)),
        *autoencoder_kl.COMPONENTS,
    ),
    sizes=lambda model: {"height": 1024, "width": 1024, "sequence_length": 512},
    precision="bf16",
    sampling=_sampling,
    single_files=original.FILES,
    usual=flux.FAMILY.usual,
    loras=original.LORAS,
)
