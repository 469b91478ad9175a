"""Declares Stable Diffusion 1.x and 2.x, with their inpainting and LCM variants."""

from modelkiln.models import loras
from modelkiln.models.families.stable_diffusion import lora_names, pipelines, single_file
from modelkiln.models.files import LoraTarget
from modelkiln.models.networks import autoencoder_kl, clip, unet
from modelkiln.models.sampling import choose_task, scheduler_name, short_scheduler_name
from modelkiln.models.spec import Component, Family, Model, SampleSettings, Sampling

_PLAIN = "StableDiffusionPipeline"
_LCM = {
    _PLAIN: "LatentConsistencyModelPipeline",
    "StableDiffusionImg2ImgPipeline": "LatentConsistencyModelImg2ImgPipeline",
}
UNET_LORAS = LoraTarget("unet", lora_names.ROOTS, loras.load_as_sd_does, lora_names.modules_for, inputs=("conv_in",))
TEXT_ENCODER = Component("text_encoder", "text_encoder", (clip.TEXT,), token_table=("clip_l", clip.TOKEN_TABLE))


def _with_checker(plain: Sampling, model: Model) -> Sampling:
    if not model.config_if_sound("safety_checker"):
        unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
        return plain._replace(options=unchecked)
    processor = pipelines.picture_processor(model, model.config("safety_checker")["vision_config"]["image_size"])
    return plain._replace(components=(*plain.components, "safety_checker"), options={"feature_extractor": processor})


def _as_lcm(sampling: Sampling, model: Model) -> Sampling:
    """Gives a latent consistency model its own pipeline or, where there is none, that pipeline's defaults."""
    if sampling.pipeline in _LCM and short_scheduler_name(scheduler_name(model)) == "lcm":
        return sampling._replace(pipeline=_LCM[sampling.pipeline])
    return sampling._replace(defaults_from=_LCM[_PLAIN])


def _sampling(model: Model, settings: SampleSettings) -> Sampling:
    task = choose_task(model, settings, *pipelines.tasks_of(model))
    model.require(*(text := ("tokenizer", "text_encoder")))
    # diffusers takes 0 for a layer to pick, and gives the same result as with none.
    defaults = {"clip_skip": model.spec("text_encoder").module.options["clip_skip"] or None}
    plain = _with_checker(Sampling(_PLAIN, text, "unet", {}, defaults=defaults), model)
    sampling = pipelines.for_unet(plain, task, model, settings)
    is_lcm = model.index.get("_class_name") in _LCM.values() and model.config("unet")["time_cond_proj_dim"]
    return _as_lcm(sampling, model) if is_lcm else sampling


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
        *_LCM.values(),
    ),
    components=(
        Component("tokenizer", "tokenizer", feeds="text_encoder"),
        TEXT_ENCODER,
        *unet.COMPONENTS,
        *autoencoder_kl.UNSHIFTED_COMPONENTS,
        clip.IMAGE_ENCODER,
        clip.SAFETY_CHECKER,
    ),
    sizes=lambda model: pipelines.default_sizes(model, 512),
    sampling=_sampling,
    single_files=single_file.SD_FILES,
    usual=autoencoder_kl.usual_keys(512, scaling_factor=0.18215),
    loras=(*loras.TEXT_ENCODERS, UNET_LORAS),
    documents=(pipelines.PICTURE_PROCESSOR,),
    denoiser_keys=("_class_name",),
)
