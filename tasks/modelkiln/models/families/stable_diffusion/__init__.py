"""Declares Stable Diffusion 1.x and 2.x, with their inpainting and LCM variants."""

from modelkiln.errors import KilnError
from modelkiln.models import loras
from modelkiln.models.families.stable_diffusion import lora_names, single_file
from modelkiln.models.files import LoraTarget
from modelkiln.models.networks import autoencoder_kl, clip, unet
from modelkiln.models.sampling import check_hint, text_to_image_arguments
from modelkiln.models.spec import Component, Family, Model, SampleSettings, Sampling

UNET_LORAS = LoraTarget("unet", lora_names.ROOTS, loras.load_as_sd_does, lora_names.modules_for, inputs=("conv_in",))


def unet_sampling(model: Model, settings: SampleSettings, stem: str, text: tuple[str, ...]) -> Sampling:
    """Draws with the pipeline whose class starts with `stem`, or with its ControlNet variant if there is a hint."""
    check_hint(model, settings)
    denoisers = ("controlnet", "unet_controlled") if settings.hint else ("unet",)
    model.require(*(components := (*text, *denoisers, "vae_decoder")))
    if model.config("unet")["in_channels"] != model.config("unet")["out_channels"]:
        raise KilnError("This UNet edits pictures, and `sample` draws from text alone. Use modelkiln.load().")
    arguments = text_to_image_arguments(model, denoisers[-1], settings)
    if not settings.hint:
        return Sampling(f"{stem}Pipeline", components, "unet", arguments)
    arguments["controlnet_conditioning_scale"] = settings.conditioning_scale
    return Sampling(f"{stem}ControlNetPipeline", components, "unet_controlled", arguments, {"image": [settings.hint]})


def _sampling(model: Model, settings: SampleSettings) -> Sampling:
    # The text encoder's graph has already applied clip_skip.
    sampling = unet_sampling(model, settings, "StableDiffusion", ("tokenizer", "text_encoder"))
    return sampling._replace(
        options={"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    )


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
        Component("tokenizer", "tokenizer", feeds="text_encoder"),
        Component("text_encoder", "text_encoder", (clip.TEXT,)),
        *unet.COMPONENTS,
        *autoencoder_kl.COMPONENTS,
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    sizes=lambda model: unet.default_sizes(model, 512),
    sampling=_sampling,
    single_files=single_file.SD_FILES,
    usual=autoencoder_kl.with_latents(scaling_factor=0.18215),
    loras=(*loras.TEXT_ENCODERS, UNET_LORAS),
)
