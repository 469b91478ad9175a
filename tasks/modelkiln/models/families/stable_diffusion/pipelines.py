"""Chooses among the pipelines that Stable Diffusion and SDXL both have."""

from modelkiln.errors import KilnError
from modelkiln.models import controlnets, pictures
from modelkiln.models.dims import Sizes
from modelkiln.models.networks import autoencoder_kl, unet
from modelkiln.models.sampling import (
    EDIT,
    FROM_PICTURE,
    FROM_TEXT,
    INPAINT,
    USUAL_TASKS,
    for_task,
    from_picture,
    paints,
    refuse,
    text_to_image_arguments,
)
from modelkiln.models.spec import Made, Model, SampleSettings, Sampling

PICTURE_PROCESSOR = "feature_extractor/preprocessor_config.json"
_SEVERAL = "diffusers.models.controlnets.multicontrolnet.MultiControlNetModel"


def default_sizes(model: Model, otherwise: int) -> Sizes:
    """Returns the UNet's own size or, as diffusers does for a picture that has no mask, the picture's."""
    if not model.sample.image or paints(model.sample):
        return unet.default_sizes(model, otherwise)
    step, sides = autoencoder_kl.latent_factor(model), pictures.size_of(model.sample.image[0])
    return {name: max(side // step, 1) * step for name, side in zip(("height", "width"), sides, strict=True)}


def tasks_of(model: Model) -> tuple[str, ...]:
    """Returns the tasks of the model's UNet, which may read a mask or a picture beside its latents."""
    model.require("unet")
    given, latents = (model.config("unet")[key] for key in ("in_channels", "out_channels"))
    if tasks := {latents: tuple(USUAL_TASKS), 2 * latents + 1: (INPAINT,), 2 * latents: (EDIT,)}.get(given):
        return tasks
    raise KilnError(
        f"This UNet reads {given} channels, for which no pipeline is supported. "
        "Call its engines from your own code, through modelkiln.load()."
    )


def picture_processor(model: Model, side: int) -> Made:
    """Returns what prepares a picture for CLIP. If the model does not say, it is diffusers' choice for an adapter."""
    config = model.document(PICTURE_PROCESSOR) or {"size": side, "crop_size": side}
    return Made("transformers.CLIPImageProcessorPil", config)


def _with_adapter(plain: Sampling, model: Model, settings: SampleSettings) -> Sampling:
    if not model.has("image_encoder"):
        if settings.ip_adapter_image:
            raise KilnError('The IP-Adapter sees its picture through an image encoder. Set image_encoder = "…".')
        return plain
    processor = picture_processor(model, model.config("image_encoder")["image_size"])
    sampling = plain._replace(
        components=(*plain.components, "image_encoder"), options={"feature_extractor": processor, **plain.options}
    )
    if not settings.ip_adapter_image:
        return sampling
    scale = settings.ip_adapter_scale
    return sampling._replace(
        images={"ip_adapter_image": settings.ip_adapter_image},
        prepare={} if scale is None else {"set_ip_adapter_scale": [scale]},
        takes=("ip_adapter_image", "ip_adapter_scale"),
    )


def at_the_pictures_size(sampling: Sampling) -> Sampling:
    """Adapts the arguments to a pipeline that takes no size, and draws at that of its picture."""
    arguments = dict(sampling.arguments)
    return sampling._replace(
        arguments=arguments, scaled_to={"image": (arguments.pop("width"), arguments.pop("height"))}
    )


def for_unet(plain: Sampling, task: str, model: Model, settings: SampleSettings) -> Sampling:
    """Completes a text-to-image pipeline that has only its text encoders, and turns it into that for a task."""
    controlnets.check_hint(model, settings)
    model.require(*(components := (*plain.components, "unet", "vae_decoder")))
    arguments = text_to_image_arguments(model, "unet_controlled" if settings.hint else "unet", settings)
    sampling = plain._replace(components=components, arguments=arguments)
    if model.has("ip_adapter"):
        sampling = _with_adapter(sampling, model, settings)
    if task == EDIT:
        refuse(model, settings, "edits by instruction", "hint")
        if sampling.defaults.get("clip_skip"):
            raise KilnError("diffusers' pipeline for InstructPix2Pix has no clip_skip. Remove it.")
        editor = sampling.pipeline.removesuffix("Pipeline") + "InstructPix2PixPipeline"
        return at_the_pictures_size(from_picture(sampling, editor, task, model, settings))
    if not settings.hint:
        sampling = for_task(sampling, task, model, settings)
        return at_the_pictures_size(sampling) if task == FROM_PICTURE else sampling
    argument = "image" if task == FROM_TEXT else "control_image"
    sampling = controlnets.under_control(sampling, model, settings, argument, _SEVERAL)
    sampling = sampling._replace(
        arguments={**sampling.arguments, **({"guess_mode": True} if settings.guess_mode else {})},
        takes=(*sampling.takes, "guess_mode"),
    )
    return for_task(sampling, task, model, settings)
