"""Declares FLUX.2 dev and klein, which draw from text and from any number of reference pictures."""

import math

from modelkiln.errors import KilnError
from modelkiln.models import references
from modelkiln.models.families.flux2 import networks, original
from modelkiln.models.networks import autoencoder_kl, language
from modelkiln.models.pictures import PictureError
from modelkiln.models.sampling import refuse, text_to_image, without_guidance
from modelkiln.models.spec import Component, Family, Model, Sampling
from modelkiln.models.tasks import EDIT, FROM_PICTURE, FROM_TEXT, INPAINT, choose_task
from modelkiln.util.values import Range

_DEV, _KLEIN = "Flux2Pipeline", "Flux2KleinPipeline"


def scaled(height: int, width: int) -> tuple[int, int]:
    """Returns the height and width to which the pipelines scale a reference."""
    if min(height, width) < 64 or max(height, width) > 8 * min(height, width):
        raise PictureError(
            f"image: the picture is {width}×{height}, and FLUX.2 takes sides of 64 pixels or more, of which the longer "
            "is at most 8 times the shorter. Resize it."
        )
    scale = min(1, math.sqrt(references.AREA / (height * width)))
    return int(height * scale) // 16 * 16, int(width * scale) // 16 * 16


def _sizes(model: Model) -> dict[str, int | Range]:
    edits = references.given_count(model) or model.sample.image or model.sample.task in (EDIT, FROM_PICTURE, INPAINT)
    of_references = references.default_sizes(model, scaled) if edits else {}
    return {"height": 1024, "width": 1024, "sequence_length": 512, **of_references}


def _is_distilled(model: Model, is_dev: bool) -> bool:
    if model.distilled is not None:
        if is_dev:
            raise KilnError(f"distilled can have no effect on model {model.name!r}, which is FLUX.2 dev. Remove it.")
        return model.distilled
    stated, file = bool(model.index.get("is_distilled", False)), model.provenance("transformer")
    if file and not is_dev and file.says("base" if stated else "distilled"):
        raise KilnError(
            f"The name of {file.file} and the pipeline disagree on whether its weights are distilled, which no "
            "shape shows. Set distilled to true or false."
        )
    return stated


def _sampling(model: Model) -> Sampling:
    refuse(model, "is FLUX.2", "negative_prompt")
    encoder = ["vae_encoder"] if references.are_taken(model) else []
    plain = text_to_image(_DEV, model, "tokenizer", "text_encoder", "transformer", "vae_decoder", *encoder)
    # Only dev takes its guidance as an input.
    is_dev = model.config("transformer")["guidance_embeds"]
    is_distilled = _is_distilled(model, is_dev)
    length = model.spec("transformer").opt_sizes["sequence_length"]
    tasks = [FROM_TEXT]
    if references.are_taken(model):
        tasks = [*references.tasks(model)] if is_dev else [*references.tasks(model), INPAINT]
    if (task := choose_task(model, *tasks)) == EDIT:
        plain = plain._replace(images={"image": model.sample.image or ()}, takes=("image",))
    plain = plain._replace(defaults={"max_sequence_length": length, **model.spec("text_encoder").module.options})
    if not is_dev:
        plain = plain._replace(pipeline=_KLEIN, options={"is_distilled": is_distilled})
    if is_distilled:
        plain = without_guidance(plain, model)
    return references.inpainting(plain, "Flux2KleinInpaintPipeline", model) if task == INPAINT else plain


FAMILY = Family(
    name="FLUX.2",
    pipelines=(_DEV, _KLEIN),
    components=(
        # dev names a processor here, of which its pipeline uses the tokenizer and the chat template.
        Component("tokenizer", "tokenizer", feeds="text_encoder", has_graph=False),
        Component("text_encoder", "text_encoder", (language.QWEN3_LAYERS, language.MISTRAL_LAYERS)),
        Component("transformer", "transformer", (networks.TRANSFORMER,)),
        Component("vae_decoder", "vae", (networks.DECODER,), inherit=autoencoder_kl.inherited_tiles),
        Component("vae_encoder", "vae", (networks.ENCODER,), inherit=autoencoder_kl.inherited_tiles),
    ),
    sizes=_sizes,
    precision="bf16",
    axes=references.AXES,
    sampling=_sampling,
    single_files=original.FILES,
    usual=autoencoder_kl.usual_keys(1024),
    loras=original.LORAS,
    denoiser_keys=("is_distilled",),
    has_distilled=True,
)
