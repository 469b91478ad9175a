"""Declares Stable Diffusion 1.x and 2.x, with their inpainting and LCM variants."""

from modelkiln.models import loras
from modelkiln.models.families.stable_diffusion import lora_names, pipelines, single_file
from modelkiln.models.files import LoraTarget
from modelkiln.models.networks import autoencoder_kl, clip, unet
from modelkiln.models.sampling import choose_task
from modelkiln.models.spec import Component, Family, Model, SampleSettings, Sampling

_UNREADABLE_CHECKER = (
    "The model lists a safety checker that cannot be read, so pictures are not checked. Download its folder, or set "
    'safety_checker = "none".'
)
UNET_LORAS = LoraTarget("unet", lora_names.ROOTS, loras.load_as_sd_does, lora_names.modules_for, inputs=("conv_in",))
TEXT_ENCODER = Component("text_encoder", "text_encoder", (clip.TEXT,), token_table=("clip_l", clip.TOKEN_TABLE))


def _sampling(model: Model, settings: SampleSettings) -> Sampling:
    task = choose_task(model, settings, *pipelines.tasks_of(model))
    model.require(*(text := ("tokenizer", "text_encoder")))
    # diffusers takes 0 for a layer to pick, and gives the same result as with none.
    defaults = {"clip_skip": model.spec("text_encoder").module.options["clip_skip"] or None}
    plain = Sampling("StableDiffusionPipeline", text, "unet", {}, defaults=defaults)
    if not model.config_if_sound("safety_checker"):
        sampling = pipelines.for_unet(plain, task, model, settings)
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        warning = _UNREADABLE_CHECKER if model.has("safety_checker") else None
        return sampling._replace(options={**unchecked, **sampling.options}, warning=warning)
    processor = pipelines.picture_processor(model, model.config("safety_checker")["vision_config"]["image_size"])
    checked = plain._replace(components=(*text, "safety_checker"), options={"feature_extractor": processor})
    return pipelines.for_unet(checked, task, model, settings)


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
        TEXT_ENCODER,
        *unet.COMPONENTS,
        *autoencoder_kl.COMPONENTS,
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    sizes=lambda model: pipelines.default_sizes(model, 512),
    sampling=_sampling,
    single_files=single_file.SD_FILES,
    usual=autoencoder_kl.with_latents(scaling_factor=0.18215),
    loras=(*loras.TEXT_ENCODERS, UNET_LORAS),
    documents=(pipelines.PICTURE_PROCESSOR,),
)
