"""Declares Z-Image and Z-Image-Turbo."""

from modelkiln.models.families import flux
from modelkiln.models.families.z_image import original
from modelkiln.models.families.z_image.transformer import TRANSFORMER
from modelkiln.models.networks import autoencoder_kl, language
from modelkiln.models.sampling import text_to_image
from modelkiln.models.spec import Component, Family, Model, Sampling
from modelkiln.models.tasks import Pipelines, for_task

PIPELINES = Pipelines("ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline")


def _sampling(model: Model) -> Sampling:
    components = ("tokenizer", "text_encoder", "transformer", "vae_decoder")
    plain = text_to_image(PIPELINES.text2img, model, *components, unguided=0)
    longest = {"max_sequence_length": model.spec("transformer").sizes["sequence_length"].max}
    return for_task(plain._replace(defaults=longest), PIPELINES, model)


FAMILY = Family(
    name="Z-Image",
    pipelines=PIPELINES,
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
