"""Chooses among the pipelines that Stable Diffusion and SDXL both have."""

import re

from modelkiln.errors import KilnError
from modelkiln.models import controlnets, pictures
from modelkiln.models.dims import SEQUENCE, Sizes
from modelkiln.models.networks import autoencoder_kl, unet
from modelkiln.models.sampling import refuse, refuse_idle_negative, text_to_image_arguments
from modelkiln.models.spec import Model, PromptLimits, Sampling, WeightlessPart
from modelkiln.models.tasks import EDIT, FROM_PICTURE, FROM_TEXT, INPAINT, Pipelines, for_task, from_picture, paints

PICTURE_PROCESSOR = "feature_extractor/preprocessor_config.json"
_OLDEST_SIZES = {"height": 512, "width": 512}
_SEVERAL = "diffusers.models.controlnets.multicontrolnet.MultiControlNetModel"


def _has_wrong_size(model: Model) -> bool:
    """Says whether the UNet's config is one of the first, whose `sample_size` diffusers' pipelines correct."""
    config = model.config_if_sound("unet")
    side, version = config.get("sample_size"), str(config.get("_diffusers_version"))
    return isinstance(side, int) and side < 64 and bool(re.match(r"0\.[0-8]\.", version))


def default_sizes(model: Model, otherwise: int) -> Sizes:
    """Returns the UNet's own size or, as diffusers does for a picture that has no mask, the picture's."""
    if not model.sample.image or paints(model):
        return _OLDEST_SIZES if _has_wrong_size(model) else unet.default_sizes(model, otherwise)
    step, sides = autoencoder_kl.latent_factor(model), pictures.size_of(model.sample.image[0])
    return {name: max(side // step, 1) * step for name, side in zip(("height", "width"), sides, strict=True)}


def tasks_of(model: Model) -> tuple[str, ...]:
    """Returns the tasks of the model's UNet, which may read a mask or a picture beside its latents."""
    model.require("unet")
    given, latents = (model.config("unet")[key] for key in ("in_channels", "out_channels"))
    if tasks := {latents: Pipelines._fields, 2 * latents + 1: (INPAINT,), 2 * latents: (EDIT,)}.get(given):
        return tasks
    raise KilnError(
        f"This UNet reads {given} channels, for which no pipeline is supported. "
        "Call its engines from your own code, through modelkiln.load()."
    )


def picture_processor(model: Model, side: int) -> WeightlessPart:
    """Returns what prepares a picture for CLIP. If the model does not say, it is diffusers' choice for an adapter."""
    config = model.document(PICTURE_PROCESSOR) or {"size": side, "crop_size": side}
    return WeightlessPart("transformers.CLIPImageProcessorPil", config)


def _with_adapter(plain: Sampling, model: Model) -> Sampling:
    if not model.has("image_encoder"):
        if model.sample.ip_adapter_image:
            raise KilnError('The IP-Adapter sees its picture through an image encoder. Set image_encoder = "…".')
        return plain
    processor = picture_processor(model, model.config("image_encoder")["image_size"])
    options = {**plain.options, "feature_extractor": plain.options.get("feature_extractor") or processor}
    sampling = plain._replace(components=(*plain.components, "image_encoder"), options=options)
    if not model.sample.ip_adapter_image:
        return sampling
    scale = model.sample.ip_adapter_scale
    return sampling._replace(
        images={"ip_adapter_image": model.sample.ip_adapter_image},
        prepare={} if scale is None else {"set_ip_adapter_scale": [scale]},
        takes=("ip_adapter_image", "ip_adapter_scale"),
    )


def at_the_pictures_size(sampling: Sampling) -> Sampling:
    """Adapts the arguments to a pipeline that takes no size, and draws at that of its picture."""
    arguments = dict(sampling.arguments)
    size = arguments.pop("width"), arguments.pop("height")
    return sampling._replace(arguments=arguments, scaled_to={"image": size})


def in_pieces(model: Model, denoiser: str) -> PromptLimits:
    return PromptLimits(joined=model.spec(denoiser).sizes[SEQUENCE.name])


def _refuse_idle_guidance(task: str, model: Model) -> None:
    refuse_idle_negative(model)
    if model.config("unet")["time_cond_proj_dim"]:
        refuse(model, "takes its guidance as an input", "negative_prompt")
    if task == EDIT and model.sample.guidance is not None and model.sample.guidance <= 1:
        refuse(model, "draws with no guidance", "image_guidance")
    if task == EDIT and model.sample.image_guidance is not None and model.sample.image_guidance < 1:
        refuse(model, "draws with no guidance below image_guidance=1", "guidance", "negative_prompt")


def for_unet(
    plain: Sampling, pipelines: Pipelines, editor: str, controlled: Pipelines, task: str, model: Model
) -> Sampling:
    """Completes a text-to-image pipeline that has only its text encoders, and turns it into that for a task."""
    controlnets.check_hint(model)
    components = (*plain.components, "unet", "vae_decoder")
    model.require(*components)
    arguments = text_to_image_arguments(model, "unet_controlled" if model.sample.has_hint else "unet")
    _refuse_idle_guidance(task, model)
    sampling = plain._replace(components=components, arguments=arguments, prompt_limits=in_pieces(model, "unet"))
    if model.has("ip_adapter"):
        sampling = _with_adapter(sampling, model)
    if task == EDIT:
        refuse(model, "edits by instruction", "hint")
        if sampling.defaults.get("clip_skip"):
            raise KilnError("diffusers' pipeline for InstructPix2Pix has no clip_skip. Remove it.")
        return at_the_pictures_size(from_picture(sampling, editor, task, model))
    if not model.sample.has_hint:
        sampling = for_task(sampling, pipelines, model, task)
        return at_the_pictures_size(sampling) if task == FROM_PICTURE else sampling
    argument = "image" if task == FROM_TEXT else "control_image"
    sampling = controlnets.under_control(sampling, model, argument, _SEVERAL)
    guessing = {"guess_mode": True} if model.sample.guess_mode else {}
    sampling = sampling._replace(arguments={**sampling.arguments, **guessing}, takes=(*sampling.takes, "guess_mode"))
    return for_task(sampling, controlled, model, task)
