"""Declares Stable Diffusion XL and its refiner."""

from typing import Any

from modelkiln.errors import KilnError
from modelkiln.models.dims import Signature
from modelkiln.models.families import stable_diffusion
from modelkiln.models.families.stable_diffusion import pipelines, single_file
from modelkiln.models.networks import autoencoder_kl, clip, unet
from modelkiln.models.sampling import refuse, refuse_idle_negative, text_to_image_arguments
from modelkiln.models.spec import Component, Config, Family, Model, Sampling
from modelkiln.models.tasks import EDIT, FROM_PICTURE, INPAINT, Pipelines, choose_task, for_task

PIPELINES = Pipelines(
    "StableDiffusionXLPipeline", "StableDiffusionXLImg2ImgPipeline", "StableDiffusionXLInpaintPipeline"
)
_EDITOR = "StableDiffusionXLInstructPix2PixPipeline"
CONTROLLED_PIPELINES = Pipelines(
    "StableDiffusionXLControlNetPipeline",
    "StableDiffusionXLControlNetImg2ImgPipeline",
    "StableDiffusionXLControlNetInpaintPipeline",
)
_REFINE, _REFINER_START = "refine", 0.8
SECOND_TABLE = "clip_g", f"text_model.{clip.TOKEN_TABLE}"
# The stock VAE gives black pictures in fp16. Those retrained for fp16 turn this key off.
VAE_COMPONENTS = tuple(
    component._replace(overflows_fp16=lambda config: bool(config["force_upcast"]))
    for component in autoencoder_kl.UNSHIFTED_COMPONENTS
)


def shared_clip_skip(model: Model) -> int | None:
    first: int | None = model.spec("text_encoder").module.options["clip_skip"]
    if model.spec("text_encoder_2").module.options["clip_skip"] not in (None, first):
        raise KilnError("The pipeline has one clip_skip for both text encoders. Give both the same.")
    return first


def _stated(model: Model, *keys: str) -> dict[str, Any]:
    return {key: model.index[key] for key in keys if model.index.get(key) is not None}


def _refining(model: Model, denoiser: str, task: str) -> Sampling:
    """Returns the pipeline of a refiner, which reads the second text encoder alone."""
    components = ("tokenizer_2", "text_encoder_2", denoiser, "vae_decoder")
    model.require(*components)
    refuse_idle_negative(model)
    plain = Sampling(
        PIPELINES.text2img,
        components,
        denoiser,
        text_to_image_arguments(model, denoiser),
        options={"tokenizer": None, "text_encoder": None}
        | {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False}
        | _stated(model, "add_watermarker"),
        roles={denoiser: "unet"},
        defaults={"clip_skip": model.spec("text_encoder_2").module.options["clip_skip"]},
        prompt_limits=pipelines.in_pieces(model, denoiser),
    )
    sampling = for_task(plain, PIPELINES, model, task)
    return sampling if task == INPAINT else pipelines.at_the_pictures_size(sampling)


def _then_refined(base: Sampling, task: str, model: Model) -> Sampling:
    """Has the refiner take the last steps of the base's run."""
    if task == EDIT or (task == FROM_PICTURE and model.sample.has_hint):
        return base._replace(lacks=f"{base.pipeline} cannot leave its last steps to a refiner. Remove `refiner`.")
    base = base._replace(takes=(*base.takes, "refiner_start"))
    start = model.sample.refiner_start or _REFINER_START
    second = _refining(model, "refiner", INPAINT if task == INPAINT else FROM_PICTURE)
    # The base has applied the strength already.
    arguments = {name: value for name, value in second.arguments.items() if name != "strength"}
    second = second._replace(
        components=tuple(name for name in second.components if name != "vae_encoder" or task == INPAINT),
        arguments={**arguments, "denoising_start": start},
        images={name: paths for name, paths in second.images.items() if name != "image"},
        scaled_to={},
    )
    return base._replace(arguments={**base.arguments, "denoising_end": start}, then=second) if start < 1 else base


def _sampling(model: Model) -> Sampling:
    tasks = (*pipelines.tasks_of(model), *([_REFINE] if model.has("refiner") else []))
    is_refiner = unet.is_refiner(model.config("unet"))
    task = choose_task(model, FROM_PICTURE, INPAINT) if is_refiner else choose_task(model, *tasks)
    if is_refiner or task == _REFINE:
        refuse(model, "draws with a refiner", "hint", "conditioning_scale")
        return _refining(model, "unet", task) if is_refiner else _refining(model, "refiner", FROM_PICTURE)
    text = ("tokenizer", "tokenizer_2", "text_encoder", "text_encoder_2")
    model.require(*text)
    options = _stated(model, "force_zeros_for_empty_prompt", "add_watermarker")
    if task == EDIT:
        options |= _stated(model, "is_cosxl_edit")
    # This pipeline picks the layer itself, among the encoders' hidden states.
    defaults = {"clip_skip": shared_clip_skip(model)}
    plain = Sampling(PIPELINES.text2img, text, "unet", {}, defaults=defaults, options=options)
    if task == EDIT and model.has("ip_adapter"):
        raise KilnError("diffusers' pipeline for SDXL's InstructPix2Pix takes no IP-Adapter. Remove `ip_adapter`.")
    sampling = pipelines.for_unet(plain, PIPELINES, _EDITOR, CONTROLLED_PIPELINES, task, model)
    if task == EDIT:
        # This one takes a size, and still draws at that of its picture.
        width, height = sampling.scaled_to["image"]
        sampling = sampling._replace(arguments={**sampling.arguments, "height": height, "width": width})
    return _then_refined(sampling, task, model) if model.has("refiner") else sampling


def _refiner_signature(config: Config, model: Model) -> Signature:
    if not unet.is_refiner(config):
        raise KilnError(
            "it is no SDXL refiner, which reads one text encoder and an aesthetic score. "
            'Set refiner = "stabilityai/stable-diffusion-xl-refiner-1.0", or to a model like it.'
        )
    return unet.UNET.signature(config, model)


_REFINER = unet.UNET._replace(name="sdxl_refiner", signature=_refiner_signature)

FAMILY = Family(
    name="SDXL",
    pipelines=(*PIPELINES, _EDITOR, *CONTROLLED_PIPELINES),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder"),
        Component("tokenizer_2", "tokenizer_2", feeds="text_encoder_2"),
        stable_diffusion.TEXT_ENCODER._replace(networks=(clip.SDXL_TEXT,)),
        Component("text_encoder_2", "text_encoder_2", (clip.PROJECTED_TEXT,), token_table=SECOND_TABLE),
        *unet.COMPONENTS,
        Component("refiner", "refiner", (_REFINER,), like="unet"),
        *VAE_COMPONENTS,
        clip.IMAGE_ENCODER,
    ),
    sizes=lambda model: pipelines.default_sizes(model, 1024),
    sampling=_sampling,
    single_files=single_file.SDXL_FILES,
    usual=autoencoder_kl.usual_keys(1024, scaling_factor=0.13025),
    loras=stable_diffusion.FAMILY.loras,
    documents=stable_diffusion.FAMILY.documents,
    denoiser_keys=("is_cosxl_edit",),
)
