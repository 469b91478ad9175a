"""Declares Qwen-Image and its Edit models."""

import math

from modelkiln.models import references
from modelkiln.models.dims import SEQUENCE
from modelkiln.models.families.qwen_image import encoders, original, vae
from modelkiln.models.families.qwen_image.transformer import TRANSFORMER
from modelkiln.models.sampling import text_to_image
from modelkiln.models.spec import Component, Family, Model, PromptLimits, Sampling
from modelkiln.models.tasks import EDIT, INPAINT, Pipelines, choose_task, for_task, one_picture
from modelkiln.util import values

PIPELINES = Pipelines("QwenImagePipeline", "QwenImageImg2ImgPipeline", "QwenImageInpaintPipeline")
_EDIT, _EDIT_PLUS = "QwenImageEditPipeline", "QwenImageEditPlusPipeline"
_FIRST_EDITS = (_EDIT, "QwenImageEditInpaintPipeline")
_ZERO_TIME = values.Setting("zero_cond_t", values.flag)
_AROUND_A_PICTURE = 8
"""The prompt has up to this many tokens that name a picture and mark its ends."""


def scaled(height: int, width: int) -> tuple[int, int]:
    """Returns the height and width to which the Edit pipelines scale a reference."""
    across = math.sqrt(references.AREA * (width / height))
    return round(across / (width / height) / 32) * 32, round(across / 32) * 32


def _is_first_edit(model: Model) -> bool:
    return model.index.get("_class_name") in _FIRST_EDITS


def _sizes(model: Model) -> dict[str, int | values.Range]:
    sizes: dict[str, int | values.Range] = {"height": 1024, "width": 1024, SEQUENCE.name: 512}
    given = references.given_count(model)
    if not (given or model.has("processor") or model.config_if_sound("transformer").get("zero_cond_t")):
        return sizes
    # The first Edit model sees a picture at the VAE's size, and the later ones at 384 pixels a side.
    given_tokens = model.given_size("vision_encoder", encoders.VISION_TOKENS.name)
    usual_tokens = 1536 if _is_first_edit(model) else 256
    tokens = given_tokens.max if given_tokens else usual_tokens
    pictures = given.max if given else len(model.sample.image or [None])
    sizes |= {encoders.VISION_TOKENS.name: tokens, SEQUENCE.name: 512 + pictures * (tokens + _AROUND_A_PICTURE)}
    return sizes | references.default_sizes(model, scaled)


def _sampling(model: Model) -> Sampling:
    components = ("tokenizer", "text_encoder", "transformer", "vae_decoder")
    plain = text_to_image(PIPELINES.text2img, model, *components)
    arguments = dict(plain.arguments)
    if model.sample.guidance is not None:
        arguments["true_cfg_scale"] = arguments.pop("guidance_scale")
    if model.sample.guidance is None or model.sample.guidance > 1:
        # The pipelines guide only against a negative prompt. The model's authors give a space.
        arguments.setdefault("negative_prompt", " ")
    plain = plain._replace(arguments=arguments, ignores_guidance=True)
    if not references.are_taken(model):
        # The pipeline then cuts nothing that it has encoded, and the denoiser refuses what does not fit.
        uncut = {"max_sequence_length": encoders.LONGEST_PROMPT}
        plain = plain._replace(defaults=uncut, prompt_limits=PromptLimits(is_fixed=True))
        return for_task(plain, PIPELINES, model)
    task = choose_task(model, EDIT, *([INPAINT] if _is_first_edit(model) else []))
    readers = ("processor", "vision_encoder", "vae_encoder")
    model.require(*readers)
    plain = plain._replace(components=components + readers)
    if task == INPAINT:
        return references.inpainting(plain, _FIRST_EDITS[1], model)
    pipeline = _EDIT if _is_first_edit(model) else _EDIT_PLUS
    images = {"image": one_picture(model, pipeline) if pipeline == _EDIT else model.sample.image or ()}
    return plain._replace(pipeline=pipeline, images=images, takes=("image",))


FAMILY = Family(
    name="Qwen-Image",
    pipelines=(*PIPELINES, *_FIRST_EDITS, _EDIT_PLUS),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder", has_graph=False),
        Component("processor", "processor", has_graph=False, read_files=encoders.read_processor),
        Component("text_encoder", "text_encoder", (encoders.TEXT,), own_axes=(SEQUENCE.name,)),
        Component("vision_encoder", "text_encoder", (encoders.VISION,), needs=("processor",)),
        Component("transformer", "transformer", (TRANSFORMER,), overrides=(_ZERO_TIME,)),
        *vae.COMPONENTS,
    ),
    sizes=_sizes,
    precision="bf16",
    axes=(*references.AXES, encoders.VISION_TOKENS),
    sampling=_sampling,
    single_files=original.FILES,
    loras=original.LORAS,
)
